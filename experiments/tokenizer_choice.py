"""At equal FLOPs, which tokenizer and vocabulary size give the fewest bits per byte?

bertgpt sweep tokenizer_choice --workdir runs/tokenizer_choice
"""

from bertgpt import Experiment
from bertgpt.data.tokenizers.tokenizer import SPECIALS
from bertgpt.study.scales import scale


def get_experiment(size: str = "tiny") -> Experiment:
    at = scale(size)
    usual = {"tiny": 1024, "base": 32_768}[size]
    choices = [("unigram", usual), ("unigram", 4 * usual), ("sp-bpe", usual), ("byte-bpe", usual)]
    variants = {
        f"{kind}, {pieces}": {"tokenizer.kind": kind, "tokenizer.vocab_size": pieces} for kind, pieces in choices
    }
    # The 256 bytes and the special tokens leave no room for a merge.
    variants["plain bytes"] = {"tokenizer.kind": "byte-bpe", "tokenizer.vocab_size": 256 + len(SPECIALS)}
    return Experiment(
        base=f"modern_gpt:{at.decoder}",
        config=at.config
        | {"eval.tokens": 10**8, "eval.every": 10**9},  # All of the validation text, so the same bytes.
        variants=variants,
        equal="flops",
        metric="valid/bits_per_byte",
    )
