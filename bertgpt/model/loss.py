"""Cross-entropy over a large vocabulary, with the logits of only one chunk of predictions in memory at a time.

Each device works through its own predictions, so the LM head is gathered once and its gradient is summed across
devices once, however many chunks there are. N counts a device's predictions, C those in a chunk, and S the devices.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.model import partition
from bertgpt.model.matmul import matmul, project


class LMHead(NamedTuple):
    """The language-model head. Calling it turns hidden states into float32 logits."""

    table_VD: Array
    bias_V: Array | None

    def __call__(self, x: Array) -> Array:
        logits = project(x, self.table_VD, jnp.float32, transposed=True)
        return logits if self.bias_V is None else logits + self.bias_V


def cross_entropy(logits: Array, labels: Array) -> Array:
    """-log p(label), in nats."""
    # A comparison, unlike a gather, needs no collective when the vocabulary is sharded.
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    log_normaliser = jax.nn.logsumexp(logits, axis=-1)
    label_logit = jnp.where(is_label, logits, 0).sum(-1)
    return log_normaliser - label_logit


def token_losses(chunk: int, lm_head: LMHead, x_BPD: Array, labels_BP: Array) -> tuple[Array, Array]:
    """The cross-entropy of each prediction, and whether its label was the likeliest. Both are `[B, P]`."""
    chunks = _Chunks(labels_BP.shape, chunk)
    lm_head = _all_gather(lm_head, x_BPD.dtype)

    def one_chunk(inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        x_CD, labels_C = inputs
        logits_CV = partition.constrain(lm_head(x_CD), None, "vocab")
        return cross_entropy(logits_CV, labels_C), logits_CV.argmax(-1) == labels_C

    def one_device(x: Array, labels: Array) -> tuple[Array, Array]:
        return jax.lax.map(one_chunk, (x, labels))

    every_device = partition.map_shards(one_device, chunks.mesh_axes)
    losses, is_correct = every_device(chunks.split(x_BPD), chunks.split(labels_BP))
    return chunks.join(losses), chunks.join(is_correct)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def summed_cross_entropy(
    chunk: int, z_loss: float, lm_head: LMHead, x_BPD: Array, labels_BP: Array, weights_BP: Array
) -> tuple[Array, Array]:
    """The weighted sum of `token_losses` and of `z_loss * logsumexp(logits) ** 2`; then, for logging, that second part.

    The result is a scalar, so its gradient is known up to a factor while each chunk's logits still exist. `_forward`
    takes it then, at no more matmuls than an unchunked loss. Rematerialising the logits would cost a third more.
    """
    if z_loss:
        sums, _ = _forward(chunk, z_loss, lm_head, x_BPD, labels_BP, weights_BP)
        return sums
    losses_BP, _ = token_losses(chunk, lm_head, x_BPD, labels_BP)
    return (losses_BP * weights_BP).sum(), jnp.zeros(())


def _forward(
    chunk: int, z_loss: float, lm_head: LMHead, x_BPD: Array, labels_BP: Array, weights_BP: Array
) -> tuple[tuple[Array, Array], tuple[LMHead, Array]]:
    """The two sums, and the first one's gradients for the LM head and the hidden states."""
    chunks = _Chunks(labels_BP.shape, chunk)
    gathered_head = _all_gather(lm_head, x_BPD.dtype)

    def add_chunk(sums: tuple[Any, LMHead], inputs: tuple[Array, ...]) -> tuple[tuple[Any, LMHead], Array]:
        losses, d_lm_head, d_x_CD = _chunk_gradients(z_loss, gathered_head, *inputs)
        losses, d_lm_head = jax.tree.map(jnp.add, sums, (losses, d_lm_head))
        d_table_VD = partition.constrain(d_lm_head.table_VD, "vocab", None)
        return (losses, LMHead(d_table_VD, d_lm_head.bias_V)), d_x_CD

    def one_device(x: Array, labels: Array, weights: Array) -> tuple[tuple[Any, LMHead], Array]:
        zero_losses = jnp.zeros(()), jnp.zeros(())
        zero_gradient = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape), lm_head)
        return jax.lax.scan(add_chunk, (zero_losses, zero_gradient), (x, labels, weights))

    every_device = partition.map_shards(one_device, chunks.mesh_axes)
    device_sums, d_x = every_device(chunks.split(x_BPD), chunks.split(labels_BP), chunks.split(weights_BP))
    losses, d_lm_head = jax.tree.map(lambda x_S: x_S.sum(0), device_sums)
    d_table_VD = partition.constrain(d_lm_head.table_VD, "vocab", "embed")
    return losses, (LMHead(d_table_VD, d_lm_head.bias_V), chunks.join(d_x))


def _backward(
    chunk: int, z_loss: float, gradients: tuple[LMHead, Array], d_sums: tuple[Array, Array]
) -> tuple[LMHead, Array, None, None]:
    """Scales the gradients that `_forward` took. The labels and the weights have none."""
    d_loss, _ = d_sums
    d_lm_head, d_x_BPD = jax.tree.map(lambda gradient: (gradient * d_loss).astype(gradient.dtype), gradients)
    return d_lm_head, d_x_BPD, None, None


