"""A decoder with Qwen3's block (RoPE, RMSNorm, QK norm, SwiGLU, no biases), trained with Muon.

    bertgpt train --config modern_gpt --workdir runs/modern_gpt
    bertgpt train --config modern_gpt:d12 --config.data.train=corpus/ --workdir runs/modern_gpt-d12

The first command trains `tiny` on the built-in text, in minutes on a laptop. docs/recipes.md gives the loss to expect.
The dial's sizes are tuned. The others are those of `gpt`.
"""

from ml_collections import ConfigDict

import bertgpt
from bertgpt import dial


def get_config(size: str = "tiny") -> ConfigDict:
    config = bertgpt.get_config(f"gpt:{size}")
    config.model.update(
        positions="rotary",
        context=None,  # RoPE needs no table of positions, so the context follows seq_len.
        windows=[0],  # Full attention in every layer, where GPT-3's sizes alternate with local attention.
        norm="rms",
        norm_position="pre",
        norm_eps=1e-6,
        qk_norm=True,
        gated=True,
        activation="silu",
        bias=False,
        dropout=0.0,
        residual_init="zero",
    )
    config.optim.update(name="muon", schedule="wsd", decay=0.4, final_lr_ratio=0.0, beta2=0.95, weight_decay=0.1)

    if depth := dial.depth(size):
        return dial.turn(_tuned(config), depth, dial.Base(depth=4))
    if size == "tiny":
        config.steps = 1000
        config.optim.update(lr=8e-3, warmup=20)
    else:
        config.tokenizer.vocab_size = 50_304  # A multiple of 128, which splits evenly over any mesh.
    return config


def _tuned(config: ConfigDict) -> ConfigDict:
    """What helps `speedrun`, as far as Qwen3 can express it."""
    config.model.update(tied=False, init_std=None, embedding_std=1.0)
    config.optim.update(lr=0.01, beta1=0.8, warmup=20, decay=0.7, weight_decay=0.2)
    config.optim.groups.embedding.update(lr_scale=30, weight_decay=0.0)
    return config
