"""Resolves MODEL and TOKENIZER."""

import functools
import os
from pathlib import Path
from typing import Any

import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from bertgpt.checkpoints import checkpoint, runs
from bertgpt.checkpoints.hf import importing, vocabulary
from bertgpt.checkpoints.hf.files import Files
from bertgpt.checkpoints.stored import Stored
from bertgpt.data import tokenizers
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference.decoding.options import Generation
from bertgpt.model import lora
from bertgpt.model.arch import Adapter, Filled, Head
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.utils import records, schema, storage
from bertgpt.utils.errors import UserError, naming, require

FORMAT = 1
RECORD, PARAMS = "bertgpt-model.json", "params.safetensors"


def is_run(name: str) -> bool:
    return not (
        name.startswith("hf:") or any(storage.exists(storage.to_path(name) / file) for file in (RECORD, "config.json"))
    )


def find_model(name: str | os.PathLike[str]) -> Stored:
    name = os.fspath(name)
    if is_run(name):
        run, step = runs.find(name)
        record, chosen = run.record(), checkpoint.pick(run.checkpoints, step)
        tokenizer, restore = tokenizers.load(run.tokenizer), functools.partial(_restore, run, step)
        return Stored(str(run.path), *shape(record), tokenizer, restore, generation(record), chosen)
    if name.startswith("hf:") or not (storage.to_path(name) / RECORD).is_file():
        return importing.open_checkpoint(name)
    return _open_export(storage.to_path(name))


def _restore(run: runs.Run, step: int | None, like: Params) -> tuple[Params, int]:
    """An adapter is merged into its base."""
    adapter, frozen = schema.build(Adapter, run.config(), "adapter."), {}
    if adapter.freezes:
        boxed = lora.abstract_parts(Transformer(*shape(run.record())[:2]), adapter)
        like, base = sharding.place(like["embedding"].sharding.mesh, boxed)[0]
        frozen = checkpoint.restore(run.base, {"params": base}).trees["params"]
    restored = checkpoint.restore(run.checkpoints, {"params": like}, step)
    return lora.merge(adapter, restored.trees["params"], frozen), restored.step


def find_tokenizer(name: str) -> tokenizers.Tokenizer:
    """Any TOKENIZER. It reads no weights."""
    if own := tokenizers.find(name):
        return own
    if not name.startswith("hf:") and not storage.to_path(name).is_dir():
        return tokenizers.load(runs.find(name)[0].tokenizer)
    with importing.interpreting(name):
        found = vocabulary.read(Files(name))
    if found is None:
        raise UserError(f"{name} has no tokenizer.json, vocab.txt or vocab.json, and is not a run")
    return found


def shape(record: dict[str, Any]) -> tuple[Filled, tuple[Head, ...], TokenTemplate]:
    """From a run's or an export's record: all that rebuilds the model, without the config or the task's code."""
    with naming("the stored model's description is damaged"):
        arch, heads = schema.build(Filled, record["arch"]), tuple(schema.build(Head, head) for head in record["heads"])
        require(arch.layers and arch.vocab_size and arch.context, "it lacks a size")
        return arch, heads, schema.build(TokenTemplate, record["framing"])


def generation(record: dict[str, Any]) -> Generation:
    return schema.build(Generation, record.get("generation") or {})


def describe(arch: Filled, heads: tuple[Head, ...], framing: TokenTemplate) -> dict[str, Any]:
    """The inverse of `shape`."""
    return {"arch": vars(arch), "heads": [vars(head) for head in heads], "framing": vars(framing)}


def _open_export(folder: Path) -> Stored:
    record = records.read(folder / RECORD, FORMAT, runs.MODEL | {"generation": dict, "sha256": str, "step?": int})

    def read(like: Params) -> tuple[Params, int | None]:
        path, shapes = folder / PARAMS, flatten_dict(like, sep="/")
        require(path.is_file(), f"{path} is missing or damaged")
        with storage.on_disk(path) as local:
            require(storage.digest(local) == record["sha256"], f"{path} is missing or damaged")
            with safetensors.safe_open(local, "numpy") as file:
                flat = {name: sharding.put(file.get_tensor(name), leaf) for name, leaf in shapes.items()}
        return unflatten_dict(flat, sep="/"), record.get("step")

    tokenizer = tokenizers.load(folder / "tokenizer") if (folder / "tokenizer").exists() else None
    return Stored(str(folder), *shape(record), tokenizer, read, generation(record))