summed_cross_entropy.defvjp(_forward, _backward)


def _chunk_gradients(
    z_loss: float, lm_head: LMHead, x_CD: Array, labels_C: Array, weights_C: Array
) -> tuple[tuple[Array, Array], LMHead, Array]:
    """One chunk's two sums, and the first one's gradients for the LM head and the hidden states.

    They are written out because JAX's own would multiply float32 operands, at half of a GPU's speed or less.
    """
    logits_CV = partition.constrain(lm_head(x_CD), None, "vocab")
    is_label_CV = labels_C[:, None] == jnp.arange(logits_CV.shape[1])
    max_logit_C = logits_CV.max(1)
    exp_CV = jnp.exp(logits_CV - max_logit_C[:, None])
    sum_exp_C = exp_CV.sum(1)
    log_normaliser_C = jnp.log(sum_exp_C) + max_logit_C
    label_logit_C = jnp.where(is_label_CV, logits_CV, 0).sum(1)
    loss = ((log_normaliser_C - label_logit_C) * weights_C).sum()

    # The gradient for the logits is weight * (softmax - one-hot label). The z-loss's is a multiple of the softmax.
    z_part = jnp.zeros(())
    softmax_weights_C = weights_C
    if z_loss:
        z_part = z_loss * (log_normaliser_C**2 * weights_C).sum()
        softmax_weights_C = weights_C * (1 + 2 * z_loss * log_normaliser_C)
    weighted_softmax_CV = exp_CV * (softmax_weights_C / sum_exp_C)[:, None]
    weighted_one_hot_CV = jnp.where(is_label_CV, weights_C[:, None], 0)
    d_logits_CV = weighted_softmax_CV - weighted_one_hot_CV

    d_bias_V = None if lm_head.bias_V is None else d_logits_CV.sum(0)
    d_logits_CV = d_logits_CV.astype(x_CD.dtype)
    d_table_VD = matmul("cv,cd->vd", d_logits_CV, x_CD, jnp.float32)
    d_x_CD = matmul("cv,vd->cd", d_logits_CV, lm_head.table_VD)
    return (loss + z_part, z_part), LMHead(d_table_VD, d_bias_V), d_x_CD


def _all_gather(lm_head: LMHead, dtype: jnp.dtype) -> LMHead:
    """Gives each device the matrix at its full width. Casting it first halves the bytes that travel."""
    table_VD = partition.constrain(lm_head.table_VD.astype(dtype), "vocab", "embed")
    table_VD = partition.constrain(table_VD, "vocab", None)
    return LMHead(table_VD, lm_head.bias_V)


class _Chunks:
    """Lays `[B, P, ...]` out as `[S, chunks, C, ...]` and back, with every prediction staying on its device."""

    def __init__(self, shape_BP: tuple[int, ...], max_chunk_size: int) -> None:
        self.rows, self.predictions = shape_BP
        rows_split_evenly = self.rows % partition.shards("batch") == 0
        sharded_axes = ("batch", "length") if rows_split_evenly else ("length",)
        self.mesh_axes = partition.mesh_axes(*sharded_axes)
        self.row_shards = partition.shards("batch") if rows_split_evenly else 1
        self.length_shards = partition.shards("length")

        # What one device holds.
        self.local_rows = self.rows // self.row_shards
        self.local_length = math.ceil(self.predictions / self.length_shards)
        self.local_predictions = self.local_rows * self.local_length
        self.count = math.ceil(self.local_predictions / max_chunk_size)
        self.size = math.ceil(self.local_predictions / self.count)

    def split(self, x_BP: Array) -> Array:
        trailing = x_BP.shape[2:]
        x_BP = _pad_axis_1(x_BP, self.length_shards * self.local_length)
        x_BP = partition.constrain(x_BP, "batch", "length")
        x = x_BP.reshape(self.row_shards, self.local_rows, self.length_shards, self.local_length, *trailing)
        x_SN = x.swapaxes(1, 2).reshape(self.row_shards * self.length_shards, -1, *trailing)
        x_SN = _pad_axis_1(x_SN, self.count * self.size)
        return x_SN.reshape(-1, self.count, self.size, *trailing)

    def join(self, chunks: Array) -> Array:
        trailing = chunks.shape[3:]
        x_SN = chunks.reshape(len(chunks), -1, *trailing)[:, : self.local_predictions]
        x = x_SN.reshape(self.row_shards, self.length_shards, self.local_rows, self.local_length, *trailing)
        x_BP = x.swapaxes(1, 2).reshape(self.rows, -1, *trailing)
        x_BP = partition.constrain(x_BP, "batch", "length")
        return x_BP[:, : self.predictions]


def _pad_axis_1(x: Array, size: int) -> Array:
    """Appends zeros until `x.shape[1]` is `size`."""
    padding = [(0, 0)] * x.ndim
    padding[1] = (0, size - x.shape[1])
    return jnp.pad(x, padding)
