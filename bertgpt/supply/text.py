"""Training and validation batches from streams of tokens."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bertgpt.batch import Batch
from bertgpt.data.corpus import Stream
from bertgpt.data.keyed import mix
from bertgpt.data.order import Order, Origin
from bertgpt.data.windows import Reader, Windows
from bertgpt.settings import Settings
from bertgpt.tasks import Layout, Task


class Rows(NamedTuple):
    batch: Batch
    tokens: int
    """Corpus tokens read."""
    bytes: float
    """Of their text."""


class _Windowed:
    """Streams, cut into the windows that a task asks for."""

    def __init__(self, streams: list[Stream], task: Task, layout: Layout) -> None:
        self.task, self.layout = task, layout
        self.reader = Reader(streams, layout.tokenizer.special.end)
        self.sizes = [task.window(layout, stream.tokens / stream.documents) for stream in streams]
        self.counts = [-(-stream.tokens // size) for stream, size in zip(streams, self.sizes, strict=True)]

    def rows(self, sources: np.ndarray, indices: np.ndarray, keys: np.ndarray, static_keys: np.ndarray) -> Rows:
        return self._build(self._read(sources, indices, keys, static_keys))

    def _read(self, sources: np.ndarray, indices: np.ndarray, keys: np.ndarray, static_keys: np.ndarray) -> Windows:
        self.reader.next_batch()
        return self.reader.read(sources, indices * np.array(self.sizes)[sources], self.sizes, keys, static_keys)

    def _build(self, windows: Windows) -> Rows:
        if self.layout.tokenizer.lossless:
            size = self.layout.tokenizer.byte_lengths[windows.ids_BW].sum()
        else:  # Its pieces do not add up to the text, so go by the source's bytes per token.
            rates = np.array([stream.bytes / stream.tokens for stream in self.reader.streams])
            size = windows.lengths_B @ rates[windows.sources_B]
        return Rows(self.task.batch(windows, self.layout), int(windows.lengths_B.sum()), float(size))


class TrainBatches(_Windowed):
    def __init__(
        self, streams: Mapping[str, Stream], task: Task, layout: Layout, settings: Settings, origin: Origin
    ) -> None:
        super().__init__(list(streams.values()), task, layout)
        shares = np.array(settings.data.weights or [stream.tokens for stream in streams.values()], float)
        seed = settings.data_seed
        self.order = Order(self.counts, list(shares / self.sizes), settings.batch_size, seed, origin)
        if self.order.block > 1:
            self.reader.spans = [self.order.block * size for size in self.sizes]
        rows_per_step = settings.batch_size * self.order.quotas / self.order.quotas.sum()
        self.tokens_per_step = float(rows_per_step @ self.sizes)
        self.epochs_per_step = dict(zip(streams, rows_per_step / self.counts, strict=True))

    @property
    def steps_per_epoch(self) -> float:
        return sum(stream.tokens for stream in self.reader.streams) / self.tokens_per_step

    def at(self, step: int, rows: np.ndarray | None = None) -> Rows:
        """The batch that the model at `step` trains on, or some of its rows."""
        rows, seed = np.arange(self.order.batch_size) if rows is None else rows, self.order.seed
        sources, indices = self.order.at(step, rows)
        windows = self._read(sources, indices, mix(seed, 0, step, rows), mix(seed, 1, sources, indices))
        block_keys = mix(seed, 2, self.order.round(step), rows // 2) if self.reader.spans else None
        return self._build(dataclasses.replace(windows, block_keys_B=block_keys))


def validation(
    stream: Stream, task: Task, layout: Layout, tokens: float, batch_size: int, rows: np.ndarray | None = None
) -> Iterator[Rows]:
    """About `tokens` tokens, spread evenly over the stream. Neither seed nor batch size changes a row."""
    task = task.for_validation()
    text = _Windowed([stream], task, layout._replace(target_len=task.target_len(layout.seq_len)))
    count = min(text.counts[0], max(1, int(np.ceil(tokens / text.sizes[0]))))
    chosen = np.arange(count) * text.counts[0] // count
    # Windows past the stream's end are empty, and fill out the last batch.
    for indices in np.pad(chosen, (0, -count % batch_size), constant_values=text.counts[0]).reshape(-1, batch_size):
        own = indices if rows is None else indices[rows]
        yield text.rows(np.zeros_like(own), own, mix(own), mix(own))


class _Filler(Stream):
    """One long document of one token."""

    def __init__(self, token: int) -> None:
        self._token, self.documents, self.tokens, self.bytes = token, 1, 2**40, 2**40

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        return [np.full(length, self._token) for _ in starts]


def specimen(task: Task, layout: Layout) -> Rows:
    """One row of the task's shapes, made from no text."""
    zero = np.zeros(1, np.int64)
    return _Windowed([_Filler(layout.tokenizer.encode("a")[0])], task, layout).rows(zero, zero, mix(zero), mix(zero))
