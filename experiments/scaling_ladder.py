"""How does loss fall with model size and tokens, and when does a model start to copy from its context?

    bertgpt sweep scaling_ladder --workdir runs/scaling_ladder
    bertgpt scaling runs/scaling_ladder --plot ladder.png

Each size is trained once. Its shorter budgets branch from that run, and each has its own decay phase (cool-down).
"""

from typing import Any

import numpy as np

from bertgpt import Experiment, Model, Probe, Variant
from bertgpt.config import pick
from bertgpt.inference.scoring import continuation, score_cases
from bertgpt.study.scales import scale

# The (width, layers, heads) of each small model; those of the large one that the fit must predict; a full run's steps.
LADDERS = {
    "tiny": ([(16, 2, 2), (24, 2, 2), (32, 2, 2), (48, 2, 2)], (96, 2, 2), 1280),
    "base": ([(256, 4, 4), (384, 6, 6), (512, 8, 8), (768, 12, 12)], (1536, 24, 12), 40_000),
}
COPYING_ROWS = 64
COPYING_TOKENS = 50


def copying(model: Model, trial: Any) -> dict[str, float]:
    """The loss on random tokens, and on the same tokens again. Only in-context learning can lower the second."""
    multibyte_ids = np.flatnonzero(model.subject.form.tokenizer.byte_lengths > 1)
    length = min(COPYING_TOKENS, model.arch.context // 2 - 1)
    random_ids = np.random.default_rng(0).choice(multibyte_ids, (COPYING_ROWS, length))
    cases = [continuation([*model.framing.prefix, *ids, *ids], 1) for ids in random_ids.tolist()]
    results = score_cases(model.module, model.params, cases)
    losses = -np.array([result.log_p[-2 * length :] for result in results])

    # The first token of each half is left out, since nothing shows that the repeat has begun.
    first_loss = losses[:, 1:length].mean()
    repeated_loss = losses[:, length + 1 :].mean()
    return {"first_loss": first_loss, "repeated_loss": repeated_loss, "gain": first_loss - repeated_loss}


def _shape(width: int, layers: int, heads: int) -> dict[str, int]:
    return {"model.width": width, "model.decoder_layers": layers, "model.heads": heads, "model.mlp_width": 3 * width}


def get_experiment(size: str = "tiny") -> Experiment:
    small_models, large_model, steps = pick(LADDERS, size)
    setup = scale(size)
    variants = {}
    for width, layers, heads in small_models:
        shape = _shape(width, layers, heads)
        full_run = f"width {width}"
        variants[full_run] = Variant(shape)
        for divisor in (2, 4, 8):
            variants[f"{full_run}, 1 in {divisor}"] = Variant(shape, length=1 / divisor, branch=full_run)

    width, layers, heads = large_model
    variants[f"width {width}"] = Variant(_shape(width, layers, heads), length=1.25)
    return Experiment(
        base=f"modern_gpt:{setup.decoder}",
        config=setup.config | {"steps": steps, "optim.decay": 0.2, "eval.every": steps // 8},
        variants=variants,
        then=Probe("copying", copying),
        metric=("valid/loss", "copying/gain"),
        seeds=1,
        verdicts=False,
    )
