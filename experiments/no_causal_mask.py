"""What does a decoder learn when it can see the token that it must predict?

    bertgpt sweep no_causal_mask --workdir runs/no_causal_mask

One decoder trains with the causal mask and one without. Both are then scored with the mask in place.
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
    """The held-out loss with the causal mask restored, and the loss of knowing only how common each token is."""
    texts = list(itertools.islice(trial.held_out(), 1000))
    causal_model = dataclasses.replace(model, arch=dataclasses.replace(model.arch, causal=True))
    options = Options("perplexity", data=("held out",), window=min(model.arch.context, 512), max_tokens=20_000)
    loss = corpus.score(causal_model, texts, options).metrics()["loss"]

    ids = np.concatenate(model.subject.form.tokenizer.encode_all(texts))
    _, token_counts = np.unique(ids, return_counts=True)
    return {"loss": loss, "unigram_loss": entropy(token_counts)}


def get_experiment(size: str = "tiny") -> Experiment:
    setup = scale(size)
    return Experiment(
        base=f"modern_gpt:{setup.decoder}",
        config=setup.config,
        variants={"causal mask": {}, "no mask": {"model.causal": False}},
        then=Probe("mask_restored", with_the_mask),
        metric=("mask_restored/loss", "valid/loss", "unigram_loss"),
        seeds=1,
        verdicts=False,
    )
