"""Works out what a config means: its tokenizer, data, model and length. Nothing here compiles or writes to a run."""

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from bertgpt import checkpoint, pretrained, runs, tokenizers
from bertgpt.config import Resolved
from bertgpt.data.order import Origin
from bertgpt.data.prepare import Streams, Text
from bertgpt.errors import require
from bertgpt.model import cost
from bertgpt.model.arch import Filled
from bertgpt.model.transformer import Transformer
from bertgpt.tasks import Layout
from bertgpt.training.batches import TrainBatches

_TUNABLE = ("dropout", "attention_dropout")  # The `model.*` keys that a new run may change in an old model.


class Parent(NamedTuple):
    """The checkpoint that `init` or `branch` names."""

    run: runs.Run
    step: int


@dataclass
class Job:
    """Each part is worked out on first use, so `info` reads no text and `batch` needs no device."""

    config: Resolved
    existing: runs.Run | None = None
    """The run that this continues. What it recorded wins, so that a resume needs no parent."""

    def __post_init__(self) -> None:
        self.settings, self.task = self.config.settings, self.config.task
        self.record = self.existing.record() if self.existing else {}

    @functools.cached_property
    def parent(self) -> Parent | None:
        if recorded := self.record.get("parent"):
            return Parent(runs.find(recorded["path"])[0], recorded["step"])
        if name := self.settings.init or self.settings.branch:
            run, step = runs.find(name)
            return Parent(run, checkpoint.pick(run.checkpoints, step))
        return None

    @functools.cached_property
    def text(self) -> Text:
        return Text(self.settings.data)

    @functools.cached_property
    def given_tokenizer(self) -> tokenizers.Tokenizer | None:
        if self.existing and tokenizers.exists(self.existing.tokenizer):
            return tokenizers.load(self.existing.tokenizer)
        if self.parent:
            return tokenizers.load(self.parent.run.tokenizer)
        return pretrained.load_tokenizer(path) if (path := self.settings.tokenizer.path) else None

    @functools.cached_property
    def tokenizer(self) -> tokenizers.Tokenizer:
        return self.given_tokenizer or self.text.tokenizer(self.settings.tokenizer)

    @functools.cached_property
    def streams(self) -> Streams:
        return self.text.streams(self.tokenizer)

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.tokenizer, self.settings.seq_len, self.settings.data.isolate)

    @functools.cached_property
    def batches(self) -> TrainBatches:
        origin = Origin(*self.record.get("order", {}).get("origin", ()))
        if not self.record and self.parent and self.settings.branch:
            order, batch_size = self.parent.run.record()["order"], self.parent.run.config()["batch_size"]
            origin = Origin(*order["origin"])
            if batch_size != self.settings.batch_size:
                origin = origin.after(self.parent.step, order["block"], batch_size)
        return TrainBatches(self.streams.train, self.task, self.layout, self.settings, origin)

    @property
    def steps(self) -> int:
        tokens = self.settings.tokens
        return math.ceil(tokens / self.batches.tokens_per_step - 1e-9) if tokens else self.settings.steps

    @functools.cached_property
    def model(self) -> Transformer:
        if self.existing:
            return Transformer(*self.existing.shape())
        settings, given = self.settings, self.given_tokenizer
        pieces = given.vocab_size if given else settings.tokenizer.vocab_size
        arch = settings.model.filled(pieces, settings.seq_len)
        arch = self._inherit(arch, self.parent.run) if self.parent else arch
        stack, other = self.task.stack, "decoder" if self.task.stack == "encoder" else "encoder"
        require(
            getattr(arch, f"{stack}_layers") and not getattr(arch, f"{other}_layers"),
            f"task.name={self.config.flat['task.name']} needs model.{stack}_layers above 0 and "
            f"model.{other}_layers=0, and this model has {arch.encoder_layers} encoder and "
            f"{arch.decoder_layers} decoder layers",
        )
        require(arch.vocab_size >= pieces, f"model.vocab_size={arch.vocab_size} is below the tokenizer's {pieces}")
        require(
            settings.seq_len <= arch.context,
            f"seq_len={settings.seq_len} is longer than model.context={arch.context}: change one of them",
        )
        return Transformer(arch, self.task.heads())

    def _inherit(self, own: Filled, parent: runs.Run) -> Filled:
        arch, heads = parent.shape()
        context = arch.context if arch.positions == "learned" else max(arch.context, own.context)
        arch = dataclasses.replace(arch, context=context, **{name: getattr(own, name) for name in _TUNABLE})
        if self.settings.branch:
            changed = [f"model.{name}" for name, value in vars(arch).items() if value != vars(own)[name]]
            changed = [key for key in changed if key != "model.context"]
            changed += ["optim.name"] * (parent.config()["optim.name"] != self.settings.optim.name)
            changed += ["the task's heads"] * (heads != self.task.heads())
            require(not changed, f"a branch cannot change {', '.join(changed)}: start from --config {parent.path}")
        elif self.settings.model.causal is not None:
            arch = dataclasses.replace(arch, causal=own.causal)
        return arch

    @property
    def flops_per_token(self) -> float:
        return cost.flops_per_token(self.model, self.settings.seq_len, self.task.predicted(self.settings.seq_len))
