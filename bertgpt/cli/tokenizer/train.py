"""Train a tokenizer on a sample drawn evenly from the text.

example:
  bertgpt tokenizer train corpus/ --kind byte-bpe --vocab-size 8000 --out tokenizers/mine
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import storage
from bertgpt.utils.errors import require

_KINDS = ("unigram", "sp-bpe", "bpe", "byte-bpe", "wordpiece")
_MAX_MERGES = 2**22 - 1


def add_arguments(parser: ArgumentParser) -> None:
    common.add_sources(parser, held_out=0)
    parser.add_argument("--kind", choices=_KINDS, default="unigram", help="the algorithm (default: unigram)")
    parser.add_argument("--vocab-size", type=int, metavar="N", help="the vocabulary size, including special tokens")
    parser.add_argument("--merges", type=int, metavar="N", help="the number of merges, in place of --vocab-size")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--normalize", choices=("none", "nfc", "nfkc"), default="none", help="the Unicode normalization (default: none)"
    )
    parser.add_argument("--lowercase", action="store_true", help="lowercase the text")
    parser.add_argument(
        "--special", action="append", default=[], metavar="TOKEN", help="add a special token; may be repeated"
    )


def run(args: Namespace) -> None:
    require((args.vocab_size is None) != (args.merges is None), "give either --vocab-size or --merges")
    require(0 <= (args.merges or 0) <= _MAX_MERGES, f"--merges must be from 0 to {_MAX_MERGES:,}")
    from bertgpt.data import tokenizers
    from bertgpt.data.sources import training_text
    from bertgpt.data.tokenizers.tokenizer import RECORD
    from bertgpt.settings import TokenizerSettings

    vocab_size = 1 if args.vocab_size is None else args.vocab_size  # With --merges, the size is not used.
    settings = TokenizerSettings(args.kind, vocab_size, args.normalize, args.lowercase, tuple(args.special))
    sources = common.sources(args)
    out = storage.to_path(args.out)
    if not tokenizers.exists(out):
        out = storage.vacant(args.out)
    tokenizer = tokenizers.train(training_text(sources), settings, args.merges)
    if tokenizers.exists(out):  # An identical tokenizer is accepted, so that a script can be run again.
        is_identical = tokenizers.load(out).fingerprint == tokenizer.fingerprint
        require(is_identical, f"{args.out} already holds another tokenizer: name a new folder")
    else:
        with storage.drafting(out, last=RECORD) as draft:
            tokenizer.save(draft)
    result = {"vocab_size": tokenizer.vocab_size, "kind": tokenizer.kind, "lossless": tokenizer.lossless}
    fidelity = "lossless" if tokenizer.lossless else "lossy"
    common.emit(args, result, [f"{args.out}: {tokenizer.kind}, {tokenizer.vocab_size:,} pieces, {fidelity}"])
