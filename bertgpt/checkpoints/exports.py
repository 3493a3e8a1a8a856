"""Writes a model out, for `transformers` or in our own format."""

import dataclasses

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict

from bertgpt.checkpoints.formats import FORMAT, PARAMS, RECORD, describe, find_model
from bertgpt.checkpoints.hf import exporting
from bertgpt.devices import sharding
from bertgpt.settings import MeshShape
from bertgpt.utils import records, storage


def export(name: str, out: str, format: str = "hf") -> None:
    """`out` appears whole or not at all, and nothing that exists is replaced."""
    folder = storage.vacant(out)
    stored = find_model(name)
    if format == "hf":
        exporting.describe(stored)  # Refuses before anything is read or written.
    params, step = stored.params(sharding.make_mesh(MeshShape()))
    flat = {path: np.ascontiguousarray(leaf) for path, leaf in flatten_dict(params, sep="/").items()}

    with storage.drafting(folder, last="config.json" if format == "hf" else RECORD) as draft:
        if format == "hf":
            exporting.write(stored, flat, draft)
        else:
            safetensors.numpy.save_file(flat, draft / PARAMS)
            record = describe(stored.arch, stored.heads, stored.framing)
            record |= {"generation": dataclasses.asdict(stored.generation), "step": step}
            records.write(draft / RECORD, FORMAT, record | {"sha256": storage.digest(draft / PARAMS)})
            if stored.tokenizer:
                stored.tokenizer.save(draft / "tokenizer")
        for weights in draft.glob("*.safetensors"):  # The library makes them private, whatever the umask.
            weights.chmod(draft.stat().st_mode & 0o666)
