"""UL2: T5 v1.1's encoder-decoder, trained on a mixture of span corruptions and prefix language modelling.

    bertgpt train --config ul2 --workdir runs/ul2
    bertgpt generate runs/ul2 '[S]The default value is'

The first command trains `tiny` on the built-in text, in minutes on a laptop. Begin a prompt with `[S]` to have it
continued, or with `[R]` to have each `[MASK]` in it filled. The sizes and the optimizers are those of `t5`.
"""

from ml_collections import ConfigDict

import bertgpt
from bertgpt import dial
from bertgpt.config import pick, with_task
from bertgpt.tasks.pretraining.ul2 import MODES

T5_SIZES = {size: f"{size}-v1.1" for size in ("tiny", "small", "base", "large", "3b", "11b")}


def get_config(size: str = "tiny") -> ConfigDict:
    t5_size = size if dial.depth(size) else pick(T5_SIZES, size, dial.SIZES)
    config = with_task(bertgpt.get_config(f"t5:{t5_size}"), "ul2")
    config.model.update(gated=True, activation="silu")
    config.tokenizer.special = list(MODES)
    return config
