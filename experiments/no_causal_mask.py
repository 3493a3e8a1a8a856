"""What does a decoder learn when it can see the token that it must predict?

bertgpt sweep no_causal_mask --workdir runs/no_causal_mask
"""

import dataclasses
import itertools
from typing import Any

import numpy as np
from scipy.stats import entropy

from bertgpt import Experiment, Model, Probe
from bertgpt.evaluate import Options, corpus
from bertgpt.study.scales import scale


def with_the_mask(model: Model, trial: Any) -> dict[str, float]:
    restored = dataclasses.replace(model, arch=dataclasses.replace(model.arch, causal=True))
    options = Options("perplexity", ("held out",), window=min(model.arch.context, 512), max_tokens=20_000)
    texts = list(itertools.islice(trial.held_out(), 1000))
    counts = np.unique(np.concatenate(model.subject.form.tokenizer.encode_all(texts)), return_counts=True)[1]
    # What knowing only how common each token is would score.
    return {"loss": corpus.score(restored, texts, options).metrics()["loss"], "unigram_loss": entropy(counts)}


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    return Experiment(
        base=f"modern_gpt:{at.decoder}",
        config=at.config,
        variants={"causal mask": {}, "no mask": {"model.causal": False}},
        then=Probe("mask_restored", with_the_mask),
        metric=("mask_restored/loss", "valid/loss", "unigram_loss"),
        seeds=1,
        verdicts=False,
    )
