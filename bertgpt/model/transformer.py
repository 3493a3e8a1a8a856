"""The whole model: the token embedding, then an encoder, a decoder or both, then the heads that read the last stack."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Batch, Target, Tokens
from bertgpt.model import dropout, generator, guided_init, loss, partition, roles, sharing, sown, transfer
from bertgpt.model.arch import Compute, Filled, Head
from bertgpt.model.context import Memory, self_attention_context
from bertgpt.model.layers import ACTIVATIONS, Dense, Norm, embedding_lookup, normal_param, vector_param
from bertgpt.model.matmul import matmul
from bertgpt.model.stack import Stack
from bertgpt.model.stacking import Params, unstack
from bertgpt.utils.errors import UserError, require


class Transformer(nn.Module):
    """BERT, GPT, T5 or BART, as `arch` says. Calling it gives hidden states, which `logits` and the losses take."""

    arch: Filled
    heads: tuple[Head, ...] = ()  # Classifiers, beside the LM head.
    compute: Compute = Compute()
    z_loss: float = 0.0  # The weight of PaLM's z-loss in the gradient of the LM head's cross-entropy.

    def setup(self) -> None:
        # Flax creates a submodule's parameters when it is first called, so the parts that `arch` lacks have none.
        arch = self.arch
        self.embedding = normal_param(self, "embedding", arch.embedding_std, vocab=arch.vocab_size, embed=arch.width)
        self.encoder = Stack(arch, self.compute, arch.encoder_layers)
        self.decoder = Stack(arch, self.compute, arch.decoder_layers)
        if arch.generator_share:
            self.generator = Stack(generator.stack_arch(arch), self.compute, arch.encoder_layers)
            self.generator_ends = generator.Ends(arch)
        self.transform = OutputTransform(arch)
        self.output = LMHeadParams(arch)
        self.layer_mix = LayerMix()
        self.pooler = Dense(arch, arch.width, ("embed", "hidden"), bias=True)
        self.head = {head.name: Dense(arch, head.classes, ("embed", "classes"), bias=head.bias) for head in self.heads}

    def __call__(self, batch: Batch, keys_B: Array | None = None, until: int | None = None) -> Array:
        """The last stack's hidden states, `[B, L, D]`.

        `keys_B`, a PRNG key for each row, turns dropout on. `until` stops the last stack after that many layers.
        """
        if batch.decoder is None:
            return self.run("encoder", batch.last, keys_B, until=until)
        memory = None
        if batch.encoder is not None:
            memory = self.encode(batch.encoder, keys_B)
        decoder_keys_B = dropout.fold_in(keys_B, dropout.DECODER)
        return self.run("decoder", batch.decoder, decoder_keys_B, memory, until=until)

    def encode(self, tokens: Tokens, keys_B: Array | None = None) -> Memory:
        """The encoder's output, gathered once for the cross-attention of all the decoder's layers."""
        x_BSD = self.run("encoder", tokens, keys_B)
        return Memory(partition.gather(x_BSD), tokens.segments)

    def run(
        self,
        name: str,
        tokens: Tokens,
        keys_B: Array | None = None,
        memory: Memory | None = None,
        offset: int | Array = 0,
        until: int | None = None,
        all_layers: bool = False,
    ) -> Array:
        """Embeds the tokens and runs one stack, "encoder" or "decoder". `offset` is where they go in the KV cache."""
        arch = self.arch
        stack = self._stack(name)
        is_last_stack = name == arch.stacks[-1]

        context = self_attention_context(tokens.positions, tokens.segments, arch.is_causal(name), offset)
        context = dataclasses.replace(context, memory=memory, dropout_keys_B=keys_B, compute=self.compute)
        if arch.bidirectional != "never" and tokens.types is not None:
            context = dataclasses.replace(context, prefix_BS=tokens.types > 0)
        x_BLD = self.embed(tokens)

        has_features = arch.mix_layers or arch.feature_layers
        if has_features and is_last_stack and until is None and not all_layers:
            return self.features(stack(x_BLD, tokens, context, all_layers=True))
        return stack(x_BLD, tokens, context, until, all_layers)

    def embed(self, tokens: Tokens) -> Array:
        scale = self.arch.width**0.5 if self.arch.scale_embedding else 1.0
        return embedding_lookup(self.embedding, tokens.ids, "vocab") * scale

    def _stack(self, name: str) -> Callable[..., Array]:
        """The stack of this name, to be called. A decoder that shares the encoder's layers is given them here."""
        if name == "encoder" or not self.arch.share_stacks:
            return getattr(self, name)
        encoder_params = dict(self.encoder.variables["params"])

        def with_encoder_layers(variables: Params) -> Params:
            return {"params": sharing.with_shared(variables["params"], encoder_params)}

        def call(stack: Stack, *arguments: Any, **options: Any) -> Array:
            return stack(*arguments, **options)

        return functools.partial(nn.map_variables(call, "params", with_encoder_layers), self.decoder)

    def features(self, x_NBLD: Array) -> Array:
        """What the heads read, given the embeddings and every layer's output."""
        arch = self.arch
        if arch.feature_layers:
            # With slices, unlike a gather, the compiler drops the unrolled layers that nothing reads.
            x_NBLD = jnp.stack([x_NBLD[layer] for layer in arch.feature_layers])
        if arch.mix_layers:
            return self.layer_mix(x_NBLD)
        normalised_NBLD = jax.nn.standardize(x_NBLD.astype(jnp.float32)).astype(x_NBLD.dtype)
        if arch.concatenate_features:
            return jnp.concatenate(list(normalised_NBLD), axis=-1)
        return normalised_NBLD.mean(0)

    def generator_logits(self, tokens: Tokens, at_BP: Array, keys_B: Array | None = None) -> Array:
        """`[B, P, V]`: what ELECTRA's generator predicts at these positions."""
        x_BLD = self.embed(tokens)
        if self.arch.positions == "learned":
            table = nn.unbox(self.encoder.variables["params"]["positions"])
            x_BLD += embedding_lookup(table, self.arch.position_offset + tokens.positions)
        x_BLD = self.generator_ends.narrow(x_BLD.astype(self.compute.dtype))

        context = self_attention_context(tokens.positions, tokens.segments, causal=False)
        keys_B = dropout.fold_in(keys_B, dropout.GENERATOR)
        context = dataclasses.replace(context, dropout_keys_B=keys_B, compute=self.compute)
        x_BLD = self.generator(x_BLD, tokens, context)
        return self.generator_ends.logits(_take_positions(x_BLD, at_BP), self.embedding)

    def logits(self, x_BLD: Array, at_BP: Array | None = None, name: str = "tokens") -> Array:
        """The float32 logits of the head called `name`, at positions `at_BP` or at all. "tokens" is the LM head."""
        if name == "tokens":
            lm_head, x_BPD = self.lm_head_and_input(x_BLD, at_BP)
            return lm_head(x_BPD)

        head = next((head for head in self.heads if head.name == name), None)
        if head is None:
            raise UserError(f"the task has a target called {name}, and its `heads` gives no head of that name")
        x_BPD = _take_positions(x_BLD, at_BP)
        if head.through == "pooler" and self.arch.pooler:
            x_BPD = ACTIVATIONS[self.arch.pooler](self.pooler(x_BPD))
        if head.through == "transform" and self.arch.output_transform:
            x_BPD = self.transform(x_BPD)
        return self.head[name](x_BPD.astype(jnp.float32)) * head.scale + head.shift

    def lm_head_and_input(self, x_BLD: Array, at_BP: Array | None) -> tuple[loss.LMHead, Array]:
        """The LM head and the vectors to apply it to, kept apart so that a loss can take the logits in chunks."""
        arch = self.arch
        require(not arch.concatenate_features, "model.concatenate_features is for a task head, and not for the LM head")
        x_BPD = _take_positions(x_BLD, at_BP)
        if arch.output_transform:
            x_BPD = self.transform(x_BPD)
        scale = arch.width**-0.5 if arch.scale_output else 1.0
        return self.output(self.embedding), x_BPD * (scale * arch.logit_scale)

    def cross_entropy(self, x_BLD: Array, target: Target, name: str = "tokens") -> Array:
        """The weighted sum of a target's cross-entropies, in nats."""
        if name == "tokens":
            lm_head, x_BPD = self.lm_head_and_input(x_BLD, target.at)
            total, z_loss = loss.summed_cross_entropy(
                self.compute.loss_chunk, self.z_loss, lm_head, x_BPD, target.labels, target.weights
            )
            if not self.z_loss:
                return total
            self.sow(sown.Z_LOSS, "sum", z_loss)
            return total - jax.lax.stop_gradient(z_loss)  # It stays in the gradient, and is logged apart.
        logits = self.logits(x_BLD, target.at, name)
        losses_BP = loss.cross_entropy(logits, target.labels)
        return (losses_BP * target.weights).sum()

    def token_losses(self, x_BLD: Array, target: Target) -> tuple[Array, Array]:
        """Each token's unweighted cross-entropy, and whether its label was the likeliest. Both are `[B, P]`."""
        lm_head, x_BPD = self.lm_head_and_input(x_BLD, target.at)
        return loss.token_losses(self.compute.loss_chunk, lm_head, x_BPD, target.labels)

    surprisals = token_losses  # Its released name.

    @nn.nowrap
    def new_params(self, key: Array) -> Params:
        """Random parameters, boxed with their logical axes."""
        boxed = _initialise(self.arch, self.heads, key)
        if self.arch.width_ratio != 1:
            base_params = nn.unbox(_initialise(transfer.base_arch(self.arch), self.heads, key))
            rescaled = transfer.rescale(self.arch, nn.unbox(boxed), base_params, roles.of(boxed))
            boxed = nn.meta.replace_boxed(boxed, rescaled)
        if self.arch.guided_init:
            guided = guided_init.apply(self.arch, nn.unbox(boxed))
            boxed = nn.meta.replace_boxed(boxed, guided)
        return boxed

    @nn.nowrap
    def abstract_params(self) -> Params:
        """The shapes and logical axes of `new_params`, with nothing allocated."""
        return _abstract_params(self.arch, self.heads)

    @nn.nowrap
    def for_decoding(self, params: Params) -> Params:
        """Casts the matrices to the compute dtype and unstacks the layers, which decoding would do for every token."""

        def cast(path: tuple[Any, ...], param: Array, role: str) -> Array:
            is_multiplied = role in ("matrices", "head") or path[0].key == "embedding"
            return param.astype(self.compute.dtype) if is_multiplied else param

        return unstack(jax.tree.map_with_path(cast, params, roles.of(self.abstract_params())))


