"""Arguments and output that `finetune`, `eval` and `predict` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bertgpt.cli import common
from bertgpt.utils import console, schema, sheets, storage
from bertgpt.utils.errors import require

if TYPE_CHECKING:
    from bertgpt.utils.scores import Scores

FILE_HELP = (
    "CSV, TSV, JSONL, Parquet, CoNLL, SQuAD JSON, hf:OWNER/NAME:SPLIT or tfds:NAME:SPLIT; A,B for parallel files"
)
_DELIMITERS = {".csv": ",", ".tsv": "\t"}


def add_columns(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--text",
        metavar="COL[,COL]",
        help="the text column or pair of columns, by name or by number from 1 (default: detected)",
    )
    parser.add_argument("--label", metavar="COL", help="the label column, by name or by number (default: detected)")
    parser.add_argument(
        "--no-label", metavar="A,B", help="the labels that mean that a row has none (default: such as NA, NaN and -1)"
    )
    common.add_file_options(parser)
    add_predictions(parser)
    common.add_json(parser)


def add_predictions(parser: ArgumentParser) -> None:
    parser.add_argument("--predictions", metavar="FILE", help="write each example's result, as .jsonl, .csv or .tsv")


def files(names: str | None) -> tuple[str, ...]:
    """The file names in a comma-separated argument."""
    return schema.convert("a file's name", names or "", tuple[str, ...])


def predictions_path(args: Namespace, inputs: Iterable[str]) -> Path | None:
    """The path that `--predictions` names, checked now so that a bad one does not waste the work."""
    from bertgpt.data.tables.reading import DATA_SET_PREFIXES

    if not args.predictions:
        return None
    path = storage.to_path(args.predictions)
    input_paths = [storage.to_path(name) for name in inputs if not name.startswith(DATA_SET_PREFIXES)]
    local_inputs = [input_path.resolve() for input_path in input_paths if not storage.is_remote(input_path)]
    is_input = path.resolve() in local_inputs or path in input_paths
    require(
        not is_input and not path.is_dir(), f"--predictions {args.predictions} is an input or a folder: name a new file"
    )
    nearest_folder = next(folder for folder in path.parents if storage.is_remote(folder) or folder.exists())
    storage.make_directory(nearest_folder, "choose another file for --predictions")
    return path


def write_predictions(path: Path | None, rows: Sequence[dict[str, Any]]) -> None:
    from bertgpt.training.metrics import to_json

    if not path or console.muted:  # Only process 0 writes.
        return
    if delimiter := _DELIMITERS.get(path.suffix.lower()):
        content = sheets.delimited(rows, delimiter)
    else:
        content = b"".join(to_json(row).encode() + b"\n" for row in rows)
    storage.write_whole(path, content)
    console.say(f"Wrote {len(rows):,} rows to {path}.")


def emit_scores(args: Namespace, scores: "Scores", extra_fields: dict[str, Any], notes: Iterable[str] = ()) -> None:
    """Prints each metric with its confidence interval. `extra_fields` are for --json, and `notes` for text."""
    report = scores.report()
    name_width = max(14, *map(len, report["metrics"]))
    lines = []
    for name, value in report["metrics"].items():
        low, high = report["intervals"][name]
        lines.append(f"{name:{name_width}}{value:9.4f}   ({low:.4f} to {high:.4f})")
    lines.append(f"{report['examples']:,} examples, with 95% bootstrap intervals.")
    common.emit(args, report | extra_fields, [*lines, *notes])
