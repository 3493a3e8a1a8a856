"""Train a tokenizer, a tiny BERT and a tiny GPT on Python's own documentation, and try them.

example:
  bertgpt demo --workdir runs/demo
"""

import os
import shlex
import sys
import textwrap
from argparse import ArgumentParser, Namespace
from pathlib import Path

from bertgpt.cli import fill
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require

STEPS = {"modern_bert": 1000, "modern_gpt": 400}
GAPS = [
    "Return the [MASK] of items in the list.",
    "Return True [MASK] the file exists.",
    "This method can [MASK] used to close the file.",
    "If the key is not found, an exception is [MASK].",
]
PROMPT = "This function returns"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--workdir", default="runs/demo", metavar="DIR", help="(default: runs/demo)")
    parser.add_argument("--steps", type=int, metavar="N", help="for each model, to check an installation in seconds")


def run(args: Namespace) -> None:
    from bertgpt import config
    from bertgpt.checkpoints import runs
    from bertgpt.training import loop, metrics, record

    root, models = storage.to_path(args.workdir), {}
    there = {name for name in storage.names(root) if not name.startswith(".")} if root.is_dir() else set()
    ours = storage.is_vacant(root) or there <= STEPS.keys() or there == {*STEPS, "loss.png"}
    require(ours, f"the workdir {root} is not empty and holds no demo: name a new folder")
    for name, steps in STEPS.items():
        console.say(f"\nTraining {name}:tiny on Python's documentation.")
        workdir = runs.Run(root / name)
        recipe = record.recipe(name, workdir)
        resolved = config.resolve(
            config.override(recipe.values, {"steps": steps if args.steps is None else args.steps})
        )
        models[name] = loop.run_job(resolved, workdir, recipe, allow_code_change=False)
    metrics.plot({name: metrics.read(root / name) for name in models}, root / "loss.png")

    print("\nThe encoder fills a gap from the words on both sides:\n")
    print(textwrap.indent("\n".join(fill.lines(GAPS, models["modern_bert"].fill(GAPS, top=3))), "  "))
    print("\nThe decoder continues a text:\n")
    sample = models["modern_gpt"].generate(PROMPT, 48, temperature=0.7, top_k=20)[0]["text"]
    print(textwrap.fill(PROMPT + sample, 90, initial_indent="  ", subsequent_indent="  "))
    print(f"\nLoss curves: {Path(args.workdir, 'loss.png')}\n\nNext, try your own prompt, then your own text:\n")
    print(f"  {_program()} generate {shlex.quote(str(Path(args.workdir, 'modern_gpt')))} 'The default value is'")
    print(f"  {_program()} train --config modern_gpt --config.data.train=YOUR_TEXT --workdir runs/mine")


def _program() -> str:
    """How to call bertgpt from here: `make demo` leaves it off the PATH."""
    script = Path(sys.executable).with_name("bertgpt")
    on_path = str(script.parent) in os.environ.get("PATH", "").split(os.pathsep)
    return "bertgpt" if on_path or not script.exists() else shlex.quote(os.path.relpath(script))
