"""The jobs that both sides run, and the loop of the process that runs one."""

import argparse
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bertgpt import config

Round = Callable[[], float]  # Does some work, and returns how much it did each second.

SHAPE = {"model.width": 256, "model.heads": 4, "model.vocab_size": 8192, "batch_size": 8, "seq_len": 256}
LAYERS = 4
STEPS = 8  # In a round of pretraining.
EXAMPLES, SENTENCES, NEW_TOKENS = 384, 2000, 64
DISTILBERT, GPT2 = "distilbert/distilbert-base-uncased", "openai-community/gpt2"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
PROMPT = "The history of the printing press begins in the year"


def add_data(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", default="builtin", metavar="SOURCE[,SOURCE]", help="to pretrain on")
    parser.add_argument("--sst2", metavar="FILE", help="GLUE's train.tsv, to fine-tune on")
    parser.add_argument("--sentences", metavar="FILE", help=f"{SENTENCES:,} or more, one a line, to embed")


def dtypes() -> list[str]:
    """Those worth trying on this CPU."""
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and "_bf16" in cpuinfo.read_text():
        return ["float32", "bfloat16"]
    return ["float32"]


def overrides(recipe: str, text: str) -> dict[str, Any]:
    """Those that give a recipe the benchmark's shape, and rows like the peer's."""
    stacks = {"gpt": ["decoder"], "bert": ["encoder"], "t5": ["encoder", "decoder"]}[recipe.removeprefix("modern_")]
    # `builtin` is too small for the vocabulary, so there only the model's table has that size.
    data = {"data.train": text, "tokenizer.vocab_size": 2048 if text == "builtin" else SHAPE["model.vocab_size"]}
    data |= {"data.isolate": False, **({"task.nsp": False} if recipe == "bert" else {})}
    return SHAPE | {f"model.{stack}_layers": LAYERS for stack in stacks} | data


def pretraining(recipe: str, text: str, **more: Any) -> config.Resolved:
    return config.resolve(config.override(config.to_flat(config.get_config(recipe)), overrides(recipe, text) | more))


def examples(path: str) -> list[tuple[str, int]]:
    with open(path, encoding="utf-8") as file:
        rows = [line.rstrip("\n").split("\t") for line in file][1 : 1 + EXAMPLES]
    return [(text.strip(), int(label)) for text, label in rows]


def sentences(path: str) -> list[str]:
    with open(path, encoding="utf-8") as file:
        return list(dict.fromkeys(filter(None, map(str.strip, file))))[:SENTENCES]  # We embed a copy only once.


def timed(amount: float, work: Callable[[], object]) -> Round:
    def once() -> float:
        start = time.perf_counter()
        work()
        return amount / (time.perf_counter() - start)

    return once


def serve(prepare: Callable[[argparse.Namespace], tuple[Round, dict[str, Any]]]) -> None:
    """Warms up and prints some facts. Then it runs one round for each line on stdin, and is idle between."""
    parser = argparse.ArgumentParser()
    parser.add_argument("job")
    parser.add_argument("dtype")
    parser.add_argument("--compile", action="store_true")
    add_data(parser)
    replies, sys.stdout = sys.stdout, sys.stderr
    once, facts = prepare(parser.parse_args())
    once()
    print(json.dumps(facts), file=replies, flush=True)
    for _ in sys.stdin:
        print(once(), file=replies, flush=True)
