"""What a model is (`Arch`, `Head`), what of it is trained (`Adapter`) and how it is computed (`Compute`)."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any, Literal

from bertgpt.utils.errors import require
from bertgpt.utils.schema import NOT_A_KEY

_MLP_MULTIPLE = 64  # A gated MLP's default width is rounded up to a multiple of this.
SPLASH_MULTIPLE = 128  # Splash's block sizes, and the lengths that it takes, are multiples of this.
PARTS = ("attention", "mlp", "block")  # The fields of `Arch` that hold a `Part`.


@dataclass(frozen=True)
class Part:
    """Which Flax module serves as the attention, the MLP or the block. `bertgpt/parts.py` looks it up by its name."""

    name: str = "standard"
    """`standard`, or `FILE.py:Class` for your own (docs/extending.md). The class's fields become keys beside this one.
    `model.mlp.name` may also be `experts`.
    """
    layers: tuple[int, ...] = (1,)
    """Which layers use it, as a pattern of 1 and 0 that repeats over each stack. At a 0, the standard one is used."""
    module: Any = field(default=None, metadata=NOT_A_KEY)  # The class. None is the standard one.
    fields: tuple[tuple[str, Any], ...] = field(default=(), metadata=NOT_A_KEY)

    def build(self, standard: Any, arch: "Filled", name: str | None) -> Any:
        module = self.module or standard
        fields = dict(self.fields)
        if "arch" in module.__dataclass_fields__:
            fields["arch"] = arch
        return module(**fields, name=name)

    def at_layer(self, layer: int) -> "Part":
        is_used = self.module is not None and self.layers[layer % len(self.layers)]
        return dataclasses.replace(self, layers=(1,)) if is_used else Part()


@dataclass(frozen=True)
class Arch:
    """The architecture. Its fields are the `model.*` config keys, and the defaults are GPT-2's block.

    `filled` derives the sizes that are left as None.
    """

    width: int = 128  # The width of the residual stream (d_model, or the hidden size).
    encoder_layers: int = 0  # The number of encoder layers. 0 means no encoder, as in GPT.
    decoder_layers: int = 0  # The number of decoder layers. 0 means no decoder, as in BERT.
    causal: bool | None = None
    """Apply a causal mask in the last stack: the decoder, or the encoder if there is no decoder. If unset, a decoder is
    causal and an encoder is not.
    """
    vocab_size: int | None = None
    """The rows of the token embedding. It may exceed the tokenizer's vocabulary. If unset, the two are equal."""
    context: int | None = None
    """The context length: the longest input that the model takes. If unset, the longer of `seq_len` and `target_len`.
    """

    heads: int = 4  # The number of attention heads (query heads).
    kv_heads: int | None = None
    """The number of key and value heads. Fewer than `model.heads` gives grouped-query attention. If unset,
    `model.heads`.
    """
    head_size: int | None = None  # The dimension of each attention head. If unset, width / heads.
    attention_scale: float | None = None  # The factor on the attention logits. If unset, 1 / sqrt(head size).
    qk_norm: bool = False  # QK norm: normalise each head's queries and keys.
    windows: tuple[int, ...] = (0,)
    """Sliding-window sizes, as a pattern that repeats over the layers. A token attends to those fewer than this many
    positions away. 0 is global attention.
    """

    mlp_width: int | None = None
    """The hidden width of the MLP. If unset, 4 x width; or, if gated, 8/3 x width rounded up to a multiple of 64, which
    has about as many parameters.
    """
    gated: bool = False  # Use a gated MLP: SwiGLU with `silu`, or GeGLU with `gelu`.
    activation: Literal["gelu", "gelu_tanh", "relu", "relu2", "silu"] = "gelu_tanh"
    """The MLP's activation. `gelu_tanh` is GELU's tanh approximation, and `relu2` is squared ReLU."""

    norm: Literal["layer", "rms"] = "layer"  # The normalisation: LayerNorm or RMSNorm.
    norm_position: Literal["pre", "post"] = "pre"
    """Pre-norm normalises each sublayer's input, and the stack's output. Post-norm normalises after each residual sum.
    """
    norm_eps: float = 1e-5  # The epsilon that norms add to the variance.
    embedding_norm: bool = False
    """Normalise the embeddings. With pre-norm, this replaces the norm before the first layer's self-attention."""

    positions: Literal["learned", "rotary", "buckets", "none"] = "learned"
    """The position encoding: a learned table, rotary positions (RoPE), T5's relative position buckets, or none."""
    position_offset: int = 0  # The number of unused rows at the start of the learned position table.
    rotary_bases: tuple[float, ...] = (10_000.0,)  # The RoPE base (theta), as a pattern that repeats over the layers.
    buckets: int = 32
    """The number of T5's relative position buckets. Each head learns an attention bias for each bucket."""
    bucket_reach: int = 128  # T5's maximum distance: distances from this one on share the last bucket.
    scale_embedding: bool = False  # Multiply token embeddings by sqrt(width).
    token_types: int = 0  # The rows of BERT's segment (token type) embedding. 0 means no such embedding.

    bias: bool = True  # Use biases in projections and in LayerNorm.
    tied: bool = True  # Tie the LM head's matrix to the token embedding.
    output_transform: bool = False  # Put a projection, an activation and a norm before the LM head, as BERT does.
    scale_output: bool = False  # Divide the LM head's input by sqrt(width).
    output_bias: bool = False  # Add a learned bias to the LM head's logits.
    token_head: bool = True  # Whether the model has an LM head. A fine-tuned checkpoint may have none.
    pooler: Literal["tanh", "relu", "gelu"] | None = None
    """The activation of the pooler, a dense layer before the heads that classify a whole sequence. If unset, there is
    no pooler.
    """
    mix_layers: bool = False  # Give the heads a learned mix of all the last stack's layers, as in ELMo.

    dropout: float = 0.0  # The dropout rate on the embeddings and on each sublayer's output.
    attention_dropout: float = 0.0
    """The dropout rate on the attention weights. Fused attention kernels do not support it."""
    init_std: float | None = 0.02  # The standard deviation of the initial weight matrices. If unset, 1 / sqrt(fan-in).
    embedding_std: float = 0.02  # The standard deviation of the initial token, position and segment embeddings.
    guided_init: bool = False
    """Initialise T5's buckets to favour neighbouring tokens, and cross-attention to favour matching tokens. It helps a
    small encoder-decoder to start using its input.
    """
    residual_init: Literal["same", "scaled", "zero"] = "scaled"
    """The initial scale of the projections that write to the residual stream. `same` is that of other matrices,
    `scaled` divides it by sqrt(2 x layers), and `zero` starts them at zero.
    """

    attention: Part = Part()  # Self-attention, or what takes its place.
    mlp: Part = Part()  # The MLP, or what takes its place.
    block: Part = Part()  # The whole layer: its sublayers, with their norms and residual connections.

    base_width: int | None = None
    """The width at which `optim.*` and the initialisation were tuned. Setting it turns on the transfer rules
    (docs/transfer.md), which scale the learning rates, the initial weights and the logits from there.
    """
    base_depth: int | None = None
    """The layers in each stack when `optim.*` was tuned. With `model.base_width`, it scales the residual branches."""

    token_shift: int = 0
    """Mix each sublayer's input with that of the tokens before it, by a depthwise convolution over this many tokens. 0
    turns it off.
    """
    bigram_embeddings: int = 0
    """Add an embedding of each token together with the one before it. Its hash table has this many rows for each token
    of the vocabulary. 0 turns it off.
    """
    value_embeddings: bool = False  # Add a second embedding of the tokens to the values of every self-attention.
    embedding_shortcut: bool = False  # Mix the stack's input into each layer's, by two learned scalars.

    bidirectional: Literal["never", "prefix", "rows"] = "never"
    """Where a decoder with no encoder also attends ahead. `prefix` is a prefix LM, which reads a prompt both ways.
    `rows` is GPT-BERT, which reads whole rows both ways, and a prompt from left to right. Either reads both ways to
    classify, tag or embed.
    """
    share_stacks: bool = False  # Give the decoder the encoder's layers. Only its cross-attention is its own.
    generator_share: float = 0.0
    """The width of ELECTRA's generator, as a share of `model.width`. 0 means no generator. Fine-tuning drops it."""
    feature_layers: tuple[int, ...] = ()
    """The layers of the last stack that the heads read, each normalised. 0 is the embeddings, and -1 the last. If
    empty, the last, or with `model.mix_layers`, all.
    """
    concatenate_features: bool = False  # Concatenate `model.feature_layers`, instead of taking their mean.

    def __post_init__(self) -> None:
        self._check_ranges()
        self._check_heads()
        self._check_patterns()
        self._check_stacks()
        require(self.base_width or not self.base_depth, "model.base_depth needs model.base_width")
        require(not (self.base_width and self.scale_embedding), "model.base_width cannot go with model.scale_embedding")

    def _check_stacks(self) -> None:
        if self.bidirectional != "never":
            require(not self.encoder_layers, "model.bidirectional is for a decoder with no encoder")
            require(not self.token_types, "model.bidirectional cannot go with model.token_types")
        if self.share_stacks and self.decoder_layers:
            require(self.encoder_layers == self.decoder_layers, "model.share_stacks needs two stacks of equal depth")
        require(0 <= self.generator_share <= 1, "model.generator_share must be from 0 to 1")
        require(not (self.generator_share and self.decoder_layers), "model.generator_share is for an encoder")
        depth = self.decoder_layers or self.encoder_layers
        are_layers = all(-depth - 1 <= layer <= depth for layer in self.feature_layers)
        require(are_layers or not depth, f"model.feature_layers must be from 0 (the embeddings) to {depth}")
        if self.concatenate_features:
            require(self.feature_layers, "model.concatenate_features needs model.feature_layers")
            require(not self.mix_layers, "model.concatenate_features cannot go with model.mix_layers")

    def _check_patterns(self) -> None:
        for name in PARTS:
            part = getattr(self, name)
            require(part.layers and set(part.layers) <= {0, 1}, f"model.{name}.layers must be a pattern of 1 and 0")
            is_used = not (part.module and self.layers) or any(self.each_layer(part.layers))
            require(is_used, f"model.{name}.layers leaves no layer to {part.name}")

    def _check_ranges(self) -> None:
        sizes = ("width", "heads", "kv_heads", "head_size", "mlp_width", "vocab_size", "context")
        for name in (*sizes, "base_width", "base_depth", "norm_eps"):
            value = getattr(self, name)
            require(value is None or value > 0, f"model.{name} must be positive, not {value}")
            require(value is None or value < 2**31, f"model.{name} must be below 2^31, not {value}")
        for name in ("encoder_layers", "decoder_layers", "position_offset", "token_types"):
            require(0 <= getattr(self, name) <= 10_000, f"model.{name} must be from 0 to 10,000")
        for name in ("token_shift", "bigram_embeddings"):
            require(0 <= getattr(self, name) <= 64, f"model.{name} must be from 0 to 64")
        for name in ("dropout", "attention_dropout"):
            require(0 <= getattr(self, name) < 1, f"model.{name} must be at least 0 and below 1")
        require(4 <= self.buckets < 2 * self.bucket_reach, "model.buckets must be from 4 to twice model.bucket_reach")
        require(self.bucket_reach < 2**24, "model.bucket_reach must be below 2^24")
        require(min(self.windows, default=-1) >= 0, "model.windows must list sizes of 0 or more")
        require(min(self.rotary_bases, default=0) > 0, "model.rotary_bases must list positive numbers")

    def _check_heads(self) -> None:
        require(
            self.head_size or self.width % self.heads == 0,
            f"model.heads={self.heads} does not divide model.width={self.width}: change one of them",
        )
        require(
            self.heads % (self.kv_heads or 1) == 0,
            f"model.kv_heads={self.kv_heads} does not divide model.heads={self.heads}",
        )
        head_size = self.head_size or self.width // self.heads
        require(
            self.positions != "rotary" or head_size % 2 == 0,
            f"rotary positions need an even head size, not {head_size}: change model.width or model.heads",
        )

    def filled(self, vocab_size: int | None = None, context: int | None = None) -> "Filled":
        """This architecture with every size known. The arguments are used where its own fields are None."""
        head_size = self.head_size or self.width // self.heads
        derived = {
            "causal": self.decoder_layers > 0,
            "vocab_size": vocab_size,
            "context": context,
            "kv_heads": self.heads,
            "head_size": head_size,
            "attention_scale": head_size**-0.5,
            "mlp_width": self._default_mlp_width(),
        }
        fields: dict[str, Any] = dict(vars(self))
        for name, value in derived.items():
            if fields[name] is None:
                fields[name] = value
        return Filled(**fields)

    def _default_mlp_width(self) -> int:
        if not self.gated:
            return 4 * self.width
        # A gated MLP has three matrices instead of two, so 2/3 of the width gives as many parameters.
        return math.ceil(8 * self.width / (3 * _MLP_MULTIPLE)) * _MLP_MULTIPLE

    def each_layer(self, pattern: tuple[Any, ...]) -> list[Any]:
        """Repeats a pattern to give one value for each layer of the deeper stack."""
        depth = max(self.encoder_layers, self.decoder_layers)
        return [pattern[layer % len(pattern)] for layer in range(depth)]

    def is_causal(self, stack: str) -> bool:
        return bool(self.causal) and stack == self.stacks[-1]

    @property
    def reads_both_ways(self) -> bool:
        """Whether a token's vector, for a task head, depends on the tokens after it."""
        return not self.causal or self.bidirectional != "never"

    def depth(self, stack: str) -> int:
        return getattr(self, f"{stack}_layers")

    @property
    def width_ratio(self) -> float:
        return self.width / (self.base_width or self.width)

    @property
    def branch_scale(self) -> float:
        """The transfer rules' factor on each sublayer's output. It goes by the first stack's depth."""
        if not self.base_depth:
            return 1.0
        return self.base_depth / (self.encoder_layers or self.decoder_layers)

    @property
    def logit_scale(self) -> float:
        """The transfer rules' factor on the logits. `scale_output` has gone half of the way already."""
        return self.width_ratio ** (-0.5 if self.scale_output else -1)

    @property
    def own_parts(self) -> dict[str, Part]:
        """Those of the attention, the MLP and the block that are not the standard ones."""
        return {name: getattr(self, name) for name in PARTS if getattr(self, name).module}

    @property
    def has_cache(self) -> bool:
        """Whether every layer can decode a token at a time. A class must say so itself, since a subclass may not."""
        return all(vars(part.module).get("has_cache") for part in self.own_parts.values())

    @property
    def stacks(self) -> tuple[str, ...]:
        """The names of the stacks that have layers, in the order in which they run."""
        depths = {"encoder": self.encoder_layers, "decoder": self.decoder_layers}
        return tuple(name for name, depth in depths.items() if depth > 0)

    @property
    def layers(self) -> int:
        return self.encoder_layers + self.decoder_layers


