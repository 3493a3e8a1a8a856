"""An encoder with ModernBERT's block (RoPE, GeGLU, pre-norm, no biases), trained with Muon.

    bertgpt train --config modern_bert --workdir runs/modern_bert
    bertgpt train --config modern_bert:d12 --config.data.train=corpus/ --workdir runs/modern_bert-d12

The first command trains `tiny` on the built-in text, in minutes on a laptop. docs/recipes.md gives the loss to expect.
The dial's sizes are tuned. The others are those of `bert`, and unlike ModernBERT have global attention in every layer.
"""

from ml_collections import ConfigDict

import bertgpt
from bertgpt import dial
from bertgpt.utils.errors import require

LEARNING_RATES = {"base": 8e-4, "large": 5e-4}


def get_config(size: str = "tiny") -> ConfigDict:
    require(not size.endswith("-staged"), f"this recipe has no size {size!r}: set data.stages")
    config = bertgpt.get_config(f"bert:{size}")
    config.task.update(nsp=False, dynamic=True, mask_rate=0.3)
    config.model.update(
        positions="rotary",
        context=None,
        token_types=0,
        norm_position="pre",
        norm_eps=1e-5,
        gated=True,
        bias=False,
        pooler=None,
        dropout=0.0,
        residual_init="zero",
    )
    config.optim.update(name="muon", schedule="wsd", decay=0.4, beta2=0.95, eps=1e-8, weight_decay=0.1)

    if depth := dial.depth(size):
        return dial.turn(_tuned(config, depth), depth, dial.Base(tokens=1_350_000))
    if size == "tiny":
        config.steps = 1000
        # Until attention finds a token's neighbours, the loss stays at the unigram level. Larger initial
        # weights, a smaller RoPE base and larger Muon updates each shorten that plateau.
        config.model.update(init_std=None, rotary_bases=[100])
        config.optim.update(lr=3e-3, muon_rms=0.6, warmup=20)
    else:
        config.steps = 250_000
        config.tokenizer.vocab_size = 32_768
        config.optim.update(lr=LEARNING_RATES[size], warmup=2000)
    return config


def _tuned(config: ConfigDict, depth: int) -> ConfigDict:
    """What helps `speedrun`, as far as ModernBERT can express it."""
    # A first layer that sees only a token's two neighbours need not learn to find them, and ends the plateau.
    # The pattern is too long to repeat at any depth that the user may set.
    windows = [2] + [0] * (dial.MOST_LAYERS - 1) if depth > 1 else [0]
    rotary_base = 100 if depth <= dial.LAPTOP_LAYERS else 10_000  # Longer rows need slower turns.
    config.model.update(windows=windows, rotary_bases=[rotary_base], tied=False, init_std=None, embedding_std=1.0)
    config.optim.update(lr=0.016, momentum=0.9, beta1=0.8, warmup=20, decay=0.7)
    config.optim.groups.embedding.update(lr_scale=15, weight_decay=0.0)
    config.optim.groups.head.lr_scale = 0.5
    return config
