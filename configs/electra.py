"""ELECTRA: BERT's block, trained to find the tokens that a small generator has replaced.

    bertgpt train --config electra --workdir runs/electra
    bertgpt train --config electra:base --config.data.train=corpus/ --workdir runs/electra-base

The first command trains `tiny` on the built-in text, in minutes on a laptop. The result has no LM head: fine-tune it,
or export it as a discriminator. docs/recipes.md lists where we depart from the paper.
"""

from ml_collections import ConfigDict

import bertgpt
from bertgpt.config import with_task
from bertgpt.utils.errors import require

# The generator's share of the width, mask rate, batch size, steps. The shapes are those of `bert`.
PUBLISHED = {
    "base": (1 / 3, 0.15, 256, 766_000),
    "large": (1 / 4, 0.25, 2048, 400_000),
}


def get_config(size: str = "tiny") -> ConfigDict:
    require(not size.endswith("-staged"), f"this recipe has no size {size!r}: set data.stages")
    config = with_task(bertgpt.get_config(f"bert:{size}"), "electra")
    config.model.update(generator_share=0.25, token_head=False, pooler="gelu")

    if size in PUBLISHED:
        generator_share, mask_rate, batch_size, steps = PUBLISHED[size]
        config.update(batch_size=batch_size, steps=steps)
        config.model.generator_share = generator_share
        config.task.mask_rate = mask_rate
        config.optim.lr = 2e-4
    return config
