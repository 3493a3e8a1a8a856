"""Finds a split's files in a task's folder, by the names that the task's makers and the hub give them."""

import collections
import re
from pathlib import Path

from bertgpt.data import readers
from bertgpt.data.tables import structured
from bertgpt.utils import storage
from bertgpt.utils.errors import UserError, require

_TABLE_SUFFIXES = (".tsv", ".csv", ".jsonl", ".json", ".parquet")
# The names that a split's files have in GLUE's download, on the hub, and in CoLA's own release.
_GLUE_STEMS = {
    "train": [["train"], ["in_domain_train"]],
    "validation": [["dev"], ["validation"], ["in_domain_dev", "out_of_domain_dev"]],
    "validation_matched": [["dev_matched"], ["validation_matched"]],
    "validation_mismatched": [["dev_mismatched"], ["validation_mismatched"]],
}
_LAST_WORDS = {"validation": ("validation", "valid", "val", "dev"), "test": ("test",)}


def of_glue(folder: Path, split: str) -> str:
    """The split's files, joined by commas."""
    files_by_stem = _tables(folder)
    for stems in _GLUE_STEMS[split]:
        if all(stem in files_by_stem for stem in stems):
            return _joined(folder, stems[0], [path for stem in stems for path in files_by_stem[stem]])
    (usual,), *_ = _GLUE_STEMS[split]
    raise UserError(f"{folder} has no {usual}.tsv, nor that split in another table format")


def names_classes(files: str) -> bool:
    """Whether a split's labels are read as names, as in a copy of the hub's Parquet files."""
    first, _, _ = files.partition(",")
    if not first.endswith(".parquet"):
        return False
    with (
        readers.reading(first),
        readers.open_bytes(storage.to_path(first)) as stream,
        readers.parquet(stream, first) as file,
    ):
        return "label" in structured.parquet_class_names(file)


def by_last_word(folder: Path, split: str) -> str:
    """The files whose name ends in a word for the split, as `hellaswag_val.jsonl` and `ARC-Easy-Test.jsonl` do."""
    files_by_stem = _tables(folder)
    stems = [stem for stem in files_by_stem if re.split(r"[-_.]", stem.lower())[-1] in _LAST_WORDS[split]]
    require(
        stems,
        f"{folder} has no {split}.jsonl, nor that split in another table format: add it, or leave the task out",
    )
    require(len(stems) == 1, f"{folder} has several {split} sets, {' and '.join(stems)}: keep one")
    (stem,) = stems
    paths = files_by_stem[stem]
    if {path.suffix for path in paths} == {".csv", ".jsonl"}:  # ARC's download has both, and no choices in its CSV.
        paths = [path for path in paths if path.suffix == ".jsonl"]
    return _joined(folder, stem, paths)


def _tables(folder: Path) -> dict[str, list[Path]]:
    """The folder's tables by their stem, which the hub's shards of a split share."""
    files_by_stem = collections.defaultdict(list)
    for name in sorted(storage.names(folder)):
        if name.endswith(_TABLE_SUFFIXES):
            stem = re.sub(r"-\d+-of-\d+$", "", Path(name).stem)
            files_by_stem[stem].append(folder / name)
    return files_by_stem


def _joined(folder: Path, stem: str, paths: list[Path]) -> str:
    require(len({path.suffix for path in paths}) == 1, f"{folder} has {stem} in two formats: keep one")
    return ",".join(map(str, paths))
