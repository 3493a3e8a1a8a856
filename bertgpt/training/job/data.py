"""What the training loop asks of a run's data. `text.py` answers for pretraining, and `labelled.py` for fine-tuning."""

import abc
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from bertgpt.batch import Batch
from bertgpt.checkpoints import formats
from bertgpt.config import Resolved
from bertgpt.data import tokenizers
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.inference.decoding.options import Generation
from bertgpt.loaders.text import LoadedBatch
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.pretrained import Model
from bertgpt.settings import Settings
from bertgpt.training import metrics
from bertgpt.training.job.start import Start
from bertgpt.training.step import Trainer
from bertgpt.utils import console, schema
from bertgpt.utils.errors import require
from bertgpt.utils.metric import Metric
from bertgpt.utils.scores import Scores


class Pace(NamedTuple):
    """`tokens_read = offset + step * tokens_per_step`. Only a branch that changes the batch's size has an offset."""

    offset: float
    tokens_per_step: float


class Loader(Protocol):
    tokens_per_step: float

    @property
    def steps_per_epoch(self) -> float: ...

    def at(self, step: int, rows: np.ndarray | None = None) -> LoadedBatch:
        """The batch that the model at `step` trains on, or some of its rows."""


@dataclass(frozen=True)
class Data(abc.ABC):
    """Files are read on first use, so that `info` and `plan` tokenize no corpus."""

    config: Resolved
    start: Start

    @property
    def settings(self) -> Settings:
        return self.config.settings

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
    def loader(self) -> Loader: ...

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
        """Lines to print before training for that many steps."""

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
