"""Opens what a MODEL or TOKENIZER argument names: a run, an export, or a Hugging Face checkpoint."""

import functools
import os
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from bertgpt import parts, tasks
from bertgpt.checkpoints import checkpoint, runs
from bertgpt.checkpoints.hf import importing, vocabulary
from bertgpt.checkpoints.hf.files import Files
from bertgpt.checkpoints.stored import Finetuning, Stored
from bertgpt.data import tokenizers
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference.decoding.options import Generation
from bertgpt.model import lora
from bertgpt.model.arch import Adapter, Filled, Head
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer
from bertgpt.utils import console, records, schema, storage, usercode
from bertgpt.utils.errors import UserError, naming, require
from bertgpt.utils.usercode import Code

FORMAT = 2  # Format 1 has no layers of a user's, no experts, and no task.
RECORD = "bertgpt-model.json"
PARAMS = "params.safetensors"
_EXPORT_SHAPE = runs.MODEL_SHAPE | {"generation": dict, "sha256": str, "step?": int, "task?": dict}


class Shape(NamedTuple):
    """All that rebuilds a model, apart from its parameters."""

    arch: Filled
    heads: tuple[Head, ...]
    template: TokenTemplate


def is_run(name: str) -> bool:
    """Whether `name` is neither an export nor a Hugging Face checkpoint. The run need not exist."""
    if name.startswith("hf:"):
        return False
    folder = storage.to_path(name)
    return not storage.exists(folder / RECORD) and not storage.exists(folder / "config.json")


def find_model(name: str | os.PathLike[str], code: Code = ()) -> Stored:
    """`code` has the file of any layer of a user's that the model needs."""
    name = os.fspath(name)
    if is_run(name):
        return _open_run(name, code)
    if name.startswith("hf:") or not (storage.to_path(name) / RECORD).is_file():
        return importing.open_checkpoint(name)
    return _open_export(storage.to_path(name), code)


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


def shape(record: dict[str, Any], code: Code = (), may_differ: bool = False) -> Shape:
    """Returns the model in a run's or an export's record. With `may_differ`, a file need not have its stored hash."""
    layout = runs.SHAPE if "config" in record else _EXPORT_SHAPE
    schema.refuse_unknown(record, ["format", *(field.removesuffix("?") for field in layout)])
    digests = record.get("code") or {}
    flat = schema.flatten(record["arch"], "model.")
    flat = parts.rename(flat, lambda role, name: parts.stand_in(name, code, digests.get(role), may_differ))
    schema.refuse_unknown(flat, schema.field_types(Filled, "model.") | parts.own_keys(flat))
    for head in record["heads"]:
        schema.refuse_unknown(head, schema.field_types(Head))
    schema.refuse_unknown(record["framing"], schema.field_types(TokenTemplate))

    with naming("the stored model's description is damaged"):
        arch = parts.with_layers(schema.build(Filled, flat, "model."), flat)
        heads = tuple(schema.build(Head, head) for head in record["heads"])
        require(arch.layers and arch.vocab_size and arch.context, "it lacks a size")
        template = schema.build(TokenTemplate, record["framing"])
    return Shape(arch, heads, template)


def describe(arch: Filled, heads: tuple[Head, ...], template: TokenTemplate) -> dict[str, Any]:
    """The inverse of `shape`."""
    arch_fields = schema.nest(parts.arch_keys(arch))["model"]
    return {"arch": arch_fields, "heads": [vars(head) for head in heads], "framing": vars(template)}


def generation(record: dict[str, Any]) -> Generation:
    """Returns the decoding options that a run's or an export's record holds."""
    return schema.build_stored(Generation, record.get("generation") or {})


def _finetuning(described: Any, model: Shape, code: Code, digest: str | None) -> Finetuning | None:
    """The task of a fine-tuned model. Without its file, a user's own gives way to the built-in one for its head."""
    built_in = tasks.taught(model.heads, model.template)
    if not built_in and model.template.pooling:
        built_in = "contrastive"
    if not (built_in and described):
        return None
    name = str(described.get("name"))
    if not usercode.file_of(name):
        return Finetuning.read(described)
    for path in code:
        if usercode.has_digest(path, digest):
            return Finetuning.read(described | {"name": usercode.in_file(name, path)})

    advice = "pass --code with that file, as it was, to predict with it"
    console.say_once(f"warning: this model's task was {Path(name).name}, and {built_in} stands in for it: {advice}")
    known = schema.field_types(tasks.LABELLED[built_in])
    return Finetuning.read({key: value for key, value in described.items() if key in known} | {"name": built_in})


def _open_run(name: str, code: Code) -> Stored:
    run, requested_step = runs.find(name)
    record = run.record()
    step = checkpoint.pick(run.checkpoints, requested_step)
    digests = runs.code_at(record, step)
    with naming(str(run.path)):
        model = shape(record | {"code": digests}, code)
        finetuning = _finetuning(record["config"].get("task"), model, code, digests.get("task"))
        options = generation(record)

    full_name = str(run.path)
    tree = "params"
    if runs.names_average(name):
        require(run.config().get("optim.ema"), f"{run.path} kept no average of its weights: optim.ema was not set")
        full_name += "@ema"
        tree = "ema"
    read = functools.partial(_read_run, run, model, tree, requested_step)
    tokenizer = tokenizers.load(run.tokenizer)
    return Stored(full_name, model.arch, model.heads, model.template, tokenizer, read, options, step, finetuning)


def _read_run(run: runs.Run, model: Shape, tree: str, step: int | None, like: Params) -> tuple[Params, int]:
    """Returns a run's parameters, with any adapter merged into its base, and the step that they are from."""
    with naming(str(run.path)):
        adapter = schema.build_stored(Adapter, run.config(), "adapter.")
    frozen = {}
    if adapter.freezes:
        abstract_parts = lora.abstract_parts(Transformer(model.arch, model.heads), adapter)
        (like, frozen_like), _ = sharding.place(like["embedding"].sharding.mesh, abstract_parts)
        frozen = checkpoint.restore(run.base, {"params": frozen_like}).trees["params"]
    restored = checkpoint.restore(run.checkpoints, {tree: like}, step)
    return lora.merge(adapter, restored.trees[tree], frozen), restored.step


def _open_export(folder: Path, code: Code) -> Stored:
    record = records.read(folder / RECORD, FORMAT, _EXPORT_SHAPE)
    tokenizer = tokenizers.load(folder / "tokenizer") if (folder / "tokenizer").exists() else None
    with naming(str(folder)):
        model = shape(record, code)
        finetuning = _finetuning(record.get("task"), model, code, (record.get("code") or {}).get("task"))
        options = generation(record)
    read = functools.partial(_read_export, folder / PARAMS, record)
    return Stored(str(folder), model.arch, model.heads, model.template, tokenizer, read, options, None, finetuning)


def _read_export(path: Path, record: dict[str, Any], like: Params) -> tuple[Params, int | None]:
    require(path.is_file(), f"{path} is missing or damaged")
    flat_like = flatten_dict(like, sep="/")
    flat_params = {}
    with storage.on_disk(path) as local_path:
        require(storage.digest(local_path) == record["sha256"], f"{path} is missing or damaged")
        with safetensors.safe_open(local_path, "numpy") as file, naming(str(path)):
            schema.refuse_unknown(file.keys(), flat_like)
            for name, abstract_leaf in flat_like.items():
                flat_params[name] = sharding.put(file.get_tensor(name), abstract_leaf)
    return unflatten_dict(flat_params, sep="/"), record.get("step")
