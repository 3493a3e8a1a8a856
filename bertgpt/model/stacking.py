"""How the layers' arrays are laid out in a tree of parameters.

Layers that are alike are stacked along a leading axis, as in `decoder/layers/mlp/up/kernel`. Where a pattern makes
them differ, each place in the pattern has its own stack, as in `decoder/layers/block_1_of_2/mlp/router`.
Unstacked, each layer has a name: `decoder/layer_3/mlp/up/kernel`.
"""

import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

Params = dict[str, Any]
Path = tuple[Any, ...]  # The keys on the way to an array.

_PLACE_IN_PATTERN = re.compile(r"block_(\d+)_of_(\d+)")


def place_name(place: int, period: int) -> str:
    return f"block_{place}_of_{period}"


def is_stacked(path: Path) -> bool:
    """Whether the array's first axis counts layers."""
    return "layers" in path


def inside_block(path: Path) -> Path:
    """The part of a stacked array's path that its block chose."""
    rest = path[path.index("layers") + 1 :]
    return rest[1:] if _PLACE_IN_PATTERN.fullmatch(rest[0]) else rest


def layer_indices(path: Path, count: int) -> range:
    """The layers that a stack of `count` arrays belongs to."""
    in_pattern = _PLACE_IN_PATTERN.fullmatch(path[path.index("layers") + 1])
    if not in_pattern:
        return range(count)
    place, period = map(int, in_pattern.groups())
    return range(place, count * period, period)


def map_with_path(function: Callable[[Path, Any], Any], params: Params) -> Params:
    """Unlike JAX's, it takes a parameter that is boxed with its axes for one leaf."""
    return unflatten_dict({path: function(path, value) for path, value in flatten_dict(params).items()})


def unstacked_paths(path: Path, count: int) -> list[Path]:
    stack = path[: path.index("layers")]
    return [(*stack, f"layer_{index}", *inside_block(path)) for index in layer_indices(path, count)]


def unstack(params: Params) -> Params:
    """Replaces each `[layers, ...]` stack by `layer_0`, `layer_1`, ..., which `Stack` runs unrolled."""
    flat = {}
    for path, value in flatten_dict(params).items():
        if not is_stacked(path):
            flat[path] = value
            continue
        arrays, structure = jax.tree.flatten(value)  # What Flax has sown is a tuple of arrays.
        layers = list(zip(*map(jnp.unstack, arrays), strict=True))
        for layer_path, layer_arrays in zip(unstacked_paths(path, len(layers)), layers, strict=True):
            flat[layer_path] = jax.tree.unflatten(structure, layer_arrays)
    return unflatten_dict(flat)


def restack(unstacked: Params, like: Params) -> Params:
    """The inverse of `unstack`."""
    flat = flatten_dict(unstacked)
    stacked = {}
    for path, array in flatten_dict(like).items():
        if is_stacked(path):
            stacked[path] = jnp.stack([flat[layer_path] for layer_path in unstacked_paths(path, len(array))])
        else:
            stacked[path] = flat[path]
    return unflatten_dict(stacked)


def repeat_for_layers(labels: Params, like: Params) -> Params:
    """Turns a tree of labels for the arrays of `like` into one for `unstack(like)`."""
    flat_labels = flatten_dict(labels)
    repeated: dict[Path, Any] = {}
    for path, array in flatten_dict(like).items():
        paths = unstacked_paths(path, array.shape[0]) if is_stacked(path) else [path]
        repeated |= dict.fromkeys(paths, flat_labels[path])
    return unflatten_dict(repeated)
