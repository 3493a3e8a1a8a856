"""Converts Hugging Face's `config.json` and `generation_config.json` to and from `Arch` and `Generation`."""

import dataclasses
from typing import Any

from bertgpt import parts
from bertgpt.checkpoints.hf.architectures import Architecture, Config, hf_activation, our_activation
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import PARTS, Arch, Filled, Part
from bertgpt.model.experts import Experts
from bertgpt.utils import schema
from bertgpt.utils.errors import UserError, require

# Each field of `Generation`, and its key in `generation_config.json`.
_GENERATION_KEYS = {
    "max_new_tokens": "max_new_tokens",
    "min_new_tokens": "min_new_tokens",
    "top_k": "top_k",
    "top_p": "top_p",
    "beams": "num_beams",
    "length_penalty": "length_penalty",
    "no_repeat_ngram": "no_repeat_ngram_size",
    "repetition_penalty": "repetition_penalty",
    "forced_first": "forced_bos_token_id",
    "forced_last": "forced_eos_token_id",
}
_DEFAULT_TOP_K = 50  # What `transformers` samples with.
# Fields of `Arch` that do not change what a trained body computes.
_NOT_PART_OF_BODY = (
    "dropout",
    "attention_dropout",
    "init_std",
    "embedding_std",
    "residual_init",
    "guided_init",
    "pooler",
    "token_head",
    "base_width",  # An export folds the transfer rules into the weights.
    "base_depth",
    "share_stacks",  # An export has a copy of each shared layer.
    "generator_share",  # It leaves the generator out.
)


def to_arch(family: Architecture, config: Config) -> Filled:
    for key, value in family.required.items():
        require(config.get(key, value) == value, f"{key}={config.get(key)!r} is not supported")
    fields = {name: config.get(key, default) for name, (key, default) in family.keys.items()}
    for name in ("vocab_size", "context"):
        key, _ = family.keys[name]
        require(fields[name], f"config.json has no {key}")
    require(fields.get("token_types") != 0, "type_vocab_size=0 is not supported")
    if "activation" in fields:
        fields["activation"] = our_activation(fields["activation"])
    try:
        flat = schema.flatten(family.fixed | fields | family.read(config), "model.")
        return parts.with_layers(schema.build(Arch, flat, "model."), flat).filled()
    except KeyError as error:
        raise UserError(f"config.json has no {error}") from None


def from_arch(family: Architecture, arch: Filled) -> Config:
    fields: dict[str, Any] = vars(arch) | {"activation": hf_activation(arch.activation)}
    config = {key: fields[name] for name, (key, _) in family.keys.items()}
    return config | family.write(arch)


def differences(arch: Filled, other: Filled) -> list[str]:
    """Returns the fields because of which two bodies compute different functions."""
    fields = _effective_fields(arch)
    other_fields = _effective_fields(dataclasses.replace(other, token_head=arch.token_head))
    return [name for name, value in fields.items() if other_fields.get(name, value) != value]


def _effective_fields(arch: Filled) -> dict[str, Any]:
    """Returns the fields that have an effect in this body, with repeating patterns written out for each layer."""
    unused = set(_NOT_PART_OF_BODY)
    if arch.positions != "rotary":
        unused.add("rotary_bases")
    if arch.positions != "learned":
        unused.add("position_offset")
    if arch.positions != "buckets":
        unused.update(["buckets", "bucket_reach"])
    if arch.bidirectional == "rows" and arch.token_head:  # GPT-BERT generates as any decoder does.
        unused.add("bidirectional")
    if not arch.token_head:
        unused.update(["output_transform", "output_bias", "tied", "scale_output"])
    fields = vars(arch) | {"windows": arch.each_layer(arch.windows), "rotary_bases": arch.each_layer(arch.rotary_bases)}
    for name in PARTS:
        part = getattr(arch, name)
        fields[name] = [_effective_part(part.at_layer(layer), arch) for layer in range(len(fields["windows"]))]
    return {name: value for name, value in fields.items() if name not in unused}


def _effective_part(part: Part, arch: Filled) -> Any:
    if part.module is not Experts:
        return part.module
    experts = part.build(None, arch, None)
    return experts.experts, experts.active, experts.hidden_width, experts.renormalizes


def to_generation(config: Config, has_encoder: bool) -> Generation:
    fields = {name: config[key] for name, key in _GENERATION_KEYS.items() if config.get(key) is not None}
    if has_encoder:  # These lengths count the decoder's start token. A decoder-only model's would count its prompt.
        for bound in ("min", "max"):
            if length := config.get(f"{bound}_length"):
                fields.setdefault(f"{bound}_new_tokens", length - 1)
    if config.get("do_sample"):
        fields.setdefault("top_k", _DEFAULT_TOP_K)
        fields["temperature"] = config.get("temperature") or 1.0
        fields["beams"] = 1
    fields["early_stopping"] = config.get("early_stopping") is True
    return schema.build(Generation, fields)


def from_generation(generation: Generation) -> Config:
    changed = {name: value for name, value in vars(generation).items() if value != getattr(Generation, name)}
    config = {_GENERATION_KEYS.get(name, name): value for name, value in changed.items()}
    if generation.temperature:
        config["do_sample"] = True
        config["top_k"] = generation.top_k
    return config
