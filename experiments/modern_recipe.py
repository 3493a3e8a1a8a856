"""Which of the changes from GPT-2's recipe to today's lower the loss?

    bertgpt sweep modern_recipe --workdir runs/modern_recipe

Each variant adds one change to the variant before it, and is compared with that one. The last is `modern_gpt`.
"""

from typing import Any

from bertgpt import Experiment, Variant
from bertgpt.config import get_config, to_flat
from bertgpt.study.scales import scale
from bertgpt.utils.errors import require

# For each change, the keys that take their values from `modern_gpt`.
CHANGES = {
    "rotary positions": ("model.positions", "model.context"),
    "RMSNorm, no biases": ("model.norm", "model.norm_eps", "model.bias"),
    "gated MLP": ("model.gated", "model.activation"),
    "QK norm, zero start": ("model.qk_norm", "model.residual_init"),
    "WSD schedule": ("optim.schedule", "optim.decay", "optim.final_lr_ratio"),
    "Muon": ("optim.name", "optim.lr", "optim.warmup"),
}


def get_experiment(size: str = "tiny") -> Experiment:
    # On the dial, the two recipes differ in more than these changes.
    require(size in ("tiny", "base"), f"this experiment has no size {size!r}: choose from tiny, base")
    setup = scale(size)
    modern = to_flat(get_config(f"modern_gpt:{setup.decoder}")) | setup.config
    previous = "GPT-2"
    variants = {previous: Variant()}
    changes_so_far: dict[str, Any] = {}
    for change, keys in CHANGES.items():
        changes_so_far = changes_so_far | {key: modern[key] for key in keys}
        name = f"and {change}"
        variants[name] = Variant(changes_so_far, against=previous)
        previous = name
    return Experiment(base=f"gpt:{setup.decoder}", config=setup.config, variants=variants)
