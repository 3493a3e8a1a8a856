"""Every config key, with its type, default and meaning. `model.*` is `Arch`; `task.*` is the task's fields.

A stored run that lacks a key gets the default here, so a new key's default must keep the old behaviour.
"""

from dataclasses import dataclass, field
from typing import Literal

from bertgpt.model.arch import Adapter, Arch, Splash
from bertgpt.utils.errors import require


def at_least(least: float, section: object, prefix: str, names: str) -> None:
    for name in names.split():
        value = getattr(section, name)
        require(value is None or value >= least, f"{prefix}{name} must be at least {least}, not {value}")


@dataclass(frozen=True)
class Data:
    train: tuple[str, ...] = ()  # Sources: files, folders, globs, prepared corpora, `tfds:NAME` or `builtin`.
    valid: tuple[str, ...] = ()  # With none, `held_out` of each training source.
    held_out: float = 0.02
    weights: tuple[float, ...] = ()  # Each source's share of tokens; with none, in proportion to size.
    seed: int | None = None  # Data order and masks; follows `seed`.
    text: str | None = None  # The field or column; with none, the first of the usual names.
    label: str | None = None  # Likewise, in a labelled file. There `text` may name two columns: `a,b`.
    limit: int | None = None  # Train on this many labelled examples, drawn by `seed`.
    encoding: str | None = None  # With none, UTF-8 or what a byte-order mark says.
    tfds_dir: str | None = None  # With none, `$TFDS_DATA_DIR` or `~/tensorflow_datasets`.
    cache: str | None = None  # Where tokenizers and corpora are kept for other runs.
    isolate: bool = True  # Whether the documents packed in a row are hidden from each other.
    workers: int | None = None  # Threads on each host that build batches. With none, two for each accelerator, up to 8.

    def __post_init__(self) -> None:
        require(0 <= (self.seed or 0) < 2**32, f"data.seed must be from 0 to {2**32 - 1}, not {self.seed}")
        require(0 < self.held_out <= 0.5, f"data.held_out must be above 0 and at most 0.5, not {self.held_out}")
        at_least(1, self, "data.", "limit workers")
        if self.weights:
            counts = f"{len(self.weights)} weights for {len(self.train)} sources"
            require(len(self.weights) == len(self.train), f"data.weights has {counts}: give one for each")
            require(min(self.weights) >= 0 < sum(self.weights), "data.weights must be 0 or more, not all 0")


@dataclass(frozen=True)
class TokenizerSettings:
    kind: Literal["unigram", "sp-bpe", "bpe", "byte-bpe", "wordpiece"] = "unigram"
    vocab_size: int = 32768  # Special tokens included.
    normalize: Literal["none", "nfc", "nfkc"] = "none"  # The Unicode form that text is put in first.
    lowercase: bool = False
    special: tuple[str, ...] = ()  # More special tokens.
    path: str | None = None  # A TOKENIZER to use instead of training one.

    def __post_init__(self) -> None:
        require(0 < self.vocab_size < 2**22, f"tokenizer.vocab_size must be at least 1 and below {2**22:,}")


@dataclass(frozen=True)
class Optim:
    name: Literal["adamw", "muon", "adafactor"] = "adamw"
    lr: float = 1e-3  # The peak, for every parameter group.
    weight_decay: float = 0.1  # Decoupled, and times the learning rate. Norms and biases have none.
    clip: float = 1.0  # The largest global gradient norm; 0 does not clip.
    beta1: float = 0.9  # These three are Adam's, also for the parameters that Muon leaves to Adam.
    beta2: float = 0.95
    eps: float = 1e-8
    momentum: float = 0.95  # Muon's.
    muon_rms: float = 0.2  # The size of Muon's update, as a multiple of `lr`. Adam's is about 0.2.
    relative: bool = False  # Whether Adafactor scales each update by its parameter's RMS, as T5 did.
    schedule: Literal["constant", "linear", "cosine", "rsqrt", "wsd"] = "cosine"
    warmup: float = 100  # Steps, or a share of the run when below 1.
    decay: float = 0.2  # The length of `wsd`'s last phase, likewise.
    final_lr_ratio: float = 0.0  # Where `linear`, `cosine` and `wsd` end, and the floor of `rsqrt`.

    def __post_init__(self) -> None:
        at_least(0, self, "optim.", "lr weight_decay clip eps muon_rms warmup decay final_lr_ratio")
        for name in ("beta1", "beta2", "momentum"):
            require(0 <= getattr(self, name) < 1, f"optim.{name} must be at least 0 and below 1")


