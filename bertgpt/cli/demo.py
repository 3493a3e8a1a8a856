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
from typing import TYPE_CHECKING

from bertgpt.cli import fill
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.pretrained import Model

# Each model's folder, and its recipe. The folders' names are released, so the decoder's stays.
RECIPES = {"modern_bert": "modern_bert:d2", "modern_gpt": "speedrun:d2"}
STEPS = {"modern_bert": 700, "modern_gpt": 600}
SHAPE = {"tokenizer.vocab_size": 2048, "seq_len": 64, "batch_size": 32}  # For a text of only a few MB.
GAPS = [
    "Return the [MASK] of items in the list.",
    "Return True [MASK] the file exists.",
    "This method can [MASK] used to close the file.",
    "If the key is not found, an exception is [MASK].",
]
PROMPT = "This function returns"


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workdir", default="runs/demo", metavar="DIR", help="the folder for the two runs (default: runs/demo)"
    )
    parser.add_argument(
        "--steps", type=int, metavar="N", help="train each model for N steps; a few test an installation in seconds"
    )


def run(args: Namespace) -> None:
    from bertgpt.training import metrics

    root = storage.to_path(args.workdir)
    _check_workdir(root)
    models = {}
    for name in RECIPES:
        models[name] = _train(name, args.steps, root / name)
    metrics.plot({name: metrics.read(root / name) for name in models}, root / "loss.png")

    _show_samples(models["modern_bert"], models["modern_gpt"])
    program = _program()
    decoder_run = shlex.quote(str(Path(args.workdir, "modern_gpt")))
    print(f"\nLoss curves: {Path(args.workdir, 'loss.png')}\n\nNext, try your own prompt, then your own text:\n")
    print(f"  {program} generate {decoder_run} 'The default value is'")
    print(f"  {program} train --config speedrun:d2 --config.data.train=YOUR_TEXT --workdir runs/mine")


def _check_workdir(root: Path) -> None:
    names = {name for name in storage.names(root) if not name.startswith(".")} if root.is_dir() else set()
    holds_demo = names <= STEPS.keys() or names == {*STEPS, "loss.png"}
    require(
        storage.is_vacant(root) or holds_demo, f"the workdir {root} is not empty and holds no demo: name a new folder"
    )


def _train(name: str, steps: int | None, path: Path) -> "Model":
    from bertgpt import config
    from bertgpt.checkpoints import runs
    from bertgpt.training import loop, record

    workdir = runs.Run(path)
    recipe_name = RECIPES[name]
    if workdir.exists():  # It goes on as it began, whichever release began it.
        begun = workdir.record()
        recipe_name = (begun.get("recipe") or {}).get("name", recipe_name)
        steps = begun["steps"] if steps is None else steps
    console.say(f"\nTraining {recipe_name} on Python's documentation.")
    recipe = record.recipe(recipe_name, workdir)
    length = {"steps": STEPS[name] if steps is None else steps}
    resolved = config.resolve(config.override(recipe.values, SHAPE | length))
    return loop.run_job(resolved, workdir, recipe, allow_code_change=False)


def _show_samples(encoder: "Model", decoder: "Model") -> None:
    print("\nThe encoder fills a gap from the words on both sides:\n")
    fills = encoder.fill(GAPS, top=3)
    print(textwrap.indent("\n".join(fill.lines(GAPS, fills)), "  "))
    print("\nThe decoder continues a text:\n")
    (sample,) = decoder.generate(PROMPT, 48, temperature=0.7, top_k=20)
    print(textwrap.fill(PROMPT + sample["text"], 90, initial_indent="  ", subsequent_indent="  "))


def _program() -> str:
    """The command that runs bertgpt from this folder, since `make demo` leaves it off the PATH."""
    script = Path(sys.executable).with_name("bertgpt")
    on_path = str(script.parent) in os.environ.get("PATH", "").split(os.pathsep)
    return "bertgpt" if on_path or not script.exists() else shlex.quote(os.path.relpath(script))
