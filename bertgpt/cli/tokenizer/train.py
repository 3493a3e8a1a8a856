"""Train a tokenizer on an even sample of the text.

example:
  bertgpt tokenizer train corpus/ --kind byte-bpe --vocab-size 8000 --out tokenizers/mine
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common
from bertgpt.utils import storage
from bertgpt.utils.errors import require


def add_arguments(parser: ArgumentParser) -> None:
    common.add_sources(parser, held_out=0)
    kinds = ("unigram", "sp-bpe", "bpe", "byte-bpe", "wordpiece")
    parser.add_argument("--kind", choices=kinds, default="unigram", help="(default: unigram)")
    parser.add_argument("--vocab-size", type=int, metavar="N", help="special tokens included")
    parser.add_argument("--merges", type=int, metavar="N", help="instead of --vocab-size")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--normalize", choices=("none", "nfc", "nfkc"), default="none", help="(default: none)")
    parser.add_argument("--lowercase", action="store_true")
    parser.add_argument("--special", action="append", default=[], metavar="TOKEN", help="one more special token")


def run(args: Namespace) -> None:
    require((args.vocab_size is None) != (args.merges is None), "give either --vocab-size or --merges")
    require(0 <= (args.merges or 0) < 2**22, f"--merges must be from 0 to {2**22 - 1:,}")
    from bertgpt.data import tokenizers
    from bertgpt.data.sources import training_text
    from bertgpt.data.tokenizers.tokenizer import RECORD
    from bertgpt.settings import TokenizerSettings

    size = 1 if args.vocab_size is None else args.vocab_size
    settings = TokenizerSettings(args.kind, size, args.normalize, args.lowercase, tuple(args.special))
    sources, out = common.sources(args), storage.to_path(args.out)
    if not tokenizers.exists(out):
        out = storage.vacant(args.out)
    tokenizer = tokenizers.train(training_text(sources), settings, args.merges)
    if tokenizers.exists(out):  # So that a script can be run again.
        same = tokenizers.load(out).fingerprint == tokenizer.fingerprint
        require(same, f"{args.out} already holds another tokenizer: name a new folder")
    else:
        with storage.drafting(out, last=RECORD) as draft:
            tokenizer.save(draft)
    result = {"vocab_size": tokenizer.vocab_size, "kind": tokenizer.kind, "lossless": tokenizer.lossless}
    losing = "lossless" if tokenizer.lossless else "lossy"
    common.emit(args, result, [f"{args.out}: {tokenizer.kind}, {tokenizer.vocab_size:,} pieces, {losing}"])
