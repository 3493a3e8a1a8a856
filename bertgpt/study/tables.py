"""What the experiments named after a paper's table share: three sizes, the tuning, and the published column."""

import dataclasses
from typing import Any, NamedTuple

from bertgpt.config import pick
from bertgpt.study.experiment import Benchmark, Experiment, Finetune, Keys, Variant

Rows = dict[str, tuple[float, Variant | Keys]]
"""Each variant's published score, and the variant."""


class Setting(NamedTuple):
    base: str
    layers: int  # In each stack.
    config: Keys


# The keys of an objective that writes the whole text, with no corruption yet.
WHOLE_TEXT: dict[str, Any] = {"task.name": "denoise", "task.mask_rate": 0, "task.permute_sentences": False}
_LAPTOP_RUN = {"tokens": 2_000_000, "eval.tokens": 40_000, "eval.every": 10**9}
_PAIRS_OF_SENTENCES = {"model.token_types": 2, "model.pooler": "tanh"}

# `tiny` is for a laptop, `small` for one accelerator, and `base` is the paper's. BERT's own block would spend a short
# run on its first plateau, so the first two have `modern_bert`'s.
FAMILIES = {
    "bert": {
        "tiny": Setting("modern_bert:d2", 2, _LAPTOP_RUN | _PAIRS_OF_SENTENCES | {"task.mask_rate": 0.15}),
        "small": Setting("modern_bert:d8", 8, _PAIRS_OF_SENTENCES | {"task.mask_rate": 0.15}),
        "base": Setting("bert:base", 12, {}),
    },
    "t5": {
        "tiny": Setting("t5:tiny", 2, _LAPTOP_RUN),
        "small": Setting("t5:d6", 6, {}),
        "base": Setting("t5:base", 12, {"steps": 2**19, "batch_size": 128}),
    },
    "bart": {
        "tiny": Setting("bart:tiny", 2, _LAPTOP_RUN),
        "small": Setting("bart:d6", 6, {}),
        "base": Setting("bart:base", 6, {"steps": 1_000_000, "batch_size": 256}),
    },
}
_FINETUNING: dict[str, dict[str, Any]] = {
    "tiny": {"steps": 500, "data.limit": 16_000, "log.every": 500},
    "small": {"data.limit": 100_000},
    "base": {},
}


def setting(family: str, size: str) -> Setting:
    return pick(FAMILIES[family], size)


def glue(size: str, *tasks: str) -> Benchmark:
    return Benchmark(tasks=tasks, config=pick(_FINETUNING, size), limit=2000 if size == "tiny" else None)


def finetune(size: str, task: str) -> Finetune:
    return Finetune(task, config={"eval.every": 10**9, **pick(_FINETUNING, size)})


def table(family: str, size: str, rows: Rows, then: Benchmark | Finetune, **fields: Any) -> Experiment:
    """The published size keeps the paper's own rate."""
    base, _layers, config = setting(family, size)
    variants = {}
    for name, (published, variant) in rows.items():
        variant = variant if isinstance(variant, Variant) else Variant(variant)
        variants[name] = dataclasses.replace(variant, published=published)

    tune: dict[str, None] = {} if size == "base" else {"optim.lr": None}
    if isinstance(then, Finetune):
        tune["then.optim.lr"] = None
    metric = "glue/average" if isinstance(then, Benchmark) else f"{then.task}/f1"
    defaults: dict[str, Any] = {"config": config, "then": then, "metric": metric, "tune": tune, "equal": "tokens"}
    return Experiment(base=base, variants=variants, **(defaults | fields))


def as_decoder(layers: int) -> dict[str, Any]:
    """The keys that put the same block in one causal stack."""
    return {"model.encoder_layers": 0, "model.decoder_layers": layers}
