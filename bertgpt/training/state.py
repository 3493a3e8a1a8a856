"""All that the train step carries from one step to the next, and how it is sharded."""

import math
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec

from bertgpt.devices import sharding
from bertgpt.model.stacking import Params, Path, is_stacked, map_with_path, repeat_for_layers
from bertgpt.settings import Optim
from bertgpt.training import optimizer
from bertgpt.training.spikes import History, new_history

_MIN_SHARDED_SIZE = 1024  # Optimizer state of fewer elements is replicated.


class State(NamedTuple):
    params: Params
    """Those that are trained."""
    optimizer: Any
    frozen: Params
    """Those that an adapter leaves as they are."""
    ema: Params | None = None
    """With `optim.ema`, the average of `params`."""
    spikes: History | None = None

    @property
    def saved(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        trees = {name: tree for name, tree in self._asdict().items() if name != "frozen"}
        return {name: tree for name, tree in trees.items() if jax.tree.leaves(tree)}


def new(optim: Optim, params: Params, frozen: Params, roles: Params) -> State:
    ema = params if optim.ema else None
    history = new_history() if optim.skip_spikes else None
    return State(params, optimizer.init(optim, params, roles), frozen, ema, history)


def abstract(optim: Optim, params: Params, frozen: Params, roles: Params, mesh: sharding.AnyMesh) -> State:
    """The shapes and shardings of `new`, from those of the parameters.

    State of a parameter's shape is sharded like that parameter, and any other along its largest axis.
    """
    params_by_path = dict(jax.tree.leaves_with_path(params)) | dict(jax.tree.leaves_with_path(_unstacked(params)))

    def sharding_for(path: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
        keys = [entry for entry in path if isinstance(entry, jax.tree_util.DictKey)]
        for start in range(len(keys)):  # The path of a parameter's state ends with the parameter's own.
            param = params_by_path.get(tuple(keys[start:]))
            if param is not None and param.shape == shape:
                return param.sharding
        if math.prod(shape) < _MIN_SHARDED_SIZE:
            return sharding.replicated(mesh)
        return sharding.along_largest(mesh, shape)

    def sharded(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding_for(path, leaf.shape))

    shapes = jax.eval_shape(lambda params: new(optim, params, {}, roles), params)
    return jax.tree.map_with_path(sharded, shapes)._replace(params=params, frozen=frozen)


def _unstacked(params: Params) -> Params:
    """`unstack`, for abstract parameters with shardings."""

    def one_layer(path: Path, param: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if not is_stacked(path):
            return param
        layer_sharding = NamedSharding(param.sharding.mesh, PartitionSpec(*param.sharding.spec[1:]))
        return jax.ShapeDtypeStruct(param.shape[1:], param.dtype, sharding=layer_sharding)

    return repeat_for_layers(map_with_path(one_layer, params), params)
