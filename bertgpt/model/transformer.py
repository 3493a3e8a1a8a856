"""The embedding, an encoder, a decoder or both, and the heads that read the last of them."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Batch, Target, Tokens
from bertgpt.model import loss, partition
from bertgpt.model.arch import Compute, Filled, Head
from bertgpt.model.context import Memory, self_attention_context
from bertgpt.model.dropout import fold_in
from bertgpt.model.layers import ACTIVATIONS, Dense, Norm, look_up, normal, vector
from bertgpt.model.matmul import matmul
from bertgpt.model.stack import Params, Stack, guide


class Transform(nn.Module):
    arch: Filled

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = Dense(self.arch, self.arch.width, ("embed", "hidden"), name="dense")(x)
        return Norm(self.arch, name="norm")(ACTIVATIONS[self.arch.activation](x))


class LayerMix(nn.Module):
    """A weighted mean of layers, each normalised first (Peters et al. 2018)."""

    @nn.compact
    def __call__(self, x_NBLD: Array) -> Array:
        shares_N = self.shares(vector(self, "bias", 0.0, len(x_NBLD))) * vector(self, "scale", 1.0, 1)
        normalised = jax.nn.standardize(x_NBLD.astype(jnp.float32))
        return (shares_N[:, None, None, None] * normalised).sum(0).astype(x_NBLD.dtype)

    @staticmethod
    def shares(bias_N: Array) -> Array:
        return jax.nn.softmax(4 * bias_N)  # At a head's learning rate, plain logits would hardly move.


class Output(nn.Module):
    arch: Filled

    @nn.compact
    def __call__(self, embedding_VD: Array) -> loss.LMHead:
        arch = self.arch
        if not arch.tied:
            std = arch.width**-0.5 if arch.init_std is None else arch.init_std
            embedding_VD = normal(self, "table", std, vocab=arch.vocab_size, embed=arch.width)
        return loss.LMHead(embedding_VD, vector(self, "bias", 0.0, arch.vocab_size) if arch.output_bias else None)


class Transformer(nn.Module):
    arch: Filled
    heads: tuple[Head, ...] = ()
    compute: Compute = Compute()

    def setup(self) -> None:
        arch = self.arch
        self.embedding = normal(self, "embedding", arch.embedding_std, vocab=arch.vocab_size, embed=arch.width)
        self.encoder = Stack(arch, self.compute, arch.encoder_layers)
        self.decoder = Stack(arch, self.compute, arch.decoder_layers)
        self.transform = Transform(arch)
        self.output = Output(arch)
        self.layer_mix = LayerMix()
        self.pooler = Dense(arch, arch.width, ("embed", "hidden"), bias=True)
        self.head = {head.name: Dense(arch, head.classes, ("embed", "classes"), bias=head.bias) for head in self.heads}

    def __call__(self, batch: Batch, keys_B: Array | None = None, until: int | None = None) -> Array:
        """The last stack's vectors, `[B, L, D]`. `keys_B` turns dropout on."""
        if batch.decoder is None:
            return self.run("encoder", batch.last, keys_B, until=until)
        memory = batch.encoder and self.encode(batch.encoder, keys_B)
        return self.run("decoder", batch.decoder, fold_in(keys_B, 2**31 - 1), memory, until=until)

    def encode(self, tokens: Tokens, keys_B: Array | None = None) -> Memory:
        """What the decoder's cross-attention reads. It is gathered once for all the layers."""
        return Memory(partition.gather(self.run("encoder", tokens, keys_B)), tokens.segments)

    def run(
        self,
        name: str,
        tokens: Tokens,
        keys_B: Array | None = None,
        memory: Memory | None = None,
        offset: int | Array = 0,
        until: int | None = None,
    ) -> Array:
        """One stack."""
        context = self_attention_context(
            tokens.positions, tokens.segments, self.arch.causal and name == self.arch.stacks[-1], offset
        )
        context = dataclasses.replace(context, keys_B=keys_B, memory=memory, dropout_bits=self.compute.dropout_bits)
        x_BLD = look_up(self.embedding, tokens.ids, "vocab") * self.arch.width ** (0.5 * self.arch.scale_embedding)
        mixes = self.arch.mix_layers and name == self.arch.stacks[-1] and until is None
        x = getattr(self, name)(x_BLD, tokens, context, until, mixes)
        return self.layer_mix(x) if mixes else x

    def logits(self, x_BLD: Array, at_BP: Array | None = None, name: str = "tokens") -> Array:
        """The float32 output of the head called `name`, at the given positions."""
        if name == "tokens":
            lm_head, x_BPD = self.to_tokens(x_BLD, at_BP)
            return lm_head(x_BPD)
        x_BPD, head = _select(x_BLD, at_BP), next(head for head in self.heads if head.name == name)
        if head.through == "pooler" and self.arch.pooler:
            x_BPD = ACTIVATIONS[self.arch.pooler](self.pooler(x_BPD))
        if head.through == "transform" and self.arch.output_transform:
            x_BPD = self.transform(x_BPD)
        return self.head[name](x_BPD.astype(jnp.float32)) * head.scale + head.shift

    def to_tokens(self, x_BLD: Array, at_BP: Array | None) -> tuple[loss.LMHead, Array]:
        """The output matrix, and the vectors to apply it to."""
        x_BPD = _select(x_BLD, at_BP)
        x_BPD = self.transform(x_BPD) if self.arch.output_transform else x_BPD
        return self.output(self.embedding), x_BPD * self.arch.width ** (-0.5 * self.arch.scale_output)

    def cross_entropy(self, x_BLD: Array, target: Target, name: str = "tokens") -> Array:
        """The weighted sum of a target's losses, in nats."""
        if name != "tokens":
            return (loss.cross_entropy(self.logits(x_BLD, target.at, name), target.labels) * target.weights).sum()
        lm_head, x_BPD = self.to_tokens(x_BLD, target.at)
        return loss.summed_cross_entropy(self.compute.loss_chunk, lm_head, x_BPD, target.labels, target.weights)

    def token_losses(self, x_BLD: Array, target: Target) -> tuple[Array, Array]:
        """The unweighted loss of each token prediction, and whether its label was the likeliest. Each is `[B, P]`."""
        return loss.token_losses(self.compute.loss_chunk, *self.to_tokens(x_BLD, target.at), target.labels)

    surprisals = token_losses  # Its released name.

    @nn.nowrap
    def new_params(self, key: Array) -> Params:
        """Random parameters, boxed with their logical axes."""

        def touch_all(model: Transformer) -> None:
            rows = dict.fromkeys(self.arch.stacks, Tokens(*jnp.zeros((2, 1, 1), jnp.int32)))
            x_BLD = model(Batch(rows.get("encoder"), rows.get("decoder")))
            for name in ["tokens"] * self.arch.token_head + [head.name for head in self.heads]:
                model.logits(x_BLD, name=name)
            if self.arch.pooler:
                model.pooler(x_BLD)

        with nn.logical_axis_rules(()):
            boxed = self.clone(compute=Compute()).init(key, method=touch_all)["params"]
        return nn.meta.replace_boxed(boxed, guide(self.arch, nn.unbox(boxed))) if self.arch.guided_init else boxed

    @nn.nowrap
    def abstract_params(self) -> Params:
        """The shapes and logical axes of `new_params`, with nothing allocated."""
        return _abstract_params(self.arch, self.heads)


