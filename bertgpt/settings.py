"""The config keys, as nested dataclasses. `model.*` is `Arch`, and `task.*` is the fields of the task's class.

A field's trailing comment, or the docstring under it, is its description in `bertgpt config` and docs/config.md.
A stored run that lacks a key gets the default here, so a new key's default must keep the old behaviour.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from bertgpt.model.arch import Adapter, Arch, Splash
from bertgpt.utils.errors import require
from bertgpt.utils.schema import NOT_A_KEY

OPTIMIZERS = ("adamw", "muon", "adafactor")
SCHEDULES = ("constant", "linear", "cosine", "rsqrt", "wsd")
_SEED_LIMIT = 2**32
_LARGEST_SIDE = 2**24  # Of a batch.
_VOCAB_LIMIT = 2**22


def at_least(least: float, section: object, prefix: str, names: str) -> None:
    """Refuses a value below `least` in any of the space-separated fields of `section`. None passes."""
    for name in names.split():
        value = getattr(section, name)
        require(value is None or value >= least, f"{prefix}{name} must be at least {least}, not {value}")


def _check_seed(key: str, seed: int) -> None:
    require(0 <= seed < _SEED_LIMIT, f"{key} must be from 0 to {_SEED_LIMIT - 1}, not {seed}")


@dataclass(frozen=True)
class Data:
    train: tuple[str, ...] = ()
    """The training sources: files, folders and globs of text or tokens, prepared corpora, `hf:OWNER/NAME`,
    `tfds:NAME` or `builtin`.
    """
    valid: tuple[str, ...] = ()  # The validation sources. If empty, `data.held_out` of each training source is used.
    held_out: float = 0.02  # The share of each training source that is the validation split, if `data.valid` is empty.
    held_out_of: tuple[str, ...] = ()
    """The sources whose held-out share is the validation text, if `data.valid` is empty. If empty, the training
    sources, or for a branch, those that its trunk validates on.
    """
    tuning: bool = False
    """Validate on a further part of the training data, which is then not trained on, and leave the usual validation
    data unused. It is for choosing settings without seeing the data that you report.
    """
    weights: tuple[float, ...] = ()
    """Each training source's share of the tokens, to the nearest 0.01%. If empty, in proportion to the sources' sizes.
    """
    seed: int | None = None  # The seed of the data order and the masks. If unset, `seed`.
    text: str | None = None
    """The field or column that holds the text. If unset, it is found by its name, such as `text` or `content`. In a
    labelled file, `a,b` names a pair of columns.
    """
    label: str | None = None
    """The column that holds the label in a labelled file. If unset, it is found by its name or its content."""
    no_label: str | None = None
    """The labels, between commas, that mean that a row has none. If unset, those that docs/labelled.md lists."""
    limit: int | None = None  # Fine-tune on only this many labelled examples, drawn by `data.seed`.
    encoding: str | None = None  # The encoding of the text files. If unset, UTF-8 or what a byte-order mark says.
    tfds_dir: str | None = None  # The folder of TFDS data sets. If unset, `$TFDS_DATA_DIR` or `~/tensorflow_datasets`.
    cache: str | None = None
    """The folder that keeps tokenizers and tokenized corpora for other runs. If unset, `$BERTGPT_CACHE` or
    `~/.cache/bertgpt`; a run in a bucket or on several hosts may use `WORKDIR/.cache` instead.
    """
    isolate: bool = True  # Mask attention between the documents that are packed into one row.
    workers: int | None = None
    """The threads that build batches on each host. If unset, two for each accelerator, up to 8."""
    max_tokens: int | None = None
    """Read only this many tokens from the start of each training source, its validation split included. Files past
    them are not downloaded.
    """
    stages: tuple[Any, ...] = ()
    """Changes of `weights`, `batch_size` or `seq_len` during the run, such as `[{"from": 0.9, "seq_len": 512}]`. `from`
    is a step, or a share of the steps if below 1. A flag takes the list as JSON.
    """

    def __post_init__(self) -> None:
        if self.seed is not None:
            _check_seed("data.seed", self.seed)
        require(0 < self.held_out <= 0.5, f"data.held_out must be above 0 and at most 0.5, not {self.held_out}")
        at_least(1, self, "data.", "limit workers max_tokens")
        if self.weights:
            counts = f"{len(self.weights)} weights for {len(self.train)} sources"
            require(len(self.weights) == len(self.train), f"data.weights has {counts}: give one for each")
            require(min(self.weights) >= 0 and sum(self.weights) > 0, "data.weights must be 0 or more, not all 0")

    @property
    def sources(self) -> tuple[str, ...]:
        return self.train + self.valid + self.held_out_of


@dataclass(frozen=True)
class TokenizerSettings:
    kind: Literal["unigram", "sp-bpe", "bpe", "byte-bpe", "wordpiece"] = "unigram"
    """The algorithm that trains the tokenizer. `unigram` and `sp-bpe` are SentencePiece's, and `byte-bpe` is GPT-2's
    byte-level BPE.
    """
    vocab_size: int = 32768  # The size of the vocabulary to train, special tokens included.
    normalize: Literal["none", "nfc", "nfkc"] = "none"  # The Unicode normalisation that is applied before tokenizing.
    lowercase: bool = False  # Lowercase the text before tokenizing. Accents are kept.
    special: tuple[str, ...] = ()  # Special tokens to add to the built-in ones.
    path: str | None = None
    """An existing tokenizer, or a model whose tokenizer to use. If unset, one is trained on `data.train`."""

    def __post_init__(self) -> None:
        require(
            0 < self.vocab_size < _VOCAB_LIMIT, f"tokenizer.vocab_size must be at least 1 and below {_VOCAB_LIMIT:,}"
        )


@dataclass(frozen=True)
class Group:
    lr_scale: float = 1.0  # Multiplies the learning rate of the group's parameters. 0 freezes them.
    weight_decay: float | None = None  # The group's weight decay. If unset, `optim.weight_decay`, or for vectors 0.


@dataclass(frozen=True)
class OwnGroup(Group):
    match: str = ""  # A part of the parameters' paths, in which `*` stands for any text.


@dataclass(frozen=True)
class Groups:
    embedding: Group = Group()  # The tables of tokens, positions and segments. A tied LM head is among them.
    head: Group = Group()  # The matrices after the last layer: an untied LM head, the pooler and the task heads.
    matrices: Group = Group()  # The matrices inside the layers.
    vectors: Group = Group()  # Norms' scales, biases and scalars.


@dataclass(frozen=True)
class Optim:
    name: str = "adamw"
    """The optimizer: `adamw`, `muon`, `adafactor`, `optax:NAME`, or `FILE.py:Object` (docs/extending.md). Muon
    updates the layers' matrices, in the run's `precision`, and leaves embeddings, heads, norms and biases to AdamW.
    Adafactor has no momentum. The last two kinds take their arguments from `optim.args.*`, and not from `optim.beta1`
    and its like.
    """
    lr: float = 1e-3  # The peak learning rate. With the transfer rules, it is that of the base run.
    weight_decay: float = 0.1
    """Decoupled weight decay, which is multiplied by the learning rate. Norms and biases are not decayed."""
    clip: float = 1.0  # Gradients are clipped to this global norm. 0 turns clipping off.
    beta1: float = 0.9
    """The decay rate of Adam's first moment. With Muon, it applies to the parameters that AdamW updates."""
    beta2: float = 0.95
    """The decay rate of Adam's second moment. With Muon, it applies to the parameters that AdamW updates."""
    eps: float = 1e-8  # The epsilon in Adam's denominator. With Muon, it applies to the parameters that AdamW updates.
    momentum: float = 0.95  # The decay rate of Muon's momentum.
    muon_rms: float = 0.2
    """The RMS of Muon's update, as a multiple of `optim.lr`. Adam's is about 0.2, so at 0.2 one learning rate serves
    both.
    """
    relative: bool = False
    """Scale each Adafactor update by its parameter's RMS, as T5 did. Otherwise the learning rate is absolute, like
    Adam's.
    """
    schedule: str = "cosine"
    """What the learning rate does after the warmup. `constant` stays at the peak. `linear` and `cosine` fall to
    `optim.final_lr_ratio`. `rsqrt` falls as sqrt(warmup / step). `wsd` (warmup, stable, decay) stays at the peak, and
    then falls linearly over the last `optim.decay`. `FILE.py:function` is given the step and the run's length, and
    returns a share of the peak.
    """
    warmup: float = 100  # The length of the linear warmup: a number of steps, or a share of the run if below 1.
    decay: float = 0.2
    """The length of the decay phase (cool-down) of `wsd`: a number of steps, or a share of the run if below 1."""
    final_lr_ratio: float = 0.0
    """The learning rate at which `linear`, `cosine` and `wsd` end, and the floor of `rsqrt`, as a share of the peak."""
    ema: float = 0.0
    """The decay rate of an exponential moving average of the weights, such as 0.999, which `RUN@ema` loads. 0 keeps
    none.
    """
    skip_spikes: bool = False
    """Skip a step whose loss or gradient norm is 6 standard deviations above its mean over the last 128 steps. The
    first 64 steps are never skipped.
    """
    base_batch: int | None = None
    """The tokens in a batch (`batch_size` x `seq_len`) when `optim.*` was tuned. With `model.base_width`, it scales the
    learning rate and the weight decay to this run's batch (docs/transfer.md).
    """
    base_tokens: int | None = None
    """The tokens in the run at which `optim.*` was tuned. With `model.base_width`, it scales the learning rate and the
    weight decay to this run's length.
    """
    groups: Groups = Groups()
    # `bertgpt/parts.py` fills in the rest.
    function: Any = field(default=None, metadata=NOT_A_KEY)  # What makes the optimizer. None for a built-in one.
    args: tuple[tuple[str, Any], ...] = field(default=(), metadata=NOT_A_KEY)
    schedule_function: Any = field(default=None, metadata=NOT_A_KEY)
    own_groups: tuple[tuple[str, OwnGroup], ...] = field(default=(), metadata=NOT_A_KEY)

    def __post_init__(self) -> None:
        at_least(0, self, "optim.", "lr weight_decay clip eps muon_rms warmup decay final_lr_ratio")
        at_least(1, self, "optim.", "base_batch base_tokens")
        for name, group in (*vars(self.groups).items(), *self.own_groups):
            at_least(0, group, f"optim.groups.{name}.", "lr_scale weight_decay")
        for name in ("beta1", "beta2", "momentum", "ema"):
            require(0 <= getattr(self, name) < 1, f"optim.{name} must be at least 0 and below 1")


