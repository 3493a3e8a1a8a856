"""The files of a Hugging Face checkpoint, in a folder or on the hub."""

import contextlib
import json
import os
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  It teaches NumPy the bfloat16 that safetensors asks for by name.
import numpy as np
import safetensors

from bertgpt.utils import console, storage
from bertgpt.utils.errors import Failed, UserError, one_line, require

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "chat_template.jinja"
PINS = "BERTGPT_HUB_PINS"  # A launch sets this variable to the commit of each `hf:` name, in JSON.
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
        self._on_hub = name.startswith("hf:")
        if self._on_hub:
            self.name = name
            self._folder = self._download(_SMALL_FILES)
        else:
            self._folder = storage.to_path(name)
            self.name = str(self._folder)
        self._local_copies = contextlib.ExitStack()  # Of files in a bucket. They are deleted with this object.

    def find(self, file: str) -> Path | None:
        """Returns a local path to the file, or None if the checkpoint has no such file."""
        path = self._folder / file
        if self._on_hub and file not in _SMALL_FILES and not path.is_file():
            # The folder is named for its commit, so all the files come from the same one.
            self._download([file], commit=self._folder.name)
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

        repository, revision = _locate(self.name)
        with _reaching_hub():
            folder = snapshot_download(repository, revision=commit or revision, allow_patterns=files)
        return Path(str(folder))


class Revision(NamedTuple):
    commit: str
    needs_token: bool


def look_up(name: str) -> Revision:
    """What `hf:NAME` or `hf:NAME@REVISION` means just now."""
    from huggingface_hub import HfApi

    repository, revision = _locate(name)
    with _reaching_hub():
        info = HfApi().model_info(repository, revision=revision)
    return Revision(str(info.sha), bool(info.gated or info.private))


def _locate(name: str) -> tuple[str, str | None]:
    """The repository, and the revision if the name or a launch's pins give one."""
    repository, _, revision = name.removeprefix("hf:").partition("@")
    pins = json.loads(os.environ.get(PINS, "{}"))
    return repository, pins.get(name) or revision or None


@contextlib.contextmanager
def _reaching_hub() -> Iterator[None]:
    try:
        with _quiet_hub():
            yield
    except Exception as error:  # The hub's own errors, and those of whichever HTTP library it uses.
        reason = one_line(error, limit=120)
        if _is_refusal(error):
            raise UserError(f"cannot download it: check the name, and `hf auth login` ({reason})") from None
        advice = "check your network and disk, and try again"
        raise Failed(f"cannot download it just now: {advice} ({reason})") from None


@contextlib.contextmanager
def _quiet_hub() -> Iterator[None]:
    """Hides the warning that the hub's library gives at each retry, and its progress bars except on a terminal."""
    from huggingface_hub.utils import disable_progress_bars, logging

    with contextlib.ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        logging.set_verbosity_error()
        if not console.is_live():
            undo.enter_context(disable_progress_bars())
        yield


def _is_refusal(error: Exception) -> bool:
    """Whether a download failed for a wrong name or missing credentials, so that trying again would not help."""
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError

    if isinstance(error, HFValidationError):
        return True
    for candidate in (error, error.__cause__):
        if isinstance(candidate, HfHubHTTPError):
            status = candidate.response.status_code
            return 400 <= status < 500 and status != HTTPStatus.TOO_MANY_REQUESTS
    return False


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
