"""What a model is (`Arch`, `Head`), what of it is trained (`Adapter`) and how it is computed (`Compute`)."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from bertgpt.utils.errors import require


@dataclass(frozen=True)
class Arch:
    """Block options. They are the `model.*` config keys, and the defaults are GPT-2's block.

    A field left as None follows the others; `filled` works those out.
    """

    width: int = 128
    encoder_layers: int = 0
    decoder_layers: int = 0
    causal: bool | None = None  # Whether the last stack sees only the past. Unless set, decoders do.
    vocab_size: int | None = None  # Embedding rows. Follows the tokenizer, and may exceed it.
    context: int | None = None  # The longest input. Follows `seq_len`.

    heads: int = 4
    kv_heads: int | None = None  # Fewer than `heads` is grouped-query attention.
    head_size: int | None = None  # Follows width / heads.
    attention_scale: float | None = None  # Follows head_size ** -0.5.
    qk_norm: bool = False  # Normalise each head's queries and keys.
    windows: tuple[int, ...] = (0,)  # Repeats over layers. A token sees those fewer than this away; 0 is all.

    mlp_width: int | None = None  # Follows 4 x width, or about 8/3 x width if gated: as many parameters.
    gated: bool = False
    activation: Literal["gelu", "gelu_tanh", "relu", "relu2", "silu"] = "gelu_tanh"

    norm: Literal["layer", "rms"] = "layer"
    norm_position: Literal["pre", "post"] = "pre"  # "pre" also ends the stack with a norm.
    norm_eps: float = 1e-5
    embedding_norm: bool = False  # With pre-norm, this stands in for the first attention's norm.

    positions: Literal["learned", "rotary", "buckets", "none"] = "learned"
    position_offset: int = 0  # Unused leading rows of the learned table.
    rotary_bases: tuple[float, ...] = (10_000.0,)  # Repeats over layers.
    buckets: int = 32  # T5's: a learned bias on attention for each head and bucket of distances.
    bucket_reach: int = 128  # Distances from here on share the last bucket.
    scale_embedding: bool = False  # Multiply token embeddings by sqrt(width).
    token_types: int = 0  # Rows of BERT's segment embedding.

    bias: bool = True  # In projections and LayerNorm.
    tied: bool = True  # Whether the embedding is also the output matrix.
    output_transform: bool = False  # A projection, activation and norm before the output matrix.
    scale_output: bool = False  # Divide the vectors that meet the output matrix by sqrt(width).
    output_bias: bool = False
    token_head: bool = True  # Whether it predicts tokens at all. A fine-tuned checkpoint may not.
    pooler: Literal["tanh", "relu"] | None = None  # A layer before heads that judge a whole row.
    mix_layers: bool = False  # Heads read a learned mix of all the last stack's layers, as in ELMo.

    dropout: float = 0.0  # On embeddings and on each sublayer's output.
    attention_dropout: float = 0.0  # Fused kernels lack it.
    init_std: float | None = 0.02  # Of matrices. None is fan_in ** -0.5.
    embedding_std: float = 0.02
    guided_init: bool = False  # Start buckets favouring neighbours, and cross-attention favouring like tokens.
    residual_init: Literal["same", "scaled", "zero"] = "scaled"  # "scaled" divides by sqrt(2 x layers).

    def __post_init__(self) -> None:
        sizes = "width heads kv_heads head_size mlp_width vocab_size context norm_eps"
        for name in sizes.split():
            value = getattr(self, name)
            require(value is None or value > 0, f"model.{name} must be positive, not {value}")
            require(value is None or value < 2**31, f"model.{name} must be below 2^31, not {value}")
        for name in ("encoder_layers", "decoder_layers", "position_offset", "token_types"):
            require(0 <= getattr(self, name) <= 10_000, f"model.{name} must be from 0 to 10,000")
        for name in ("dropout", "attention_dropout"):
            require(0 <= getattr(self, name) < 1, f"model.{name} must be at least 0 and below 1")
        require(4 <= self.buckets < 2 * self.bucket_reach, "model.buckets must be from 4 to twice model.bucket_reach")
        require(self.bucket_reach < 2**24, "model.bucket_reach must be below 2^24")
        require(min(self.windows, default=-1) >= 0, "model.windows must list sizes of 0 or more")
        require(min(self.rotary_bases, default=0) > 0, "model.rotary_bases must list positive numbers")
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
        head_size = self.head_size or self.width // self.heads
        followers = {
            "causal": self.decoder_layers > 0,
            "vocab_size": vocab_size,
            "context": context,
            "kv_heads": self.heads,
            "head_size": head_size,
            "attention_scale": head_size**-0.5,
            "mlp_width": -(-8 * self.width // (3 * 64)) * 64 if self.gated else 4 * self.width,
        }
        fields: dict[str, Any] = dataclasses.asdict(self)
        return Filled(**fields | {name: value for name, value in followers.items() if fields[name] is None})

    def each_layer(self, pattern: tuple[Any, ...]) -> list[Any]:
        """A repeating pattern, written out for the deeper stack."""
        return [pattern[layer % len(pattern)] for layer in range(max(self.encoder_layers, self.decoder_layers))]

    @property
    def stacks(self) -> tuple[str, ...]:
        return ("encoder",) * (self.encoder_layers > 0) + ("decoder",) * (self.decoder_layers > 0)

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


@dataclass(frozen=True)
class Head:
    """A linear classifier for the target called `name`, beside the language-model head."""

    name: str
    classes: int
    pooling: Literal["first", "last", "mean", "token"] = "first"  # Where it reads a row that has no target.
    through: Literal["pooler", "transform", "none"] = "none"  # The layer before it, if the `Arch` has that.
    bias: bool = True
    labels: tuple[str, ...] = ()
    scale: float = 1.0  # Its output is multiplied by this, and then shifted,
    shift: float = 0.0  # so that a regression learns as well in any unit.


NEXT_SENTENCE = Head("next_sentence", 2, through="pooler")


@dataclass(frozen=True)
class Adapter:
    """These are the `adapter.*` config keys. The defaults train everything."""

    rank: int = 0  # Above 0, the body is frozen, and each matrix in its layers gains a product of this rank.
    alpha: float = 16.0  # That product is multiplied by alpha / rank.
    frozen: bool = False  # Freeze the body even with no rank, so that only the heads learn.

    def __post_init__(self) -> None:
        require(self.rank >= 0, f"adapter.rank (--lora) must not be negative, and is {self.rank}")
        require(self.alpha > 0, f"adapter.alpha must be positive, not {self.alpha}")

    @property
    def freezes(self) -> bool:
        return self.frozen or self.rank > 0


@dataclass(frozen=True)
class Splash:
    """These are the `splash.*` config keys, which tune the TPU's attention kernel."""

    block_q: int = 512  # The most queries in a block. A row takes the largest multiple of 128 that divides it.
    block_kv: int = 512  # Likewise, keys.
    fused_backward: bool = False  # One backward kernel in place of two: fewer FLOPs, and more memory.

    def __post_init__(self) -> None:
        for name in ("block_q", "block_kv"):
            size = getattr(self, name)
            require(size > 0 and size % 128 == 0, f"splash.{name} must be a positive multiple of 128, not {size}")

    def sizes(self, queries: int, keys: int) -> tuple[int, int]:
        """The blocks for rows of these lengths."""

        def largest(most: int, length: int) -> int:
            return max(size for size in range(128, min(most, length) + 1, 128) if length % size == 0)

        return largest(self.block_q, queries), largest(self.block_kv, keys)


@dataclass(frozen=True)
class Compute:
    """Choices that trade speed against memory. Apart from `dtype` and `dropout_bits`, they change only rounding."""

    dtype: str = "float32"
    remat: str = "none"
    kernel: str = "xla"
    unroll: bool = False
    loss_chunk: int = 512  # Predictions, on each device, whose logits exist at one time.
    cross_kernel: str = "xla"  # `kernel` is self-attention's.
    splash: Splash = Splash()
    dropout_bits: str = "threefry"
    gather_once: bool = False  # Whether each device holds all the parameters and gradients while it accumulates.

    @property
    def replica_axes(self) -> tuple[str, ...]:
        """The mesh axes along which devices accumulate gradients by themselves, and add them once a step."""
        if self.kernel == "cudnn":  # JAX cannot map that kernel over replicas if it has a mask or a bias.
            return ()
        return ("data", "fsdp") if self.gather_once else ("data",)
