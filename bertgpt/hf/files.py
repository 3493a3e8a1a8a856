"""The files of a checkpoint, in a folder or on the hub."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the bfloat16 that safetensors asks for by name.
import numpy as np
import safetensors

from bertgpt import storage
from bertgpt.errors import UserError, require

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


class Files:
    """A hub file is downloaded, into the hub's own cache, when it is first asked for."""

    def __init__(self, name: str) -> None:
        self.name = name if name.startswith("hf:") else str(storage.to_path(name))

    def find(self, file: str) -> Path | None:
        if not self.name.startswith("hf:"):
            return path if (path := Path(self.name, file)).is_file() else None
        import huggingface_hub
        from huggingface_hub import errors

        repository, _, revision = self.name.removeprefix("hf:").partition("@")
        try:
            return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision or None))
        except errors.LocalEntryNotFoundError as error:
            # Offline, an optional file that was never there cannot be told from one that was never fetched.
            if file != "config.json" and huggingface_hub.is_offline_mode():
                return None
            raise UserError(f"cannot download {file}: {_first_line(error)}") from None
        except errors.EntryNotFoundError:
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise UserError(f"the hub has no such model, or it needs `hf auth login`: {_first_line(error)}") from None

    def json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.find(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except (ValueError, RecursionError) as error:
            raise UserError(f"{file} is not JSON: {error}") from None
        require(isinstance(content, dict), f"{file} does not hold a JSON object")
        return content


def _first_line(error: Exception) -> str:
    return str(error).strip().splitlines()[0][:200]


class Tensors:
    """The tensors in one or several safetensors files, each read when asked for."""

    def __init__(self, files: Files) -> None:
        shards = [WEIGHTS] if files.find(WEIGHTS) else sorted(set(files.json(INDEX).get("weight_map", {}).values()))
        require(
            shards,
            f"there is no {WEIGHTS}. Pickled weights (pytorch_model.bin) are not supported, because loading them "
            "can run code: save the model again with `transformers`",
        )
        self._homes: dict[str, Any] = {}
        for shard in shards:
            path = files.find(shard) if Path(shard).name == shard else None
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