@dataclass(frozen=True)
class MeshShape:
    data: int | None = None
    """Data parallelism: the number of devices that split the batch, each with a copy of the parameters. -1 takes the
    devices that the other axes leave. If unset, it takes them when `mesh.fsdp` is set and no axis is -1, and is
    otherwise the number of TPU slices, or 1.
    """
    fsdp: int | None = None
    """Fully sharded data parallelism: the number of devices that split the batch, the parameters and the optimizer
    state. -1 takes the devices that the other axes leave. If unset, it takes them unless another axis is -1.
    """
    tensor: int = 1
    """Tensor parallelism: the number of devices that split the attention heads, the MLP's units, the vocabulary and the
    width of the residual stream. -1 takes the devices that the other axes leave.
    """
    context: int = 1
    """Context parallelism: the number of devices that split each row's positions, the parameters and the optimizer
    state. -1 takes the devices that the other axes leave.
    """
    expert: int = 1
    """Expert parallelism: the number of devices that split the experts. Tokens travel between them, and the experts'
    weights do not. For the batch and the other parameters it acts as `mesh.fsdp` does. -1 takes the devices that the
    other axes leave.
    """

    def __post_init__(self) -> None:
        for name, size in vars(self).items():
            require(size in (None, -1) or size > 0, f"mesh.{name} must be positive or -1, not {size}")