class OutputTransform(nn.Module):
    """BERT's projection, activation and norm before the LM head."""

    arch: Filled

    @nn.compact
    def __call__(self, x: Array) -> Array:
        x = Dense(self.arch, self.arch.width, ("embed", "hidden"), name="dense")(x)
        x = ACTIVATIONS[self.arch.activation](x)
        return Norm(self.arch, name="norm")(x)


class LMHeadParams(nn.Module):
    """Holds the LM head's bias, and its matrix unless that is tied to the embedding."""

    arch: Filled

    @nn.compact
    def __call__(self, embedding_VD: Array) -> loss.LMHead:
        arch = self.arch
        table_VD = embedding_VD
        if not arch.tied:
            std = arch.width**-0.5 if arch.init_std is None else arch.init_std
            table_VD = normal_param(self, "table", std, vocab=arch.vocab_size, embed=arch.width)
        bias_V = None
        if arch.output_bias:
            bias_V = vector_param(self, "bias", 0.0, arch.vocab_size)
        return loss.LMHead(table_VD, bias_V)


class LayerMix(nn.Module):
    """ELMo's learned, weighted mean of N layers, each normalised first (Peters et al. 2018)."""

    @nn.compact
    def __call__(self, x_NBLD: Array) -> Array:
        shares_N = self.shares(vector_param(self, "bias", 0.0, len(x_NBLD)))
        weights_N = shares_N * vector_param(self, "scale", 1.0, 1)
        normalised_NBLD = jax.nn.standardize(x_NBLD.astype(jnp.float32))
        mixed_BLD = (weights_N[:, None, None, None] * normalised_NBLD).sum(0)
        return mixed_BLD.astype(x_NBLD.dtype)

    @staticmethod
    def shares(bias_N: Array) -> Array:
        """Each layer's share of the mix."""
        return jax.nn.softmax(4 * bias_N)  # At a head's learning rate, plain logits would hardly move.


