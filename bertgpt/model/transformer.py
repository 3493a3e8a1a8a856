"""Embeddings, a stack of blocks, and the heads that read it."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Batch, Target, Tokens
from bertgpt.model import loss
from bertgpt.model.arch import Compute, Filled, Head
from bertgpt.model.block import Block
from bertgpt.model.layers import ACTIVATIONS, Dense, Norm, dropout, fold_in, normal, vector
from bertgpt.model.view import View

Params = dict[str, Any]

REMAT_POLICIES = {
    "minimal": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,  # Keeps the projections' outputs.
    "full": jax.checkpoint_policies.nothing_saveable,  # Keeps each layer's input.
}


class Stack(nn.Module):
    """Adds positions to embedded tokens and runs the layers."""

    arch: Filled
    compute: Compute
    depth: int

    @nn.compact
    def __call__(self, x_BLD: Array, tokens: Tokens, view: View) -> Array:
        arch, std = self.arch, self.arch.embedding_std
        if arch.positions == "learned":
            table = normal(self, "positions", std, table=arch.position_offset + arch.context, embed=arch.width)
            x_BLD += table[arch.position_offset + tokens.positions]
        if arch.token_types:
            table = normal(self, "types", std, table=arch.token_types, embed=arch.width)
            x_BLD += table[0 if tokens.types is None else tokens.types]
        if arch.embedding_norm:
            x_BLD = Norm(arch, name="embedding_norm")(x_BLD)
        x_BLD = dropout(x_BLD.astype(self.compute.dtype), arch.dropout, fold_in(view.keys_B, self.depth))
        x_BLD = self.run_layers(nn.with_logical_constraint(x_BLD, ("batch", None, None)), view)
        return Norm(arch, name="final_norm")(x_BLD) if arch.norm_position == "pre" else x_BLD

    def run_layers(self, x_BLD: Array, view: View) -> Array:
        def layer(block: Block, x_BLD: Array, index: int | Array) -> tuple[Array, None]:
            return block(x_BLD, view.at(index)), None

        unstacked = self.has_variable("params", "layer_0")
        if policy := REMAT_POLICIES.get(self.compute.remat):
            layer = nn.remat(layer, policy=policy, prevent_cse=unstacked, static_argnums=(2,) if unstacked else ())
        if unstacked:
            for index in range(self.depth):
                x_BLD, _ = layer(Block(self.arch, self.compute, name=f"layer_{index}"), x_BLD, index)
            return x_BLD
        scan = nn.scan(
            layer,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            metadata_params={nn.PARTITION_NAME: "layers"},
        )
        return scan(Block(self.arch, self.compute, name="layers"), x_BLD, jnp.arange(self.depth))[0]


def unstack(params: Params) -> Params:
    """Replaces each `[layers, ...]` stack by `layer_0`, `layer_1`, ..., which `Stack` runs unrolled."""
    params = dict(params)
    for name in params.keys() & {"encoder", "decoder"}:
        stack = params[name] = dict(params[name])
        leaves, tree = jax.tree.flatten(stack.pop("layers"))
        for index, layer in enumerate(zip(*map(jnp.unstack, leaves), strict=True)):
            stack[f"layer_{index}"] = jax.tree.unflatten(tree, layer)
    return params


class TokenHead(nn.Module):
    arch: Filled

    @nn.compact
    def __call__(self, x_BPD: Array, embedding_VD: Array) -> tuple[loss.Readout, Array]:
        """The output matrix, and the vectors to apply it to."""
        arch = self.arch
        if arch.output_transform:
            x_BPD = Dense(arch, arch.width, ("embed", "hidden"), name="transform")(x_BPD)
            x_BPD = Norm(arch, name="norm")(ACTIVATIONS[arch.activation](x_BPD))
        if not arch.tied:
            embedding_VD = normal(self, "table", arch.embedding_std, vocab=arch.vocab_size, embed=arch.width)
        bias_V = vector(self, "bias", 0.0, arch.vocab_size) if arch.output_bias else None
        return loss.Readout(embedding_VD, bias_V), x_BPD


class Transformer(nn.Module):
    arch: Filled
    heads: tuple[Head, ...] = ()
    compute: Compute = Compute()

    def setup(self) -> None:
        arch = self.arch
        self.embedding = normal(self, "embedding", arch.embedding_std, vocab=arch.vocab_size, embed=arch.width)
        self.encoder = Stack(arch, self.compute, arch.encoder_layers)
        self.decoder = Stack(arch, self.compute, arch.decoder_layers)
        self.output = TokenHead(arch)
        self.pooler = Dense(arch, arch.width, ("embed", "hidden"), bias=True)
        self.head = {head.name: Dense(arch, head.classes, ("embed", "classes"), bias=True) for head in self.heads}

    def __call__(self, batch: Batch, keys_B: Array | None = None, offset: int | Array = 0) -> Array:
        """The last layer's vectors, `[B, L, D]`. `keys_B` turns dropout on."""
        stack, tokens = self.encoder if batch.decoder is None else self.decoder, batch.last
        view = View(tokens.positions, tokens.segments, self.arch.causal, keys_B, offset=offset)
        return stack(self.embedding[tokens.ids], tokens, view)

    def logits(self, x_BLD: Array, at_BP: Array | None = None, name: str = "tokens") -> Array:
        """The float32 output of the head called `name`, at the given positions."""
        x_BPD = _select(x_BLD, at_BP)
        if name == "tokens":
            readout, x_BPD = self.output(x_BPD, self.embedding)
            return readout(x_BPD)
        if self.arch.pooler and any(head.pooled for head in self.heads if head.name == name):
            x_BPD = jnp.tanh(self.pooler(x_BPD))
        return self.head[name](x_BPD.astype(jnp.float32))

    def cross_entropy(self, x_BLD: Array, target: Target, name: str = "tokens") -> Array:
        """The weighted sum of a target's losses, in nats."""
        if name != "tokens":
            return (loss.surprisal(self.logits(x_BLD, target.at, name), target.labels) * target.weights).sum()
        readout, x_BPD = self.output(_select(x_BLD, target.at), self.embedding)
        return loss.summed_surprisal(self.compute.loss_chunk, readout, x_BPD, target.labels, target.weights)

    def surprisals(self, x_BLD: Array, target: Target) -> Array:
        """The unweighted loss of each token prediction, `[B, P]`."""
        readout, x_BPD = self.output(_select(x_BLD, target.at), self.embedding)
        return loss.surprisals(self.compute.loss_chunk, readout, x_BPD, target.labels)

    @nn.nowrap
    def new_params(self, key: Array) -> Params:
        """Random parameters, boxed with their logical axes."""

        def touch_all(model: Transformer) -> None:
            tokens = Tokens(*jnp.zeros((2, 1, 1), jnp.int32))
            x_BLD = model(Batch(decoder=tokens) if self.arch.decoder_layers else Batch(encoder=tokens))
            for name in ("tokens", *(head.name for head in self.heads)):
                model.logits(x_BLD, name=name)

        with nn.logical_axis_rules(()):
            return self.clone(compute=Compute()).init(key, method=touch_all)["params"]

    @nn.nowrap
    def abstract_params(self) -> Params:
        """The shapes and logical axes of `new_params`, with nothing allocated."""
        return _abstract_params(self.arch, self.heads)


@functools.lru_cache(maxsize=16)
def _abstract_params(arch: Filled, heads: tuple[Head, ...]) -> Params:
    return jax.eval_shape(lambda: Transformer(arch, heads).new_params(jax.random.key(0)))


def _select(x_BLD: Array, at_BP: Array | None) -> Array:
    return x_BLD if at_BP is None else jax.vmap(lambda x_LD, at_P: x_LD[at_P])(x_BLD, at_BP)
