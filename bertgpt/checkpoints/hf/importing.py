"""Opens a Hugging Face (HF) checkpoint."""

import contextlib
import dataclasses
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict

from bertgpt import tasks
from bertgpt.checkpoints.hf import configs, fields, side_files, tensors, vocabulary
from bertgpt.checkpoints.hf.architectures import ARCHITECTURES, HEAD_CLASSES, Architecture, Config, TaskHead
from bertgpt.checkpoints.hf.files import Files, Tensors
from bertgpt.checkpoints.stored import Finetuning, Stored
from bertgpt.data.tokenizers.huggingface import HuggingFace
from bertgpt.data.tokenizers.template import HABITS, TokenTemplate
from bertgpt.devices import sharding
from bertgpt.model.arch import NEXT_SENTENCE, REPLACED, Filled, Head
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer
from bertgpt.utils import console, schema
from bertgpt.utils.errors import UserError, naming, require

_BUFFERS = r".*\.(position_ids|token_type_ids)"
# Some files keep these although their class does not use them.
_PRETRAINING_MODULES = ("pooler", "transform", "output", "head_next_sentence", "head_replaced")
_DEFAULT_LABELS = 2  # `transformers` leaves this many out of the config.
_TOO_MANY_LABELS = 2**20
_NAMES_SHOWN = 4
_PROBLEM_TYPES = (None, "single_label_classification", "multi_label_classification", "regression")


@contextlib.contextmanager
def interpreting(name: str) -> Iterator[None]:
    """Refuses a JSON value of the wrong type. HF's files have no schema, so that shows only where it is used."""
    with naming(name):
        try:
            yield
        except (TypeError, AttributeError, LookupError, ValueError, ArithmeticError) as error:
            raise UserError(f"one of its JSON files holds a value of the wrong kind ({error!r:.120})") from error


def open_checkpoint(name: str) -> Stored:
    with interpreting(name):
        files = Files(name)
        config = files.json("config.json")
        family = _family(config)
        arch = configs.to_arch(family, config)  # Refuses before the weights are downloaded.
        fields.check(family, config)
        require(arch.layers, "config.json gives it no layers")

        weights = Tensors(files)
        names_in_file = {tensors.canonical_name(tensor, family): tensor for tensor in weights.names}
        if arch.tied and _has_own_head(family, names_in_file, weights):
            console.say_once(
                "warning: config.json ties the LM head to the embeddings, but it has its own, which is used"
            )
            arch = dataclasses.replace(arch, tied=False)
        model, task_head = _model(family, config, arch, names_in_file, weights)
        links = list(tensors.links(family, model, task_head))
        needed = _needed_names(family, links)
        names_in_file = _resolve_copies(family, links, needed, names_in_file, weights, model.arch.token_head)
        _check_names(family, needed, names_in_file)

        tokenizer = vocabulary.read(files)
        generation_config = files.json("generation_config.json") or config
        generation = configs.to_generation(generation_config, has_encoder=model.arch.encoder_layers > 0)
        fields.warn_of_generation(generation_config)
        template = _token_template(config | generation_config, tokenizer, model.arch)
        template = side_files.apply(files, template, tokenizer)
        finetuning = _finetuning(config)

    def read_tensor(tensor: str) -> np.ndarray:
        return weights.read(names_in_file[tensors.canonical_name(tensor, family)])

    def read_params(like: Params) -> tuple[Params, None]:
        flat_like = flatten_dict(like, sep="/")
        flat_params = {}
        with naming(name):
            for link in links:  # One at a time, so that the host never holds the whole model.
                flat_params[link.path] = sharding.put(tensors.gather(link, read_tensor), flat_like[link.path])
        return unflatten_dict(flat_params, sep="/"), None

    return Stored(files.name, model.arch, model.heads, template, tokenizer, read_params, generation, None, finetuning)


def _family(config: Config) -> Architecture:
    require(config, "there is no config.json")
    model_type = str(config.get("model_type"))
    require(
        model_type in ARCHITECTURES,
        f"model type {model_type!r} is not supported; these are: {', '.join(ARCHITECTURES)}",
    )
    require(not config.get("quantization_config"), "quantised checkpoints are not supported")
    return ARCHITECTURES[model_type]


