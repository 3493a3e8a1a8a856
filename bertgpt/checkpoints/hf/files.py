"""The files of a Hugging Face checkpoint, in a folder or on the hub."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the bfloat16 that safetensors asks for by name.
import numpy as np
import safetensors

from bertgpt.utils import hub, storage
from bertgpt.utils.errors import UserError, require

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "chat_template.jinja"
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "adapter_config.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    CHAT_TEMPLATE,
    INDEX,
]
_FILE_NAME_BYTES = 255


class Files:
    """A checkpoint's files. From the hub, the small ones are downloaded at once, and the weights when asked for."""

    def __init__(self, name: str) -> None:
        self._on_hub = name.startswith(hub.PREFIX)
        if self._on_hub:
            self.name = name
            self._folder = self._download(_SMALL_FILES)
        else:
            self._folder = storage.to_path(name)
            self.name = str(self._folder)
        self._local_copies = contextlib.ExitStack()  # Of files in a bucket. They are deleted with this object.

    @property
    def commit(self) -> str:
        """Of a checkpoint on the hub, whose cache names each folder for its commit. Offline, it is the one cached."""
        return self._folder.name

    def find(self, file: str) -> Path | None:
        """Returns a local path to the file, or None if the checkpoint has no such file."""
        path = self._folder / file
        if self._on_hub and file not in _SMALL_FILES and not path.is_file():
            self._download([file], self.commit)  # So that all the files come from the same one.
        if not path.is_file():
            return None
        return self._local_copies.enter_context(storage.on_disk(path))

    def json(self, file: str, kind: type = dict) -> Any:
        """Returns the content of a JSON file, which is empty if there is no such file."""
        path = self.find(file)
        if path is None:
            return kind()
        try:
            content = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not JSON: {error}") from None
        require(isinstance(content, kind), f"{file} does not hold a JSON {'object' if kind is dict else 'array'}")
        return content

    def _download(self, files: list[str], commit: str | None = None) -> Path:
        """Downloads those of the files that exist into the hub's cache, and returns their folder."""
        from huggingface_hub import snapshot_download

        repository, revision = hub.split_revision(self.name, hub.MODEL_PINS)
        folder = hub.ask(lambda: snapshot_download(repository, revision=commit or revision, allow_patterns=files))
        return Path(str(folder))


def look_up(name: str) -> hub.Revision:
    """What `hf:NAME` or `hf:NAME@REVISION` means just now."""
    from huggingface_hub import HfApi

    repository, revision = hub.split_revision(name, hub.MODEL_PINS)
    info = hub.ask(lambda: HfApi().model_info(repository, revision=revision))
    return hub.Revision(str(info.sha), bool(info.gated or info.private))


class Tensors:
    """The tensors in one or several safetensors files, each read when asked for."""

    def __init__(self, files: Files) -> None:
        self._file_of: dict[str, Any] = {}
        for path in _weight_files(files):
            try:
                file = safetensors.safe_open(str(path), "numpy")
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged: {error}") from None
            self._file_of |= dict.fromkeys(file.keys(), file)
        self.names = list(self._file_of)

    def read(self, name: str) -> np.ndarray:
        file = self._file_of[name]
        dtype = file.get_slice(name).get_dtype()
        require(dtype in ("F32", "F16", "BF16", "F64"), f"{name} is {dtype}: quantised weights are not supported")
        return file.get_tensor(name)


def _weight_files(files: Files) -> Iterator[Path]:
    """Yields the one file of weights, or each shard that the index lists."""
    if path := files.find(WEIGHTS):
        yield path
        return
    shards = sorted(set(files.json(INDEX).get("weight_map", {}).values()))
    require(
        shards,
        f"there is no {WEIGHTS}. Pickled weights (pytorch_model.bin) are not supported, because loading them "
        "can run code: save the model again with `transformers`",
    )
    for shard in shards:
        is_file_name = Path(shard).name == shard and len(shard.encode()) <= _FILE_NAME_BYTES
        path = files.find(shard) if is_file_name else None
        if path is None:
            raise UserError(f"{INDEX} lists {shard}, which is missing")
        yield path
