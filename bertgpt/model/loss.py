"""Cross-entropy over a large vocabulary, a chunk of predictions at a time."""

import functools
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model.products import product


class Readout(NamedTuple):
    """The output matrix, in float32."""

    table_VD: Array
    bias_V: Array | None

    def __call__(self, x: Array) -> Array:
        logits = product("td,vd->tv", x.reshape(-1, x.shape[-1]), self.table_VD, jnp.float32)
        logits = logits if self.bias_V is None else logits + self.bias_V
        return logits.reshape(*x.shape[:-1], -1)


def surprisal(logits: Array, labels: Array) -> Array:
    """-log p(label), in nats. A comparison, unlike a gather, needs no exchange over a split vocabulary."""
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(-1)


def _chunks(x_BP: Array, chunk: int) -> Array:
    """`[B, P, ...]` to `[chunks, B, p, ...]`. Rows stay whole, so they stay on their devices."""
    B, P, *rest = x_BP.shape
    count = -(-P // max(1, chunk // B))
    size = -(-P // count)
    padded = jnp.pad(x_BP, [(0, 0), (0, count * size - P)] + [(0, 0)] * len(rest))
    return padded.reshape(B, count, size, *rest).swapaxes(0, 1)


def _join(chunks: Array, P: int) -> Array:
    _, B, _, *rest = chunks.shape
    return chunks.swapaxes(0, 1).reshape(B, -1, *rest)[:, :P]


def _chunk_surprisal(readout: Readout, x_BPD: Array, labels_BP: Array) -> tuple[Array, Array]:
    logits = nn.with_logical_constraint(readout(x_BPD.reshape(labels_BP.size, -1)), ("batch", "vocab"))
    losses, likeliest = surprisal(logits, labels_BP.reshape(-1)), logits.argmax(-1)
    return losses.reshape(labels_BP.shape), likeliest.reshape(labels_BP.shape) == labels_BP


def surprisals(chunk: int, readout: Readout, x_BPD: Array, labels_BP: Array) -> tuple[Array, Array]:
    """The loss of each prediction, `[B, P]`, and whether its label was the likeliest."""
    pieces = _chunks(x_BPD, chunk), _chunks(labels_BP, chunk)
    losses, right = jax.lax.map(lambda piece: _chunk_surprisal(readout, *piece), pieces)
    return _join(losses, labels_BP.shape[1]), _join(right, labels_BP.shape[1])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def summed_surprisal(chunk: int, readout: Readout, x_BPD: Array, labels_BP: Array, weights_BP: Array) -> Array:
    """The weighted sum of `surprisals`.

    The result is a scalar, so its gradient is known up to a factor while each chunk's logits still exist.
    Taking it then costs no more products than an unchunked loss, where rematerialising would cost a third more.
    """
    return (surprisals(chunk, readout, x_BPD, labels_BP)[0] * weights_BP).sum()


def _forward(
    chunk: int, readout: Readout, x_BPD: Array, labels_BP: Array, weights_BP: Array
) -> tuple[Array, tuple[Readout, Array]]:
    def loss(readout: Readout, x: Array, labels: Array, weights: Array) -> Array:
        return (_chunk_surprisal(readout, x, labels)[0] * weights).sum()

    def add(totals: tuple[Array, Readout], piece: tuple[Array, ...]) -> tuple[tuple[Array, Readout], Array]:
        value, (d_readout, d_x) = jax.value_and_grad(loss, (0, 1))(readout, *piece)
        return jax.tree.map(jnp.add, totals, (value, d_readout)), d_x

    zeros = jnp.zeros(()), jax.tree.map(jnp.zeros_like, readout)
    pieces = tuple(_chunks(x, chunk) for x in (x_BPD, labels_BP, weights_BP))
    (total, d_readout), d_x = jax.lax.scan(add, zeros, pieces)
    d_readout = d_readout._replace(table_VD=nn.with_logical_constraint(d_readout.table_VD, ("vocab", "embed")))
    return total, (d_readout, _join(d_x, labels_BP.shape[1]))


def _backward(chunk: int, gradients: tuple[Readout, Array], factor: Array) -> tuple[object, ...]:
    return *jax.tree.map(lambda g: (g * factor).astype(g.dtype), gradients), None, None


summed_surprisal.defvjp(_forward, _backward)