@dataclass(frozen=True)
class Log:
    every: int = 100  # The number of steps between lines of training metrics.
    profile: bool = False  # Write an XProf trace of a few steps to the run's `profile/` folder.
    layers: bool = False
    """At each line of metrics, also log every layer's activation, gradient and update sizes, its largest attention
    logit, and the metrics that it sows.
    """
    to: tuple[Literal["wandb", "mlflow"], ...] = ()  # Trackers to send the metrics to. Each needs its extra.
    callbacks: tuple[str, ...] = ()  # Callbacks, each as `FILE.py:Object` (docs/instruments.md).

    def __post_init__(self) -> None:
        at_least(1, self, "log.", "every")


@dataclass(frozen=True)
class Eval:
    every: int | None = 1000  # The number of steps between validations. If unset, one epoch.
    best: str | None = None
    """A validation metric, without `valid/`, such as `loss`. The checkpoint that scores best on it is kept, and is what
    the run's name loads. If unset, the name loads the last checkpoint.
    """
    tokens: int = 2_000_000
    """Each validation reads at most about this many tokens, spread evenly over the validation split."""
    tasks: tuple[Any, ...] = ()
    """Evaluations to run with each validation. Each is `TASK:FILE`, or a dict of the options of `eval`, such as
    `{"task": "choice", "data": "piqa.jsonl", "limit": 500, "name": "piqa"}`. A flag takes the list as JSON.
    """

    def __post_init__(self) -> None:
        at_least(1, self, "eval.", "every tokens")


