"""Writes a model as a stock architecture, which `transformers` opens with no custom code."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import safetensors.numpy

from bertgpt import console, storage
from bertgpt.errors import UserError
from bertgpt.hf import configs, tensors, vocabulary
from bertgpt.hf.architectures import ARCHITECTURES, HEAD_CLASSES, Architecture, Config
from bertgpt.hf.files import WEIGHTS
from bertgpt.model.arch import NEXT_SENTENCE, Filled
from bertgpt.model.transformer import Transformer
from bertgpt.stored import Stored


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
    elif arch.token_head:
        class_name = "ForPreTraining" if kept else kind.language_model
    else:
        class_name = "EncoderModel" if config.get("is_encoder_decoder") and not arch.decoder_layers else "Model"
    prefix = (spec and spec.prefix) or (kind.prefix if task or arch.token_head else "")
    weights = tensors.scatter(list(tensors.links(kind, Transformer(arch, kept), spec)), params, prefix)
    if "final_logits_bias" in weights:
        weights["final_logits_bias"] = weights["final_logits_bias"][None]
    safetensors.numpy.save_file(weights, folder / WEIGHTS, metadata={"format": "pt"})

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
            return model_type, config
    stem = min(misses, key=lambda stem: len(misses[stem]))
    options = ", ".join(f"model.{name}={getattr(stored.arch, name)}" for name in misses[stem])
    raise UserError(
        f"no stock architecture expresses this model (the nearest, {stem}, cannot have {options}): use --format bertgpt"
    )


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
