"""Arguments and output that several commands share."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from bertgpt.utils import console, storage
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.data.sources import Source
    from bertgpt.data.tokenizers import Tokenizer
    from bertgpt.pretrained import Model
    from bertgpt.training.job import Job

MODEL_HELP = "a run directory (RUN@8000 chooses a checkpoint), an export, a Hugging Face folder, or hf:NAME"
TOKENIZER_HELP = "a tokenizer's folder, any model, or a .model, tokenizer.json or vocab.txt file"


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


def add_workdir(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument("--workdir", required=required, metavar="DIR", help="where the results go")
    add_code_change(parser)
    add_processes(parser)


def add_processes(parser: ArgumentParser, found_on: str = "Cloud TPU, GKE and Slurm") -> None:
    others = parser.add_argument_group("several processes", f"On {found_on} they need none of these.")
    others.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    others.add_argument("--processes", type=int, metavar="N")
    others.add_argument("--process-id", type=int, metavar="I", help="from 0")


def add_code_change(parser: ArgumentParser) -> None:
    parser.add_argument("--allow-code-change", action="store_true", help="resume although your .py files changed")


def add_reading(parser: ArgumentParser) -> None:
    parser.add_argument("--text", metavar="FIELD", help="the field or column that holds the text")
    add_opening(parser)


def add_opening(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="of the text files (default: UTF-8)")
    parser.add_argument("--tfds-dir", metavar="DIR", help="where TFDS sets are (default: ~/tensorflow_datasets)")


def add_sources(parser: ArgumentParser, held_out: float) -> None:
    described = "a file, folder or glob of text, JSONL or Parquet; tfds:NAME; a prepared corpus; or builtin"
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=described)
    parser.add_argument(
        "--held-out", type=float, default=held_out, metavar="SHARE", help=f"kept for validation (default: {held_out})"
    )
    add_reading(parser)
    add_json(parser)


def add_model_and_texts(parser: ArgumentParser) -> None:
    add_model(parser)
    add_texts(parser)


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), default="float32")
    add_processes(parser, found_on="Cloud TPU and GKE")


def add_texts(parser: ArgumentParser) -> None:
    parser.add_argument("texts", metavar="TEXT", nargs="*", default=[])
    parser.add_argument("--input", metavar="FILE", help="one text a line, or JSONL; - is stdin")
    parser.add_argument("--text", metavar="FIELD", help="the JSONL field of --input")
    parser.add_argument("--encoding", metavar="NAME", help="the encoding of --input (default: UTF-8)")
    add_json(parser)


def job(args: Namespace) -> "Job":
    """The job that `--config` describes. A run directory, left as it is, stands for that very run."""
    from bertgpt import config
    from bertgpt.checkpoints import runs
    from bertgpt.training.job import Job

    resolved = config.resolve(config.override(config.to_flat(config.get_config(args.config)), args.overrides))
    path, _ = config.locate(args.config)
    return Job(resolved, runs.Run(path) if path.is_dir() and not args.overrides else None)


def sources(args: Namespace) -> list["Source"]:
    from bertgpt.data.sources import Source

    require(0 <= args.held_out <= 0.5, f"--held-out must be from 0 to 0.5, not {args.held_out}")
    return [Source(name, args.text, args.encoding, args.held_out, args.tfds_dir).checked() for name in args.sources]


def tokenizer(name: str) -> "Tokenizer":
    """Any TOKENIZER. Only a model's needs JAX, which is slow to import."""
    from bertgpt.data import tokenizers

    if found := tokenizers.find(name):
        return found
    from bertgpt.checkpoints import formats

    return formats.find_tokenizer(name)


def texts(args: Namespace) -> list[str]:
    found = [*args.texts, *(read_texts(args.input, args.text, args.encoding) if args.input else [])]
    require(found, "there is no text: give TEXT, or --input FILE")
    return found


def model(args: Namespace) -> "Model":
    """The MODEL, over the devices of every process. Slurm's tasks stay apart, since each may have its own work."""
    from bertgpt.devices import hosts, process
    from bertgpt.pretrained import load

    process.prepare()
    hosts.join(args.coordinator, args.processes, args.process_id, slurm=False)
    models = hosts.gather([args.model, args.precision])
    require(
        models.count(models[0]) == len(models), "the hosts were given different models: run the same command on each"
    )
    return load(args.model, precision=args.precision)


def model_and_texts(args: Namespace) -> tuple["Model", list[str]]:
    found = texts(args)
    return model(args), found


def read_texts(name: str, field: str | None, encoding: str | None) -> list[str]:
    """One text a line, or JSONL. Blank lines are skipped."""
    from bertgpt.data import readers

    with readers.reading(name), contextlib.ExitStack() as stack:
        stream = sys.stdin.buffer if name == "-" else stack.enter_context(readers.open_bytes(storage.to_path(name)))
        is_json, lines = readers.sniff(readers.bounded(readers.lines(stream, name, encoding), name), name)
        if is_json:
            return list(readers.records(lines, name, field))
        return [line.removesuffix("\n") for _, line in lines if line.strip()]


def as_flags(overrides: dict[str, Any]) -> str:
    return " ".join(f"--config.{key}={str(value).lower()}" for key, value in overrides.items())


def emit(args: Namespace, result: dict[str, Any], lines: Iterable[str]) -> None:
    """Prints `result` under --json, and `lines` otherwise. Only process 0 prints."""
    from bertgpt.training.metrics import to_json

    if not console.muted:
        print(to_json(result) if args.json else "\n".join(lines))
