"""Arguments and output that several commands share."""

import contextlib
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from bertgpt.utils import console, schema, storage, usercode
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.data.sources import Source
    from bertgpt.data.tokenizers import Tokenizer
    from bertgpt.pretrained import Model
    from bertgpt.training.job import Job

MODEL_HELP = "a run directory (RUN@8000 chooses a checkpoint), an export, a Hugging Face folder, or hf:NAME"
TOKENIZER_HELP = "a tokenizer's folder, any model, or a .model, tokenizer.json or vocab.txt file"


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def add_config(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--config",
        required=required,
        help="a recipe (speedrun, modern_gpt, modern_bert, gpt, bert, roberta, t5, bart) or FILE.py, with an "
        "optional :SIZE such as :d12; "
        "or a run directory. Set any key with --config.KEY=VALUE",
    )
    parser.set_defaults(overrides={})
    add_code(parser)
    add_json(parser)


def add_code(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--code",
        action="append",
        default=[],
        metavar="FILE.py",
        help="the file of your own layer that a stored model or config needs; may be repeated",
    )


def code(args: Namespace) -> usercode.Code:
    return usercode.as_code(args.code)


def add_workdir(parser: ArgumentParser, required: bool = True) -> None:
    parser.add_argument(
        "--workdir", required=required, metavar="DIR", help="the folder for checkpoints, logs and results"
    )
    add_code_change(parser)
    add_processes(parser)


def add_processes(parser: ArgumentParser, detected_on: str = "Cloud TPU, GKE and Slurm") -> None:
    group = parser.add_argument_group("several processes", f"These are detected automatically on {detected_on}.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address that process 0 listens on")
    group.add_argument("--processes", type=int, metavar="N", help="the number of processes")
    group.add_argument("--process-id", type=int, metavar="I", help="this process's number, counting from 0")


def add_kernel_check(parser: ArgumentParser) -> None:
    parser.add_argument("--check", action="store_true", help="first compare the attention kernels, as `check` does")


def add_code_change(parser: ArgumentParser) -> None:
    parser.add_argument("--allow-code-change", action="store_true", help="resume even if your .py files have changed")


def add_reading(parser: ArgumentParser) -> None:
    parser.add_argument("--text", metavar="FIELD", help="the field or column that holds the text")
    add_file_options(parser)