def _model(
    family: Architecture, config: Config, arch: Filled, names_in_file: dict[str, str], weights: Tensors
) -> tuple[Transformer, TaskHead | None]:
    """Returns the model, and its task head if it has one.

    The class in the config says which task head there is. The tensors say which other parts there are.
    """
    has_decoder = any(name.startswith("decoder.") for name in names_in_file)
    if len(arch.stacks) == 2 and not has_decoder:
        arch = dataclasses.replace(arch, decoder_layers=0, causal=False, token_head=False)

    class_names = config.get("architectures") or [""]
    for task, task_head in family.heads.items():
        if class_names[0].endswith(HEAD_CLASSES[task]):
            return _finetuned_model(config, arch, task, task_head), task_head
    return _pretrained_model(family, arch, names_in_file, weights), None


def _finetuned_model(config: Config, arch: Filled, task: str, task_head: TaskHead) -> Transformer:
    labels = _labels(config, task)
    pooling: Any = task_head.pooling
    if pooling == "first" and config.get("classifier_pooling") == "mean":
        pooling = "mean"
    problem = config.get("problem_type") if task == "classify" else None
    require(problem in _PROBLEM_TYPES, f"problem_type={problem!r} is not supported")
    require(problem != "regression" or len(labels) == 1, f"a regression with {len(labels)} outputs is not supported")
    multi_label = problem == "multi_label_classification"
    head = Head(task, len(labels), pooling, task_head.through, task_head.bias, labels, multi_label=multi_label)
    return Transformer(dataclasses.replace(arch, token_head=False, pooler=task_head.pooler), (head,))


def _labels(config: Config, task: str) -> tuple[str, ...]:
    count = config.get("num_labels", _DEFAULT_LABELS)
    require(count < _TOO_MANY_LABELS, "num_labels is too large")
    if task == "qa":
        return ("start", "end")
    if label_by_id := config.get("id2label"):
        labels = [label_by_id[key] for key in sorted(label_by_id, key=int)]
        # Scores are given by name, so two outputs cannot share one.
        return tuple(label if labels.index(label) == n else f"{label} ({n})" for n, label in enumerate(labels))
    return tuple(f"LABEL_{number}" for number in range(count))


def _pretrained_model(
    family: Architecture, arch: Filled, names_in_file: dict[str, str], weights: Tensors
) -> Transformer:
    def has(module: str) -> bool:
        if module not in family.names:
            return False
        prefix = tensors.canonical_name(family.names[module], family)
        return any(name.startswith(prefix) for name in names_in_file)

    if arch.positions == "buckets" and not has("output"):  # `transformers` 5 ties a new T5 whatever its config says.
        arch = dataclasses.replace(arch, tied=True)

    has_output_matrix = arch.tied or has("output")
    has_lm_head = has("transform/dense") if arch.output_transform else has_output_matrix
    token_head = arch.token_head and has_lm_head

    # RoBERTa's pretraining never reached the pooler that its files carry.
    pooler_is_trained = has("head_next_sentence") or family.stem == "Bert" or not token_head
    pooler: Any = "tanh" if has("pooler") and pooler_is_trained else None

    output_bias = arch.output_bias
    if not output_bias and has("output/bias"):  # BART's files always have one, which is often all zeros.
        output_bias = bool(weights.read(names_in_file[family.names["output/bias"]]).any())

    arch = dataclasses.replace(arch, token_head=token_head, pooler=pooler, output_bias=output_bias)
    if has("head_replaced"):
        require(arch.activation == "gelu", "a discriminator's activation must be gelu")
        return Transformer(dataclasses.replace(arch, pooler="gelu"), (REPLACED,))
    heads = (NEXT_SENTENCE,) if has("head_next_sentence") else ()
    return Transformer(arch, heads)


def _needed_names(family: Architecture, links: list[tensors.Link]) -> set[str]:
    needed: set[str] = set()
    for link in links:
        needed.update(tensors.canonical_name(name, family) for name in link.names if name)
    return needed


def _differ(weights: Tensors, name: str, other: str) -> bool:
    return not np.array_equal(weights.read(name), weights.read(other), equal_nan=True)


