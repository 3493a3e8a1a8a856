"""Writes a model out, for `transformers` or in our own format."""

import dataclasses
import os
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from bertgpt import parts
from bertgpt.checkpoints.formats import FORMAT, PARAMS, RECORD, describe, find_model
from bertgpt.checkpoints.hf import exporting
from bertgpt.checkpoints.stored import Stored
from bertgpt.devices import sharding
from bertgpt.settings import MeshShape
from bertgpt.utils import records, storage, usercode
from bertgpt.utils.errors import require


def export(name: str, out: str, format: str = "hf", code: usercode.Code = ()) -> None:
    """Writes the model `name` to `out`, which appears whole or not at all. Nothing that exists is replaced."""
    storage.vacant(out)
    save(find_model(name, code), out, format)


def save(stored: Stored, out: str | os.PathLike[str], format: str) -> None:
    require(format in ("hf", "bertgpt"), f"format must be hf or bertgpt, not {format!r}")
    folder = storage.vacant(os.fspath(out))
    if format == "hf":
        exporting.describe(stored)  # Refuses before anything is read or written.
    params, step = stored.params(sharding.make_mesh(MeshShape()))
    flat_params = {path: np.ascontiguousarray(leaf) for path, leaf in flatten_dict(params, sep="/").items()}

    with storage.drafting(folder, last="config.json" if format == "hf" else RECORD) as draft:
        if format == "hf":
            exporting.write(stored, flat_params, draft)
        else:
            _write_bertgpt_format(stored, flat_params, step, draft)
        for weights in draft.glob("*.safetensors"):  # The library makes them private, whatever the umask.
            weights.chmod(draft.stat().st_mode & 0o666)


def _write_bertgpt_format(stored: Stored, flat_params: dict[str, np.ndarray], step: int | None, folder: Path) -> None:
    safetensors.numpy.save_file(flat_params, folder / PARAMS)
    task = stored.finetuning.describe() if stored.finetuning else {}
    files = parts.files(parts.arch_keys(stored.arch) | {"task.name": task.get("name")})
    for role, part in stored.arch.own_parts.items():
        is_current = parts.find_layer(role, part.name) is part.module
        require(is_current, f"{part.name} has changed since this model was loaded: put the file back")
    for name, content in usercode.copies(files).items():
        storage.write_whole(folder / "code" / name, content)
    record = {
        **describe(stored.arch, stored.heads, stored.framing),
        "generation": dataclasses.asdict(stored.generation),
        "step": step,
        "task": task,
        "code": {role: usercode.digest(path) for role, path in files.items()},
        "sha256": storage.digest(folder / PARAMS),
    }
    records.write(folder / RECORD, FORMAT, record)
    if stored.tokenizer:
        stored.tokenizer.save(folder / "tokenizer")
