"""A stack of blocks, with its positions and norms."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Tokens
from bertgpt.model import partition, remat
from bertgpt.model.arch import Compute, Filled
from bertgpt.model.block import Block
from bertgpt.model.context import AttentionContext
from bertgpt.model.layers import Norm, look_up, normal
from bertgpt.model.positions import buckets

Params = dict[str, Any]


class Stack(nn.Module):
    """Adds positions to embedded tokens and runs the layers."""

    arch: Filled
    compute: Compute
    depth: int

    @nn.compact
    def __call__(
        self, x_BLD: Array, tokens: Tokens, context: AttentionContext, until: int | None = None, every: bool = False
    ) -> Array:
        """`until` stops after that many layers, before any final norm. It needs unstacked parameters.

        `every` gives `[1 + depth, B, L, D]`: the embeddings, and each layer's output.
        """
        arch, std = self.arch, self.arch.embedding_std
        if arch.positions == "learned":
            table = normal(self, "positions", std, table=arch.position_offset + arch.context, embed=arch.width)
            x_BLD += look_up(table, arch.position_offset + tokens.positions)
        if arch.positions == "buckets":
            table = normal(self, "buckets", std, table=arch.buckets, classes=arch.heads)
            keys = (tokens.ids if tokens.segments is None else tokens.segments).shape[1]
            farthest = min(arch.bucket_reach, keys)
            found_R = buckets(jnp.arange(-farthest, farthest + 1), arch.buckets, arch.bucket_reach, context.causal)
            context = dataclasses.replace(context, bias_HR=table[found_R].T)
        if arch.token_types:
            table = normal(self, "types", std, table=arch.token_types, embed=arch.width)
            x_BLD += table[0] if tokens.types is None else look_up(table, tokens.types)
        if arch.embedding_norm:
            x_BLD = Norm(arch, name="embedding_norm")(x_BLD)
        x_BLD = context.dropout(x_BLD.astype(self.compute.dtype), arch.dropout, site=self.depth)
        first_BLD = partition.constrain(x_BLD, "batch", "length", "stream")
        x_BLD, each = self.run_layers(first_BLD, context, until, every)
        x_BLD = Norm(arch, name="final_norm")(x_BLD) if arch.norm_position == "pre" and until is None else x_BLD
        return jnp.stack([first_BLD, *each[:-1], x_BLD]) if every else x_BLD

    def run_layers(self, x_BLD: Array, context: AttentionContext, until: int | None, every: bool) -> tuple[Array, Any]:
        def layer(block: Block, x_BLD: Array, index: int | Array) -> tuple[Array, Array | None]:
            x_BLD = block(x_BLD, context.at(index))
            return x_BLD, x_BLD if every else None

        unstacked = self.has_variable("params", "layer_0")
        if self.compute.remat != "none":
            policy = remat.policy(self.compute.remat)
            layer = nn.remat(layer, policy=policy, prevent_cse=unstacked, static_argnums=(2,) if unstacked else ())
        if unstacked:
            each = []
            for index in range(self.depth)[:until]:
                x_BLD, _ = layer(Block(self.arch, self.compute, name=f"layer_{index}"), x_BLD, index)
                each.append(x_BLD)
            return x_BLD, each
        assert until is None
        scan = nn.scan(
            layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            metadata_params={nn.PARTITION_NAME: "layers"},
        )
        return scan(Block(self.arch, self.compute, name="layers"), x_BLD, jnp.arange(self.depth))


def unstack(params: Params) -> Params:
    """Replaces each `[layers, ...]` stack by `layer_0`, `layer_1`, ..., which `Stack` runs unrolled."""
    params = dict(params)
    for name in params.keys() & {"encoder", "decoder"}:
        stack = params[name] = dict(params[name])
        leaves, tree = jax.tree.flatten(stack.pop("layers"))
        for index, layer in enumerate(zip(*map(jnp.unstack, leaves), strict=True)):
            stack[f"layer_{index}"] = jax.tree.unflatten(tree, layer)
    return params


def for_decoding(params: Params, dtype: str) -> Params:
    """Decoding reads every matrix for each token, so they are sliced and rounded once, beforehand."""

    def rounded(path: tuple[Any, ...], leaf: Array) -> Array:
        return leaf.astype(dtype) if path[-1].key in ("kernel", "embedding", "table") else leaf

    return unstack(jax.tree.map_with_path(rounded, params))


def guide(arch: Filled, params: Params) -> Params:
    """Points new attention at what it would take a small model many steps to find.

    A gap is predicted by finding its sentinel in the encoder, which must by then have read its neighbours. From a
    random start, neither step has a gradient until the other works.
    """
    params = jax.tree.map(lambda leaf: leaf, params)
    for name in arch.stacks:
        stack, heads = params[name], jnp.arange(arch.heads)
        if arch.positions == "buckets":
            causal = arch.causal and name == arch.stacks[-1]
            favourites = heads if causal else (1 + heads // 2) * (1 - 2 * (heads % 2))  # 1, -1, 2, -2, ...
            chosen = buckets(favourites, arch.buckets, arch.bucket_reach, causal)
            stack["buckets"] = stack["buckets"].at[chosen, heads].add(5.0)
        if cross := stack["layers"].get("cross"):
            # Equal matrices give a token's own kind the highest score (Trockman and Kolter 2023).
            keys = cross["key"]["kernel"].reshape(arch.decoder_layers, arch.width, arch.kv_heads, -1)
            keys = keys.repeat(arch.heads // arch.kv_heads, axis=2).reshape(cross["query"]["kernel"].shape)
            cross["query"]["kernel"] = keys * arch.head_size**-0.5 / arch.attention_scale
    return params
