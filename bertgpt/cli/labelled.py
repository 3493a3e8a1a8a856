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

FILE_HELP = "CSV, TSV, JSONL, Parquet, CoNLL, SQuAD JSON or tfds:NAME:SPLIT; A,B for parallel files"


def add_columns(parser: ArgumentParser) -> None:
    parser.add_argument("--text", metavar="COL[,COL]", help="by name, or by number from 1 (default: the usual names)")
    parser.add_argument("--label", metavar="COL", help="likewise")
    common.add_opening(parser)
    add_predictions(parser)
    common.add_json(parser)


def add_predictions(parser: ArgumentParser) -> None:
    parser.add_argument("--predictions", metavar="FILE", help="write each example's result, as .jsonl, .csv or .tsv")


def files(names: str | None) -> tuple[str, ...]:
    return schema.convert("a file's name", names or "", tuple[str, ...])


def destination(args: Namespace, inputs: Iterable[str]) -> Path | None:
    """Checks `--predictions` before the work."""
    if not args.predictions:
        return None
    path = storage.to_path(args.predictions)
    sources = [storage.to_path(name) for name in inputs if not name.startswith("tfds:")]
    same = (
        path.resolve() in [source.resolve() for source in sources if not storage.is_remote(source)] or path in sources
    )
    require(
        not same and not path.is_dir(), f"--predictions {args.predictions} is an input or a folder: name a new file"
    )
    folder = next(folder for folder in path.parents if storage.is_remote(folder) or folder.exists())
    storage.make_directory(folder, "choose another file for --predictions")
    return path


def write(path: Path | None, rows: Sequence[dict[str, Any]]) -> None:
    from bertgpt.training.metrics import to_json

    if path and not console.muted:  # Process 0 writes.
        delimiter = {".csv": ",", ".tsv": "\t"}.get(path.suffix.lower())
        lines = (to_json(row).encode() + b"\n" for row in rows)
        storage.write_whole(path, sheets.delimited(rows, delimiter) if delimiter else b"".join(lines))
        console.say(f"Wrote {len(rows):,} rows to {path}.")


def emit(args: Namespace, scores: "Scores", facts: dict[str, Any], notes: Iterable[str] = ()) -> None:
    report = scores.report()
    lines = [
        f"{name:14}{value:9.4f}   ({'{:.4f} to {:.4f}'.format(*report['intervals'][name])})"
        for name, value in report["metrics"].items()
    ]
    common.emit(
        args, report | facts, [*lines, f"{report['examples']:,} examples, with 95% bootstrap intervals.", *notes]
    )
