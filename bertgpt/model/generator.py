"""ELECTRA's generator: a narrow masked language model that shares the embeddings of the encoder beside it."""

import dataclasses

import flax.linen as nn
from jax import Array

from bertgpt.model import loss
from bertgpt.model.arch import PARTS, Filled, Part
from bertgpt.model.layers import ACTIVATIONS, Dense, Norm, vector_param


def stack_arch(arch: Filled) -> Filled:
    """As deep as the encoder, with standard layers. Its input already has any learned positions in it."""

    def narrowed(size: int) -> int:
        return max(1, round(size * arch.generator_share))

    return dataclasses.replace(
        arch,
        width=narrowed(arch.width),
        heads=narrowed(arch.heads),
        kv_heads=narrowed(arch.heads),
        mlp_width=narrowed(arch.mlp_width),
        positions="none" if arch.positions == "learned" else arch.positions,
        token_types=0,
        generator_share=0,
        **dict.fromkeys(PARTS, Part()),  # type: ignore[arg-type]
    )


class Ends(nn.Module):
    """The projections from the embeddings' width to the generator's, and back to its logits."""

    arch: Filled

    def setup(self) -> None:
        arch = self.arch
        self.narrow = Dense(arch, stack_arch(arch).width)
        self.widen = Dense(arch, arch.width)
        self.norm = Norm(arch)
        self.bias = vector_param(self, "bias", 0.0, arch.vocab_size)

    def logits(self, x_BPD: Array, embedding_VD: Array) -> Array:
        arch = self.arch
        x_BPD = self.norm(ACTIVATIONS[arch.activation](self.widen(x_BPD)))
        # The rules keep logits small, and so does this where the embeddings are of unit size.
        scale = arch.logit_scale * min(1.0, arch.width**-0.5 / arch.embedding_std)
        return loss.LMHead(embedding_VD, self.bias)(x_BPD * scale)
