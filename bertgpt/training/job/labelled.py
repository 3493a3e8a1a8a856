"""A fine-tuning run's data: labelled examples, held in memory."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from bertgpt.checkpoints.hf import exporting
from bertgpt.checkpoints.stored import Stored
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.inference.decoding.options import Generation
from bertgpt.loaders import examples
from bertgpt.loaders.text import LoadedBatch
from bertgpt.model import cost
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.pretrained import Model
from bertgpt.settings import Settings
from bertgpt.tasks import Labelled
from bertgpt.tasks.finetuning.spec import Example, TaskSpec
from bertgpt.training import metrics, validation
from bertgpt.training.job.architecture import reads_same_features, resolve_arch
from bertgpt.training.job.data import Data
from bertgpt.training.step import Trainer
from bertgpt.utils import console, editions, metric
from bertgpt.utils.errors import UserError, require
from bertgpt.utils.metric import Metric
from bertgpt.utils.scores import Scores

_LABELS_SHOWN = 20


@dataclass(frozen=True)
class LabelledData(Data):
    def __post_init__(self) -> None:
        settings = self.settings
        task = f"task.name={self.config.flat['task.name']}"
        require(settings.init, f"{task} fine-tunes a trained model: name one with init")
        require(not settings.target_len, f"{task} takes no target_len: seq_len bounds all its rows")
        require(not settings.data.max_tokens, f"{task} takes no data.max_tokens: data.limit bounds its examples")
        require(not settings.data.stages, f"{task} takes no data.stages: they are for pretraining")
        if self.task.couples_rows:
            require(
                settings.accumulate == 1, f"{task} takes its negatives from the whole batch, so accumulate must be 1"
            )

    @property
    def task(self) -> Labelled:
        assert isinstance(self.config.task, Labelled)
        return self.config.task

    @property
    def tokenizer(self) -> Tokenizer:
        if self.given_tokenizer is None:
            raise UserError("the run's tokenizer/ folder is missing: put it back, or use a new workdir")
        return self.given_tokenizer

    @functools.cached_property
    def _untuned_splits(self) -> examples.Sets:
        return examples.read(self.task, self.sources, self.start.edition)

    @functools.cached_property
    def splits(self) -> examples.Sets:
        """As the files spell them."""
        if self.settings.data.tuning:
            return examples.hold_out(self._untuned_splits.train, self.task, self.settings.data)
        return self._untuned_splits

    @functools.cached_property
    def train(self) -> list[Example]:
        return self.task.aligned(examples.limited(self.splits.train, self.settings), self.spec)

    @functools.cached_property
    def valid(self) -> list[Example]:
        return self.task.aligned(self.splits.valid, self.spec)

    @property
    def _training_files(self) -> list[Example]:
        """All of their examples, so that a rare label does not depend on which rows are used."""
        if self.settings.data.valid:
            return self._untuned_splits.train
        return self._untuned_splits.train + self._untuned_splits.valid

    @functools.cached_property
    def spec(self) -> TaskSpec:
        """The labels decide the head, and the head decides how examples become rows."""
        if self.start.shape:
            arch, heads, template = self.start.shape
            return TaskSpec(self.tokenizer, template, arch, heads, self.start.edition)

        parent = self.start.parent
        assert parent
        module = self._with_head(parent)
        token_template = dataclasses.replace(
            parent.framing.without_embedding(), window=self.settings.seq_len, abstains=False, texts=None
        )
        if not module.arch.token_head:
            token_template = dataclasses.replace(token_template, template=None)  # A task head takes no prompt.
        spec = TaskSpec(self.tokenizer, token_template, module.arch, module.heads, self.start.edition)
        return dataclasses.replace(spec, framing=self.task.framed(spec, self._training_files))

    def _with_head(self, parent: Stored) -> Transformer:
        """The part of the parent that the task keeps, with the parent's own head if that will do."""
        arch = self.task.body(resolve_arch(self.settings, self.start, self.tokenizer.vocab_size, self.target_len))
        parent_head = None
        if arch.stacks == parent.arch.stacks and reads_same_features(arch, parent.arch):
            parent_head = next((head for head in parent.heads if head.name == self.task.target), None)

        head = self.task.head(self._training_files, parent_head)
        if head is None:
            adapter = self.settings.adapter
            trains_heads_only = adapter.frozen and not adapter.rank
            require(not trains_heads_only, "this task has no head, so a frozen body would learn nothing: use --lora")
            return Transformer(arch)
        if head == parent_head:
            return Transformer(dataclasses.replace(arch, pooler=parent.arch.pooler), (head,))
        return exporting.with_head(dataclasses.replace(parent, arch=arch), head)

    @functools.cached_property
    def loader(self) -> examples.ExampleLoader:
        return examples.ExampleLoader(self.train, self.task, self.spec, self.settings)

    def dummy_batch(self) -> LoadedBatch:
        return self.loader.longest()

    def step_shapes(self, settings: Settings) -> tuple[Settings, int]:
        """Labelled examples are seldom as long as `seq_len`, and most are too short for a fused kernel."""
        longest = max(array.shape[1] for array in jax.tree.leaves(self.dummy_batch().batch))
        settings = dataclasses.replace(settings, seq_len=longest)
        if settings.attention_kernel == "auto":
            settings = dataclasses.replace(settings, attention_kernel="xla")
        return settings, longest

    def new_model(self) -> Transformer:
        return Transformer(self.spec.arch, self.spec.heads)

    def flops_per_token(self, module: Transformer) -> float:
        """At the rows' mean lengths."""
        rows = self.loader.rows
        input_lengths = [len(row.ids) for row in rows]
        target_lengths = [len(row.decoder or row.ids) for row in rows]
        predicted = 0.0
        if module.arch.token_head:
            predicted = sum(len(row.labels) for row in rows) / sum(target_lengths)
        seq_len = math.ceil(statistics.fmean(input_lengths))
        target_len = math.ceil(statistics.fmean(target_lengths))
        return cost.flops_per_token(module, seq_len, predicted, target_len)

    @property
    def template(self) -> TokenTemplate:
        return self.spec.framing

    @property
    def generation(self) -> Generation:
        return self.task.generation(self.spec, self.loader.rows)

    @property
    def valid_metrics(self) -> dict[str, Metric]:
        return metric.by_name(*self.task.metrics)

    def validate(self, trainer: Trainer, params: Params) -> metrics.Line:
        """`eval.tokens` goes by the training examples' length."""
        tokens_per_example = self.loader.tokens_per_step * self.loader.steps_per_epoch / len(self.train)
        limit = math.ceil(self.settings.eval.tokens / tokens_per_example)
        return validation.on_examples(trainer, params, self.valid, limit, self.spec, self.generation)

    def test_set(self, files: Sequence[str]) -> Iterable[Any]:
        if not files:
            return self.valid
        classes = self.spec.head.labels if self.spec.heads else ()
        wanted = examples.wanted(files, self.settings.data, editions.CURRENT, classes)
        return self.task.aligned(self.task.read(wanted), self.spec)

    def score(self, model: Model, test_set: Iterable[Any]) -> Scores:
        return self.task.score(model.subject, list(test_set))

    def check(self) -> None:
        """Reading the examples checks them."""
        _ = self.loader, self.valid

    def describe(self, steps: int) -> list[str]:
        epochs = steps / self.loader.steps_per_epoch
        lines = [
            f"Training on {len(self.train):,} examples in {len(self.loader.rows):,} rows, for {epochs:.3g} epochs "
            f"({steps:,} steps) at a rate of {self.settings.optim.lr:.2g}; validating on {len(self.valid):,}."
        ]
        labels = self.spec.head.labels if self.spec.heads else ()
        if len(labels) > 2:
            shown = [repr(label) for label in labels[:_LABELS_SHOWN]]
            if len(labels) > _LABELS_SHOWN:
                shown.append("...")
            lines.append(f"Labels: {', '.join(shown)}.")
        return [*lines, self._first_example()]

    def _first_example(self) -> str:
        row = self.loader.rows[0]
        label = self.train[row.example].label
        text = self.tokenizer.decode(row.ids, specials=True)
        return f"The first row: {console.excerpt(text)}" + ("" if label is None else f" -> {console.excerpt(label)}")

    @property
    def train_size(self) -> int:
        return len(self.train)

    @property
    def is_quick_to_read(self) -> bool:
        return False

    def facts(self) -> dict[str, list[dict[str, Any]]]:
        return examples.Sets(self.train, self.valid).facts()
