"""The one train step, jitted over the mesh."""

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


class State(NamedTuple):
    params: Params
    """Those that are trained."""
    optimizer: Any
    frozen: Params

    @property
    def saved(self) -> dict[str, Any]:
        """What a checkpoint holds."""
        return {"params": self.params, "optimizer": self.optimizer}


class Result(NamedTuple):
    """By target: the summed loss, and the total weight that it is a sum over."""

    losses: dict[str, Array]
    weights: dict[str, Array]
    grad_norm: Array | float = 0.0


def _key(seed: Array, purpose: int) -> Array:
    # Unlike `rbg`, threefry gives the same bits however an array is split.
    return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), purpose)


def _weights(batch: Batch) -> dict[str, Array]:
    return {name: target.weights.sum() for name, target in batch.targets.items()}


@dataclass(frozen=True)
class Trainer:
    model: Transformer
    task: Task
    optim: Optim
    accumulate: int
    mesh: Any  # An abstract one can lower the step, and cannot run it.
    adapter: Adapter = Adapter()

    @functools.cached_property
    def abstract_state(self) -> State:
        """Shapes and shardings. Optimizer state that mirrors a parameter is split like it; the rest is small."""
        (params, frozen), _ = sharding.place(self.mesh, lora.abstract_parts(self.model, self.adapter))
        by_path = dict(jax.tree.leaves_with_path(params))

        def place(path: tuple[Any, ...], leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            twin = next((by_path[path[i:]] for i in range(len(path)) if path[i:] in by_path), None)
            split = twin.sharding if twin is not None and twin.shape == leaf.shape else sharding.whole(self.mesh)
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=split)

        state = jax.eval_shape(optimizer.direction(self.optim).init, params)
        return State(params, jax.tree.map_with_path(place, state), frozen)

    @property
    def trained(self) -> int:
        """How many parameters."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state.params))

    def new_state(self, seed: Any, without: tuple[str, ...] = ()) -> State:
        """Each device makes only its own part. The parameters' top-level parts in `without` are left out."""
        return self._initialise(seed, without)

    @functools.cached_property
    def _initialise(self) -> Any:
        def initialise(seed: Array, without: tuple[str, ...]) -> State:
            boxed = self.model.new_params(_key(seed, 0))
            params, frozen = nn.unbox(lora.split(self.adapter, self.model.arch, boxed, _key(seed, 2)))
            state = State(params, optimizer.direction(self.optim).init(params), frozen)
            state = jax.lax.with_sharding_constraint(state, sharding.of(self.abstract_state))
            params, frozen = ({name: part for name, part in tree.items() if name not in without} for tree in state[::2])
            return State(params, state.optimizer, frozen)

        return jax.jit(initialise, static_argnums=1)

    @functools.cached_property
    def step(self) -> Any:
        """`(state, batch, seed, step, lr) -> (state, result)`. The old state's buffers are reused."""
        state, whole = sharding.of(self.abstract_state), sharding.whole(self.mesh)
        inputs = state, sharding.by_rows(self.mesh), whole, whole, whole
        return jax.jit(self.train_step, in_shardings=inputs, out_shardings=(state, whole), donate_argnums=0)

    def trace(self, batch: Batch) -> Any:
        """`step`, for batches of these shapes. It needs no state, and so no real device."""
        scalars = (jax.ShapeDtypeStruct((), dtype) for dtype in (jnp.uint32, jnp.uint32, jnp.float32))
        return self.step.trace(self.abstract_state, batch, *scalars)

    def compile(self, batch: Batch) -> Any:
        return self.trace(batch).lower().compile()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        with sharding.using(self.mesh), matmul_precision(self.model.compute.dtype):
            yield

    @functools.cached_property
    def evaluate(self) -> Any:
        """`(params, batch) -> result`, for the task's validation batches."""

        def eval_step(params: Params, batch: Batch) -> Result:
            with self.tracing():
                return Result(self.losses(self.task.for_validation(), params, batch, None), _weights(batch))

        return jax.jit(eval_step, out_shardings=sharding.whole(self.mesh))

    def train_step(self, state: State, batch: Batch, seed: Array, step: Array, lr: Array) -> tuple[State, Result]:
        with self.tracing():
            rows = jnp.arange(len(batch.last.ids))
            keys_B = jax.vmap(jax.random.fold_in, (None, 0))(jax.random.fold_in(_key(seed, 1), step), rows)
            grads, losses = self.gradients(state.params, batch, keys_B, state.frozen)
            shardings = sharding.of(self.abstract_state.params)
            with jax.named_scope("optimizer"):
                params, moments, grad_norm = optimizer.update(
                    self.optim, state.params, state.optimizer, grads, lr, self.model.compute.dtype, shardings
                )
            return State(params, moments, state.frozen), Result(losses, _weights(batch), grad_norm)

    def gradients(
        self, params: Params, batch: Batch, keys_B: Array, frozen: Params | None = None
    ) -> tuple[Params, dict[str, Array]]:
        """Of the whole batch's loss. Each micro-batch is divided by the whole batch's weights, so they just add."""
        totals = {name: jnp.where(weight > 0, weight, 1) for name, weight in _weights(batch).items()}

        @functools.partial(jax.grad, has_aux=True)
        def gradient(params: Params, frozen: Params, batch: Batch, keys_B: Array) -> tuple[Array, dict[str, Array]]:
            losses = self.losses(self.task, lora.merge(self.adapter, params, frozen), batch, keys_B)
            return sum((loss / totals[name] for name, loss in losses.items()), jnp.zeros(())), losses

        if self.accumulate == 1:
            return gradient(params, frozen or {}, batch, keys_B)
        return self._accumulated(gradient, params, frozen or {}, (batch, keys_B))

    def _accumulated(self, gradient: Any, params: Params, frozen: Params, rows: Any) -> tuple[Params, dict[str, Array]]:
        """Replicas of the model each add up the gradients of their own rows, and their sums meet once, at the end."""
        across = tuple(axis for axis in self.model.compute.replica_axes if self.mesh.shape[axis] > 1)
        replicas = math.prod(self.mesh.shape[axis] for axis in across)
        like = self.abstract_state

        def as_in_a_replica(tree: Params, like: Params) -> Params:
            specs = jax.tree.map(lambda leaf: sharding.without(across, leaf.sharding.spec), like)
            return jax.lax.with_sharding_constraint(tree, specs)

        params = as_in_a_replica(params, like.params)
        frozen = as_in_a_replica(frozen, like.frozen)

        def add(so_far: Params, micro_batch: Any) -> tuple[Params, dict[str, Array]]:
            grads, losses = gradient(params, frozen, *micro_batch)
            return as_in_a_replica(jax.tree.map(jnp.add, so_far, grads), like.params), losses

        def one_replica(micro_batches: Any) -> tuple[Params, dict[str, Array]]:
            with sharding.using(self.mesh, but=across):
                return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, params), micro_batches)

        def to_micro_batches(x_B: Array) -> Array:
            """A micro-batch takes every n-th row, so no row changes device."""
            return x_B.reshape(replicas, -1, self.accumulate, *x_B.shape[1:]).swapaxes(1, 2)

        grads, losses = partition.map_shards(one_replica, across)(jax.tree.map(to_micro_batches, rows))
        grads = jax.tree.map(lambda each: each.sum(0), grads)
        return jax.lax.with_sharding_constraint(grads, sharding.of(like.params)), jax.tree.map(jnp.sum, losses)

    def losses(self, task: Task, params: Params, batch: Batch, keys_B: Array | None) -> dict[str, Array]:
        model = self.model.bind({"params": unstack(params) if self.model.compute.unroll else params})
        return task.loss(model, model(batch, keys_B), batch)
