"""What each parameter is for, and how it is sharded if its layer does not say. Neither depends on its name.

The role decides weight decay, the optimizer's groups, and what Muon and LoRA take.
"""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import flax.struct

from bertgpt.model.stacking import Params, Path, is_stacked, map_with_path
from bertgpt.utils.errors import require

ROLES = ("embedding", "head", "matrices", "vectors")


class WithRole(nn.LogicallyPartitioned):
    role: str = flax.struct.field(pytree_node=False, default="")


def with_role(init: Callable[..., Any], role: str) -> Callable[..., Any]:
    """Wraps an initializer, for a parameter whose shape would suggest another role, as a table of embeddings does."""
    require(role in ROLES, f"a parameter's role must be one of {', '.join(ROLES)}, not {role!r}")

    def boxed_init(*arguments: Any, **options: Any) -> WithRole:
        param = init(*arguments, **options)
        value = _value(param)
        require(role != "matrices" or value.ndim >= 2, f"a parameter of shape {value.shape} cannot be a matrix")
        return WithRole(value, getattr(param, "names", default_axes(value.shape)), role=role)

    return boxed_init


def of(params: Params) -> Params:
    """The role of each parameter. A layer's own word is in the box, so pass them boxed."""
    return map_with_path(_role, params)


def _role(path: Path, param: Any) -> str:
    if isinstance(param, WithRole):
        return param.role
    rank = _value(param).ndim - is_stacked(path)
    if rank < 2:
        return "vectors"
    if is_stacked(path):
        return "matrices"
    return "embedding" if path[0] in ("embedding", "encoder", "decoder", "generator") else "head"


def _value(param: Any) -> Any:
    return param.value if isinstance(param, nn.Partitioned) else param


def default_axes(shape: tuple[int, ...]) -> tuple[str | None, ...]:
    """Logical axes that shard an array along its largest. A vector is small, and is left whole."""
    axes: list[str | None] = [None] * len(shape)
    if len(shape) >= 2:
        axes[shape.index(max(shape))] = "embed"
    return tuple(axes)


def with_axes(params: Params) -> Params:
    """Boxes the layers' parameters that name no logical axes, as plain Flax's do not."""

    def box(path: Path, param: Any) -> Any:
        if isinstance(param, nn.Partitioned):
            return param
        require(hasattr(param, "shape"), f"the parameter {'/'.join(path)} must be one array")
        return nn.LogicallyPartitioned(param, ("layers", *default_axes(param.shape[1:])))

    return map_with_path(box, params)
