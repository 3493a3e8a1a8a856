"""The one train step: forward, backward, gradient accumulation and the update, jitted over the mesh."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Batch
from bertgpt.devices import sharding
from bertgpt.model import lora, partition
from bertgpt.model.arch import Adapter
from bertgpt.model.matmul import matmul_precision
from bertgpt.model.stack import Params, unstack
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Optim
from bertgpt.tasks import Task
from bertgpt.training import optimizer

# Each use of the seed folds in its own number. They are part of the run format.
_INIT_STREAM = 0
_DROPOUT_STREAM = 1
_LORA_STREAM = 2

Losses = dict[str, Array]
"""By target, each a weighted sum."""


class State(NamedTuple):
    params: Params
    """Those that are trained."""
    optimizer: Any
    frozen: Params
    """Those that an adapter leaves as they are."""

    @property
    def saved(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {"params": self.params, "optimizer": self.optimizer}


class Result(NamedTuple):
    """By target: the summed loss, and the total weight that it is a sum over."""

    losses: Losses
    weights: dict[str, Array]
    grad_norm: Array | float = 0.0


@dataclass(frozen=True)
class Trainer:
    """`train_step` is the algorithm. `step` is the same, jitted over the mesh."""

    model: Transformer
    task: Task
    optim: Optim
    accumulate: int
    mesh: Any  # An abstract one can lower the step, and cannot run it.
    adapter: Adapter = Adapter()

    def train_step(self, state: State, batch: Batch, seed: Array, step: Array, lr: Array) -> tuple[State, Result]:
        with self.tracing():
            keys_B = _dropout_keys(seed, step, rows=len(batch.last.ids))
            grads, losses = self.gradients(state.params, batch, keys_B, state.frozen)
            shardings = sharding.of(self.abstract_state.params)
            with jax.named_scope("optimizer"):
                params, optimizer_state, grad_norm = optimizer.update(
                    self.optim, state.params, state.optimizer, grads, lr, self.model.compute.dtype, shardings
                )
            return State(params, optimizer_state, state.frozen), Result(losses, _total_weights(batch), grad_norm)

    def gradients(
        self, params: Params, batch: Batch, keys_B: Array, frozen: Params | None = None
    ) -> tuple[Params, Losses]:
        """The gradients of the batch's mean loss, and its summed losses."""
        # A micro-batch's loss is divided by the whole batch's weight, so the micro-batches' gradients simply add.
        divisors = {name: jnp.where(weight > 0, weight, 1) for name, weight in _total_weights(batch).items()}

        def mean_loss(params: Params, frozen: Params, batch: Batch, keys_B: Array) -> tuple[Array, Losses]:
            losses = self.losses(self.task, lora.merge(self.adapter, params, frozen), batch, keys_B)
            total = jnp.zeros(())
            for name, loss in losses.items():
                total += loss / divisors[name]
            return total, losses

        grad_fn = jax.grad(mean_loss, has_aux=True)
        if self.accumulate == 1:
            return grad_fn(params, frozen or {}, batch, keys_B)
        return self._accumulate_gradients(grad_fn, params, frozen or {}, batch, keys_B)

    def losses(self, task: Task, params: Params, batch: Batch, keys_B: Array | None) -> Losses:
        """The forward pass. With no `keys_B` there is no dropout."""
        if self.model.compute.unroll:
            params = unstack(params)
        model = self.model.bind({"params": params})
        x_BLD = model(batch, keys_B)
        return task.loss(model, x_BLD, batch)

    def _accumulate_gradients(
        self, grad_fn: Any, params: Params, frozen: Params, batch: Batch, keys_B: Array
    ) -> tuple[Params, Losses]:
        """Gradient accumulation. Each replica sums over its own micro-batches, and one all-reduce follows."""
        replica_axes = tuple(axis for axis in self.model.compute.replica_axes if self.mesh.shape[axis] > 1)
        replicas = math.prod(self.mesh.shape[axis] for axis in replica_axes)
        abstract = self.abstract_state

        def gather_for_replicas(tree: Params, like: Params) -> Params:
            specs = jax.tree.map(lambda leaf: sharding.without(replica_axes, leaf.sharding.spec), like)
            return jax.lax.with_sharding_constraint(tree, specs)

        params = gather_for_replicas(params, abstract.params)
        frozen = gather_for_replicas(frozen, abstract.frozen)

        def add_micro_batch(summed: Params, micro_batch: tuple[Batch, Array]) -> tuple[Params, Losses]:
            grads, losses = grad_fn(params, frozen, *micro_batch)
            summed = jax.tree.map(jnp.add, summed, grads)
            return gather_for_replicas(summed, abstract.params), losses

        def one_replica(micro_batches: tuple[Batch, Array]) -> tuple[Params, Losses]:
            with sharding.using(self.mesh, but=replica_axes):
                zeros = jax.tree.map(jnp.zeros_like, params)
                return jax.lax.scan(add_micro_batch, zeros, micro_batches)

        def to_micro_batches(x_B: Array) -> Array:
            """`[replicas, accumulate, rows, ...]`. A micro-batch takes every n-th row, so no row changes device."""
            return x_B.reshape(replicas, -1, self.accumulate, *x_B.shape[1:]).swapaxes(1, 2)

        micro_batches = jax.tree.map(to_micro_batches, (batch, keys_B))
        grads, losses = partition.map_shards(one_replica, replica_axes)(micro_batches)
        grads = jax.tree.map(lambda by_replica: by_replica.sum(0), grads)
        grads = jax.lax.with_sharding_constraint(grads, sharding.of(abstract.params))
        return grads, jax.tree.map(jnp.sum, losses)

    # Compiling the step for the mesh.

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Inside, the layers' sharding constraints and the matmul precision take effect."""
        with sharding.using(self.mesh), matmul_precision(self.model.compute.dtype):
            yield

    @functools.cached_property
    def step(self) -> Any:
        """`(state, batch, seed, step, lr) -> (state, result)`. The old state's buffers are donated."""
        state = sharding.of(self.abstract_state)
        batch = sharding.by_rows(self.mesh)
        replicated = sharding.replicated(self.mesh)
        return jax.jit(
            self.train_step,
            in_shardings=(state, batch, replicated, replicated, replicated),
            out_shardings=(state, replicated),
            donate_argnums=0,
        )

    def trace(self, batch: Batch) -> Any:
        """`step`, for batches of these shapes. It needs no state, and so no real device."""
        seed = jax.ShapeDtypeStruct((), jnp.uint32)
        step = jax.ShapeDtypeStruct((), jnp.uint32)
        lr = jax.ShapeDtypeStruct((), jnp.float32)
        return self.step.trace(self.abstract_state, batch, seed, step, lr)

    def compile(self, batch: Batch) -> Any:
        return self.trace(batch).lower().compile()

    @functools.cached_property
    def evaluate(self) -> Any:
        """`(params, batch) -> result`, for the task's validation batches."""

        def eval_step(params: Params, batch: Batch) -> Result:
            with self.tracing():
                losses = self.losses(self.task.for_validation(), params, batch, None)
                return Result(losses, _total_weights(batch))

        return jax.jit(eval_step, out_shardings=sharding.replicated(self.mesh))

    # The state.

    @functools.cached_property
    def abstract_state(self) -> State:
        """Shapes and shardings. Optimizer state of a parameter's shape is sharded like it, and the rest is small."""
        (params, frozen), _ = sharding.place(self.mesh, lora.abstract_parts(self.model, self.adapter))
        params_by_path = dict(jax.tree.leaves_with_path(params))

        def sharding_for(path: tuple[Any, ...], shape: tuple[int, ...]) -> Any:
            for start in range(len(path)):  # The path of a parameter's state ends with the parameter's own.
                param = params_by_path.get(path[start:])
                if param is not None and param.shape == shape:
                    return param.sharding
            return sharding.replicated(self.mesh)

        def sharded(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding_for(path, leaf.shape))

        optimizer_state = jax.eval_shape(optimizer.direction(self.optim).init, params)
        return State(params, jax.tree.map_with_path(sharded, optimizer_state), frozen)

    @property
    def trained(self) -> int:
        """The number of parameters that are trained."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state.params))

    def new_state(self, seed: Any, without: tuple[str, ...] = ()) -> State:
        """Each device makes only its own shard. The parameters' top-level parts in `without` are left out."""
        return self._initialise(seed, without)

    @functools.cached_property
    def _initialise(self) -> Any:
        def initialise(seed: Array, without: tuple[str, ...]) -> State:
            boxed = self.model.new_params(_key(seed, _INIT_STREAM))
            params, frozen = nn.unbox(lora.split(self.adapter, self.model.arch, boxed, _key(seed, _LORA_STREAM)))
            state = State(params, optimizer.direction(self.optim).init(params), frozen)
            state = jax.lax.with_sharding_constraint(state, sharding.of(self.abstract_state))
            params = {name: part for name, part in state.params.items() if name not in without}
            frozen = {name: part for name, part in state.frozen.items() if name not in without}
            return State(params, state.optimizer, frozen)

        return jax.jit(initialise, static_argnums=1)


def _key(seed: Array, stream: int) -> Array:
    # Unlike `rbg`, threefry gives the same bits however an array is sharded.
    return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), stream)


def _dropout_keys(seed: Array, step: Array, rows: int) -> Array:
    """One for each row, so that neither the mesh nor accumulation changes what is dropped."""
    step_key = jax.random.fold_in(_key(seed, _DROPOUT_STREAM), step)
    return jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(rows))


def _total_weights(batch: Batch) -> dict[str, Array]:
    return {name: target.weights.sum() for name, target in batch.targets.items()}
