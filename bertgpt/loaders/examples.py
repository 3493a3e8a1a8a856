"""Training batches from labelled examples, which are held in memory."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt.data import validation_split
from bertgpt.data.keyed import mix
from bertgpt.data.tables.columns import Wanted
from bertgpt.loaders.text import LoadedBatch
from bertgpt.settings import Data, Settings
from bertgpt.tasks import Labelled
from bertgpt.tasks.finetuning.spec import Example, Row, TaskSpec
from bertgpt.utils import console, storage
from bertgpt.utils.errors import require

_SORTED = 32  # Batches whose rows are sorted by length together. Like the keys, it is part of the run format.


class Sets(NamedTuple):
    train: list[Example]
    valid: list[Example]

    def facts(self) -> dict[str, list[dict[str, Any]]]:
        """For `run.json`."""
        return {
            side: [{"fingerprint": storage.fingerprint([example[:2] for example in found]), "examples": len(found)}]
            for side, found in self._asdict().items()
        }


def wanted(files: Sequence[str], data: Data) -> Wanted:
    return Wanted(files, data.text, data.label, data.encoding, data.tfds_dir)


def read(task: Labelled, data: Data) -> Sets:
    """With no `data.valid`, a text decides its own side, so no seed changes the split and copies land together."""
    require(data.train, "data.train is not set: name a labelled file")
    train = task.read(wanted(data.train, data))
    if data.valid:
        return Sets(train, task.read(wanted(data.valid, data)))
    ranks = np.array([validation_split.rank(task.group(example)) for example in train])
    require(np.ptp(ranks) > 0, f"{data.train[0]} has too few examples to hold some out: add some, or give --valid")
    held = ranks <= min(np.quantile(ranks, data.held_out, method="lower"), np.unique(ranks)[-2])
    console.say(f"Holding out {held.sum():,} of {len(train):,} examples for validation.")
    return Sets(*([train[index] for index in np.flatnonzero(side)] for side in (~held, held)))


def limited(examples: list[Example], settings: Settings) -> list[Example]:
    """For one seed, a smaller `data.limit` gives a subset of a larger one."""
    chosen = np.argsort(mix(settings.data_seed, 3, np.arange(len(examples))))[: settings.data.limit]
    return [examples[index] for index in np.sort(chosen)]


class ExampleLoader:
    """Each epoch shuffles the rows, and puts those of like length together. Every row comes once."""

    def __init__(self, examples: Sequence[Example], task: Labelled, form: TaskSpec, settings: Settings) -> None:
        self.task, self.form, self.rows = task, form, task.rows(examples, form)
        require(self.rows, "no example is left to train on")
        self._size, self._seed = settings.batch_size, settings.data_seed
        self._multiple = 128 if settings.attention_kernel == "splash" else 1
        self._lengths = np.array([len(row.ids) + len(row.decoder or ()) for row in self.rows])
        self.steps_per_epoch = -(-len(self.rows) // self._size)
        self.tokens_per_step = float(self._lengths.sum() / self.steps_per_epoch)
        self._epoch = functools.lru_cache(2)(self._shuffle)

    def _shuffle(self, epoch: int) -> list[np.ndarray]:
        order, span = np.argsort(mix(self._seed, 4, epoch, np.arange(len(self.rows)))), _SORTED * self._size
        # Where rows are each other's negatives, a small set would meet the same ones in every epoch.
        span = 4 * self._size if self.task.couples_rows else span
        order = order[np.lexsort([self._lengths[order], np.arange(len(order)) // span])]
        batches = np.split(order, range(self._size, len(order), self._size))
        return [batches[index] for index in np.argsort(mix(self._seed, 5, epoch, np.arange(len(batches))))]

    def at(self, step: int, rows: np.ndarray | None = None) -> LoadedBatch:
        """The batch that the model at `step` trains on, or some of its rows."""
        chosen = self._epoch(step // self.steps_per_epoch)[step % self.steps_per_epoch]
        batch = self.task.collate([self.rows[index] for index in chosen], self.form, self._size, self._multiple)
        own = np.arange(self._size) if rows is None else rows
        return LoadedBatch(
            jax.tree.map(lambda x: x[own], batch), int(self._lengths[chosen[own[own < len(chosen)]]].sum()), 0
        )

    def longest(self) -> LoadedBatch:
        """A batch of the largest shapes."""
        sizes = (lambda row: len(row.ids)), (lambda row: len(row.labels))
        rows: list[Row] = [max(self.rows, key=size) for size in sizes]
        return LoadedBatch(
            self.task.collate(rows, self.form, 2, self._multiple), round(self.tokens_per_step / self._size), 0
        )
