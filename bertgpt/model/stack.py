"""An encoder or a decoder: position embeddings, a stack of blocks, and the norms around them.

The layers' parameters are stacked along a leading axis, and `nn.scan` runs them. After `unstack`, a loop does.
`stacking.py` describes both layouts.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Tokens
from bertgpt.model import dropout, partition, remat, shortcuts, sown
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.block import Block, call
from bertgpt.model.context import AttentionContext
from bertgpt.model.layers import Norm, embedding_lookup, normal_param
from bertgpt.model.positions import relative_position_buckets
from bertgpt.model.stacking import Params, place_name, unstack

__all__ = ["Params", "Stack", "unstack"]  # `Params` and `unstack` were released under this module's name.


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
            is_one_way = context.causal and arch.bidirectional == "never"
            context = dataclasses.replace(context, bias_HR=self.relative_position_bias(tokens, is_one_way))
        if arch.token_types:
            x_BLD += self.token_type_embeddings(tokens)
        if arch.bigram_embeddings:
            x_BLD += shortcuts.bigram_embeddings(self, arch, tokens.ids, context)
        if arch.embedding_norm:
            x_BLD = Norm(arch, name="embedding_norm")(x_BLD)
        x_BLD = x_BLD.astype(self.compute.dtype)
        x_BLD = context.dropout(x_BLD, arch.dropout, dropout.embedding_site(self.depth))
        embeddings_BLD = partition.constrain(x_BLD, "batch", "length", "stream")

        x_BLD, layer_outputs = self.run_layers(embeddings_BLD, tokens, context, until, all_layers)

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
        self, x_BLD: Array, tokens: Tokens, context: AttentionContext, until: int | None, all_layers: bool
    ) -> tuple[Array, Any]:
        """The last layer's output, and with `all_layers`, the sequence of every layer's."""
        from_input = shortcuts.Shortcuts.of(self, self.arch, self.depth, tokens.ids, x_BLD)

        def layer(block: nn.Module, x_BLD: Array, index: int | Array, place: int) -> tuple[Array, Array | None]:
            layer_context = context.for_layer(index, self.arch.at_layer(place), block)
            layer_context = dataclasses.replace(layer_context, value_embeddings_BLV=from_input.value_embeddings(index))
            x_BLD = from_input.mix_into_stream(x_BLD, index)
            output_BLD = call(block, x_BLD, layer_context)
            shortcuts.warn_if_unused(layer_context)
            if layer_context.branch_scale != self.arch.branch_scale:  # The block has not scaled its own branches.
                output_BLD = x_BLD + self.arch.branch_scale * (output_BLD - x_BLD)
            x_BLD = partition.constrain(output_BLD, "batch", "length", "stream")
            if layer_context.collects(sown.MEANS):
                rms_BL = jnp.sqrt(jnp.square(x_BLD.astype(jnp.float32)).mean(-1))
                block.sow(sown.MEANS, "activation_rms", rms_BL)
            return x_BLD, x_BLD if all_layers else None

        is_unrolled = self.has_variable("params", "layer_0")
        period = self.arch.period(self.depth)
        if self.compute.remat != "none":
            layer = nn.remat(
                layer,
                policy=remat.policy(self.compute.remat),
                # A scan already keeps the compiler from undoing the recomputation, unless it has only one step.
                prevent_cse=is_unrolled or period == self.depth,
                static_argnums=(2, 3) if is_unrolled else (3,),  # The layer's index, and its place in the pattern.
            )
        if is_unrolled:
            return self.unroll_layers(layer, x_BLD, until)
        assert until is None
        return self.scan_layers(layer, x_BLD, period)

    def unroll_layers(self, layer: Callable[..., Any], x_BLD: Array, until: int | None) -> tuple[Array, list[Array]]:
        layer_outputs = []
        for index in range(self.depth)[:until]:
            x_BLD, _ = layer(_new_block(self.arch, index, f"layer_{index}"), x_BLD, index, index)
            layer_outputs.append(x_BLD)
        return x_BLD, layer_outputs

    def scan_layers(self, layer: Callable[..., Any], x_BLD: Array, period: int) -> tuple[Array, Array | None]:
        """Each step of the scan runs one layer, or where the layers differ, one repeat of their pattern."""
        scan = functools.partial(
            nn.scan,
            variable_axes={True: 0},  # The parameters, and whatever a layer sows.
            split_rngs={"params": True},
            metadata_params={nn.PARTITION_NAME: "layers"},
        )
        first_indices = jnp.arange(0, self.depth, period)
        if period == 1:
            block = _new_block(self.arch, 0, "layers")
            return scan(lambda block, x_BLD, index: layer(block, x_BLD, index, 0))(block, x_BLD, first_indices)

        pattern = Pattern(self.arch, period, name="layers")
        x_BLD, outputs = scan(lambda pattern, *inputs: pattern(layer, *inputs))(pattern, x_BLD, first_indices)
        return x_BLD, None if outputs is None else outputs.reshape(self.depth, *x_BLD.shape)


class Pattern(nn.Module):
    """One repeat of a pattern of layers that differ."""

    arch: Filled
    period: int

    @nn.compact
    def __call__(self, layer: Callable[..., Any], x_BLD: Array, first_index: Array) -> tuple[Array, Array | None]:
        outputs = []
        for place in range(self.period):
            block = _new_block(self.arch, place, place_name(place, self.period))
            x_BLD, output = layer(block, x_BLD, first_index + place, place)
            outputs.append(output)
        return x_BLD, None if output is None else jnp.stack(outputs)


def _new_block(arch: Filled, layer: int, name: str) -> nn.Module:
    arch = arch.at_layer(layer)
    return arch.block.build(Block, arch, name)
