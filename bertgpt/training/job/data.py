"""What the training loop asks of a run's data. `text.py` answers for pretraining, and `labelled.py` for fine-tuning."""

import abc
import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self

import jax
import numpy as np

from bertgpt.batch import Batch
from bertgpt.checkpoints import formats
from bertgpt.config import Resolved
from bertgpt.data import hub, stages, tokenizers
from bertgpt.data.stages import Stage
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.evaluate import Options, during_training
from bertgpt.inference.decoding.options import Generation
from bertgpt.loaders.text import LoadedBatch
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.pretrained import Model
from bertgpt.settings import Data as DataSettings
from bertgpt.settings import Settings
from bertgpt.training import metrics
from bertgpt.training.job.start import Start
from bertgpt.training.step import Trainer
from bertgpt.utils import console, schema
from bertgpt.utils.errors import require
from bertgpt.utils.metric import Metric
from bertgpt.utils.scores import Scores


class Pace(NamedTuple):
    """Without stages, `tokens_read = offset + step * tokens_per_step`. A branch with another batch has an offset."""

    offset: float
    tokens_per_step: float


class Batches(Protocol):
    def at(self, step: int, rows: np.ndarray | None = None) -> LoadedBatch:
        """The batch that the model at `step` trains on, or some of its rows."""


class Loader(Batches, Protocol):
    tokens_per_step: float

    @property
    def steps_per_epoch(self) -> float: ...


