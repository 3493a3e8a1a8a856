"""The transfer rules that are part of the model: how its initial weights follow from those at `model.base_width`.

They are muP's (Yang et al. 2022), with CompleteP's residual branches (Dey et al. 2025). `Arch` has the two factors of
the forward pass, and `training/transfer.py` the learning rates. Each parameter is compared with the same parameter of
the base model, so the rules reach a user's layers too.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict

from bertgpt.model.arch import Filled
from bertgpt.model.stacking import Params, Path, inside_block, is_stacked, map_with_path
from bertgpt.utils import console

_LM_HEAD = ("output", "table")
_BRANCH_OUTPUTS = ("out", "down", "experts_down")


class Growth(NamedTuple):
    """How many times larger a matrix is than in the base model."""

    fan_in: float = 1.0
    fan_out: float = 1.0
    longer_side: float = 1.0


def base_arch(arch: Filled) -> Filled:
    """The architecture at `model.base_width`, as deep as it is now. A layer's own fields stay as they are."""
    assert arch.base_width
    heads = max(1, round(arch.heads / arch.width_ratio))
    head_size = arch.head_size
    if heads % 2 != arch.heads % 2:  # A layer may pair its heads, so the head size shrinks instead.
        heads = arch.heads
        head_size = 2 * max(1, round(head_size / arch.width_ratio / 2))
    return dataclasses.replace(
        arch,
        width=arch.base_width,
        heads=heads,
        head_size=head_size,
        kv_heads=scaled_kv_heads(arch, heads),
        mlp_width=max(1, round(arch.mlp_width / arch.width_ratio)),
    )


def scaled_kv_heads(arch: Filled, heads: int) -> int:
    """The key and value heads that go with `heads`: in `arch`'s proportion, or fewer so that they divide it."""
    return math.gcd(heads, max(1, arch.kv_heads * heads // arch.heads))


def growths(arch: Filled, params: Params, base_params: Params, roles: Params) -> Params:
    """A `Growth` for each of `params`. Tables, vectors, LoRA's factors and the LM head count as not having grown."""
    flat_base = flatten_dict(base_params)
    flat_roles = flatten_dict(roles)

    def growth(path: Path, param: jnp.ndarray) -> Growth:
        if flat_roles[path] not in ("matrices", "head") or path == _LM_HEAD or path not in flat_base:
            return Growth()
        shape = param.shape
        base_shape = flat_base[path].shape
        # In a kernel of [width, heads, head size], the heads are outputs. No input grows faster than the width.
        inputs = math.prod(shape[:-1]) / math.prod(base_shape[:-1])
        fan_in = min(inputs, arch.width_ratio, key=lambda ratio: abs(math.log(ratio)))
        _warn_if_inputs_are_unclear(path, shape, base_shape)
        return Growth(fan_in, shape[-1] / base_shape[-1], max(shape[-2:]) / max(base_shape[-2:]))

    return map_with_path(growth, params)


def _warn_if_inputs_are_unclear(path: Path, shape: tuple[int, ...], base_shape: tuple[int, ...]) -> None:
    """[rank, heads, head size] looks like [experts, width, rank], but its growing axis is an output."""
    axes = len(shape) - 1 if is_stacked(path) else len(shape)
    has_grown = [size != base_size for size, base_size in zip(shape, base_shape, strict=True)]
    is_unclear = axes > 2 and sum(has_grown) == 1 and not has_grown[-1]
    if is_unclear and not path[-1].startswith("experts_"):
        console.say_once(
            f"warning: the transfer rules take the axis of {'/'.join(path)} that grows with the width to be an input. "
            "If it is an output or a batch of matrices, give the parameter two axes and reshape it"
        )


def rescale(arch: Filled, params: Params, base_params: Params, roles: Params) -> Params:
    """Gives each new matrix the RMS of the base model's, over the square root of how much its fan-in has grown."""
    flat_base = flatten_dict(base_params)
    flat_roles = flatten_dict(roles)
    flat_growths = flatten_dict(growths(arch, params, base_params, roles))

    def rescaled(path: Path, param: jnp.ndarray) -> jnp.ndarray:
        if flat_roles[path] not in ("matrices", "head"):
            return param
        wanted_rms = _rms(flat_base[path]) * flat_growths[path].fan_in ** -0.5
        return param * wanted_rms / jnp.maximum(_rms(param), jnp.finfo(param.dtype).tiny)

    return map_with_path(rescaled, params)


def _rms(x: jnp.ndarray) -> jnp.ndarray:
    return jnp.sqrt(jnp.square(x).mean())


def fold(arch: Filled, params: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Flat parameters that give the same logits without the rules' two factors, for the built-in layers."""
    folded = dict(params)
    for name, param in params.items():
        path = tuple(name.split("/"))
        if is_stacked(path) and inside_block(path)[1] in _BRANCH_OUTPUTS:
            folded[name] = param * np.float32(arch.branch_scale)
    if not arch.token_head:
        return folded

    # The logits' factor goes into the LM head. If that is the embedding, it goes into the last norm before it.
    factor: Any = np.float32(arch.logit_scale)
    last_stack = arch.stacks[-1]
    if not arch.tied:
        prefix = "output/table"
    elif arch.output_transform:
        prefix = "transform/norm/"
    elif arch.norm_position == "pre":
        prefix = f"{last_stack}/final_norm/"
    else:
        prefix = f"{last_stack}/layers/mlp_norm/"
        factor = np.array([1] * (arch.depth(last_stack) - 1) + [factor], np.float32)[:, None]
    return folded | {name: param * factor for name, param in params.items() if name.startswith(prefix)}