def pool(x_BLD: Array, segments_BL: Array | None, how: str) -> Array:
    """`[B, D]`: `pool_parts` with each row, without its padding, as one part. "token" pools nothing."""
    if how == "token":
        return x_BLD
    B, L, _ = x_BLD.shape
    is_real_BL = jnp.ones((B, L), bool) if segments_BL is None else segments_BL > 0
    return pool_parts(x_BLD, is_real_BL[:, None], how)[:, 0]


def pool_parts(x_BLD: Array, inside_BNL: Array, how: str) -> Array:
    """`[B, N, D]`: the "mean", "first" or "last" hidden state of N parts of each row, which `inside_BNL` marks."""
    if how == "mean":
        sums_BND = matmul("bnl,bld->bnd", inside_BNL.astype(jnp.float32), x_BLD)
        counts_BN1 = inside_BNL.sum(2, keepdims=True)
        return sums_BND / jnp.maximum(counts_BN1, 1)
    if how == "first":
        return _take_positions(x_BLD, inside_BNL.argmax(2))
    from_end_BN = inside_BNL[..., ::-1].argmax(2)
    return _take_positions(x_BLD, x_BLD.shape[1] - 1 - from_end_BN)


def _take_positions(x_BLD: Array, at_BP: Array | None) -> Array:
    """`[B, P, D]`: each row's vectors at its own positions. None takes them all."""
    if at_BP is None:
        return x_BLD
    return jax.vmap(lambda x_LD, at_P: x_LD[at_P])(x_BLD, at_BP)


