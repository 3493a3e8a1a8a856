"""Continue texts with a decoder.

It is greedy unless --temperature, --top-k or --top-p is given.

example:
  bertgpt generate runs/gpt "Once upon a time" --temperature 0.8 --top-p 0.95
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common


def add_arguments(parser: ArgumentParser) -> None:
    common.add_model_and_texts(parser)
    parser.add_argument("--max-new-tokens", type=int, default=64, metavar="N", help="(default: 64)")
    parser.add_argument("--temperature", type=float, metavar="T", help="0 is greedy")
    parser.add_argument("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="sample from the fewest whose probability reaches P")
    parser.add_argument("--seed", type=int, default=0, metavar="S", help="(default: 0)")


def run(args: Namespace) -> None:
    model, texts = common.model_and_texts(args)
    options = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "seed")}
    results = model.generate(texts, args.max_new_tokens, **options)
    whole = [text + result["text"] for text, result in zip(texts, results, strict=True)]
    common.emit(args, {"results": results}, ["\n\n".join(whole)])