@dataclass(frozen=True)
class MeshShape:
    """-1 takes the remaining devices. With no -1, `fsdp` takes them if it is unset, or else `data`."""

    data: int | None = None  # Splits rows.
    fsdp: int | None = None  # Splits rows, parameters and optimizer state.
    tensor: int = 1  # Splits heads, MLP units and the vocabulary.
    context: int = 1  # Splits each row's positions, and like `fsdp` the parameters and optimizer state.

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            require(size in (None, -1) or size > 0, f"mesh.{name} must be positive or -1, not {size}")


@dataclass(frozen=True)
class Log:
    every: int = 100
    profile: bool = False  # Write an XProf trace of a few steps to the run's `profile/`.

    def __post_init__(self) -> None:
        at_least(1, self, "log.", "every")


@dataclass(frozen=True)
class Eval:
    every: int | None = 1000  # With none, after each epoch.
    best: str | None = None  # A `valid/` metric, such as `loss`. Its best checkpoint is kept, and is the run's model.
    tokens: int = 2_000_000  # At most about this many, spread evenly over the validation text.

    def __post_init__(self) -> None:
        at_least(1, self, "eval.", "every tokens")


@dataclass(frozen=True)
class Checkpointing:
    every: int = 1000
    minutes: float = 20  # Also save when this long has passed since the last; 0 never does.
    keep: int = 2  # The newest.
    keep_every: int = 0  # Multiples of this step are saved and kept for good; 0 keeps none.
    keep_steps: tuple[int, ...] = ()  # And these.

    def __post_init__(self) -> None:
        at_least(1, self, "checkpoint.", "every keep")
        at_least(0, self, "checkpoint.", "minutes keep_every")


@dataclass(frozen=True)
class Settings:
    seed: int = 0
    steps: int | None = 1000  # With none, 3 epochs; or up to 20, where that is needed for 200 steps.
    epochs: float | None = None  # If set, the run is as many steps as read the training data this many times.
    tokens: int | None = None  # If set, the run is as many steps as read this many corpus tokens.
    batch_size: int = 32  # Rows per optimizer step, over all devices.
    accumulate: int = 1  # Micro-batches per step. It changes memory use and no result.
    seq_len: int = 128  # The row that the model reads, after any corruption.
    target_len: int | None = None  # An encoder-decoder's decoder row. Follows the task.
    init: str | None = None  # A model whose architecture, parameters and tokenizer start this run.
    branch: str | None = None  # A RUN@STEP to continue, with its optimizer state and data position.
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # Of matrix products and activations.
    # What the backward pass recomputes, from the least to the most.
    remat: Literal["auto", "none", "minimal", "save_attention", "save_qkv", "full"] = "auto"
    attention_kernel: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    unroll: bool | None = None  # Compile each layer by itself: faster steps, slower compilation.
    loss_chunk: int | None = None  # Predictions per device whose logits exist at one time.
    gather_once: bool | None = None  # Under `accumulate`, exchange parameters and gradients once a step. Costs memory.
    dropout_bits: Literal["auto", "threefry", "hash"] = "auto"  # `hash` is cheaper. A resume keeps the first choice.
    splash: Splash = field(default_factory=Splash)
    model: Arch = field(default_factory=Arch)
    adapter: Adapter = field(default_factory=Adapter)
    data: Data = field(default_factory=Data)
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)
    optim: Optim = field(default_factory=Optim)
    mesh: MeshShape = field(default_factory=MeshShape)
    log: Log = field(default_factory=Log)
    eval: Eval = field(default_factory=Eval)
    checkpoint: Checkpointing = field(default_factory=Checkpointing)

    def __post_init__(self) -> None:
        at_least(1, self, "", "steps tokens batch_size accumulate loss_chunk")
        at_least(8, self, "", "seq_len target_len")
        require(0 <= self.seed < 2**32, f"seed must be from 0 to {2**32 - 1}, not {self.seed}")
        require(self.epochs is None or self.epochs > 0, f"epochs must be above 0, not {self.epochs}")
        require(self.init or not self.adapter.freezes, "adapter.* adapts a trained model: name one with init")
        require(not (self.init and self.branch), "init and branch are both set: a run starts from one")

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed


# Keys that hold for one command alone. A run records their defaults, so that `--config RUN` does not repeat them.
UNRECORDED_KEYS = ("log.profile",)

# Keys that change how a run is carried out or watched, and none of its results. They may differ on a resume.
FREE_KEYS = (
    "accumulate",
    "remat",
    "attention_kernel",
    "unroll",
    "loss_chunk",
    "gather_once",
    "splash.",
    "data.cache",
    "data.workers",
    "mesh.",
    "log.",
    "eval.every",
    "checkpoint.",
)
