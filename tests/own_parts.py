"""What a user might write: layers in plain Flax, sound and unsound, optimizers, a schedule, tasks and callbacks."""

import dataclasses
import os
import signal
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import bertgpt


class LowRank(nn.Module):
    arch: bertgpt.Arch
    rank: int = 16

    @nn.compact
    def __call__(self, x_BLD, context):
        down = self.param("down", nn.initializers.lecun_normal(), (self.arch.width, self.rank))
        hidden_BLR = context.dropout(nn.gelu(x_BLD @ down), self.arch.dropout)
        self.sow("losses", "sparsity", 1e-3 * jnp.abs(hidden_BLR).mean(-1))
        self.sow("metrics", "active", (hidden_BLR > 0).mean(-1))
        return nn.Dense(self.arch.width)(hidden_BLR)


class Latent(nn.Module):
    """Its heads are outputs of a kernel whose input has a fixed rank."""

    arch: bertgpt.Arch

    @nn.compact
    def __call__(self, x, context):
        return nn.DenseGeneral((self.arch.heads, self.arch.head_size), name="up")(nn.Dense(8)(x)).reshape(x.shape)


class Wrapper(nn.Module):
    arch: bertgpt.Arch

    @nn.compact
    def __call__(self, x, context):
        return bertgpt.Block(self.arch, name="inner")(x, context)


class Position(nn.Module):
    """Sows values that a test can work out from the batch."""

    def __call__(self, x_BLD, context):
        self.sow("losses", "position", context.positions * (context.layer + 1.0))
        self.sow("metrics", "depth", context.layer)
        return 0 * x_BLD


class PlainAttention(nn.Module):
    arch: bertgpt.Arch

    @nn.compact
    def __call__(self, x, context):
        q, k, v = (nn.DenseGeneral((self.arch.heads, self.arch.head_size), use_bias=False)(x) for _ in "qkv")
        scores = jnp.einsum("blhk,bshk->bhls", q, k)
        weights = jax.nn.softmax(jnp.where(context.mask[:, None], scores, -1e9))
        return nn.DenseGeneral(self.arch.width, axis=(2, 3))(jnp.einsum("bhls,bshk->blhk", weights, v))


class Recurrent(nn.Module):
    """A scan over the row that ignores documents, after a convolution."""

    @nn.compact
    def __call__(self, x, context):
        B, _, D = x.shape
        x = nn.Conv(D, (5,), padding="CAUSAL", feature_group_count=D // 2)(x)
        matrix = self.param("matrix", nn.initializers.lecun_normal(), (D, D))
        squared = matrix @ matrix
        _, states = jax.lax.scan(
            lambda state, x: (jnp.tanh(state @ squared + x),) * 2, jnp.zeros((B, D)), x.swapaxes(0, 1)
        )
        return states.swapaxes(0, 1)


class Stated(LowRank):
    def flops_per_token(self, length):
        return 1000 + length


class Faulty(nn.Module):
    fault: str = ""

    @nn.compact
    def __call__(self, x, context):
        gain = self.param("gain", nn.initializers.zeros, ())
        match self.fault:
            case "next":
                return (
                    x + gain * jnp.roll(x, -1, 1) * (context.segments == jnp.roll(context.segments, -1, 1))[..., None]
                )
            case "expert choice":
                return x * (x[..., :1] > jnp.median(x[..., :1], 1, keepdims=True))
            case "deep":
                return jnp.where(context.layer > 0, x[:, ::-1], x)
            case "training":
                return x[:, ::-1] if context.training else x
            case "training collection" if context.training:
                self.sow("aux_loss", "a", 0.0)
            case "training parameter" if context.training:
                self.param("w", nn.initializers.ones, ())
            case "batch":
                return x - x.mean(0)
            case "shape":
                return x[..., 1:]
            case "rng":
                return nn.Dropout(0.1, deterministic=False)(x)
            case "collection":
                self.sow("loss", "a", 0.0)
            case "sown shape":
                self.sow("losses", "a", x)
            case "axis":
                self.param("w", nn.with_logical_partitioning(nn.initializers.ones, ("embd",)), (2,))
        return x


class FalseCache(nn.Module):
    has_cache = True

    def __call__(self, x, context):
        previous = jnp.pad(x, [(0, 0), (1, 0), (0, 0)])[:, :-1]
        return previous * (context.positions > 0)[..., None]


class CountsPadding(nn.Module):
    has_cache = True

    def __call__(self, x, context):
        sums = x.cumsum(1) + self.get_variable("cache", "sum", 0)
        if context.decoding:
            self.put_variable("cache", "sum", sums[:, -1:])
        return sums


class NoContext(nn.Module):
    def __call__(self, x):
        return x


class Linear(nn.Module):
    def __call__(self, x, context):
        return x @ (x.mT @ x)


class Uncached(bertgpt.Attention):
    """It does not inherit `has_cache`."""


def odd_state(rank: int | float = 2):
    """SGD as a direction, with state of every kind, all of which the next update depends on."""

    def init(params):
        return {
            "grams": jax.tree.map(lambda x: jnp.zeros((x.shape[0],) * 2 + (rank,), jnp.float16), params),
            "key": jax.random.key(0),
            "small": (jnp.int8(1), jnp.bool_(True), jnp.complex64(1j), jnp.zeros((0, 3)), jnp.inf, 0),
        }

    def update(grads, state, params):
        key, draw = jax.random.split(state["key"])
        count, flag, phase, empty, best, steps = state["small"]
        scale = jax.random.uniform(draw) + flag + phase.real + count / 100
        updates = jax.tree.map(lambda g, gram: g * (scale + gram.max()), grads, state["grams"])
        grams = jax.tree.map(lambda gram: gram + 0.125, state["grams"])
        return updates, {"grams": grams, "key": key, "small": (count + 1, ~flag, phase * 1j, empty, best, steps + 1)}

    return optax.GradientTransformation(init, update)


def by_role(lr, roles):
    rates = {"embedding": 0, "head": 0, "matrices": lr, "vectors": 0}
    return optax.partition({role: optax.sgd(rate) for role, rate in rates.items()}, roles)


def climbs():
    return optax.adam(1.0)


def halves(step, steps):
    return 1 if step < steps / 2 else 0.25


@dataclasses.dataclass(frozen=True)
class WithPenalty(bertgpt.Causal):
    def loss(self, model, x_BLD, batch):
        return super().loss(model, x_BLD, batch) | {"penalty": 2 * batch.targets["tokens"].weights.sum()}


def kill(progress):
    """Ends its own process at step 14, once step 10 is saved."""
    if progress.step == 14:
        while not (progress.workdir / "checkpoints/10").exists():
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGKILL)


def not_a_number(progress):
    return {"words": "many"}
