"""Opens what a MODEL or TOKENIZER argument names: a run, an export, or a Hugging Face checkpoint."""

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
RECORD = "bertgpt-model.json"
PARAMS = "params.safetensors"
_EXPORT_SHAPE = runs.MODEL_SHAPE | {"generation": dict, "sha256": str, "step?": int}


def is_run(name: str) -> bool:
    """Whether `name` is neither an export nor a Hugging Face checkpoint. The run need not exist."""
    if name.startswith("hf:"):
        return False
    folder = storage.to_path(name)
    return not storage.exists(folder / RECORD) and not storage.exists(folder / "config.json")


def find_model(name: str | os.PathLike[str]) -> Stored:
    name = os.fspath(name)
    if is_run(name):
        return _open_run(name)
    if name.startswith("hf:") or not (storage.to_path(name) / RECORD).is_file():
        return importing.open_checkpoint(name)
    return _open_export(storage.to_path(name))


def find_tokenizer(name: str) -> tokenizers.Tokenizer:
    """Returns the tokenizer that a TOKENIZER argument names, without reading any weights."""
    if tokenizer := tokenizers.find(name):
        return tokenizer
    if not name.startswith("hf:") and not storage.to_path(name).is_dir():  # As in RUN@STEP.
        run, _ = runs.find(name)
        return tokenizers.load(run.tokenizer)
    with importing.interpreting(name):
        tokenizer = vocabulary.read(Files(name))
    if tokenizer is None:
        raise UserError(f"{name} has no tokenizer.json, vocab.txt or vocab.json, and is not a run")
    return tokenizer


def shape(record: dict[str, Any]) -> tuple[Filled, tuple[Head, ...], TokenTemplate]:
    """Returns all that rebuilds a model from a run's or an export's record, without the config or the task's code."""
    with naming("the stored model's description is damaged"):
        arch = schema.build(Filled, record["arch"])
        heads = tuple(schema.build(Head, head) for head in record["heads"])
        require(arch.layers and arch.vocab_size and arch.context, "it lacks a size")
        template = schema.build(TokenTemplate, record["framing"])
    return arch, heads, template


def describe(arch: Filled, heads: tuple[Head, ...], template: TokenTemplate) -> dict[str, Any]:
    """The inverse of `shape`."""
    return {"arch": vars(arch), "heads": [vars(head) for head in heads], "framing": vars(template)}


def generation(record: dict[str, Any]) -> Generation:
    """Returns the decoding options that a run's or an export's record holds."""
    return schema.build(Generation, record.get("generation") or {})


def _open_run(name: str) -> Stored:
    run, requested_step = runs.find(name)
    record = run.record()
    step = checkpoint.pick(run.checkpoints, requested_step)
    tokenizer = tokenizers.load(run.tokenizer)
    arch, heads, template = shape(record)
    read = functools.partial(_read_run, run, requested_step)
    return Stored(str(run.path), arch, heads, template, tokenizer, read, generation(record), step)


def _read_run(run: runs.Run, step: int | None, like: Params) -> tuple[Params, int]:
    """Returns a run's parameters, with any adapter merged into its base, and the step that they are from."""
    adapter = schema.build(Adapter, run.config(), "adapter.")
    frozen = {}
    if adapter.freezes:
        arch, heads, _ = shape(run.record())
        abstract_parts = lora.abstract_parts(Transformer(arch, heads), adapter)
        (like, frozen_like), _ = sharding.place(like["embedding"].sharding.mesh, abstract_parts)
        frozen = checkpoint.restore(run.base, {"params": frozen_like}).trees["params"]
    restored = checkpoint.restore(run.checkpoints, {"params": like}, step)
    return lora.merge(adapter, restored.trees["params"], frozen), restored.step


def _open_export(folder: Path) -> Stored:
    record = records.read(folder / RECORD, FORMAT, _EXPORT_SHAPE)
    tokenizer = tokenizers.load(folder / "tokenizer") if (folder / "tokenizer").exists() else None
    arch, heads, template = shape(record)
    read = functools.partial(_read_export, folder / PARAMS, record)
    return Stored(str(folder), arch, heads, template, tokenizer, read, generation(record))


def _read_export(path: Path, record: dict[str, Any], like: Params) -> tuple[Params, int | None]:
    require(path.is_file(), f"{path} is missing or damaged")
    flat_params = {}
    with storage.on_disk(path) as local_path:
        require(storage.digest(local_path) == record["sha256"], f"{path} is missing or damaged")
        with safetensors.safe_open(local_path, "numpy") as file:
            for name, abstract_leaf in flatten_dict(like, sep="/").items():
                flat_params[name] = sharding.put(file.get_tensor(name), abstract_leaf)
    return unflatten_dict(flat_params, sep="/"), record.get("step")
