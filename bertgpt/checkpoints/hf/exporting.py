"""Writes a model as a stock Hugging Face (HF) architecture, which `transformers` opens with no custom code."""

import dataclasses
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from bertgpt import parts, tasks
from bertgpt.checkpoints.hf import configs, tensors, vocabulary
from bertgpt.checkpoints.hf.architectures import ARCHITECTURES, HEAD_CLASSES, Architecture, Config, TaskHead
from bertgpt.checkpoints.hf.files import CHAT_TEMPLATE, WEIGHTS
from bertgpt.checkpoints.stored import Stored
from bertgpt.data.tokenizers.template import HABITS
from bertgpt.model import sharing, transfer
from bertgpt.model.arch import NEXT_SENTENCE, PARTS, REPLACED, Filled, Head
from bertgpt.model.transformer import Transformer
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, require

# A regression head with no bias cannot shift its output. Once the targets' mean is this many standard deviations from
# zero, the shift is kept even so: learning well comes before exporting.
_LARGE_SHIFT = 3


def describe(stored: Stored) -> tuple[str, Config]:
    """Returns the `model_type` and the config to export a model with, or refuses the model.

    It takes the first architecture whose config, read back, gives this very model. So no option is lost on the way.
    """
    differences_by_stem = {}
    for model_type, family in _candidates(stored).items():
        try:
            config = configs.from_arch(family, stored.arch) | _token_ids(stored)
            differences = _differences(family, stored.arch, configs.to_arch(family, config))
        except UserError:
            continue
        if not differences:
            _check_heads(family, stored)
            return model_type, config
        differences_by_stem[family.stem] = differences
    stem = min(differences_by_stem, key=lambda stem: len(differences_by_stem[stem]))
    keys = [f"model.{name}.name" if name in PARTS else f"model.{name}" for name in differences_by_stem[stem]]
    values = parts.arch_keys(stored.arch)
    options = ", ".join(f"{key}={values[key]}" for key in keys)
    raise UserError(
        f"no stock architecture expresses this model (the nearest, {stem}, cannot have {options}): use --format bertgpt"
    )


def write(stored: Stored, params: dict[str, np.ndarray], folder: Path) -> None:
    """Writes the weights, configs and tokenizer to a local folder. `params` are flat."""
    model_type, body_config = describe(stored)
    family = ARCHITECTURES[model_type]
    model = _exported_model(family, stored)
    arch = model.arch
    head = _head_with_task_class(family, stored)
    if stored.arch.share_stacks and arch.decoder_layers:
        nested = unflatten_dict(params, sep="/")
        nested["decoder"] = sharing.with_shared(nested["decoder"], nested["encoder"])
        params = flatten_dict(nested, sep="/")
    _write_weights(family, model, head, transfer.fold(arch, params), folder)

    config = {"model_type": model_type, "architectures": [_class_name(family, model, head, body_config)], **body_config}
    if head:
        config |= _head_config(head)
    extras = {name: getattr(stored.framing, name) for name in HABITS if getattr(stored.framing, name)}
    if stored.finetuning and stored.finetuning.name in tasks.LABELLED:
        extras["task"] = stored.finetuning.describe()
    if extras:
        config["bertgpt"] = extras

    files = {"config.json": json.dumps(config, indent=2).encode()}
    if arch.decoder_layers and arch.token_head:
        generation_config = _token_ids(stored) | configs.from_generation(stored.generation)
        files["generation_config.json"] = json.dumps(generation_config, indent=2).encode()
    if stored.tokenizer:
        files |= vocabulary.write(stored.tokenizer, stored.framing, arch)
    if stored.framing.chat:
        files[CHAT_TEMPLATE] = stored.framing.chat.encode()
    for name, content in files.items():
        storage.write_whole(folder / name, content)


def with_head(stored: Stored, head: Head) -> Transformer:
    """Returns a body with a new head, built as in the matching HF class if there is one, so that it exports."""
    arch = stored.arch
    try:
        model_type, _ = describe(dataclasses.replace(stored, heads=()))
        task_head = _task_head(ARCHITECTURES[model_type], arch, head)
    except UserError:
        task_head = None

    pooling: Any = "token"
    if head.pooling != "token":
        pooling = "mean" if arch.reads_both_ways else "last"
    if task_head is None:
        return Transformer(arch, (dataclasses.replace(head, pooling=pooling),))

    if task_head.through != "transform":  # Only ModernBERT's class lets us choose, and so take the mean.
        pooling = task_head.pooling
    head = dataclasses.replace(head, pooling=pooling, through=task_head.through, bias=task_head.bias)
    if not head.bias and abs(head.shift) < _LARGE_SHIFT * head.scale:
        head = dataclasses.replace(head, scale=math.hypot(head.scale, head.shift), shift=0.0)
    return Transformer(dataclasses.replace(arch, pooler=task_head.pooler), (head,))


def _candidates(stored: Stored) -> dict[str, Architecture]:
    """The architectures, in the order in which to try them."""
    is_discriminator = REPLACED in stored.heads and stored.arch.pooler == stored.arch.activation == "gelu"
    if is_discriminator and not stored.arch.token_head:
        # Its body is also BERT's, but only ELECTRA has a class for its head.
        return {"electra": ARCHITECTURES["electra"]} | ARCHITECTURES
    return ARCHITECTURES