@functools.lru_cache(maxsize=16)
def _abstract_params(arch: Filled, heads: tuple[Head, ...]) -> Params:
    return jax.eval_shape(lambda: Transformer(arch, heads).new_params(jax.random.key(0)))


def _select(x_BLD: Array, at_BP: Array | None) -> Array:
    return x_BLD if at_BP is None else jax.vmap(lambda x_LD, at_P: x_LD[at_P])(x_BLD, at_BP)


def pool(x_BLD: Array, segments_BL: Array | None, how: str) -> Array:
    """`[B, D]` from the "first", "last" or "mean" of each row's tokens, padding aside. "token" keeps them all."""
    real_BL = jnp.ones(x_BLD.shape[:2], bool) if segments_BL is None else segments_BL > 0
    return x_BLD if how == "token" else pool_parts(x_BLD, real_BL[:, None], how)[:, 0]


def pool_parts(x_BLD: Array, inside_BNL: Array, how: str) -> Array:
    """`[B, N, D]`: as `pool`, for N texts in each row."""
    if how == "mean":
        sums_BND = matmul("bnl,bld->bnd", inside_BNL.astype(jnp.float32), x_BLD)
        return sums_BND / jnp.maximum(inside_BNL.sum(2, keepdims=True), 1)
    at_BN = inside_BNL.argmax(2) if how == "first" else x_BLD.shape[1] - 1 - inside_BNL[..., ::-1].argmax(2)
    return _select(x_BLD, at_BN)
