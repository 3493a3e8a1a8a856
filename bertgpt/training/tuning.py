"""What a config means when its task learns from labelled examples."""

import dataclasses
import functools
from typing import Any

from bertgpt import formats
from bertgpt.errors import require
from bertgpt.framing import Framing, Generation
from bertgpt.hf import exporting
from bertgpt.model import cost
from bertgpt.model.transformer import Transformer
from bertgpt.stored import Stored
from bertgpt.supply import examples
from bertgpt.supply.text import Rows
from bertgpt.tasks import Labelled
from bertgpt.tasks.form import Example, Form
from bertgpt.training.job import Job


class Tuning(Job):
    task: Labelled

    def __post_init__(self) -> None:
        super().__post_init__()
        settings, name = self.settings, self.config.flat["task.name"]
        require(settings.init, f"task.name={name} fine-tunes a trained model: name one with init")
        require(not settings.target_len, f"task.name={name} takes no target_len: seq_len bounds all its rows")
        coupled = f"task.name={name} takes its negatives from the whole batch, so accumulate must be 1"
        require(settings.accumulate == 1 or not self.task.couples_rows, coupled)

    @property
    def _parent(self) -> Stored:
        assert self.parent
        return self.parent

    @functools.cached_property
    def sets(self) -> examples.Sets:
        return examples.read(self.task, self.settings.data)

    @functools.cached_property
    def train(self) -> list[Example]:
        return self.task.aligned(examples.limited(self.sets.train, self.settings), self.form)

    @functools.cached_property
    def valid(self) -> list[Example]:
        return self.task.aligned(self.sets.valid, self.form)

    @property
    def _all(self) -> list[Example]:
        """All of the training file, so that a rare label does not depend on which rows are used."""
        return self.sets.train + ([] if self.settings.data.valid else self.sets.valid)

    def _new_model(self) -> Transformer:
        arch, parent = self.task.body(self._arch()), self._parent
        same_input = (arch.stacks, arch.mix_layers) == (parent.arch.stacks, parent.arch.mix_layers)
        earlier = next((head for head in parent.heads if head.name == self.task.target and same_input), None)
        head = self.task.head(self._all, earlier)
        if head is None:
            heads_only = self.settings.adapter.frozen and not self.settings.adapter.rank
            require(not heads_only, "this task has no head, so a frozen body would learn nothing: use --lora")
            return Transformer(arch)
        if head == earlier:
            return Transformer(dataclasses.replace(arch, pooler=parent.arch.pooler), (head,))
        return exporting.with_head(dataclasses.replace(parent, arch=arch), head)

    @functools.cached_property
    def form(self) -> Form:
        if self.existing:
            arch, heads, framing = formats.shape(self.record)
            return Form(self.tokenizer, framing, arch, heads)
        framing = dataclasses.replace(
            self._parent.framing, window=self.settings.seq_len, abstains=False, texts=None, pooling=None
        )
        framing = framing if self.model.arch.token_head else dataclasses.replace(framing, template=None)
        form = Form(self.tokenizer, framing, self.model.arch, self.model.heads)
        return dataclasses.replace(form, framing=self.task.framed(form, self._all))

    @property
    def framing(self) -> Framing:
        return self.form.framing

    @property
    def generation(self) -> Generation:
        return self.task.generation(self.form, self.batches.rows)

    @functools.cached_property
    def batches(self) -> examples.ExampleBatches:
        return examples.ExampleBatches(self.train, self.task, self.form, self.settings)

    @property
    def metrics(self) -> tuple[str, ...]:
        return self.task.metrics

    def data_facts(self) -> dict[str, list[dict[str, Any]]]:
        return examples.Sets(self.train, self.valid).facts()

    def order(self) -> dict[str, Any]:
        return {"pace": self.pace}

    def describe_data(self) -> list[str]:
        epochs, labels = self.steps / self.batches.steps_per_epoch, self.model.heads and self.form.head.labels
        return [
            f"Training on {len(self.train):,} examples in {len(self.batches.rows):,} rows, for {epochs:.3g} epochs "
            f"({self.steps:,} steps) at a rate of {self.settings.optim.lr:.2g}; validating on {len(self.valid):,}.",
            *([f"Labels: {', '.join(map(repr, labels[:20]))}{', ...' * (len(labels) > 20)}."] if labels[2:] else []),
        ]

    def check_data(self) -> None:
        self.describe_data()

    def specimen(self) -> Rows:
        return self.batches.longest()

    @functools.cached_property
    def flops_per_token(self) -> float:
        """At the rows' mean lengths."""
        rows = self.batches.rows
        first, last = (sum(map(len, each)) for each in zip(*((r.ids, r.decoder or r.ids) for r in rows), strict=True))
        predicted = sum(len(row.labels) for row in rows) / last if self.model.arch.token_head else 0
        return cost.flops_per_token(self.model, -(-first // len(rows)), predicted, -(-last // len(rows)))
