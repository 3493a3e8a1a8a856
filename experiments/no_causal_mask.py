"""What does a decoder learn when it can see the token that it must predict?

bertgpt sweep no_causal_mask --workdir runs/no_causal_mask
"""

import dataclasses
import math
from typing import Any

from bertgpt import Experiment, Model, Probe
from bertgpt.evaluate import Options, corpus
from bertgpt.study.scales import scale


def with_the_mask(model: Model, trial: Any) -> dict[str, float]:
    restored = dataclasses.replace(model, arch=dataclasses.replace(model.arch, causal=True))
    options = Options("perplexity", ("held out",), window=min(model.arch.context, 512), max_tokens=20_000)
    guess = math.log(model.arch.vocab_size)
    return {"loss": corpus.score(restored, trial.held_out(), options).metrics()["loss"], "uniform_guess": guess}


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    return Experiment(
        base=f"modern_gpt:{at.decoder}",
        config=at.config,
        variants={"causal mask": {}, "no mask": {"model.causal": False}},
        then=Probe("mask_restored", with_the_mask),
        metric=("mask_restored/loss", "valid/loss", "uniform_guess"),
        seeds=1,
        verdicts=False,
    )
