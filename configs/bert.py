"""BERT: a post-norm encoder trained on masked tokens and next-sentence prediction.

    bertgpt train --config bert --workdir runs/bert
    bertgpt train --config bert:base --config.data.train=corpus/ --workdir runs/bert-base

This block is slow to start using context, so `tiny` runs longer than `modern_bert:tiny`. See docs/recipes.md.
"""

from ml_collections import ConfigDict

from bertgpt.config import defaults, pick

# Layers, width, heads.
SIZES = {"tiny": (2, 128, 4), "base": (12, 768, 12), "large": (24, 1024, 16)}


def get_config(size: str = "tiny") -> ConfigDict:
    config = defaults("masked")
    model, optim = config.model, config.optim
    model.encoder_layers, model.width, model.heads = pick(SIZES, size)
    model.update(
        norm_position="post",
        norm_eps=1e-12,
        embedding_norm=True,
        activation="gelu",
        token_types=2,
        output_transform=True,
        output_bias=True,
        pooler="tanh",
        residual_init="same",
    )
    config.task.update(nsp=True, dynamic=False)
    optim.update(schedule="linear", weight_decay=0.01, beta2=0.999, eps=1e-6)

    if size == "tiny":
        config.update(steps=4000, batch_size=32, seq_len=64)
        config.data.train = ["builtin"]
        config.tokenizer.vocab_size = 2048
        config.task.dynamic = True  # A small corpus comes round many times, and static masks would be memorised.
        optim.update(lr=2e-3, warmup=200, beta2=0.98)
        config.log.every, config.eval.every, config.checkpoint.every = 20, 200, 500
    else:
        config.update(steps=1_000_000, batch_size=256, seq_len=512)
        config.tokenizer.vocab_size = 30_522
        model.update(context=512, dropout=0.1)
        optim.update(lr=1e-4, warmup=10_000)
    return config
