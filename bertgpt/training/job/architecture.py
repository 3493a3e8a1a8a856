"""A new run's architecture: the config's, or that of the model which `init` or `branch` names."""

import dataclasses

from bertgpt.config import Resolved
from bertgpt.model.arch import Filled
from bertgpt.settings import Settings
from bertgpt.training.job.start import Start
from bertgpt.utils.errors import require

TUNABLE = ("dropout", "attention_dropout")  # The `model.*` keys that any new run may change in its parent.


def resolve_arch(settings: Settings, start: Start, vocab_size: int, target_len: int) -> Filled:
    """`vocab_size` is the tokenizer's."""
    longest_row = max(settings.seq_len, target_len)
    arch = settings.model.filled(vocab_size, longest_row)
    advice = "raise it"
    if start.parent:
        arch = _inherit(start.parent.arch, arch, settings)
        advice = "it lacks special tokens that this task needs; use its own family's recipe"
    require(
        arch.vocab_size >= vocab_size,
        f"model.vocab_size={arch.vocab_size} is below the tokenizer's {vocab_size}: {advice}",
    )
    require(longest_row <= arch.context, f"rows of {longest_row} tokens are longer than model.context={arch.context}")
    return arch


def _inherit(parent: Filled, own: Filled, settings: Settings) -> Filled:
    changes = {name: getattr(own, name) for name in TUNABLE}
    if parent.positions != "learned":  # A learned table of positions cannot grow.
        changes["context"] = max(parent.context, own.context)
    if settings.init:
        changes["token_head"] = True
        changes["mix_layers"] = own.mix_layers
        if settings.model.causal is not None:
            changes["causal"] = own.causal
    return dataclasses.replace(parent, **changes)


def check_fits_task(arch: Filled, config: Resolved) -> None:
    task = config.task
    needed = " and ".join(f"model.{stack}_layers" for stack in task.stacks)
    require(
        arch.stacks == task.stacks,
        f"task.name={config.flat['task.name']} needs {needed} above 0 and no other stack, and "
        f"this model has {arch.encoder_layers} encoder and {arch.decoder_layers} decoder layers",
    )
    token_types = task.token_types()
    require(
        not 0 < arch.token_types < token_types,
        f"this task needs model.token_types={token_types}, and the model has {arch.token_types}: "
        "change it, or task.nsp",
    )