@dataclass(frozen=True)
class Data(abc.ABC):
    """Files are read on first use, so that `info` and `plan` tokenize no corpus."""

    config: Resolved
    start: Start

    @property
    def settings(self) -> Settings:
        return self.config.settings

    # The sources.

    @property
    def named_sources(self) -> DataSettings:
        return self.settings.data

    def _pinned(self, names: Sequence[str]) -> tuple[str, ...]:
        """A resume or a branch reads each hub data set at the commit with which its run began."""
        commits = self.start.earlier_record.get("hub_commits") or {}
        return tuple(hub.pinned(name, commits) for name in names)

    @functools.cached_property
    def sources(self) -> DataSettings:
        named = self.named_sources
        return dataclasses.replace(
            named,
            train=self._pinned(named.train),
            valid=self._pinned(named.valid),
            held_out_of=self._pinned(named.held_out_of),
        )

    @functools.cached_property
    def evaluations(self) -> dict[str, Options]:
        """Each of `eval.tasks`, by its name."""
        return {
            name: dataclasses.replace(named, data=self._pinned(named.data), shots_from=self._pinned(named.shots_from))
            for name, named in during_training.parse(self.settings.eval.tasks).items()
        }

    def hub_commits(self) -> dict[str, str]:
        names = [*self.named_sources.sources, *during_training.files(self.settings.eval.tasks)]
        on_hub = [name for name in names if name.startswith(hub.PREFIX)]
        return {name: hub.commit(pinned) for name, pinned in zip(on_hub, self._pinned(on_hub), strict=True)}

    # The tokenizer.

    @property
    def corpus_tokenizer(self) -> Tokenizer | None:
        """The one that a prepared corpus carries."""
        return None

    @functools.cached_property
    def given_tokenizer(self) -> Tokenizer | None:
        """The run's own, the parent's, `tokenizer.path`'s or the corpus's. With none, one must be trained."""
        run = self.start.run
        if run and tokenizers.exists(run.tokenizer):
            return tokenizers.load(run.tokenizer)

        parent = self.start.parent
        init = self.settings.init
        path = self.settings.tokenizer.path
        found: Tokenizer | None
        if parent and parent.tokenizer:
            found = parent.tokenizer
            if path and init:
                console.warn(f"tokenizer.path is not used, because {init} has a tokenizer")
        elif path:
            found = formats.find_tokenizer(path)
        else:
            found = self.corpus_tokenizer
        require(found or not parent, f"init={init} has no tokenizer: set tokenizer.path")
        return found.having(self.config.task.needs) if found else None

    @property
    @abc.abstractmethod
    def tokenizer(self) -> Tokenizer: ...

    def overridden_keys(self) -> schema.Flat:
        """The config keys whose place a given tokenizer or a trunk takes, with their values."""
        if self.settings.init or self.settings.tokenizer.path or self.corpus_tokenizer:
            return {f"tokenizer.{name}": value for name, value in self.tokenizer.settings.items()}
        return {}

    # Training batches.

    @property
    @abc.abstractmethod
    def loader(self) -> Loader:
        """For the config's own batch size, row length and mixture. `Job.loader` follows the stages."""

    def staged_loader(self, run_stages: Sequence[Stage]) -> Batches:
        return self.loader

    def tokens_per_step(self, stage: Stage) -> float:
        return self.pace.tokens_per_step

    @property
    def is_staged(self) -> bool:
        """Whether the run has stages, or its trunk had."""
        return bool(self.settings.data.stages) or "stages" in self.start.earlier_record.get("order", {})

    def stages_of(self, steps: int) -> list[Stage]:
        """Those of a run of that length. Without `data.stages`, it is all one."""
        if not self.is_staged:
            return [Stage.of(self.settings)]
        return stages.resolve(self.settings, steps, self._past_stages, self.start.first_step)

    @functools.cached_property
    def _past_stages(self) -> list[Stage]:
        """For a branch, its trunk's."""
        if not self.settings.branch:
            return []
        past = stages.recorded(self.start.earlier_record)
        source_count = len(self.settings.data.train)
        return [stage if len(stage.weights) == source_count else stage._replace(weights=()) for stage in past]

    def in_stage(self, stage: Stage) -> Self:
        """For the shapes and the cost of that stage's steps."""
        return self._with_settings(stage.apply(self.settings))

    @property
    def each_shape(self) -> list[Self]:
        """Itself, and `in_stage` for each of `data.stages`, whatever the run's length."""
        return [self._with_settings(settings) for settings in stages.declared(self.settings)]

    @property
    def largest(self) -> Self:
        """Of `each_shape`, the one whose step needs the most memory."""
        return max(self.each_shape, key=lambda data: (Stage.of(data.settings).positions, data.settings.seq_len))

    def _with_settings(self, settings: Settings) -> Self:
        if settings == self.settings:
            return self  # With all that it has read.
        return dataclasses.replace(self, config=self.config._replace(settings=settings))

    @property
    def target_len(self) -> int:
        """The length of the rows that targets point into."""
        task = self.config.task
        given = self.settings.target_len
        require(not given or len(task.model_stacks) == 2, "target_len is for encoder-decoders only")
        return given or task.target_len(self.settings.seq_len)

    @property
    def pace(self) -> Pace:
        if self.start.record:
            return Pace(*self.start.record["order"]["pace"])
        tokens_per_step = self.loader.tokens_per_step
        if not self.start.trunk:
            return Pace(0.0, tokens_per_step)
        trunk = Pace(*self.start.trunk.record()["order"]["pace"])
        if self.is_staged:  # The trunk's stages are among its own.
            return Pace(trunk.offset, tokens_per_step)
        offset = trunk.offset + self.start.first_step * (trunk.tokens_per_step - tokens_per_step)
        return Pace(offset, tokens_per_step)

    @abc.abstractmethod
    def dummy_batch(self) -> LoadedBatch:
        """A batch of the largest shapes, with any number of rows."""

    def abstract_batch(self) -> Batch:
        """The shapes of the largest batch."""

        def full_size(array: np.ndarray) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.settings.batch_rows, *array.shape[1:]), array.dtype)

        return jax.tree.map(full_size, self.dummy_batch().batch)

    def step_shapes(self, settings: Settings) -> tuple[Settings, int]:
        """The settings and the `target_len` by which to choose kernels and estimate memory."""
        return settings, self.target_len

    # What the data decides about the model.

    @abc.abstractmethod
    def new_model(self) -> Transformer:
        """For a run that has no record yet: the architecture, with the heads that the targets need."""

    @abc.abstractmethod
    def flops_per_token(self, module: Transformer) -> float: ...

    @property
    @abc.abstractmethod
    def template(self) -> TokenTemplate: ...

    @property
    @abc.abstractmethod
    def generation(self) -> Generation: ...

    # Validation, and the score that ends `finetune`.

    @property
    @abc.abstractmethod
    def valid_metrics(self) -> dict[str, Metric]:
        """The `valid/` metrics that `eval.best` may name."""

    @abc.abstractmethod
    def validate(self, trainer: Trainer, params: Params) -> metrics.Line: ...

    @abc.abstractmethod
    def test_set(self, files: Sequence[str]) -> Iterable[Any]:
        """What is in `files`, or with none the validation split."""

    @abc.abstractmethod
    def score(self, model: Model, test_set: Iterable[Any]) -> Scores: ...

    # For the user, and for `run.json`.

    @abc.abstractmethod
    def check(self) -> None:
        """Refuses what it can without tokenizing a corpus."""

    @abc.abstractmethod
    def describe(self, steps: int) -> list[str]:
        """Lines to print before training up to that step."""

    @property
    @abc.abstractmethod
    def train_size(self) -> int:
        """Examples, or documents."""

    @property
    @abc.abstractmethod
    def is_quick_to_read(self) -> bool:
        """Whether `facts` needs no corpus to be tokenized, nor a file to be parsed."""

    @abc.abstractmethod
    def facts(self) -> dict[str, list[dict[str, Any]]]:
        """Sizes and fingerprints of `train` and `valid`, by which a resume knows its data."""

    def order_facts(self) -> dict[str, Any]:
        """What a resume or a branch needs to go on in the same data order."""
        return {"pace": self.pace}
