"""The sizes that the built-in experiments come in: `tiny`, `base`, and those of the dial."""

from typing import Any, NamedTuple

from bertgpt import dial
from bertgpt.config import pick
from bertgpt.study.experiment import Finetune

# For experiments that tune every variant, and so train dozens of times: each run takes about a minute on one core.
NARROW_RUN: dict[str, Any] = {
    "model.width": 64,
    "model.heads": 2,
    "tokenizer.vocab_size": 1024,
    "seq_len": 64,
    "batch_size": 32,
    "eval.every": 10**9,
    "eval.tokens": 60_000,
    "log.every": 50,
}
SHORT_FINETUNING = {"steps": 250, "optim.lr": 3e-3, "model.dropout": 0.0, "eval.every": 10**9, "log.every": 250}


class Scale(NamedTuple):
    encoder: str  # The size of `bert`, `modern_bert`, `t5` and `bart`.
    decoder: str  # The size of `gpt` and `modern_gpt`.
    config: dict[str, Any]  # Config keys for pretraining.
    masked: dict[str, Any]  # More of those, for `modern_bert`.
    tuning: dict[str, Any]  # Config keys for fine-tuning.

    def finetune(self, task: str) -> Finetune:
        """A fine-tuning that is validated only at its end, so that the scored data selects no checkpoint."""
        return Finetune(task, config={"eval.every": 10**9, **self.tuning})


_SCALES = {
    # Half the width of the tiny recipes, so that all the variants of a seed fit in minutes.
    "tiny": Scale(
        encoder="tiny",
        decoder="tiny",
        config={
            "model.width": 64,
            "model.heads": 2,
            "tokenizer.vocab_size": 1024,
            "steps": 500,
            "eval.every": 100,
            "eval.tokens": 40_000,
            "log.every": 50,
        },
        # With the recipe's own values, a model this narrow would spend the whole run at the unigram loss.
        masked={"model.embedding_std": 0.2, "optim.lr": 2.5e-3, "optim.muon_rms": 0.5},
        tuning={"steps": 200, "data.limit": 6400, "optim.lr": 3e-3, "model.dropout": 0.0, "log.every": 200},
    ),
    # The published models, for about 10 billion tokens.
    "base": Scale(
        encoder="base",
        decoder="small",
        config={"batch_size": 512, "seq_len": 512, "steps": 40_000, "optim.warmup": 2000},
        masked={},
        tuning={},
    ),
}


def scale(size: str) -> Scale:
    if dial.depth(size):
        return Scale(encoder=size, decoder=size, config={}, masked={}, tuning={})
    return pick(_SCALES, size, dial.SIZES)
