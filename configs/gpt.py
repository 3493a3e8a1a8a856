"""GPT-1, GPT-2 and GPT-3: decoders trained to predict the next token.

    bertgpt train --config gpt --workdir runs/gpt
    bertgpt train --config gpt:small --config.data.train=corpus/ --workdir runs/gpt2

The first command trains `tiny` on the built-in text, in minutes on a laptop. docs/recipes.md gives the loss to expect,
and lists where we depart from the papers.
"""

from ml_collections import ConfigDict

from bertgpt import dial
from bertgpt.config import defaults, pick

# Layers, width, heads, peak learning rate, batch size.
SIZES = {
    "tiny": (2, 128, 4, 4e-3, 32),
    "gpt1": (12, 768, 12, 2.5e-4, 64),
    # GPT-2's paper gives no learning rates, so these are GPT-3's at the nearest size.
    "small": (12, 768, 12, 6e-4, 512),
    "medium": (24, 1024, 16, 3e-4, 512),
    "large": (36, 1280, 20, 2.5e-4, 512),
    "xl": (48, 1600, 25, 2e-4, 512),
    "gpt3-125m": (12, 768, 12, 6e-4, 256),
    "gpt3-350m": (24, 1024, 16, 3e-4, 256),
    "gpt3-760m": (24, 1536, 16, 2.5e-4, 256),
    "gpt3-1.3b": (24, 2048, 16, 2e-4, 512),  # The paper's 24 heads of 128 do not make 2,048.
    "gpt3-2.7b": (32, 2560, 32, 1.6e-4, 512),
    "gpt3-6.7b": (32, 4096, 32, 1.2e-4, 1024),
    "gpt3-13b": (40, 5120, 40, 1e-4, 1024),  # The paper's 40 heads of 128 do not make 5,140.
    "gpt3-175b": (96, 12288, 96, 6e-5, 1536),
}

GPT3_TRAINING_TOKENS = 300e9
GPT3_WARMUP_TOKENS = 375e6
GPT3_RAMP_TOKENS = {256: 4e9, 512: 6e9, 1024: 9e9, 1536: 12e9}  # By batch size. The paper gives only the two ends.
RAMP_LEVELS = 8  # Each level compiles a step of its own.


def get_config(size: str = "tiny") -> ConfigDict:
    if depth := dial.depth(size):
        return dial.turn(_tuned(), depth, dial.Base(width=64, tokens=1_000_000))
    if size.startswith("gpt3") and size.endswith("-staged"):
        return _with_batch_ramp(get_config(size.removesuffix("-staged")))
    layers, width, heads, learning_rate, batch_size = pick(SIZES, size, f"gpt3-SIZE-staged, {dial.SIZES}")
    config = defaults("causal")
    config.batch_size = batch_size
    config.model.update(decoder_layers=layers, width=width, heads=heads)
    config.optim.update(lr=learning_rate, final_lr_ratio=0.1)

    if size == "tiny":
        config.update(steps=2000, seq_len=64)
        config.data.train = ["builtin"]
        config.tokenizer.vocab_size = 2048
        config.log.every = 20
        config.eval.every = 200
        config.checkpoint.every = 500
    elif size == "gpt1":
        config.update(steps=3_000_000, seq_len=512)  # 100 epochs of about a billion tokens.
        config.tokenizer.vocab_size = 40_478
        config.model.update(context=512, norm_position="post", residual_init="same", dropout=0.1)
        config.optim.update(warmup=2000, beta2=0.999, weight_decay=0.01, final_lr_ratio=0.0)
    elif size.startswith("gpt3"):
        config.seq_len = 2048
        tokens_per_step = config.batch_size * config.seq_len
        config.steps = round(GPT3_TRAINING_TOKENS / tokens_per_step)
        config.optim.warmup = round(GPT3_WARMUP_TOKENS / tokens_per_step)
        config.tokenizer.vocab_size = 50_257
        # Global and local attention alternate. The paper gives no width for the local window, so this is GPT-Neo's.
        config.model.update(context=2048, windows=[0, 256])
    else:  # GPT-2.
        config.update(steps=100_000, seq_len=1024)
        config.tokenizer.vocab_size = 50_257
        config.model.context = 1024
        config.optim.warmup = 2000
    return config


def _with_batch_ramp(config: ConfigDict) -> ConfigDict:
    """GPT-3's batch grows linearly with the tokens read, and then stays."""
    smallest_batch = config.batch_size // RAMP_LEVELS
    tokens_per_level = GPT3_RAMP_TOKENS[config.batch_size] / (RAMP_LEVELS - 1)
    stages = []
    step = 0
    for level in range(1, RAMP_LEVELS + 1):
        batch_size = level * smallest_batch
        stages.append({"from": step, "batch_size": batch_size})
        step += round(tokens_per_level / (batch_size * config.seq_len))
    config.data.stages = stages
    config.tokens = round(GPT3_TRAINING_TOKENS)
    config.optim.warmup = round(GPT3_WARMUP_TOKENS / (smallest_batch * config.seq_len))
    return config


def _tuned() -> ConfigDict:
    """GPT-2's block, with an initialisation and a schedule under which the best rate stays put."""
    config = defaults("causal")
    config.model.update(init_std=None, embedding_std=0.1, residual_init="zero")
    config.optim.update(lr=0.01, schedule="wsd", decay=0.5)
    return config
