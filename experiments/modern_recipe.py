"""Which of the changes from GPT-2's recipe to today's lower the loss?

bertgpt sweep modern_recipe --workdir runs/modern_recipe
"""

from typing import Any

from bertgpt import Experiment, Variant
from bertgpt.config import get_config, to_flat
from bertgpt.study.scales import scale

# Each variant adds one to those before it, and is compared with the one before. The last makes `modern_gpt`.
CHANGES = {
    "rotary positions": ("model.positions", "model.context"),
    "RMSNorm, no biases": ("model.norm", "model.norm_eps", "model.bias"),
    "gated MLP": ("model.gated", "model.activation"),
    "QK norm, zero start": ("model.qk_norm", "model.residual_init"),
    "WSD schedule": ("optim.schedule", "optim.decay", "optim.final_lr_ratio"),
    "Muon": ("optim.name", "optim.lr", "optim.warmup"),
}


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    modern, so_far = to_flat(get_config(f"modern_gpt:{at.decoder}")) | at.config, dict[str, Any]()
    variants = {"GPT-2": Variant()}
    for name, keys in CHANGES.items():
        so_far = so_far | {key: modern[key] for key in keys}
        variants[f"and {name}"] = Variant(so_far, against=[*variants][-1])
    return Experiment(base=f"gpt:{at.decoder}", config=at.config, variants=variants)
