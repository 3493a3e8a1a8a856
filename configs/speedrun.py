"""A decoder with the lowest loss for its FLOPs that we know. It does not export to `transformers`.

    bertgpt train --config speedrun:d2 --config.steps=600 --workdir runs/speedrun
    bertgpt train --config speedrun:d12 --config.data.train=corpus/ --workdir runs/speedrun-d12

The first command trains on the built-in text, in minutes on a laptop. docs/recipes.md says what each option is
worth. The sizes are those of the dial.
"""

from ml_collections import ConfigDict

import bertgpt
from bertgpt import dial
from bertgpt.utils.errors import require


def get_config(size: str = "d2") -> ConfigDict:
    if size == "tiny":  # Every recipe has it, so that an experiment can name any.
        size = "d2"
    require(dial.depth(size), f"this recipe has no size {size!r}: choose from tiny, {dial.SIZES}")
    config = bertgpt.get_config(f"modern_gpt:{size}")
    config.model.update(gated=False, activation="relu2", embedding_norm=True)
    config.model.update(token_shift=3, bigram_embeddings=4, value_embeddings=True, embedding_shortcut=True)
    return config
