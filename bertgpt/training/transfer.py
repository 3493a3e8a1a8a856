"""The transfer rules that are part of the optimizer. `model/transfer.py` has the others."""

import dataclasses

import flax.linen as nn
from flax.traverse_util import flatten_dict

from bertgpt.model import transfer
from bertgpt.model.arch import Filled
from bertgpt.model.stacking import Params, Path, map_with_path
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Optim
from bertgpt.training import optimizer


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
