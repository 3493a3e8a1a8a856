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
import optax
from jax import Array

from bertgpt.batch import Batch
from bertgpt.devices import sharding
from bertgpt.model import lora, partition, roles, sown
from bertgpt.model.arch import Adapter
from bertgpt.model.matmul import matmul_precision
from bertgpt.model.stacking import Params, unstack
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Optim
from bertgpt.tasks import Task
from bertgpt.training import layer_statistics, optimizer, spikes, transfer
from bertgpt.training import state as train_state
from bertgpt.training.state import State
from bertgpt.utils.errors import require

# Each use of the seed folds in its own number. They are part of the run format.
_INIT_STREAM = 0
_DROPOUT_STREAM = 1
_LORA_STREAM = 2

Losses = dict[str, Array]
"""By target, each a weighted sum."""


class Result(NamedTuple):
    """By target: the summed loss, and the total weight that it is a sum over."""

    losses: Losses
    weights: dict[str, Array]
    grad_norm: Array | float = 0.0
    metrics: dict[str, Array] | None = None
    """This step's other values, by their names in `metrics.jsonl`."""


class Forward(NamedTuple):
    """What a forward pass gives. Over micro-batches, all but `maxima` add up."""

    loss: Array
    """What is minimised: the mean losses of the task and of the layers."""
    losses: Losses
    means: dict[str, Array]
    maxima: dict[str, Array]


class Totals(NamedTuple):
    """What the global batch's sums are divided by, so that its micro-batches' gradients simply add."""

    weights: dict[str, Array]
    """By target."""
    tokens: dict[str, Array]
    """By stack, without padding."""

    @classmethod
    def of(cls, batch: Batch) -> "Totals":
        weights = {name: target.weights.sum() for name, target in batch.targets.items()}
        return cls(weights, {stack: real_BL.sum() for stack, real_BL in sown.real_tokens(batch).items()})

    def weight(self, name: str) -> Array:
        """A term of the loss that has no target of its name is weighed as the main target is."""
        main = "tokens" if "tokens" in self.weights else min(self.weights)
        return self.weights.get(name, self.weights[main])

    def mean(self, name: str, summed: Array) -> Array:
        return summed / jnp.where(self.weight(name) > 0, self.weight(name), 1)


