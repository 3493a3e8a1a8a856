"""Write a model and its tokenizer, without optimizer state, for `transformers` or for bertgpt.

example:
  bertgpt export runs/gpt --out exported/gpt
"""

from argparse import ArgumentParser, Namespace

from bertgpt.cli import common


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=common.MODEL_HELP)
    parser.add_argument("--out", required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument(
        "--format",
        choices=("hf", "bertgpt"),
        default="hf",
        help="hf is for `transformers`; bertgpt can hold any model (default: hf)",
    )
    common.add_code(parser)
    common.add_json(parser)


def run(args: Namespace) -> None:
    from bertgpt.checkpoints import exports

    exports.export(args.model, args.out, args.format, common.code(args))
    common.emit(args, {"out": args.out, "format": args.format}, [f"Wrote {args.out}"])
