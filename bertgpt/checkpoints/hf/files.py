"""The files of a checkpoint, in a folder or on the hub."""

import contextlib
import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the bfloat16 that safetensors asks for by name.
import numpy as np
import safetensors

from bertgpt.utils import console, storage
from bertgpt.utils.errors import Failed, UserError, require

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]
_SMALL += ["vocab.txt", "vocab.json", "merges.txt", INDEX]


class Files:
    """From the hub, the small files are downloaded at once and the weights only when they are asked for."""

    def __init__(self, name: str) -> None:
        self._on_hub = name.startswith("hf:")
        self.name = name if self._on_hub else str(storage.to_path(name))
        self._folder = self._download(_SMALL) if self._on_hub else storage.to_path(name)
        self._copies = contextlib.ExitStack()  # Of files in a bucket. They go when this object does.

    def _download(self, files: list[str], revision: str | None = None) -> Path:
        import huggingface_hub.utils
        from huggingface_hub import errors

        repository, _, asked = self.name.removeprefix("hf:").partition("@")
        huggingface_hub.utils.logging.set_verbosity_error()  # It warns at each retry, and then raises.
        if not console.is_live():
            huggingface_hub.utils.disable_progress_bars()
        try:
            found = huggingface_hub.snapshot_download(
                repository, revision=revision or asked or None, allow_patterns=files
            )
        except Exception as error:  # The hub's own, and those of whichever HTTP library it uses.
            answered = (each for each in (error, error.__cause__) if isinstance(each, errors.HfHubHTTPError))
            reason, status = " ".join(str(error).split())[:120], next((e.response.status_code for e in answered), 0)
            if isinstance(error, errors.HFValidationError) or (400 <= status < 500 and status != 429):
                raise UserError(f"cannot download it: check the name, and `hf auth login` ({reason})") from None
            raise Failed(
                f"cannot download it just now: check your network and disk, and try again ({reason})"
            ) from None
        return Path(str(found))

    def find(self, file: str) -> Path | None:
        if self._on_hub and file not in _SMALL and not (self._folder / file).is_file():
            self._download([file], self._folder.name)  # The folder is named for its commit, so all files are of one.
        path = self._folder / file
        return self._copies.enter_context(storage.on_disk(path)) if path.is_file() else None

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not JSON: {error}") from None
        require(isinstance(content, dict), f"{file} does not hold a JSON object")
        return content


class Tensors:
    """The tensors in one or several safetensors files, each read when asked for."""

    def __init__(self, files: Files) -> None:
        shards = (
            [WEIGHTS]
            if (single := files.find(WEIGHTS))
            else sorted(set(files.json(INDEX).get("weight_map", {}).values()))
        )
        require(
            shards,
            f"there is no {WEIGHTS}. Pickled weights (pytorch_model.bin) are not supported, because loading them "
            "can run code: save the model again with `transformers`",
        )
        self._homes: dict[str, Any] = {}
        for shard in shards:
            path = single or (files.find(shard) if Path(shard).name == shard and len(shard.encode()) < 256 else None)
            require(path, f"{INDEX} lists {shard}, which is missing")
            try:
                handle = safetensors.safe_open(str(path), "numpy")
            except safetensors.SafetensorError as error:
                raise UserError(f"{path} is damaged: {error}") from None
            self._homes |= dict.fromkeys(handle.keys(), handle)
        self.names = list(self._homes)

    def read(self, name: str) -> np.ndarray:
        dtype = self._homes[name].get_slice(name).get_dtype()
        require(dtype in ("F32", "F16", "BF16", "F64"), f"{name} is {dtype}: quantised weights are not supported")
        return self._homes[name].get_tensor(name)
