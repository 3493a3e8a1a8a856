"""Trains and loads tokenizers."""

import json
from pathlib import Path

from bertgpt.data.tokenizers import foreign, huggingface, sentencepiece
from bertgpt.data.tokenizers.tokenizer import FORMAT, RECORD, Tokenizer
from bertgpt.data.tokenizers.training import TRAINER, plain_bytes, train
from bertgpt.utils import records, storage
from bertgpt.utils.errors import require

__all__ = ["TRAINER", "Tokenizer", "exists", "find", "load", "plain_bytes", "train"]

_KNOWN_FILES = (sentencepiece.FILE, huggingface.FILE, huggingface.ROLES, huggingface.MERGES)


def exists(directory: Path) -> bool:
    """Whether `Tokenizer.save` has finished writing to the folder."""
    with storage.reaching(directory):
        return (directory / RECORD).is_file()


def find(name: str) -> Tokenizer | None:
    """Loads a tokenizer's file or folder, or the tokenizer in a run, corpus or export. None for any other name."""
    if name.startswith("hf:"):
        return None
    path = storage.to_path(name)
    for folder in (path, path / "tokenizer"):
        if exists(folder):
            return load(folder)
    return foreign.read(path) if path.is_file() else None


def load(directory: Path) -> Tokenizer:
    """Loads what `Tokenizer.save` wrote, and checks its fingerprint."""
    require(exists(directory), f"{directory} holds no tokenizer")
    record = records.read(directory / RECORD, FORMAT, {"files": [str], "fingerprint": str})
    files = {name: storage.read(directory / name) or b"" for name in record["files"] if name in _KNOWN_FILES}
    fingerprint = storage.fingerprint(b"".join(files.values()))
    require(
        files and fingerprint == record["fingerprint"],
        f"the tokenizer in {directory} is damaged: {' or '.join(record['files'])} has changed",
    )
    if sentencepiece.FILE in files:
        return sentencepiece.SentencePiece(files[sentencepiece.FILE])
    roles = json.loads(files[huggingface.ROLES])
    merges = json.loads(files.get(huggingface.MERGES, "[]"))
    return huggingface.HuggingFace(files[huggingface.FILE].decode(), roles, merges)
