"""Training batches from labelled examples, which are held in memory."""

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt.data import validation_split
from bertgpt.data.keyed import mix
from bertgpt.data.tables.columns import Wanted
from bertgpt.loaders.text import LoadedBatch
from bertgpt.settings import Data, Settings
from bertgpt.tasks import Labelled
from bertgpt.tasks.finetuning.spec import Example, TaskSpec
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require

# These values decide the data order, so they are part of the run format.
_BATCHES_SORTED_TOGETHER = 32
_BATCHES_SORTED_TOGETHER_IF_COUPLED = 4
_DRAW_SUBSET = 3
_DRAW_ROW_ORDER = 4
_DRAW_BATCH_ORDER = 5

_SPLASH_BLOCK = 128  # The splash attention kernel needs rows whose length is a multiple of this.


class Sets(NamedTuple):
    """The training and validation splits."""

    train: list[Example]
    valid: list[Example]

    def facts(self) -> dict[str, list[dict[str, Any]]]:
        """Each split's fingerprint and size, for `run.json`."""
        facts = {}
        for split, examples in self._asdict().items():
            contents = [(example.texts, example.label) for example in examples]
            facts[split] = [{"fingerprint": storage.fingerprint(contents), "examples": len(examples)}]
        return facts


def wanted(files: Sequence[str], data: Data, edition: int, classes: Collection[str] = ()) -> Wanted:
    """The files, with the columns and encoding that the config names."""
    return Wanted(files, data.text, data.label, data.encoding, data.tfds_dir, None, data.no_label, classes, edition)


def read(task: Labelled, data: Data, edition: int) -> Sets:
    """Reads both splits. With no `data.valid`, a share of the training examples is held out."""
    require(data.train, "data.train is not set: name a labelled file")
    examples = task.read(wanted(data.train, data, edition))
    if not data.valid:
        return hold_out(examples, task, data)
    classes = {example.label for example in examples if isinstance(example.label, str)}
    return Sets(train=examples, valid=task.read(wanted(data.valid, data, edition, classes)))


def hold_out(examples: list[Example], task: Labelled, data: Data) -> Sets:
    """A hash of its text decides an example's split, so no seed changes the split and duplicates stay together."""
    ranks = np.array([validation_split.rank(task.group(example)) for example in examples])
    require(np.ptp(ranks) > 0, f"{data.train[0]} has too few examples to hold some out: add some, or give --valid")
    second_highest = np.unique(ranks)[-2]  # At least one group stays for training.
    is_held_out = ranks <= min(np.quantile(ranks, data.held_out, method="lower"), second_highest)
    console.say(f"Holding out {is_held_out.sum():,} of {len(examples):,} examples for validation.")
    return Sets(
        train=[examples[index] for index in np.flatnonzero(~is_held_out)],
        valid=[examples[index] for index in np.flatnonzero(is_held_out)],
    )


def limited(examples: list[Example], settings: Settings) -> list[Example]:
    """A random `data.limit` of the examples. For one seed, a smaller limit gives a subset of a larger one."""
    shuffled = np.argsort(mix(settings.data_seed, _DRAW_SUBSET, np.arange(len(examples))))
    chosen = np.sort(shuffled[: settings.data.limit])
    return [examples[index] for index in chosen]


class ExampleLoader:
    """Each epoch shuffles the rows, and batches those of like length together. Every row comes once in an epoch."""

    def __init__(self, examples: Sequence[Example], task: Labelled, spec: TaskSpec, settings: Settings) -> None:
        self.task = task
        self.spec = spec
        self.rows = task.rows(examples, spec)
        require(self.rows, "no example is left to train on")
        self._batch_size = settings.batch_rows
        self._seed = settings.data_seed
        self._length_multiple = _SPLASH_BLOCK if settings.attention_kernel == "splash" else 1
        self._lengths = np.array([len(row.ids) + len(row.decoder or ()) for row in self.rows])
        self._batches_of_epoch = functools.lru_cache(2)(self._shuffle_into_batches)
        self.steps_per_epoch = math.ceil(len(self.rows) / self._batch_size)
        self.tokens_per_step = float(self._lengths.sum() / self.steps_per_epoch)

    def _shuffle_into_batches(self, epoch: int) -> list[np.ndarray]:
        """The indices of the rows in each of the epoch's batches."""
        row_count = len(self.rows)
        order = np.argsort(mix(self._seed, _DRAW_ROW_ORDER, epoch, np.arange(row_count)))

        # Sorting by length saves padding. Where rows are each other's negatives, fewer are sorted together, or a small
        # data set would have the same batches in every epoch.
        group_batches = _BATCHES_SORTED_TOGETHER_IF_COUPLED if self.task.couples_rows else _BATCHES_SORTED_TOGETHER
        groups = np.arange(row_count) // (group_batches * self._batch_size)
        order = order[np.lexsort([self._lengths[order], groups])]

        batches = np.split(order, range(self._batch_size, row_count, self._batch_size))
        batch_order = np.argsort(mix(self._seed, _DRAW_BATCH_ORDER, epoch, np.arange(len(batches))))
        return [batches[index] for index in batch_order]

    def at(self, step: int, rows: np.ndarray | None = None) -> LoadedBatch:
        """The batch that the model at `step` trains on, or some of its rows."""
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        indices = self._batches_of_epoch(epoch)[step_in_epoch]
        chosen = [self.rows[index] for index in indices]
        batch = self.task.collate(chosen, self.spec, self._batch_size, self._length_multiple)

        if rows is None:
            rows = np.arange(self._batch_size)
        real_rows = rows[rows < len(indices)]  # The rest only fill up a short batch.
        tokens = int(self._lengths[indices[real_rows]].sum())
        return LoadedBatch(jax.tree.map(lambda x_B: x_B[rows], batch), tokens, bytes=0)

    def longest(self) -> LoadedBatch:
        """A batch of two rows, with the largest shapes that training will meet."""
        most_ids = max(self.rows, key=lambda row: len(row.ids))
        most_labels = max(self.rows, key=lambda row: len(row.labels))
        batch = self.task.collate([most_ids, most_labels], self.spec, 2, self._length_multiple)
        return LoadedBatch(batch, tokens=round(self.tokens_per_step / self._batch_size), bytes=0)
