"""A new run's architecture: the config's, or that of the model which `init` or `branch` names."""

import dataclasses

from bertgpt import parts
from bertgpt.config import Resolved
from bertgpt.model.arch import Arch, Filled
from bertgpt.settings import Settings
from bertgpt.training.job.start import Start
from bertgpt.utils.errors import require

TUNABLE = ("dropout", "attention_dropout")  # The `model.*` keys that any new run may change in its parent.
_FEATURES = ("mix_layers", "feature_layers", "concatenate_features")
NOT_INHERITED = (*TUNABLE, *_FEATURES, "causal")  # Those that `init` takes from the config.


def resolve_arch(settings: Settings, start: Start, vocab_size: int, target_len: int) -> Filled:
    """`vocab_size` is the tokenizer's."""
    longest_row = max(settings.seq_len, target_len)
    arch = settings.model.filled(vocab_size, longest_row)
    advice = "raise it"
    if start.parent:
        arch = _inherit(start.parent.arch, arch, settings, longest_row)
        advice = "it lacks special tokens that this task needs; use its own family's recipe"
    require(
        arch.vocab_size >= vocab_size,
        f"model.vocab_size={arch.vocab_size} is below the tokenizer's {vocab_size}: {advice}",
    )
    too_long = f"rows of {longest_row} tokens are longer than model.context={arch.context}"
    if settings.init and arch.positions == "learned":
        too_long += ": set extend_positions=repeat or interpolate, to lengthen the table of positions"
    require(longest_row <= arch.context, too_long)
    return arch


def _inherit(parent: Filled, own: Filled, settings: Settings, longest_row: int) -> Filled:
    changes = {name: getattr(own, name) for name in TUNABLE}
    if parent.positions != "learned":
        changes["context"] = max(parent.context, own.context)
    elif settings.init and settings.extend_positions:
        changes["context"] = max(parent.context, own.context, longest_row)
    if settings.init:
        changes["token_head"] = True
        changes |= {name: getattr(own, name) for name in _FEATURES}
        if settings.model.causal is not None:
            changes["causal"] = own.causal
    return dataclasses.replace(with_tunable_fields(parent, own), **changes)


def with_tunable_fields(parent: Filled, own: Arch) -> Filled:
    """The parent's layers, with the config's values for the fields that their classes list as `tunable`."""
    changes = {}
    for role, part in parent.own_parts.items():
        own_part = getattr(own, role)
        if parts.is_same_layer(own_part, part):
            tuned = {name: value for name, value in own_part.fields if name in getattr(part.module, "tunable", ())}
            changes[role] = dataclasses.replace(part, fields=tuple((dict(part.fields) | tuned).items()))
    return dataclasses.replace(parent, **changes)  # type: ignore[arg-type]


def unused_model_keys(settings: Settings, start: Start, arch: Filled) -> list[str]:
    """The config's `model.*` keys that `init` overrules, each with both values."""
    if not (settings.init and start.parent):
        return []
    in_parent = parts.arch_keys(start.parent.arch)
    in_run = parts.arch_keys(arch)
    unused = []
    for key, value in parts.arch_keys(settings.model).items():
        if value not in (None, in_parent.get(key), in_run.get(key)):
            unused.append(f"{key}={value} (it has {in_run.get(key)})")
    return unused


def reads_same_features(arch: Filled, other: Filled) -> bool:
    return all(getattr(arch, name) == getattr(other, name) for name in _FEATURES)


def check_fits_task(arch: Filled, config: Resolved) -> None:
    task = config.task
    needed = " and ".join(f"model.{stack}_layers" for stack in task.model_stacks)
    require(
        arch.stacks == task.model_stacks,
        f"task.name={config.flat['task.name']} needs {needed} above 0 and no other stack, and "
        f"this model has {arch.encoder_layers} encoder and {arch.decoder_layers} decoder layers",
    )
    task.check_model(arch)
    token_types = task.token_types()
    require(
        not 0 < arch.token_types < token_types,
        f"this task needs model.token_types={token_types}, and the model has {arch.token_types}: "
        "change it, or task.nsp",
    )
