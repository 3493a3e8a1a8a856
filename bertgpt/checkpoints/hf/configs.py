"""Their `config.json` and `generation_config.json`, to and from ours."""

import dataclasses
from typing import Any

from bertgpt.checkpoints.hf.architectures import Architecture, Config, our_activation, their_activation
from bertgpt.inference.decoding.options import Generation
from bertgpt.model.arch import Arch, Filled
from bertgpt.utils import console, schema
from bertgpt.utils.errors import UserError, require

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
_NOT_IMPLEMENTED = (
    "bad_words_ids",
    "suppress_tokens",
    "begin_suppress_tokens",
    "min_p",
    "encoder_no_repeat_ngram_size",
)


def to_arch(kind: Architecture, config: Config) -> Filled:
    for key, value in kind.demands.items():
        require(config.get(key, value) == value, f"{key}={config.get(key)!r} is not supported")
    fields = {name: config.get(key, default) for name, (key, default) in kind.keys.items()}
    for name in ("vocab_size", "context"):
        require(fields[name], f"config.json has no {kind.keys[name][0]}")
    require(fields.get("token_types") != 0, "type_vocab_size=0 is not supported")
    if "activation" in fields:
        fields["activation"] = our_activation(fields["activation"])
    try:
        return schema.build(Arch, kind.fixed | fields | kind.read(config)).filled()
    except KeyError as error:
        raise UserError(f"config.json has no {error}") from None


def from_arch(kind: Architecture, arch: Filled) -> Config:
    fields: dict[str, Any] = vars(arch) | {"activation": their_activation(arch.activation)}
    return {key: fields[name] for name, (key, _) in kind.keys.items()} | kind.write(arch)


def differences(arch: Filled, other: Filled) -> list[str]:
    """The fields in which two bodies compute different functions."""

    def meaning(arch: Filled) -> dict[str, Any]:
        idle = [
            "dropout",
            "attention_dropout",
            "init_std",
            "embedding_std",
            "residual_init",
            "guided_init",
            "pooler",
            "token_head",
        ]
        idle += ["rotary_bases"] * (arch.positions != "rotary") + ["position_offset"] * (arch.positions != "learned")
        idle += ["buckets", "bucket_reach"] * (arch.positions != "buckets")
        idle += ["output_transform", "output_bias", "tied", "scale_output"] * (not arch.token_head)
        patterns = {name: arch.each_layer(getattr(arch, name)) for name in ("windows", "rotary_bases")}
        return {name: value for name, value in (vars(arch) | patterns).items() if name not in idle}

    ours, theirs = meaning(arch), meaning(dataclasses.replace(other, token_head=arch.token_head))
    return [name for name, value in ours.items() if theirs.get(name, value) != value]


def to_generation(config: Config, has_encoder: bool) -> Generation:
    fields = {name: config[key] for name, key in _GENERATION_KEYS.items() if config.get(key) is not None}
    if has_encoder:  # These two count the decoder's start token. A decoder's would also count its prompt.
        lengths = {
            f"{end}_new_tokens": config[f"{end}_length"] - 1 for end in ("min", "max") if config.get(f"{end}_length")
        }
        fields = lengths | fields
    if config.get("do_sample"):
        fields = {"top_k": 50, "temperature": config.get("temperature") or 1.0} | fields | {"beams": 1}
    for key in _NOT_IMPLEMENTED:
        if config.get(key):
            console.warn(f"this checkpoint's generation setting {key} is not supported, and is ignored")
    return schema.build(Generation, fields | {"early_stopping": config.get("early_stopping") is True})


def from_generation(generation: Generation) -> Config:
    changed = {name: value for name, value in vars(generation).items() if value != getattr(Generation, name)}
    config = {_GENERATION_KEYS.get(name, name): value for name, value in changed.items()}
    return config | {"do_sample": True, "top_k": generation.top_k} if generation.temperature else config
