"""RoBERTa: BERT's block with packed rows, dynamic masks, no next-sentence prediction and larger batches.

    bertgpt train --config roberta --workdir runs/roberta
    bertgpt train --config roberta:base --config.data.train=corpus/ --workdir runs/roberta-base

The first command trains `tiny` on the built-in text, in minutes on a laptop. docs/recipes.md has no loss for it; the
nearest is that of `bert:tiny`, whose block, learning rate and number of steps it shares.

The model has one token type, so `task.nsp=true` needs `model.token_types=2` as well.
"""

from ml_collections import ConfigDict

import bertgpt
from bertgpt.utils.errors import require

# Peak learning rate, warmup steps. The shapes are those of `bert`.
SCHEDULES = {
    "base": (6e-4, 24_000),
    "large": (4e-4, 30_000),
}


def get_config(size: str = "tiny") -> ConfigDict:
    require(not size.endswith("-staged"), f"this recipe has no size {size!r}: set data.stages")
    config = bertgpt.get_config(f"bert:{size}")
    config.task.update(nsp=False, dynamic=True)
    config.model.update(token_types=1, position_offset=2, norm_eps=1e-5, pooler=None)
    config.optim.beta2 = 0.98

    if size in SCHEDULES:
        learning_rate, warmup = SCHEDULES[size]
        config.update(steps=500_000, batch_size=8192)
        config.tokenizer.vocab_size = 50_265
        config.optim.update(lr=learning_rate, warmup=warmup)
    return config
