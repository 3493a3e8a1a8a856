"""An estimate of the train step's peak memory on one device, from shapes alone.

The activations follow Korthikanti et al. 2022. How many working copies the compiler keeps was chosen to match the
TPU compiler's figures in docs/performance.md.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from bertgpt.devices import sharding
from bertgpt.model import kernels, remat
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Settings

MARGIN = 1.25  # A choice that rests on the estimate leaves room for this many times as much.
FLOAT32 = 4


def bytes_per_device(tree: Any) -> int:
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(tree))


@dataclass(frozen=True)
class Footprint:
    """Every size is in bytes on one device, and `model.compute` is already chosen."""

    settings: Settings
    model: Transformer
    target_len: int
    mesh: sharding.AnyMesh

    @property
    def peak(self) -> int:
        """The loss and the layers' backward passes take turns with the working space."""
        working = max(self._loss(), *map(self._layer_in_backward_pass, self.model.arch.stacks))
        return round(self.parameters + self.optimizer + self._gradients() + self.kept + working)

    @functools.cached_property
    def parameters(self) -> int:
        return bytes_per_device(sharding.place(self.mesh, self.model.abstract_params())[0])

    @property
    def optimizer(self) -> int:
        if self.settings.adapter.freezes:
            return 0
        moments = {"adamw": 2, "muon": 1, "adafactor": 0}[self.settings.optim.name]
        return moments * self.parameters

    @property
    def kept(self) -> float:
        """The activations that wait for the backward pass."""
        arch = self.model.arch
        return sum(self._kept_of_layer(stack) * getattr(arch, f"{stack}_layers") for stack in arch.stacks)

    def length(self, stack: str) -> int:
        return self.target_len if stack == self.model.arch.stacks[-1] else self.settings.seq_len

    def tokens(self, stack: str) -> float:
        """A device's share of one micro-batch. The devices along `tensor` work on the same ones."""
        rows = self.settings.batch_size / self.settings.accumulate / sharding.row_shards(self.mesh)
        return rows * self.length(stack) / self.mesh.shape["context"]

    @property
    def itemsize(self) -> int:
        return jnp.dtype(self.model.compute.dtype).itemsize

    def has_cross_attention(self, stack: str) -> bool:
        return stack != self.model.arch.stacks[0]

    def projections(self, stack: str) -> dict[str, float]:
        """The outputs of one layer, by the names that remat policies use."""
        arch = self.model.arch
        token = self.itemsize / self.mesh.shape["tensor"]
        own = self.tokens(stack) * token
        attentions = 1 + self.has_cross_attention(stack)
        keyed = own + (self.tokens("encoder") * token if self.has_cross_attention(stack) else 0)
        return {
            "query": attentions * own * arch.heads * arch.head_size,
            "key": keyed * arch.kv_heads * arch.head_size,
            "value": keyed * arch.kv_heads * arch.head_size,
            kernels.SAVED: attentions * own * arch.heads * arch.head_size,
            "out": attentions * own * arch.width,
            "up": own * arch.mlp_width,
            "gate": own * arch.mlp_width if arch.gated else 0,
            "down": own * arch.width,
        }

    def scores(self, stack: str) -> float:
        """Those of one layer, in float32. A fused kernel never writes them out, but cuDNN takes a bias as large."""
        compute = self.model.compute
        is_dense = compute.kernel == "xla" or self.model.arch.positions == "buckets"
        keys = self.length(stack) if is_dense else 0
        if self.has_cross_attention(stack) and compute.cross_kernel == "xla":
            keys += self.length("encoder")
        return self.tokens(stack) * keys * self.model.arch.heads / self.mesh.shape["tensor"] * FLOAT32

    def layer_parameters(self, stack: str) -> float:
        """How many one layer has, once it is gathered over `fsdp`."""
        arch = self.model.arch
        attention = 2 * (arch.heads + arch.kv_heads) * arch.head_size
        mlp = (3 if arch.gated else 2) * arch.mlp_width
        attentions = 1 + self.has_cross_attention(stack)
        return arch.width * (attentions * attention + mlp) / self.mesh.shape["tensor"]

    def _gradients(self) -> float:
        adapter = self.settings.adapter
        if adapter.freezes:  # LoRA adds its products to a copy of the matrices, and takes that copy's gradient.
            return 2 * self.parameters if adapter.rank else 0
        if self.settings.accumulate == 1:
            return self.parameters
        if self.model.compute.gather_once:  # The parameters, a micro-batch's gradients and their sum, all whole.
            return 3 * self.parameters * self.mesh.shape["fsdp"]
        return 2 * self.parameters

    def _scores_at_once(self, stack: str) -> float:
        if self.length(stack) <= kernels.LONG:
            return self.scores(stack)
        return self.scores(stack) * kernels.QUERY_BLOCK / self.length(stack)

    def _kept_of_layer(self, stack: str) -> float:
        outputs = self.projections(stack)
        layer_input = outputs["down"]
        if self.model.compute.remat != "none":
            return layer_input + sum(outputs[name] for name in remat.KEPT[self.model.compute.remat])
        # Norms and activation functions keep about twice as much again as the projections give.
        scores = 1.5 * self.scores(stack) if self.length(stack) <= kernels.LONG else 0
        return 3 * sum(outputs.values()) + scores

    def _layer_in_backward_pass(self, stack: str) -> float:
        """Its gathered matrices and its recomputed activations, with the gradients of those in use."""
        matrices = 2 * self.layer_parameters(stack) * self.itemsize
        outputs = self.projections(stack)
        in_mlp = outputs["up"] + outputs["gate"]
        gathered_stream = 2 * outputs["down"] * (self.mesh.shape["tensor"] - 1)
        return matrices + sum(outputs.values()) + max(in_mlp, self._scores_at_once(stack)) + gathered_stream

    def _loss(self) -> float:
        """A chunk's logits and the gathered output matrix, each with its gradient."""
        arch = self.model.arch
        if not arch.token_head:
            return 0
        predictions = min(self.model.compute.loss_chunk, self.tokens(arch.stacks[-1]))
        vocabulary = arch.vocab_size
        if vocabulary % self.mesh.shape["tensor"] == 0:
            vocabulary //= self.mesh.shape["tensor"]
        return vocabulary * (predictions + arch.width) * (FLOAT32 + self.itemsize)