def _has_own_head(family: Architecture, names_in_file: dict[str, str], weights: Tensors) -> bool:
    """Whether the file has an LM head that is not its embeddings. `transformers` then keeps it, whatever the config."""

    def matrix_of(module: str) -> str | None:
        return names_in_file.get(tensors.canonical_name(f"{family.names.get(module)}.weight", family))

    head = matrix_of("output")
    embedding = matrix_of("embedding")
    can_be_untied = "tie_word_embeddings" not in family.required
    return bool(can_be_untied and head and embedding and _differ(weights, head, embedding))


def _resolve_copies(
    family: Architecture,
    links: list[tensors.Link],
    needed: set[str],
    names_in_file: dict[str, str],
    weights: Tensors,
    has_lm_head: bool,
) -> dict[str, str]:
    """Drops the copies of tied tensors. A copy stands in for its original where the file lacks that."""
    hf_name_of = {link.path: link.names[-1] for link in links}
    resolved = dict(names_in_file)
    for pattern, path in family.copies.items():
        copies = [name for name in resolved if re.fullmatch(pattern, name) and name not in needed]
        for copy in copies:
            name_in_file = resolved.pop(copy)
            if not (hf_name := hf_name_of.get(path)):
                continue
            original = resolved.setdefault(tensors.canonical_name(hf_name, family), name_in_file)
            is_used = has_lm_head or "embed_tokens" in copy
            if not is_used or original == name_in_file or not _differ(weights, original, name_in_file):
                continue
            require(path == "output/bias", f"{name_in_file} differs from {original}, which is not supported")
            resolved[tensors.canonical_name(hf_name, family)] = name_in_file  # The one that the LM head applies.
    return resolved


def _check_names(family: Architecture, needed: set[str], names_in_file: dict[str, str]) -> None:
    """Refuses a file that lacks a tensor, or that has one which is neither used nor known to be safe to ignore."""
    spare_prefixes = tuple(
        tensors.canonical_name(hf_name, family) + "."
        for module, hf_name in family.names.items()
        if module.startswith(_PRETRAINING_MODULES)
    )
    ignored = re.compile(f"{_BUFFERS}|{family.ignored}")
    unknown = []
    for name, name_in_file in names_in_file.items():
        if name not in needed and not name.startswith(spare_prefixes) and not ignored.fullmatch(name):
            unknown.append(name_in_file)
    missing = needed - names_in_file.keys()

    def examples(names: Iterable[str]) -> str:
        return ", ".join(sorted(names)[:_NAMES_SHOWN])

    require(not unknown, f"it has {len(unknown)} tensors that are not supported: {examples(unknown)}")
    require(not missing, f"it has {len(missing)} tensors missing: {examples(missing)}")


def _finetuning(config: Config) -> Finetuning | None:
    """The task's settings, which an export of ours adds to the config."""
    described = (config.get("bertgpt") or {}).get("task")
    if not described:
        return None
    require(described["name"] in tasks.LABELLED, f"its task, {described['name']!r}, is not a built-in one")
    return Finetuning.read(described)


def _token_template(config: Config, tokenizer: HuggingFace | None, arch: Filled) -> TokenTemplate:
    values = {"pad": config.get("pad_token_id"), "ends": _eos_ids(config, tokenizer)}
    if len(arch.stacks) == 2:
        values["decoder_start"] = config.get("decoder_start_token_id", config.get("pad_token_id"))
    extras = config.get("bertgpt")  # What an export of ours adds to the config.
    if isinstance(extras, dict):
        schema.refuse_unknown(extras, [*HABITS, "task"])
        values |= {name: extras[name] for name in HABITS if name in extras}
    template = schema.build(TokenTemplate, values)

    if tokenizer:
        prefix, suffix = tokenizer.surroundings()
        template = dataclasses.replace(template, prefix=prefix, suffix=suffix)
    return dataclasses.replace(template, sentinels=arch.positions == "buckets")


def _eos_ids(config: Config, tokenizer: HuggingFace | None) -> list[int]:
    eos = config.get("eos_token_id")
    if isinstance(eos, list):
        return eos
    if eos is not None:
        return [eos]
    return [tokenizer.special.end] if tokenizer else []
