"""An encoder or a decoder: position embeddings, a stack of blocks, and the norms around them.

The layers' parameters are stacked along a leading axis, and `nn.scan` runs them. After `unstack`, a loop does.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Tokens
from bertgpt.model import dropout, partition, remat
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.block import Block
from bertgpt.model.context import AttentionContext
from bertgpt.model.layers import Norm, embedding_lookup, normal_param
from bertgpt.model.positions import relative_position_buckets

Params = dict[str, Any]


class Stack(nn.Module):
    """Adds positions to embedded tokens and runs the layers."""

    arch: Filled
    compute: Compute
    depth: int

    @nn.compact
    def __call__(
        self,
        x_BLD: Array,
        tokens: Tokens,
        context: AttentionContext,
        until: int | None = None,
        all_layers: bool = False,
    ) -> Array:
        """The last layer's hidden states, `[B, L, D]`.

        `until` stops after that many layers, before any final norm. It needs unstacked parameters.
        `all_layers` returns `[1 + depth, B, L, D]` instead: the embeddings, and each layer's output.
        """
        arch = self.arch
        if arch.positions == "learned":
            x_BLD += self.position_embeddings(tokens)
        if arch.positions == "buckets":
            context = dataclasses.replace(context, bias_HR=self.relative_position_bias(tokens, context.causal))
        if arch.token_types:
            x_BLD += self.token_type_embeddings(tokens)
        if arch.embedding_norm:
            x_BLD = Norm(arch, name="embedding_norm")(x_BLD)
        x_BLD = x_BLD.astype(self.compute.dtype)
        x_BLD = context.dropout(x_BLD, arch.dropout, dropout.embedding_site(self.depth))
        embeddings_BLD = partition.constrain(x_BLD, "batch", "length", "stream")

        x_BLD, layer_outputs = self.run_layers(embeddings_BLD, context, until, all_layers)

        if arch.norm_position == "pre" and until is None:
            x_BLD = Norm(arch, name="final_norm")(x_BLD)
        if all_layers:
            return jnp.stack([embeddings_BLD, *layer_outputs[:-1], x_BLD])
        return x_BLD

    def position_embeddings(self, tokens: Tokens) -> Array:
        """Learned absolute positions, `[B, L, D]`."""
        arch = self.arch
        rows = arch.position_offset + arch.context
        table = normal_param(self, "positions", arch.embedding_std, table=rows, embed=arch.width)
        return embedding_lookup(table, arch.position_offset + tokens.positions)

    def relative_position_bias(self, tokens: Tokens, causal: bool) -> Array:
        """T5's bias for each head and distance, `[H, R]`. All the layers share it."""
        arch = self.arch
        table = normal_param(self, "buckets", arch.embedding_std, table=arch.buckets, classes=arch.heads)
        # While decoding, the segments span the KV cache and the ids are only the new tokens.
        keys = tokens.ids.shape[1] if tokens.segments is None else tokens.segments.shape[1]
        max_distance = min(arch.bucket_reach, keys)
        distances_R = jnp.arange(-max_distance, max_distance + 1)
        buckets_R = relative_position_buckets(distances_R, arch.buckets, arch.bucket_reach, causal)
        return table[buckets_R].T

    def token_type_embeddings(self, tokens: Tokens) -> Array:
        """BERT's embeddings of sentence A and sentence B."""
        arch = self.arch
        table = normal_param(self, "types", arch.embedding_std, table=arch.token_types, embed=arch.width)
        if tokens.types is None:
            return table[0]
        return embedding_lookup(table, tokens.types)

    def run_layers(
        self, x_BLD: Array, context: AttentionContext, until: int | None, all_layers: bool
    ) -> tuple[Array, Any]:
        """The last layer's output, and with `all_layers`, the sequence of every layer's."""

        def layer(block: Block, x_BLD: Array, index: int | Array) -> tuple[Array, Array | None]:
            x_BLD = block(x_BLD, context.for_layer(index))
            return x_BLD, x_BLD if all_layers else None

        is_unrolled = self.has_variable("params", "layer_0")
        if self.compute.remat != "none":
            layer = nn.remat(
                layer,
                policy=remat.policy(self.compute.remat),
                prevent_cse=is_unrolled,  # A scan already keeps the compiler from undoing the recomputation.
                static_argnums=(2,) if is_unrolled else (),  # The layer's index.
            )
        if is_unrolled:
            return self.unroll_layers(layer, x_BLD, until)
        assert until is None
        return self.scan_layers(layer, x_BLD)

    def unroll_layers(self, layer: Callable[..., Any], x_BLD: Array, until: int | None) -> tuple[Array, list[Array]]:
        layer_outputs = []
        for index in range(self.depth)[:until]:
            block = Block(self.arch, self.compute, name=f"layer_{index}")
            x_BLD, _ = layer(block, x_BLD, index)
            layer_outputs.append(x_BLD)
        return x_BLD, layer_outputs

    def scan_layers(self, layer: Callable[..., Any], x_BLD: Array) -> tuple[Array, Array | None]:
        scan = nn.scan(
            layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            metadata_params={nn.PARTITION_NAME: "layers"},
        )
        block = Block(self.arch, self.compute, name="layers")
        return scan(block, x_BLD, jnp.arange(self.depth))


def unstack(params: Params) -> Params:
    """Replaces each `[layers, ...]` stack by `layer_0`, `layer_1`, ..., which `Stack` runs unrolled."""
    params = dict(params)
    for name in ("encoder", "decoder"):
        if name not in params:
            continue
        stack = dict(params[name])
        stacked_leaves, structure = jax.tree.flatten(stack.pop("layers"))
        slices_by_leaf = [jnp.unstack(leaf) for leaf in stacked_leaves]
        for index, layer_leaves in enumerate(zip(*slices_by_leaf, strict=True)):
            stack[f"layer_{index}"] = jax.tree.unflatten(structure, layer_leaves)
        params[name] = stack
    return params


def for_decoding(params: Params, dtype: str) -> Params:
    """Casts the matrices to `dtype` and unstacks the layers. Decoding would otherwise do both for every token."""

    def cast_matrix(path: tuple[Any, ...], leaf: Array) -> Array:
        is_matrix = path[-1].key in ("kernel", "embedding", "table")
        return leaf.astype(dtype) if is_matrix else leaf

    return unstack(jax.tree.map_with_path(cast_matrix, params))
