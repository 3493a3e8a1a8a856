"""Arguments and output that several commands share."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from bertgpt import storage
from bertgpt.errors import require

if TYPE_CHECKING:
    from bertgpt.pretrained import Model
    from bertgpt.training.job import Job

MODEL_HELP = "a run directory (RUN@8000 chooses a checkpoint), an export, a Hugging Face folder, or hf:NAME"


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def add_config(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        required=required,
        help="a recipe (bert, roberta, gpt, t5, bart, modern_bert, modern_gpt) or FILE.py, with an optional :SIZE; "
        "or a run directory. Set any key with --config.KEY=VALUE",
    )
    parser.set_defaults(overrides={})
    add_json(parser)


def add_model_and_texts(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("texts", metavar="TEXT", nargs="*", default=[])
    parser.add_argument("--input", metavar="FILE", help="one text a line, or JSONL; - is stdin")
    parser.add_argument("--text", metavar="FIELD", help="the JSONL field of --input")
    parser.add_argument("--encoding", metavar="NAME", help="the encoding of --input (default: UTF-8)")
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    add_json(parser)


def job(args: Namespace) -> "Job":
    """The job that `--config` describes. A run directory, left as it is, stands for that very run."""
    from bertgpt import config, runs
    from bertgpt.training.job import Job

    resolved = config.resolve(config.override(config.to_flat(config.get_config(args.config)), args.overrides))
    path, _ = config.locate(args.config)
    return Job(resolved, runs.Run(path) if path.is_dir() and not args.overrides else None)


def model_and_texts(args: Namespace) -> tuple["Model", list[str]]:
    texts = [*args.texts, *(read_texts(args.input, args.text, args.encoding) if args.input else [])]
    require(texts, "there is no text: give TEXT, or --input FILE")
    from bertgpt.pretrained import load

    return load(args.model, precision=args.precision), texts


def read_texts(name: str, field: str | None, encoding: str | None) -> list[str]:
    """One text a line, or JSONL. Blank lines are skipped."""
    from bertgpt.data import readers

    with readers.reading(name), contextlib.ExitStack() as stack:
        stream = sys.stdin.buffer if name == "-" else stack.enter_context(readers.open_bytes(storage.to_path(name)))
        is_json, lines = readers.sniff(readers.lines(stream, name, encoding), name)
        if is_json:
            return list(readers.records(lines, name, field))
        return [line.removesuffix("\n") for _, line in lines if line.strip()]


def emit(args: Namespace, result: dict[str, Any], lines: Iterable[str]) -> None:
    """Prints `result` under --json, and `lines` otherwise."""
    from bertgpt.metrics import to_json

    print(to_json(result) if args.json else "\n".join(lines))
