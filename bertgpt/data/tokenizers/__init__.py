"""Trains and loads tokenizers."""

import json
from pathlib import Path

from bertgpt.data.tokenizers import foreign, huggingface, sentencepiece
from bertgpt.data.tokenizers.tokenizer import FORMAT, RECORD, Tokenizer
from bertgpt.data.tokenizers.training import TRAINER, plain_bytes, train
from bertgpt.utils import records, storage
from bertgpt.utils.errors import require

__all__ = ["TRAINER", "Tokenizer", "exists", "find", "load", "plain_bytes", "train"]


def exists(directory: Path) -> bool:
    with storage.reaching(directory):
        return (directory / RECORD).is_file()


def find(name: str) -> Tokenizer | None:
    """A tokenizer's file or folder, or the one in a run, corpus or export. None for any other name."""
    if name.startswith("hf:"):
        return None
    path = storage.to_path(name)
    if folder := next(filter(exists, (path, path / "tokenizer")), None):
        return load(folder)
    return foreign.read(path) if path.is_file() else None


def load(directory: Path) -> Tokenizer:
    require(exists(directory), f"{directory} holds no tokenizer")
    record = records.read(directory / RECORD, FORMAT, {"files": [str], "fingerprint": str})
    known = (sentencepiece.FILE, huggingface.FILE, huggingface.ROLES, huggingface.MERGES)
    files = {name: storage.read(directory / name) or b"" for name in record["files"] if name in known}
    intact = files and storage.fingerprint(b"".join(files.values())) == record["fingerprint"]
    require(intact, f"the tokenizer in {directory} is damaged: {' or '.join(record['files'])} has changed")
    if sentencepiece.FILE in files:
        return sentencepiece.SentencePiece(files[sentencepiece.FILE])
    roles, merges = json.loads(files[huggingface.ROLES]), json.loads(files.get(huggingface.MERGES, "[]"))
    return huggingface.HuggingFace(files[huggingface.FILE].decode(), roles, merges)
