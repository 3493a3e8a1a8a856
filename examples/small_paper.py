"""How much compute does a short convolution in every second layer save?

bertgpt sweep examples/small_paper.py --config.data.train=corpus/ --workdir runs/paper
"""

import bertgpt

LAPTOP = {"tokenizer.vocab_size": 512, "seq_len": 64, "batch_size": 16, "optim.warmup": 10, "eval.tokens": 20_000}


def size(width: int, tokens: int) -> dict[str, int]:
    return {"model.width": width, "model.heads": width // 16, "model.mlp_width": 3 * width, "tokens": tokens}


def get_experiment() -> bertgpt.Experiment:
    convolution = {"model.attention.name": "short_convolution.py:ShortConvolution", "model.attention.layers": [1, 0]}
    return bertgpt.Experiment(
        base="modern_gpt:d2",  # A size of the dial has the transfer rules, which carry a tuned rate to other widths.
        config=LAPTOP,
        variants={"attention": {}, "convolution": convolution},
        ladder={"w16": size(16, 200_000), "w32": size(32, 300_000), "w48": size(48, 400_000)},
        tune={"optim.lr": None},
        equal="flops",
    )
