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
from flax.traverse_util import flatten_dict

from bertgpt.devices import sharding
from bertgpt.model import cost, kernels, remat, roles
from bertgpt.model.stacking import is_stacked
from bertgpt.model.transformer import Transformer
from bertgpt.settings import Settings

MARGIN = 1.25  # A choice that rests on the estimate leaves room for this many times as much.
FLOAT32 = 4  # Bytes.
_OPTIMIZER_MOMENTS = {"adamw": 2, "muon": 1, "adafactor": 0}  # Arrays of state as large as the parameters.


def bytes_per_device(tree: Any) -> int:
    """The size of one device's shards of a tree of arrays, real or abstract."""
    total = 0
    for array in jax.tree.leaves(tree):
        shard_shape = array.sharding.shard_shape(array.shape)
        total += math.prod(shard_shape) * array.dtype.itemsize
    return total


@dataclass(frozen=True)
class Footprint:
    """The step's memory, part by part. Sizes are in bytes on one device, and `model.compute` is already chosen."""

    settings: Settings
    model: Transformer
    target_len: int
    mesh: sharding.AnyMesh

    @property
    def peak(self) -> int:
        # The loss and the layers' backward passes take turns with the working memory.
        backward_passes = [self._layer_in_backward_pass(stack) for stack in self.model.arch.stacks]
        working = max(self._loss(), *backward_passes)
        return round(self.parameters + self.optimizer + self._gradients() + self._saved_activations() + working)

    @functools.cached_property
    def parameters(self) -> int:
        params, _ = sharding.place(self.mesh, self.model.abstract_params())
        return bytes_per_device(params)

    @property
    def optimizer(self) -> int:
        if self.settings.adapter.freezes:
            return 0
        optim = self.settings.optim
        copies = _OPTIMIZER_MOMENTS.get(optim.name, _OPTIMIZER_MOMENTS["adamw"])
        if optim.ema:
            copies += 1
        return copies * self.parameters

    def length(self, stack: str) -> int:
        """The positions in one of the stack's rows."""
        return self.target_len if stack == self.model.arch.stacks[-1] else self.settings.seq_len

    def tokens(self, stack: str) -> float:
        """How many of a micro-batch's tokens a device has. The devices along `tensor` work on the same ones."""
        rows = self.settings.batch_rows / self.settings.accumulate / sharding.row_shards(self.mesh)
        return rows * self.length(stack) / self.mesh.shape["context"]

    @property
    def itemsize(self) -> int:
        """The bytes in one element of an activation."""
        return jnp.dtype(self.model.compute.dtype).itemsize

    def has_cross_attention(self, stack: str) -> bool:
        return stack != self.model.arch.stacks[0]

    def projections(self, stack: str) -> dict[str, float]:
        """The outputs of one layer's projections, by the names that remat policies use."""
        arch = self.model.arch
        attentions = self._attention_sublayers(stack)

        # The bytes that one feature takes, over all the tokens.
        bytes_per_element = self.itemsize / self.mesh.shape["tensor"]
        feature = self.tokens(stack) * bytes_per_element
        key_feature = feature
        if self.has_cross_attention(stack):
            key_feature += self.tokens("encoder") * bytes_per_element

        mlp_width = arch.mlp_width
        if self.model.compute.routes_tokens:  # Each of a token's experts has hidden units, for all the gathered tokens.
            mlp_width = cost.routed_width(arch) * self.mesh.shape["expert"]

        queries = attentions * feature * arch.heads * arch.head_size
        keys = key_feature * arch.kv_heads * arch.head_size
        return {
            "query": queries,
            "key": keys,
            "value": keys,
            kernels.SAVED: queries,
            "out": attentions * feature * arch.width,
            "up": feature * mlp_width,
            "gate": feature * mlp_width if arch.gated else 0,
            "down": feature * arch.width,
        }

    def scores(self, stack: str) -> float:
        """One layer's attention scores, in float32. A fused kernel stores none, but cuDNN takes a bias as large."""
        arch = self.model.arch
        compute = self.model.compute
        keys = 0
        if compute.kernel == "xla" or arch.positions == "buckets":
            keys += self.length(stack)
        if self.has_cross_attention(stack) and compute.cross_kernel == "xla":
            keys += self.length("encoder")
        return self.tokens(stack) * keys * arch.heads / self.mesh.shape["tensor"] * FLOAT32

    def layer_parameters(self, stack: str) -> float:
        """How many of one layer's parameters a device has, once they are gathered over `fsdp`."""
        boxed = flatten_dict(self.model.abstract_params())
        total = 0.0
        for path, role in flatten_dict(roles.of(self.model.abstract_params())).items():
            if path[0] == stack and is_stacked(path) and role == "matrices":
                kept_split = [name for name in boxed[path].names if name in ("heads", "mlp", "experts")]
                total += boxed[path].value.size / math.prod(sharding.shards(self.mesh.shape, n) for n in kept_split)
        return total / self.model.arch.depth(stack)

    def _attention_sublayers(self, stack: str) -> int:
        return 2 if self.has_cross_attention(stack) else 1

    def _gradients(self) -> float:
        adapter = self.settings.adapter
        if adapter.freezes:  # LoRA adds its updates to a copy of the matrices, and takes that copy's gradient.
            return 2 * self.parameters if adapter.rank else 0
        if self.settings.accumulate == 1:
            return self.parameters
        if self.model.compute.gather_once:  # The parameters, a micro-batch's gradients and their sum, all unsharded.
            return 3 * self.parameters * self.mesh.shape["fsdp"]
        return 2 * self.parameters

    def _saved_activations(self) -> float:
        """What all the layers keep for the backward pass."""
        arch = self.model.arch
        return sum(self._saved_by_layer(stack) * arch.depth(stack) for stack in arch.stacks)

    def _saved_by_layer(self, stack: str) -> float:
        outputs = self.projections(stack)
        policy = self.model.compute.remat
        if policy != "none":
            layer_input = outputs["down"]  # It has the same shape.
            return layer_input + sum(outputs[name] for name in remat.KEPT[policy])
        # Long rows are taken in blocks, whose scores are recomputed under any policy.
        scores = 1.5 * self.scores(stack) if self.length(stack) <= kernels.LONG else 0
        # Norms and activation functions keep about twice as much again as the projections give.
        return 3 * sum(outputs.values()) + scores

    def _layer_in_backward_pass(self, stack: str) -> float:
        """One layer's gathered matrices and recomputed activations, with the gradients of those in use."""
        matrices = 2 * self.layer_parameters(stack) * self.itemsize
        outputs = self.projections(stack)
        mlp_hidden = outputs["up"] + outputs["gate"]
        in_use = max(mlp_hidden, self._scores_at_once(stack))
        gathered_stream = 2 * outputs["down"] * (self.mesh.shape["tensor"] - 1)
        return matrices + sum(outputs.values()) + in_use + gathered_stream

    def _scores_at_once(self, stack: str) -> float:
        if self.length(stack) <= kernels.LONG:
            return self.scores(stack)
        return self.scores(stack) * kernels.QUERY_BLOCK / self.length(stack)

    def _loss(self) -> float:
        """A chunk's logits and the gathered LM head, each with its gradient."""
        arch = self.model.arch
        if not arch.token_head:
            return 0
        predictions = min(self.model.compute.loss_chunk, self.tokens(arch.stacks[-1]))
        vocab_size = arch.vocab_size
        if vocab_size % self.mesh.shape["tensor"] == 0:
            vocab_size //= self.mesh.shape["tensor"]
        return vocab_size * (predictions + arch.width) * (FLOAT32 + self.itemsize)