@dataclass(frozen=True, kw_only=True)
class Filled(Arch):
    """An `Arch` with every size known."""

    causal: bool
    vocab_size: int
    context: int
    kv_heads: int
    head_size: int
    attention_scale: float
    mlp_width: int

    def at_layer(self, layer: int) -> "Filled":
        """The architecture with only the parts that this layer uses."""
        if not self.own_parts:
            return self
        return dataclasses.replace(self, **{name: getattr(self, name).at_layer(layer) for name in PARTS})

    def period(self, depth: int) -> int:
        """The fewest layers that, repeated, make up a stack. It is 1 if they all use the same parts."""
        kinds = [self.at_layer(layer) for layer in range(depth)]
        return next(size for size in range(1, depth + 1) if kinds == kinds[:size] * (depth // size))


@dataclass(frozen=True)
class Head:
    """A linear classifier for the target called `name`, beside the LM head."""

    name: str
    classes: int
    pooling: Literal["first", "last", "mean", "token"] = "first"  # The position that it reads in a row with no target.
    through: Literal["pooler", "transform", "none"] = "none"  # The layer before it, if the `Arch` has that layer.
    bias: bool = True
    labels: tuple[str, ...] = ()
    scale: float = 1.0  # Multiplies the output, so that a regression learns equally well in any unit.
    shift: float = 0.0  # Is added to the scaled output.
    multi_label: bool = False  # Each output has a sigmoid of its own, in place of one softmax.


NEXT_SENTENCE = Head("next_sentence", 2, through="pooler")
REPLACED = Head("replaced", 1, pooling="token", through="pooler")  # ELECTRA's discriminator.


@dataclass(frozen=True)
class Adapter:
    """Which parameters are trained. Its fields are the `adapter.*` config keys."""

    rank: int = 0
    """The LoRA rank. Above 0, the pretrained body is frozen, and each matrix in its layers gets a trained low-rank
    update.
    """
    alpha: float = 16.0  # LoRA's alpha: the low-rank update is multiplied by alpha / rank.
    frozen: bool = False  # Freeze the pretrained body even without LoRA, so that only the heads are trained.

    def __post_init__(self) -> None:
        require(self.rank >= 0, f"adapter.rank (--lora) must not be negative, and is {self.rank}")
        require(self.alpha > 0, f"adapter.alpha must be positive, not {self.alpha}")

    @property
    def freezes(self) -> bool:
        return self.frozen or self.rank > 0


@dataclass(frozen=True)
class Splash:
    """Tuning of the TPU's attention kernel. Its fields are the `splash.*` config keys."""

    block_q: int = 512
    """The most queries in one of the kernel's blocks. The size used is the largest multiple of 128, up to this, that
    divides the sequence length.
    """
    block_kv: int = 512
    """The most keys and values in one of the kernel's blocks. The size used is the largest multiple of 128, up to this,
    that divides the sequence length.
    """
    fused_backward: bool = False  # Use one backward kernel instead of two, for fewer FLOPs and more memory.

    def __post_init__(self) -> None:
        for name in ("block_q", "block_kv"):
            size = getattr(self, name)
            require(
                size > 0 and size % SPLASH_MULTIPLE == 0,
                f"splash.{name} must be a positive multiple of {SPLASH_MULTIPLE}, not {size}",
            )

    def sizes(self, queries: int, keys: int) -> tuple[int, int]:
        """The query and key block sizes for sequences of these lengths."""
        return _largest_block(self.block_q, queries), _largest_block(self.block_kv, keys)


def _largest_block(limit: int, length: int) -> int:
    candidates = range(SPLASH_MULTIPLE, min(limit, length) + 1, SPLASH_MULTIPLE)
    return max(size for size in candidates if length % size == 0)


@dataclass(frozen=True)
class Compute:
    """Choices that trade speed against memory. Apart from `dtype` and `dropout_bits`, they change only rounding."""

    dtype: str = "float32"
    remat: str = "none"
    kernel: str = "xla"  # The kernel of self-attention.
    unroll: bool = False
    loss_chunk: int = 512  # The predictions on each device whose logits are in memory at once.
    cross_kernel: str = "xla"  # The kernel of cross-attention.
    splash: Splash = Splash()
    dropout_bits: str = "threefry"
    gather_once: bool = False  # Whether each device holds all the parameters and gradients while it accumulates.
    routes_tokens: bool = False  # Whether a layer has a grouped matmul, as a mixture of experts does.

    @property
    def can_map_replicas(self) -> bool:
        """JAX cannot vmap a grouped matmul over its rows alone, nor cuDNN's kernel if it has a mask or a bias."""
        return self.kernel != "cudnn" and not self.routes_tokens

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """The mesh axes along which devices accumulate gradients locally, and reduce them once a step."""
        if not self.can_map_replicas:
            return ()
        return ("data", "fsdp") if self.gather_once else ("data",)
