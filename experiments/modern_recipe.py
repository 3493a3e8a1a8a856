"""Which of the changes from GPT-2's recipe to today's lower the loss?

bertgpt sweep modern_recipe --workdir runs/modern_recipe
"""

from typing import Any

from bertgpt import Experiment
from bertgpt.config import get_config, to_flat
from bertgpt.study.scales import scale

# Each variant adds one to those before it. The last makes `modern_gpt`.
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
    variants = {"GPT-2": so_far}
    for name, keys in CHANGES.items():
        variants[f"and {name}"] = so_far = so_far | {key: modern[key] for key in keys}
    return Experiment(base=f"gpt:{at.decoder}", config=at.config, variants=variants)