@dataclass(frozen=True)
class Trainer:
    """`train_step` is the algorithm. `step` is the same, jitted over the mesh."""

    model: Transformer
    task: Task
    optim: Optim
    accumulate: int
    mesh: Any  # An abstract one can lower the step, and cannot run it.
    adapter: Adapter = Adapter()
    measures_layers: bool = False  # For `log.layers`. The loop uses such a step only where it logs.

    def train_step(self, state: State, batch: Batch, seed: Array, step: Array, lr: Array) -> tuple[State, Result]:
        with self.tracing():
            keys_B = _dropout_keys(seed, step, rows=len(batch.last.ids))
            grads, forward = self.gradients(state.params, batch, keys_B, state.frozen)
            with jax.named_scope("optimizer"):
                new_state, grad_norm = self.update(state, grads, lr, forward.loss)
            metrics = forward.means | forward.maxima

            if state.spikes:
                is_spike, history = spikes.detect(state.spikes, forward.loss, grad_norm)
                new_state = optax.tree.where(is_spike, state, new_state)._replace(spikes=history)
                metrics["train/skipped"] = is_spike
            if state.ema:
                new_state = new_state._replace(ema=_moving_average(state.ema, new_state.params, self.optim.ema, step))
            if self.measures_layers:
                metrics |= layer_statistics.of_update(state.params, new_state.params, grads, self.roles)

            totals = Totals.of(batch)
            weights = {name: totals.weight(name) for name in forward.losses}
            return new_state, Result(forward.losses, weights, grad_norm, metrics)

    def update(self, state: State, grads: Params, lr: Array, loss: Array) -> tuple[State, Array]:
        """The state after the optimizer's step, and the gradient's norm."""
        shardings = sharding.of(self.abstract_state.params)
        dtype = self.model.compute.dtype
        optim = transfer.with_smaller_eps(self.optim, self.model.arch)
        rate_factors = None
        if not self.adapter.freezes:
            rate_factors = transfer.rate_factors(self.model, optim, state.params, self.roles)
        params, optimizer_state, grad_norm = optimizer.update(
            optim, state.params, state.optimizer, grads, lr, dtype, shardings, self.roles, loss, rate_factors
        )
        return state._replace(params=params, optimizer=optimizer_state), grad_norm

    def gradients(
        self, params: Params, batch: Batch, keys_B: Array, frozen: Params | None = None
    ) -> tuple[Params, Forward]:
        """The gradients of the batch's mean loss."""
        totals = Totals.of(batch)

        def mean_loss(params: Params, frozen: Params, batch: Batch, keys_B: Array) -> tuple[Array, Forward]:
            forward = self.forward(lora.merge(self.adapter, params, frozen), batch, keys_B, totals)
            return forward.loss, forward

        grad_fn = jax.grad(mean_loss, has_aux=True)
        if self.accumulate == 1:
            return grad_fn(params, frozen or {}, batch, keys_B)
        return self._accumulate_gradients(grad_fn, params, frozen or {}, batch, keys_B)

    def forward(self, params: Params, batch: Batch, keys_B: Array, totals: Totals) -> Forward:
        """The forward pass of training, on a batch or a micro-batch."""
        collections = [sown.LOSSES, sown.METRICS, sown.Z_LOSS]
        if self.measures_layers:
            collections += [sown.MEANS, sown.MAXIMA]
        model = self._bind(self.model.clone(z_loss=self.task.z_loss), params, collections)
        batch, earlier_losses = self.task.before_forward(model, batch, keys_B)
        x_BLD = model(batch, keys_B)
        layers = sown.summarise(model.variables, batch, totals.tokens, self.measures_layers)
        losses = earlier_losses | _task_losses(self.task, model, x_BLD, batch)

        means = dict(layers.means)
        if self.task.z_loss:
            require(model.has_variable(sown.Z_LOSS, "sum"), "task.z_loss is set, and this task predicts no tokens")
            means["train/z_loss"] = totals.mean("tokens", jnp.stack(model.get_variable(sown.Z_LOSS, "sum")).sum())
        for name in losses:
            require(f"train/{name}_loss" not in means, f"both the task and the model have a loss called {name}")

        loss = layers.loss + sum(totals.mean(name, summed) for name, summed in losses.items())
        return Forward(jnp.asarray(loss), losses, means, layers.maxima)

    def _bind(self, model: Transformer, params: Params, collections: list[str]) -> Transformer:
        if model.compute.unroll:
            params = unstack(params)
        return model.bind({"params": params}, mutable=collections)

    def _accumulate_gradients(
        self, grad_fn: Any, params: Params, frozen: Params, batch: Batch, keys_B: Array
    ) -> tuple[Params, Forward]:
        """Gradient accumulation. Each replica sums over its own micro-batches, and one all-reduce follows."""
        replica_axes = tuple(axis for axis in self.model.compute.replica_axes if self.mesh.shape[axis] > 1)
        replicas = math.prod(self.mesh.shape[axis] for axis in replica_axes)
        abstract = self.abstract_state

        def gather_for_replicas(tree: Params, like: Params) -> Params:
            specs = jax.tree.map(lambda leaf: sharding.without(replica_axes, leaf.sharding.spec), like)
            return jax.lax.with_sharding_constraint(tree, specs)

        params = gather_for_replicas(params, abstract.params)
        frozen = gather_for_replicas(frozen, abstract.frozen)

        def add_micro_batch(summed: Params, micro_batch: tuple[Batch, Array]) -> tuple[Params, Forward]:
            grads, forward = grad_fn(params, frozen, *micro_batch)
            summed = jax.tree.map(jnp.add, summed, grads)
            return gather_for_replicas(summed, abstract.params), forward

        def one_replica(micro_batches: tuple[Batch, Array]) -> tuple[Params, Forward]:
            with sharding.using(self.mesh, but=replica_axes):
                zeros = jax.tree.map(jnp.zeros_like, params)
                return jax.lax.scan(add_micro_batch, zeros, micro_batches)

        def to_micro_batches(x_B: Array) -> Array:
            """`[replicas, accumulate, rows, ...]`. A micro-batch takes every n-th row, so no row changes device."""
            return x_B.reshape(replicas, -1, self.accumulate, *x_B.shape[1:]).swapaxes(1, 2)

        micro_batches = jax.tree.map(to_micro_batches, (batch, keys_B))
        grads, forward = partition.map_shards(one_replica, replica_axes)(micro_batches)
        grads = jax.tree.map(lambda by_replica: by_replica.sum(0), grads)
        grads = jax.lax.with_sharding_constraint(grads, sharding.of(abstract.params))
        return grads, jax.tree.map(jnp.sum, forward)._replace(maxima=jax.tree.map(jnp.max, forward.maxima))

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
                model = self._bind(self.model, params, [])
                task = self.task.for_validation()
                batch, earlier_losses = task.before_forward(model, batch, None)
                losses = earlier_losses | _task_losses(task, model, model(batch), batch)
                return Result(losses, {name: Totals.of(batch).weight(name) for name in losses})

        return jax.jit(eval_step, out_shardings=sharding.replicated(self.mesh))

    # The state.

    @functools.cached_property
    def roles(self) -> Params:
        """The role of each trained parameter."""
        trained, _ = lora.abstract_parts(self.model, self.adapter)
        return roles.of(trained)

    @functools.cached_property
    def abstract_state(self) -> State:
        """Shapes and shardings."""
        (params, frozen), _ = sharding.place(self.mesh, lora.abstract_parts(self.model, self.adapter))
        return train_state.abstract(self.optim, params, frozen, self.roles, self.mesh)

    @property
    def trained(self) -> int:
        """The number of parameters that are trained."""
        return sum(leaf.size for leaf in jax.tree.leaves(self.abstract_state.params))

    def new_state(self, seed: Any, inherited: Params | None = None) -> State:
        """Each device makes only its own shard. `inherited` parts take the place of random ones, and are donated."""
        return self._initialise(seed, inherited or {})

    @functools.cached_property
    def _initialise(self) -> Any:
        def initialise(seed: Array, inherited: Params) -> State:
            boxed = self.model.new_params(_key(seed, _INIT_STREAM))
            params, frozen = nn.unbox(lora.split(self.adapter, self.model.arch, boxed, _key(seed, _LORA_STREAM)))
            params = {name: inherited.get(name, part) for name, part in params.items()}
            frozen = {name: inherited.get(name, part) for name, part in frozen.items()}
            return train_state.new(self.optim, params, frozen, self.roles)

        return jax.jit(initialise, out_shardings=sharding.of(self.abstract_state), donate_argnums=1)


def _key(seed: Array, stream: int) -> Array:
    # Unlike `rbg`, threefry gives the same bits however an array is sharded.
    return jax.random.fold_in(jax.random.key(seed, impl="threefry2x32"), stream)


def _dropout_keys(seed: Array, step: Array, rows: int) -> Array:
    """One for each row, so that neither the mesh nor accumulation changes what is dropped."""
    step_key = jax.random.fold_in(_key(seed, _DROPOUT_STREAM), step)
    return jax.vmap(jax.random.fold_in, (None, 0))(step_key, jnp.arange(rows))


def _task_losses(task: Task, model: Transformer, x_BLD: Array, batch: Batch) -> Losses:
    losses = task.loss(model, x_BLD, batch)
    is_dict_of_sums = isinstance(losses, dict) and all(jnp.shape(loss) == () for loss in losses.values())
    require(is_dict_of_sums, f"{type(task).__name__}.loss must return a dict of scalars, each a weighted sum")
    return losses


def _moving_average(average: Params, params: Params, decay: float, step: Array) -> Params:
    """With Adam's bias correction, so that the initial parameters have no share in it."""
    share = (1 - decay) / -jnp.expm1((step + 1) * math.log(decay))
    return optax.incremental_update(params, average, share)
