"""At equal FLOPs, which tokenizer and vocabulary size give the fewest bits per byte?

    bertgpt sweep tokenizer_choice --workdir runs/tokenizer_choice

Losses per token do not compare across tokenizers, so the metric is bits per byte of the same validation text.
"""

from bertgpt import Experiment
from bertgpt.config import get_config
from bertgpt.data.tokenizers.tokenizer import SPECIALS
from bertgpt.study.scales import scale

VOCAB_SIZES = {"tiny": 1024, "base": 32_768}


def get_experiment(size: str = "tiny") -> Experiment:
    setup = scale(size)
    usual_size = VOCAB_SIZES.get(size) or get_config(f"modern_gpt:{size}").tokenizer.vocab_size
    tokenizers = [
        ("unigram", usual_size),
        ("unigram", 4 * usual_size),
        ("sp-bpe", usual_size),
        ("byte-bpe", usual_size),
    ]
    variants = {}
    for kind, vocab_size in tokenizers:
        variants[f"{kind}, {vocab_size}"] = {"tokenizer.kind": kind, "tokenizer.vocab_size": vocab_size}
    # The 256 bytes and the special tokens leave no room for a merge.
    variants["plain bytes"] = {"tokenizer.kind": "byte-bpe", "tokenizer.vocab_size": 256 + len(SPECIALS)}

    # One validation, at the end, on all of the held-out text. So every variant is scored on the same bytes.
    validate_on_everything = {"eval.tokens": 10**8, "eval.every": 10**9}
    return Experiment(
        base=f"modern_gpt:{setup.decoder}",
        config=setup.config | validate_on_everything,
        variants=variants,
        equal="flops",
        metric="valid/bits_per_byte",
    )
