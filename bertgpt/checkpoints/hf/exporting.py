"""Writes a model as a stock architecture, which `transformers` opens with no custom code."""

import contextlib
import dataclasses
import json
import math
from pathlib import Path

import numpy as np
import safetensors.numpy

from bertgpt.checkpoints.hf import configs, tensors, vocabulary
from bertgpt.checkpoints.hf.architectures import ARCHITECTURES, HEAD_CLASSES, Architecture, Config, TaskHead
from bertgpt.checkpoints.hf.files import WEIGHTS
from bertgpt.checkpoints.stored import Stored
from bertgpt.data.tokenizers.template import HABITS
from bertgpt.model.arch import NEXT_SENTENCE, Filled, Head
from bertgpt.model.transformer import Transformer
from bertgpt.utils import console, storage
from bertgpt.utils.errors import UserError, require


def write(stored: Stored, params: dict[str, np.ndarray], folder: Path) -> None:
    model_type, config = describe(stored)
    kind, arch = ARCHITECTURES[model_type], stored.arch
    task = next((head for head in stored.heads if head.name in kind.heads), None)
    spec = kind.heads[task.name] if task else None
    kept = (
        (task,)
        if task
        else tuple(h for h in stored.heads if h == NEXT_SENTENCE and f"head_{h.name}" in kind.names and arch.pooler)
    )
    for head in set(stored.heads) - set(kept):
        console.warn(f"{kind.stem} has no place for the {head.name} head, so it is left out")
    if "pooler" not in kind.names and not task:
        arch = dataclasses.replace(arch, pooler=None)

    if task:
        class_name = HEAD_CLASSES[task.name]
        config |= {
            "id2label": dict(enumerate(task.labels)),
            "label2id": {name: n for n, name in enumerate(task.labels)},
        }
        config |= {"classifier_pooling": "mean"} if task.pooling == "mean" else {}
        config |= {"problem_type": "regression"} if task.classes == 1 else {}
        own = f"head_{task.name}/"
        params = params | {
            name: task.scale * x + task.shift * name.endswith("bias")
            for name, x in params.items()
            if name.startswith(own)
        }
    elif arch.token_head:
        class_name = "ForPreTraining" if kept else kind.language_model
    else:
        class_name = "EncoderModel" if config.get("is_encoder_decoder") and not arch.decoder_layers else "Model"
    prefix = (spec and spec.prefix) or (kind.prefix if task or arch.token_head else "")
    weights = tensors.scatter(list(tensors.links(kind, Transformer(arch, kept), spec)), params, prefix)
    if "final_logits_bias" in weights:
        weights["final_logits_bias"] = weights["final_logits_bias"][None]
    safetensors.numpy.save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})

    habits = {name: value for name in HABITS if (value := getattr(stored.framing, name))}
    config |= {"bertgpt": habits} if habits else {}
    documents = {"config.json": {"model_type": model_type, "architectures": [kind.stem + class_name], **config}}
    if arch.decoder_layers and arch.token_head:
        documents["generation_config.json"] = _token_ids(stored) | configs.from_generation(stored.generation)
    files = {name: json.dumps(document, indent=2).encode() for name, document in documents.items()}
    files |= vocabulary.write(stored.tokenizer, stored.framing, arch) if stored.tokenizer else {}
    for name, content in files.items():
        storage.write_whole(folder / name, content)


def describe(stored: Stored) -> tuple[str, Config]:
    """The first architecture whose config, read back, gives this very model. So no option is lost on the way."""
    misses = {}
    for model_type, kind in ARCHITECTURES.items():
        config = configs.from_arch(kind, stored.arch) | _token_ids(stored)
        try:
            misses[kind.stem] = _differences(kind, stored.arch, configs.to_arch(kind, config))
        except UserError:
            continue
        if not misses[kind.stem]:
            _check_heads(kind, stored)
            return model_type, config
    stem = min(misses, key=lambda stem: len(misses[stem]))
    options = ", ".join(f"model.{name}={getattr(stored.arch, name)}" for name in misses[stem])
    raise UserError(
        f"no stock architecture expresses this model (the nearest, {stem}, cannot have {options}): use --format bertgpt"
    )


def _spec(kind: Architecture, arch: Filled, head: Head) -> TaskHead | None:
    """Of their class for this head. An encoder-decoder tags with its encoder, and does all else with both stacks."""
    paired = "shared" in kind.names["embedding"]
    return None if paired and len(arch.stacks) != 2 - (head.name == "tag") else kind.heads.get(head.name)


def _check_heads(kind: Architecture, stored: Stored) -> None:
    for head in stored.heads:
        if head.name in HEAD_CLASSES:
            spec = _spec(kind, stored.arch, head)
            fits = spec and (head.through, head.bias or bool(head.shift)) == (spec.through, spec.bias)
            require(fits, f"{kind.stem} has no class for this model's {head.name} head: use --format bertgpt")
    lone_encoder = kind.stem == "Bart" and not stored.arch.decoder_layers
    require(not lone_encoder, "Bart has no class for its encoder alone: use --format bertgpt")


def with_head(stored: Stored, head: Head) -> Transformer:
    """A body with a new head, built as in the matching class of theirs if there is one, so that it exports."""
    arch, spec = stored.arch, None
    with contextlib.suppress(UserError):
        spec = _spec(ARCHITECTURES[describe(dataclasses.replace(stored, heads=()))[0]], arch, head)
    usual = "token" if head.pooling == "token" else "last" if arch.causal else "mean"
    if spec is None:
        return Transformer(arch, (dataclasses.replace(head, pooling=usual),))  # type: ignore[arg-type]
    pooling = usual if spec.through == "transform" else spec.pooling  # ModernBERT's class can take the mean.
    head = dataclasses.replace(head, pooling=pooling, through=spec.through, bias=spec.bias)  # type: ignore[arg-type]
    if not spec.bias and abs(head.shift) < 3 * head.scale:  # With more, learning well comes before exporting.
        head = dataclasses.replace(head, scale=math.hypot(head.scale, head.shift), shift=0.0)
    return Transformer(dataclasses.replace(arch, pooler=spec.pooler), (head,))  # type: ignore[arg-type]


def _differences(kind: Architecture, arch: Filled, found: Filled) -> list[str]:
    """With what the tensors, and not the config, would tell an import."""
    if "output/bias" in kind.names:
        found = dataclasses.replace(found, output_bias=arch.output_bias)
    if found.encoder_layers and found.positions == "buckets" and not (arch.decoder_layers or arch.token_head):
        found = dataclasses.replace(found, decoder_layers=0, causal=False)
    return configs.differences(arch, found)


def _token_ids(stored: Stored) -> Config:
    framing, ids = stored.framing, Config()
    if stored.tokenizer:
        special = stored.tokenizer.special
        ids = {"pad_token_id": special.pad, "bos_token_id": special.start, "eos_token_id": special.end}
        ids |= (
            {"cls_token_id": special.start, "sep_token_id": special.separator} if not stored.arch.decoder_layers else {}
        )
    ids |= {} if framing.pad is None else {"pad_token_id": framing.pad}
    ids |= {"eos_token_id": list(framing.ends) if framing.ends[1:] else framing.ends[0]} if framing.ends else {}
    return ids | ({} if framing.decoder_start is None else {"decoder_start_token_id": framing.decoder_start})