def add_file_options(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", metavar="NAME", help="the encoding of the text files (default: UTF-8)")
    parser.add_argument(
        "--tfds-dir", metavar="DIR", help="the folder of TFDS data sets (default: ~/tensorflow_datasets)"
    )


def add_sources(parser: ArgumentParser, held_out: float) -> None:
    source_help = "files of text or tokens, a folder or a glob; hf:OWNER/NAME; tfds:NAME; a prepared corpus; or builtin"
    parser.add_argument("sources", metavar="SOURCE", nargs="+", help=source_help)
    parser.add_argument(
        "--held-out",
        type=float,
        default=held_out,
        metavar="SHARE",
        help=f"the share of documents to hold out for validation (default: {held_out})",
    )
    parser.add_argument("--max-tokens", metavar="N", help="read only the first N tokens of each source, as in 1e10")
    add_reading(parser)
    add_json(parser)


def add_model_and_texts(parser: ArgumentParser) -> None:
    add_model(parser)
    add_texts(parser)


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    parser.add_argument(
        "--precision",
        choices=("float32", "bfloat16"),
        default="float32",
        help="the type to compute in (default: float32)",
    )
    add_code(parser)
    add_processes(parser, detected_on="Cloud TPU and GKE")


def add_chat(parser: ArgumentParser) -> None:
    parser.add_argument("--chat", action="store_true", help="give each prompt as a user's message in the chat template")
    parser.add_argument("--system", metavar="TEXT", help="with --chat: the system message")


def hint_at_chat(args: Namespace, model: "Model") -> None:
    if model.framing.chat and not args.chat:
        console.say("This model has a chat template, which --chat applies.")


def add_texts(parser: ArgumentParser) -> None:
    parser.add_argument("texts", metavar="TEXT", nargs="*", default=[], help="one or more input texts")
    parser.add_argument(
        "--input", metavar="FILE", help="read texts from a file: one a line, JSONL or a table; - is stdin"
    )
    parser.add_argument("--text", metavar="FIELD", help="the field or column of --input that holds the text")
    parser.add_argument("--encoding", metavar="NAME", help="the encoding of --input (default: UTF-8)")
    add_json(parser)


def job(args: Namespace) -> "Job":
    """The job that `--config` describes. A run directory with no overrides means that existing run."""
    from bertgpt import config
    from bertgpt.checkpoints import runs
    from bertgpt.training.job import Job

    existing = None
    values = args.config  # From Python, it may be the config itself.
    if isinstance(args.config, str):
        values = config.get_config(args.config, code=args.code)
        path, _ = config.locate(args.config)
        if path.is_dir() and not args.overrides:
            existing = runs.Run(path)
    resolved = config.resolve(config.override(config.to_flat(values), args.overrides))
    return Job(resolved, existing, code=code(args))


def sources(args: Namespace, hub_commits: Mapping[str, str] | None = None) -> list["Source"]:
    from bertgpt.data import hub
    from bertgpt.data.sources import Source

    require(0 <= args.held_out <= 0.5, f"--held-out must be from 0 to 0.5, not {args.held_out}")
    max_tokens = schema.convert("--max-tokens", args.max_tokens, int | None)
    require(max_tokens is None or max_tokens > 0, f"--max-tokens must be at least 1, not {max_tokens}")
    names = [hub.pinned(name, hub_commits or {}) for name in args.sources]
    return [
        Source(name, args.text, args.encoding, args.held_out, args.tfds_dir, max_tokens=max_tokens).checked()
        for name in names
    ]


def tokenizer(name: str) -> "Tokenizer":
    """Loads a TOKENIZER argument. It imports JAX, which is slow, only if the name is a model's."""
    from bertgpt.data import tokenizers

    if standalone := tokenizers.find(name):
        return standalone
    from bertgpt.checkpoints import formats

    return formats.find_tokenizer(name)


def texts(args: Namespace) -> list[str]:
    """The TEXT arguments, then the texts of `--input`."""
    all_texts = list(args.texts)
    if args.input:
        all_texts += read_texts(args.input, args.text, args.encoding)
    require(all_texts, "there is no text: give TEXT, or --input FILE")
    return all_texts


def model(args: Namespace) -> "Model":
    """Loads MODEL across every process's devices. Slurm's tasks are not joined, since each may have its own work."""
    from bertgpt.devices import hosts, process
    from bertgpt.pretrained import load

    if not isinstance(args.model, str):  # From Python, it may be the model itself.
        return args.model
    process.prepare()
    hosts.join(args.coordinator, args.processes, args.process_id, slurm=False)
    requests = hosts.gather([args.model, args.precision])
    all_agree = all(request == requests[0] for request in requests)
    require(all_agree, "the hosts were given different models: run the same command on each")
    return load(args.model, precision=args.precision, code=args.code)


def model_and_texts(args: Namespace) -> tuple["Model", list[str]]:
    input_texts = texts(args)  # First, so that a bad file is refused before the model is loaded.
    return model(args), input_texts


def read_texts(name: str, field: str | None, encoding: str | None) -> list[str]:
    """Reads a table's column of texts, JSONL, or one text a line. In the last, blank lines are skipped."""
    from bertgpt.data import readers
    from bertgpt.data.tables import texts as table_texts
    from bertgpt.data.tables.reading import DATA_SET_PREFIXES

    if table_texts.is_delimited(name) or name.lower().endswith(".parquet") or name.startswith(DATA_SET_PREFIXES):
        return table_texts.read(name, field, encoding)
    with readers.reading(name), contextlib.ExitStack() as stack:
        stream = sys.stdin.buffer if name == "-" else stack.enter_context(readers.open_bytes(storage.to_path(name)))
        bounded_lines = readers.bounded(readers.lines(stream, name, encoding), name)
        is_json, lines = readers.sniff(bounded_lines, name)
        if is_json:
            return list(readers.records(lines, name, field))
        if field:
            console.warn(f"{name} is not JSONL, CSV, TSV or Parquet, so it has no field {field!r}: each line is a text")
        return [line.removesuffix("\n") for _, line in lines if line.strip()]


def as_flags(overrides: dict[str, Any]) -> str:
    return " ".join(f"--config.{key}={str(value).lower()}" for key, value in overrides.items())


def emit(args: Namespace, result: dict[str, Any], lines: Iterable[str]) -> None:
    """Prints `result` under --json, and `lines` otherwise. Only process 0 prints. A call from Python gets `result`."""
    from bertgpt.training.metrics import to_json

    args.result = result
    if not console.muted and not args.from_python:
        print(to_json(result) if args.json else "\n".join(lines))
