"""Cross-entropy over a large vocabulary, a chunk of predictions at a time.

Each device works through its own predictions, so the output matrix is gathered once and its gradient is summed across
devices once, however many chunks there are. N counts a device's predictions, C those in a chunk, and S the devices.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model import partition
from bertgpt.model.matmul import matmul, project


class LMHead(NamedTuple):
    """The output matrix, in float32."""

    table_VD: Array
    bias_V: Array | None

    def __call__(self, x: Array) -> Array:
        logits = project(x, self.table_VD, jnp.float32, transposed=True)
        return logits if self.bias_V is None else logits + self.bias_V


def cross_entropy(logits: Array, labels: Array) -> Array:
    """-log p(label), in nats. A comparison, unlike a gather, needs no exchange over a split vocabulary."""
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    return jax.nn.logsumexp(logits, axis=-1) - jnp.where(is_label, logits, 0).sum(-1)


class _Chunks:
    """Lays `[B, P, ...]` out as `[S, chunks, C, ...]` and back, with every prediction staying on its device."""

    def __init__(self, shape_BP: tuple[int, ...], chunk: int) -> None:
        self.rows, self.predictions = shape_BP
        split = ("batch", "length") if self.rows % partition.shards("batch") == 0 else ("length",)
        self.mesh_axes = partition.mesh_axes(*split)
        self.length_shards = partition.shards("length")
        self.row_shards = partition.shards(*split) // self.length_shards
        self.own_rows = self.rows // self.row_shards
        self.own_length = -(-self.predictions // self.length_shards)
        self.count = -(-self.own_rows * self.own_length // chunk)
        self.size = -(-self.own_rows * self.own_length // self.count)

    def split(self, x_BP: Array) -> Array:
        rest = x_BP.shape[2:]
        x_BP = partition.constrain(_pad(x_BP, self.length_shards * self.own_length), "batch", "length")
        x = x_BP.reshape(self.row_shards, self.own_rows, self.length_shards, self.own_length, *rest).swapaxes(1, 2)
        x_SN = x.reshape(self.row_shards * self.length_shards, -1, *rest)
        return _pad(x_SN, self.count * self.size).reshape(-1, self.count, self.size, *rest)

    def join(self, chunks: Array) -> Array:
        rest = chunks.shape[3:]
        x_SN = chunks.reshape(len(chunks), -1, *rest)[:, : self.own_rows * self.own_length]
        x = x_SN.reshape(self.row_shards, self.length_shards, self.own_rows, self.own_length, *rest).swapaxes(1, 2)
        x_BP = partition.constrain(x.reshape(self.rows, -1, *rest), "batch", "length")
        return x_BP[:, : self.predictions]


def _pad(x: Array, size: int) -> Array:
    """With zeros, along the second axis."""
    return jnp.pad(x, [(0, 0), (0, size - x.shape[1])] + [(0, 0)] * (x.ndim - 2))


def _gathered(lm_head: LMHead, dtype: jnp.dtype) -> LMHead:
    """The matrix is rounded first, so that half as many bytes travel."""
    table_VD = partition.constrain(lm_head.table_VD.astype(dtype), "vocab", "embed")
    return lm_head._replace(table_VD=partition.constrain(table_VD, "vocab", None))


def token_losses(chunk: int, lm_head: LMHead, x_BPD: Array, labels_BP: Array) -> tuple[Array, Array]:
    """The loss of each prediction, `[B, P]`, and whether its label was the likeliest."""
    chunks = _Chunks(labels_BP.shape, chunk)
    lm_head = _gathered(lm_head, x_BPD.dtype)

    def one_chunk(piece: tuple[Array, Array]) -> tuple[Array, Array]:
        x_CD, labels_C = piece
        logits_CV = partition.constrain(lm_head(x_CD), None, "vocab")
        return cross_entropy(logits_CV, labels_C), logits_CV.argmax(-1) == labels_C

    one_shard = functools.partial(jax.lax.map, one_chunk)
    losses, right = partition.map_shards(one_shard, chunks.mesh_axes)((chunks.split(x_BPD), chunks.split(labels_BP)))
    return chunks.join(losses), chunks.join(right)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def summed_cross_entropy(chunk: int, lm_head: LMHead, x_BPD: Array, labels_BP: Array, weights_BP: Array) -> Array:
    """The weighted sum of `token_losses`.

    The result is a scalar, so its gradient is known up to a factor while each chunk's logits still exist.
    Taking it then costs no more products than an unchunked loss, where rematerialising would cost a third more.
    """
    return (token_losses(chunk, lm_head, x_BPD, labels_BP)[0] * weights_BP).sum()


def _chunk_gradients(lm_head: LMHead, x_CD: Array, labels_C: Array, weights_C: Array) -> tuple[Array, LMHead, Array]:
    """The loss, and its gradients for the output matrix and for the vectors.

    They are written out because JAX's own would multiply float32 operands, at half of a GPU's speed or less.
    """
    logits_CV = partition.constrain(lm_head(x_CD), None, "vocab")
    is_label_CV = labels_C[:, None] == jnp.arange(logits_CV.shape[1])
    largest_C = logits_CV.max(1)
    odds_CV = jnp.exp(logits_CV - largest_C[:, None])
    total_C = odds_CV.sum(1)
    losses_C = jnp.log(total_C) + largest_C - jnp.where(is_label_CV, logits_CV, 0).sum(1)

    d_logits_CV = odds_CV * (weights_C / total_C)[:, None] - jnp.where(is_label_CV, weights_C[:, None], 0)
    d_bias_V = None if lm_head.bias_V is None else d_logits_CV.sum(0)
    d_logits_CV = d_logits_CV.astype(x_CD.dtype)
    d_table_VD = matmul("cv,cd->vd", d_logits_CV, x_CD, jnp.float32)
    d_x_CD = matmul("cv,vd->cd", d_logits_CV, lm_head.table_VD)
    return (losses_C * weights_C).sum(), LMHead(d_table_VD, d_bias_V), d_x_CD


def _forward(
    chunk: int, lm_head: LMHead, x_BPD: Array, labels_BP: Array, weights_BP: Array
) -> tuple[Array, tuple[LMHead, Array]]:
    chunks = _Chunks(labels_BP.shape, chunk)
    whole = _gathered(lm_head, x_BPD.dtype)

    def add(sums: tuple[Array, LMHead], piece: tuple[Array, ...]) -> tuple[tuple[Array, LMHead], Array]:
        loss, d_lm_head, d_x_CD = _chunk_gradients(whole, *piece)
        loss, d_lm_head = jax.tree.map(jnp.add, sums, (loss, d_lm_head))
        d_table_VD = partition.constrain(d_lm_head.table_VD, "vocab", None)
        return (loss, d_lm_head._replace(table_VD=d_table_VD)), d_x_CD

    def one_shard(*pieces: Array) -> tuple[tuple[Array, LMHead], Array]:
        zeros = jnp.zeros(()), jax.tree.map(lambda x: jnp.zeros(x.shape), lm_head)
        return jax.lax.scan(add, zeros, pieces)

    sums, d_x = partition.map_shards(one_shard, chunks.mesh_axes)(*map(chunks.split, (x_BPD, labels_BP, weights_BP)))
    loss, d_lm_head = jax.tree.map(lambda x_S: x_S.sum(0), sums)
    d_table_VD = partition.constrain(d_lm_head.table_VD, "vocab", "embed")
    return loss, (d_lm_head._replace(table_VD=d_table_VD), chunks.join(d_x))


def _backward(chunk: int, gradients: tuple[LMHead, Array], factor: Array) -> tuple[object, ...]:
    return *jax.tree.map(lambda g: (g * factor).astype(g.dtype), gradients), None, None


summed_cross_entropy.defvjp(_forward, _backward)