@dataclass(frozen=True)
class Checkpointing:
    every: int = 1000  # The number of steps between checkpoints.
    minutes: float = 20  # Also save when this many minutes have passed since the last save. 0 turns this off.
    keep: int = 2  # How many of the newest checkpoints are kept.
    keep_every: int = 0  # Save at each multiple of this step, and never delete those checkpoints. 0 turns this off.
    keep_steps: tuple[int, ...] = ()  # Save at each of these steps, and never delete those checkpoints.

    def __post_init__(self) -> None:
        at_least(1, self, "checkpoint.", "every keep")
        at_least(0, self, "checkpoint.", "minutes keep_every")


@dataclass(frozen=True)
class Settings:
    seed: int = 0  # The seed of the initial parameters and of dropout, and the default of `data.seed`.
    steps: int | None = 1000
    """The length of the run in optimizer steps. If no key gives a length, the run takes 3 epochs, or up to 20 where
    that is needed to reach 200 steps.
    """
    epochs: float | None = None  # The length of the run in passes over the training data. It overrides `steps`.
    tokens: int | None = None  # The length of the run in corpus tokens read. It overrides `steps` and `epochs`.
    batch_size: int | None = 32
    """The global batch size: the rows (sequences) in one optimizer step, over all devices. If unset, it follows from
    `tokens`, or else from `tokens_per_parameter` (docs/recipes.md).
    """
    accumulate: int = 1
    """Gradient accumulation: the number of micro-batches that each batch is split into. It saves memory, and changes
    results only by rounding.
    """
    seq_len: int = 128  # The sequence length: the tokens in each row that the model reads, after any corruption.
    target_len: int | None = None  # The decoder's sequence length in an encoder-decoder. If unset, the task chooses it.
    init: str | None = None  # A model whose architecture, parameters and tokenizer this run starts from, at step 0.
    branch: str | None = None
    """A checkpoint to continue, as `RUN@STEP`, with its optimizer state, step and position in the data."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The dtype of matmuls and activations. Parameters, optimizer state, norms, softmax and the loss are always
    float32. `auto` is bfloat16 on a TPU, on an Ampere or later GPU, and on a CPU with bfloat16 instructions. A resume
    keeps the run's first choice.
    """
    remat: Literal["auto", "none", "minimal", "save_attention", "save_qkv", "full"] = "auto"
    """Rematerialisation (activation checkpointing): what is kept for the backward pass, besides each layer's input.
    `none` keeps everything; `minimal` the outputs of all projections and of fused attention; `save_attention` the same
    without the MLP's; `save_qkv` the queries, keys and values; and `full` nothing. `auto` takes the first of these
    whose estimated memory leaves a quarter to spare.
    """
    attention_kernel: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    """The implementation of attention. `auto` is `splash` on a TPU, `cudnn` on a GPU, and otherwise `xla`, which takes
    over 1,024 queries in blocks of 512. `auto` falls back to `xla`, with a notice, for T5's self-attention on a TPU,
    for attention dropout, and for rows whose length is not a multiple of 128 (Splash) or 2 (cuDNN).
    """
    unroll: bool | None = None
    """Compile each layer separately instead of scanning over layers. Steps are faster, but compile time grows with
    depth. If unset, a model with up to 4 layers in each stack is unrolled.
    """
    loss_chunk: int | None = None
    """The number of predictions on each device whose logits are in memory at once. If unset, 512 on a CPU, 2,048 on a
    TPU and 8,192 on a GPU.
    """
    gather_once: bool | None = None
    """All-gather the parameters and reduce the gradients once a step instead of once a micro-batch, which costs memory.
    It matters only if both `accumulate` and `mesh.fsdp` are above 1. If unset, it is on when three whole copies of the
    parameters take under an eighth of a device's memory. It cannot be used with cuDNN, under which gradients are
    reduced for each micro-batch along `mesh.data` too.
    """
    dropout_bits: Literal["auto", "threefry", "hash"] = "auto"
    """The random number generator of dropout. `auto` is the cheaper `hash` on an accelerator, and `threefry` on a CPU.
    They drop different elements, so set this key to compare runs between the two. Under `auto`, a resume or a branch
    keeps the run's choice, which is `threefry` if its record names none.
    """
    splash: Splash = field(default_factory=Splash)  # Tuning of Splash, the TPU's fused attention kernel.
    model: Arch = field(default_factory=Arch)  # The architecture. The defaults are GPT-2's block.
    adapter: Adapter = field(default_factory=Adapter)  # LoRA and frozen parameters. The defaults train all parameters.
    data: Data = field(default_factory=Data)  # The training and validation data.
    tokenizer: TokenizerSettings = field(default_factory=TokenizerSettings)  # The tokenizer to train or to load.
    optim: Optim = field(default_factory=Optim)  # The optimizer and the learning-rate schedule.
    mesh: MeshShape = field(default_factory=MeshShape)  # The device mesh. Its sizes multiply to the number of devices.
    log: Log = field(default_factory=Log)  # Metrics and profiling.
    eval: Eval = field(default_factory=Eval)  # Validation during training.
    checkpoint: Checkpointing = field(default_factory=Checkpointing)  # When checkpoints are saved and deleted.
    extend_positions: Literal["repeat", "interpolate"] | None = None
    """How to lengthen the learned position table of `init`, if `seq_len` is longer than its context: by repeating it,
    as Longformer did, or by stretching it. Either needs some training at the new length.
    """
    tokens_per_parameter: float | None = None
    """The length of the run in tokens for each parameter of the layers and the LM head, if `steps`, `epochs` and
    `tokens` are all unset.
    """

    def __post_init__(self) -> None:
        at_least(1, self, "", "steps tokens batch_size accumulate loss_chunk")
        at_least(8, self, "", "seq_len target_len")
        for key in ("seq_len", "target_len", "batch_size"):
            size = getattr(self, key) or 0
            require(size <= _LARGEST_SIDE, f"{key}={size:,} would not fit in memory: the limit is {_LARGEST_SIDE:,}")
        _check_seed("seed", self.seed)
        for name in ("epochs", "tokens_per_parameter"):
            value = getattr(self, name)
            require(value is None or value > 0, f"{name} must be above 0, not {value}")
        can_follow = self.tokens or self.tokens_per_parameter
        require(self.batch_size or can_follow, "batch_size is unset, so it needs tokens or tokens_per_parameter")
        has_rules = self.model.base_width or self.init  # With `init`, the `model.*` keys are the parent's.
        for name in ("base_batch", "base_tokens"):
            require(has_rules or not getattr(self.optim, name), f"optim.{name} needs model.base_width")
        if self.adapter.freezes:
            require(self.init, "adapter.* adapts a trained model: name one with init")
        require(not (self.init and self.branch), "init and branch are both set: a run starts from one")

    @property
    def batch_rows(self) -> int:
        """`batch_size`, in a job's settings, where it is never unset."""
        assert self.batch_size
        return self.batch_size

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed


# Keys that apply to one invocation only. A run records their defaults, so that `--config RUN` does not repeat them.
UNRECORDED_KEYS = ("log.profile",)

# Keys and prefixes that affect speed, memory or logging, but no result. They may differ on a resume.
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
    "eval.tasks",
    "checkpoint.",
)
