"""Lists the files that a file name, folder or glob stands for, alike on a disk and in a bucket."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from bertgpt.data import corpus, readers
from bertgpt.data.tokenizers.tokenizer import RECORD
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require
from bertgpt.utils.storage import File

_LITTER = ("__MACOSX", "Thumbs.db", "desktop.ini")
_OUTPUT_MARKERS = {"run.json", corpus.BEGUN, RECORD}  # A folder with one of these is bertgpt's output, not text.


def files(name: str) -> list[File]:
    """The files in order of name, without hidden files and without runs, corpora and tokenizers."""
    path = storage.to_path(name)
    megatron_index = storage.to_path(f"{path}.idx")  # Megatron names a pair of files by what their names share.
    if path.name and storage.exists(megatron_index) and not storage.exists(path):
        path = megatron_index.with_suffix(".bin")
    nothing_there = f"{name}: no such file or folder, and no file matches it"
    if storage.is_remote(path):
        with storage.reaching(path):
            objects = _objects(path)
        require(objects, nothing_there)
        return objects

    root = _literal_part(path)
    if path.exists():
        matches = [path]
    else:
        pattern = Path(glob.escape(str(root)), path.relative_to(root))
        matches = sorted(map(Path, glob.glob(str(pattern), recursive=True)))
    require(matches, nothing_there)
    matches = [match for match in matches if not _is_inside_output(match, root)]
    with readers.reading(name):
        paths: list[Path] = []
        for match in matches:
            paths += _walk(match)
        return [storage.describe(file) for file in dict.fromkeys(paths)]


def _literal_part(path: Path) -> Path:
    """The longest start of a path that is not a glob. What exists under its literal name is never a glob."""
    while re.search(r"[*?[]", str(path)) and not path.exists():
        path = path.parent
    return path


def _is_inside_output(path: Path, root: Path) -> bool:
    """Whether a folder between `root` and `path` is a run, a corpus or a tokenizer."""
    for folder in path.parents:
        if root in folder.parents and any((folder / marker).exists() for marker in _OUTPUT_MARKERS):
            return True
    return False


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _LITTER


def _walk(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        require(path.is_file(), f"{path} is not a regular file")  # A pipe could not be read twice.
        yield path
        return
    with readers.reading(path):
        names = sorted(os.listdir(path))
    if markers := _OUTPUT_MARKERS.intersection(names):
        console.say_once(f"Not reading {path} as text: it has a {min(markers)}.")
        return
    for name in names:
        if not _is_hidden(name):
            yield from _walk(path / name)


def _objects(pattern: Path) -> list[File]:
    """The objects that match in a bucket, from one listing of everything below the pattern's literal part."""
    root = str(_literal_part(pattern))
    listed = storage.objects(storage.to_path(root))
    output_folders = tuple(f"{file.path.parent}/" for file in listed if file.path.name in _OUTPUT_MARKERS)
    pattern_parts = _parts_below(root, pattern)
    chosen = []
    for file in listed:
        parts = _parts_below(root, file.path)
        is_skipped = any(map(_is_hidden, parts)) or str(file.path).startswith(output_folders)
        if not is_skipped and _matches(parts, pattern_parts):
            chosen.append(file)
    return chosen


def _parts_below(root: str, path: Path) -> list[str]:
    return str(path).removeprefix(root).split("/")[1:]


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """Whether a path, or a folder that it is in, matches a glob. Both are split at their slashes."""
    if not pattern:
        return True
    if not parts:
        return False
    if pattern[0] == "**":
        return _matches(parts, pattern[1:]) or _matches(parts[1:], pattern)
    return fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])
