"""The transfer rules that are part of the optimizer. `model/transfer.py` has the others."""

import dataclasses
from typing import TypeVar

import flax.linen as nn
from flax.traverse_util import flatten_dict

from bertgpt.model import transfer
from bertgpt.model.arch import Filled
from bertgpt.model.stacking import Params, Path, map_with_path
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Group, Groups, Optim
from bertgpt.training import optimizer

_LENGTH_EXPONENT = 0.3  # The best rate falls with this power of a run's tokens (Marin's Delphi; Bjorck et al. 2024).

G = TypeVar("G", bound=Group)


def for_run(optim: Optim, batch_tokens: int, run_tokens: int | None) -> Optim:
    """The peak rate and the weight decay for another batch size and length than they were tuned at."""
    batch_ratio = batch_tokens / optim.base_batch if optim.base_batch else 1
    length_ratio = run_tokens / optim.base_tokens if run_tokens and optim.base_tokens else 1
    rate_factor = batch_ratio**0.5 * length_ratio**-_LENGTH_EXPONENT
    # The weights forget over 1 / (rate x decay) steps. That stays the same share of the run (Wang and Aitchison 2024).
    decay_factor = batch_ratio / length_ratio / rate_factor

    def scaled(group: G) -> G:
        return dataclasses.replace(group, weight_decay=group.weight_decay and group.weight_decay * decay_factor)

    return dataclasses.replace(
        optim,
        lr=optim.lr * rate_factor,
        weight_decay=optim.weight_decay * decay_factor,
        groups=Groups(**{role: scaled(group) for role, group in vars(optim.groups).items()}),
        own_groups=tuple((name, scaled(group)) for name, group in optim.own_groups),
    )


def rate_factors(model: Transformer, optim: Optim, params: Params, roles: Params) -> Params | None:
    """What multiplies each parameter's update, so that it changes the activations as much as in the base model."""
    if not model.arch.base_width:
        return None
    base = Transformer(transfer.base_arch(model.arch), model.heads)
    growths = transfer.growths(model.arch, params, nn.unbox(base.abstract_params()), roles)
    flat_roles = flatten_dict(roles)

    def factor(path: Path, growth: transfer.Growth) -> float:
        if optim.name == "muon" and optimizer.muon_or_adam(path, flat_roles[path]) == "muon":
            # The orthogonal update should grow as sqrt(out / in) (Qiu et al. 2025). Ours has sqrt(longer side) in it.
            return (growth.fan_out / growth.fan_in / growth.longer_side) ** 0.5
        if optim.name == "adafactor" and optim.relative:  # The weights' own size is half of the way there.
            return growth.fan_in**-0.5
        return 1 / growth.fan_in

    return map_with_path(factor, growths)


def with_smaller_eps(optim: Optim, arch: Filled) -> Optim:
    """Under the rules, gradients shrink with width and depth, and Adam's epsilon follows them."""
    return dataclasses.replace(optim, eps=optim.eps * arch.branch_scale / arch.width_ratio)
