"""Writes a model out, for `transformers` or in our own format."""

import dataclasses
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from bertgpt.checkpoints.formats import FORMAT, PARAMS, RECORD, describe, find_model
from bertgpt.checkpoints.hf import exporting
from bertgpt.checkpoints.stored import Stored
from bertgpt.devices import sharding
from bertgpt.settings import MeshShape
from bertgpt.utils import records, storage


def export(name: str, out: str, format: str = "hf") -> None:
    """Writes the model `name` to `out`, which appears whole or not at all. Nothing that exists is replaced."""
    folder = storage.vacant(out)
    stored = find_model(name)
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
    record = {
        **describe(stored.arch, stored.heads, stored.framing),
        "generation": dataclasses.asdict(stored.generation),
        "step": step,
        "sha256": storage.digest(folder / PARAMS),
    }
    records.write(folder / RECORD, FORMAT, record)
    if stored.tokenizer:
        stored.tokenizer.save(folder / "tokenizer")
