"""Our side of compare.py: the real `train` loop with its input pipeline, and the public `Model`."""

import json
import tempfile
from argparse import Namespace
from pathlib import Path
from typing import Any

import jax
import jobs

import bertgpt
from bertgpt import config
from bertgpt.checkpoints import runs
from bertgpt.config import Resolved
from bertgpt.devices import hardware, process
from bertgpt.training import metrics
from bertgpt.training.loop import run_job
from bertgpt.utils import console


def train(resolved: Resolved) -> list[metrics.Line]:
    with tempfile.TemporaryDirectory() as folder:
        run_job(resolved, runs.Run(Path(folder)), None, allow_code_change=False)
        return metrics.read(Path(folder))


def pretrain(args: Namespace, facts: dict[str, Any]) -> jobs.Round:
    more = {"steps": jobs.STEPS, "log.every": jobs.STEPS, "eval.tokens": 1, "precision": args.dtype}
    resolved = jobs.pretraining(args.job, args.text, **more, **{"optim.name": "adamw", "optim.lr": 1e-4})

    def once() -> float:
        (line,), positions = train(resolved), jobs.STEPS * resolved.settings.batch_rows * resolved.settings.seq_len
        facts["flops"] = line["flops"] / positions
        return positions / line["seconds"]

    return once


def finetune(args: Namespace, facts: dict[str, Any]) -> jobs.Round:
    folder, rows = tempfile.TemporaryDirectory(), jobs.examples(args.sst2)

    def file(name: str, count: int) -> str:
        path = Path(folder.name, name)
        path.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows[:count]))
        return str(path)

    def once() -> float:
        given = {"data.train": file("train.jsonl", len(rows)), "data.valid": file("valid.jsonl", 4), "epochs": 1}
        given |= {"init": f"hf:{jobs.DISTILBERT}", "precision": args.dtype}
        line = train(config.resolve(config.override(config.to_flat(config.get_config("finetune")), given)))[-1]
        facts["flops"] = line["flops"] / len(rows)
        return len(rows) / line["seconds"]

    return once


def generate(args: Namespace, facts: dict[str, Any]) -> jobs.Round:
    model, count = bertgpt.load(f"hf:{jobs.GPT2}", precision=args.dtype), int(args.job.partition("-")[2])
    length = dict.fromkeys(("max_new_tokens", "min_new_tokens"), jobs.NEW_TOKENS)
    return jobs.timed(count * jobs.NEW_TOKENS, lambda: model.generate([jobs.PROMPT] * count, plain=True, **length))


def embed(args: Namespace, facts: dict[str, Any]) -> jobs.Round:
    model, texts = bertgpt.load(f"hf:{jobs.MINILM}", precision=args.dtype), jobs.sentences(args.sentences)
    tokens = sum(2 + len(ids) for ids in model.tokenizer.encode_all(texts))
    kernels = (leaf.size for leaf in jax.tree.leaves(model.params["encoder"]["layers"]) if leaf.ndim == 3)
    facts["flops"] = 2 * sum(kernels) * tokens / len(texts)  # Of the projections, without padding.
    return jobs.timed(len(texts), lambda: model.embed(texts))


def prepare(args: Namespace) -> tuple[jobs.Round, dict[str, Any]]:
    process.prepare()
    console.muted = True
    facts = {"name": f"JAX {jax.__version__}", "peak": hardware.measured_peak(args.dtype)}
    make = {"finetune": finetune, "generate": generate, "embed": embed}.get(args.job.partition("-")[0], pretrain)
    return make(args, facts), facts


if __name__ == "__main__":
    jobs.serve(prepare)