def _initialise(arch: Filled, heads: tuple[Head, ...], key: Array) -> Params:
    unshared = dataclasses.replace(arch, share_stacks=False)
    with nn.logical_axis_rules(()):
        variables = Transformer(unshared, heads).init(key, method=_call_every_part, mutable=True)
    sown.check_collections(variables)
    params = roles.with_axes(variables["params"])
    if arch.share_stacks and arch.decoder_layers:
        params["decoder"] = sharing.without_shared(params["decoder"], params["encoder"])
    return params


def _call_every_part(model: Transformer) -> None:
    """Runs one token through every part that the model has, so that Flax creates all their parameters."""
    arch = model.arch
    ids, positions = jnp.zeros((2, 1, 1), jnp.int32)
    one_token = Tokens(ids, positions)
    batch = Batch(
        encoder=one_token if arch.encoder_layers else None,
        decoder=one_token if arch.decoder_layers else None,
    )
    x_BLD = model(batch)
    if arch.token_head:
        model.logits(x_BLD)
    for head in model.heads:
        model.logits(x_BLD, name=head.name)
    if arch.pooler:
        model.pooler(x_BLD)
    if arch.generator_share:
        model.generator_logits(one_token, at_BP=positions)


@functools.lru_cache(maxsize=16)
def _abstract_params(arch: Filled, heads: tuple[Head, ...]) -> Params:
    return jax.eval_shape(lambda: Transformer(arch, heads).new_params(jax.random.key(0)))