def _differences(family: Architecture, arch: Filled, read_back: Filled) -> list[str]:
    """Returns the fields that an import would get wrong, given what it learns from the tensors as well."""
    if "output/bias" in family.names:
        read_back = dataclasses.replace(read_back, output_bias=arch.output_bias)
    is_t5 = read_back.encoder_layers and read_back.positions == "buckets"
    if is_t5 and not arch.decoder_layers and not arch.token_head:
        read_back = dataclasses.replace(read_back, decoder_layers=0, causal=False)
    return configs.differences(arch, read_back)


def _task_head(family: Architecture, arch: Filled, head: Head) -> TaskHead | None:
    """Describes the HF class for this head, if there is one."""
    is_encoder_decoder = "shared" in family.names["embedding"]
    stacks_used = 1 if head.name == "tag" else 2  # An encoder-decoder tags with its encoder alone.
    if is_encoder_decoder and len(arch.stacks) != stacks_used:
        return None
    return family.heads.get(head.name)


def _check_heads(family: Architecture, stored: Stored) -> None:
    for head in stored.heads:
        if head.name in HEAD_CLASSES:
            task_head = _task_head(family, stored.arch, head)
            needs_bias = head.bias or bool(head.shift)
            fits = task_head and task_head.through == head.through and task_head.bias == needs_bias
            require(fits, f"{family.stem} has no class for this model's {head.name} head: use --format bertgpt")
    is_bart_encoder = family.stem == "Bart" and not stored.arch.decoder_layers
    require(not is_bart_encoder, "Bart has no class for its encoder alone: use --format bertgpt")


def _head_with_task_class(family: Architecture, stored: Stored) -> Head | None:
    for head in stored.heads:
        if head.name in family.heads:
            return head
    return None


def _exported_model(family: Architecture, stored: Stored) -> Transformer:
    """Returns the model without the heads and the pooler that the HF class has no place for."""
    arch = dataclasses.replace(stored.arch, share_stacks=False, generator_share=0)
    heads: tuple[Head, ...] = ()
    if head := _head_with_task_class(family, stored):
        heads = (head,)
    elif REPLACED in stored.heads and "head_replaced" in family.names:
        heads = (REPLACED,)
    elif "pooler" not in family.names or REPLACED in stored.heads:
        arch = dataclasses.replace(arch, pooler=None)
    elif NEXT_SENTENCE in stored.heads and "head_next_sentence" in family.names and arch.pooler:
        heads = (NEXT_SENTENCE,)
    for dropped in set(stored.heads) - set(heads):
        console.warn(f"{family.stem} has no place for the {dropped.name} head, so it is left out")
    return Transformer(arch, heads)


def _class_name(family: Architecture, model: Transformer, head: Head | None, config: Config) -> str:
    if head:
        ending = HEAD_CLASSES[head.name]
    elif model.heads == (REPLACED,) or (model.arch.token_head and model.heads):
        ending = "ForPreTraining"
    elif model.arch.token_head:
        ending = family.language_model
    elif config.get("is_encoder_decoder") and not model.arch.decoder_layers:
        ending = "EncoderModel"
    else:
        ending = "Model"
    return family.stem + ending


def _write_weights(
    family: Architecture, model: Transformer, head: Head | None, params: dict[str, np.ndarray], folder: Path
) -> None:
    task_head = None
    prefix = family.prefix if model.arch.token_head or model.heads else ""
    if head:
        task_head = family.heads[head.name]
        prefix = task_head.prefix or family.prefix
        params = _fold_scale_and_shift(head, params)
    links = list(tensors.links(family, model, task_head))
    weights = tensors.scatter(links, params, prefix)
    if "final_logits_bias" in weights:  # BART stores it as a row.
        weights["final_logits_bias"] = weights["final_logits_bias"][None]
    safetensors.numpy.save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})


def _fold_scale_and_shift(head: Head, params: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Returns parameters in which the head's weights do its scaling and shifting, since HF's heads do neither."""
    folded = dict(params)
    for path, param in params.items():
        if path.startswith(f"head_{head.name}/"):
            shift = head.shift if path.endswith("bias") else 0.0
            folded[path] = head.scale * param + shift
    return folded


def _head_config(head: Head) -> Config:
    config: Config = {
        "id2label": dict(enumerate(head.labels)),
        "label2id": {label: number for number, label in enumerate(head.labels)},
    }
    if head.pooling == "mean":
        config["classifier_pooling"] = "mean"
    if head.multi_label:
        config["problem_type"] = "multi_label_classification"
    elif head.classes == 1:
        config["problem_type"] = "regression"
    return config


def _token_ids(stored: Stored) -> Config:
    """Returns the config's keys for special tokens. The template's ids win over the tokenizer's."""
    ids: Config = {}
    if stored.tokenizer:
        special = stored.tokenizer.special
        ids |= {"pad_token_id": special.pad, "bos_token_id": special.start, "eos_token_id": special.end}
        if not stored.arch.decoder_layers:
            ids |= {"cls_token_id": special.start, "sep_token_id": special.separator}

    template = stored.framing
    if template.pad is not None:
        ids["pad_token_id"] = template.pad
    if len(template.ends) == 1:
        ids["eos_token_id"] = template.ends[0]
    elif template.ends:
        ids["eos_token_id"] = list(template.ends)
    if template.decoder_start is not None:
        ids["decoder_start_token_id"] = template.decoder_start
    return ids
