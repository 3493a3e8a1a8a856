"""How does loss fall with model size and tokens, and when does a model start to copy from its context?

    bertgpt sweep scaling_ladder --workdir runs/scaling_ladder
    bertgpt scaling runs/scaling_ladder --plot ladder.png

Each size is trained once. Its shorter budgets leave that run and cool down by themselves.
"""

from typing import Any

import numpy as np

from bertgpt import Experiment, Model, Probe, Variant
from bertgpt.inference.scoring import continuation, score_cases
from bertgpt.study.scales import scale

# Each rung's width, layers and heads; the model that the fit is to predict; the rungs' longest run, in steps.
LADDERS = {
    "tiny": ([(16, 2, 2), (24, 2, 2), (32, 2, 2), (48, 2, 2)], (96, 2, 2), 1280),
    "base": ([(256, 4, 4), (384, 6, 6), (512, 8, 8), (768, 12, 12)], (1536, 24, 12), 40_000),
}


def copying(model: Model, trial: Any) -> dict[str, float]:
    """The loss on random tokens, and on the same tokens again. Only learning from the context can lower the second."""
    ordinary, length = (
        np.flatnonzero(model.subject.form.tokenizer.byte_lengths > 1),
        min(50, model.arch.context // 2 - 1),
    )
    rows = [
        [*model.framing.prefix, *ids, *ids] for ids in np.random.default_rng(0).choice(ordinary, (64, length)).tolist()
    ]
    found = score_cases(model.module, model.params, [continuation(row, 1) for row in rows])
    losses = -np.array([verdict.log_p[-2 * length :] for verdict in found])
    first, again = losses[:, 1:length].mean(), losses[:, length + 1 :].mean()
    return {"first_loss": first, "repeated_loss": again, "gain": first - again}


def _shape(width: int, layers: int, heads: int) -> dict[str, int]:
    return {"model.width": width, "model.decoder_layers": layers, "model.heads": heads, "model.mlp_width": 3 * width}


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    rungs, target, steps = LADDERS[size]
    variants = {}
    for rung in rungs:
        variants[trunk := f"width {rung[0]}"] = Variant(_shape(*rung))
        variants |= {f"{trunk}, 1 in {n}": Variant(_shape(*rung), length=1 / n, branch=trunk) for n in (2, 4, 8)}
    variants[f"width {target[0]}"] = Variant(_shape(*target), length=1.25)
    return Experiment(
        base=f"modern_gpt:{at.decoder}",
        config=at.config | {"steps": steps, "optim.decay": 0.2, "eval.every": steps // 8},
        variants=variants,
        then=Probe("copying", copying),
        metric=("valid/loss", "copying/gain"),
        seeds=1,
        verdicts=False,
    )
