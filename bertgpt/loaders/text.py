"""Training and validation batches from streams of tokens."""

import dataclasses
import functools
import string
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from bertgpt.batch import Batch
from bertgpt.data.corpus import Stream
from bertgpt.data.keyed import mix
from bertgpt.data.order import Order, Origin
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.windows import Reader, Windows
from bertgpt.settings import Settings
from bertgpt.tasks import Layout, Task


class LoadedBatch(NamedTuple):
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

    def rows(self, sources: np.ndarray, indices: np.ndarray, keys: np.ndarray, static_keys: np.ndarray) -> LoadedBatch:
        return self._build(self.reader.read(sources, self._starts(sources, indices), self.sizes, keys, static_keys))

    def _starts(self, sources: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return indices * np.array(self.sizes)[sources]

    def _build(self, windows: Windows) -> LoadedBatch:
        if self.layout.tokenizer.lossless:
            size = self.layout.tokenizer.byte_lengths[windows.ids_BW].sum()
        else:  # Its pieces do not add up to the text, so go by the source's bytes per token.
            rates = np.array([stream.bytes / stream.tokens for stream in self.reader.streams])
            size = windows.lengths_B @ rates[windows.sources_B]
        return LoadedBatch(self.task.batch(windows, self.layout), int(windows.lengths_B.sum()), float(size))


class TrainLoader(_Windowed):
    def __init__(
        self, streams: Mapping[str, Stream], task: Task, layout: Layout, settings: Settings, origin: Origin
    ) -> None:
        super().__init__(list(streams.values()), task, layout)
        shares = np.array(settings.data.weights or [stream.tokens for stream in streams.values()], float)
        seed = settings.data_seed
        self.order = Order(self.counts, list(shares / self.sizes), settings.batch_size, seed, origin)
        self._reader_for = functools.lru_cache(2)(self._new_reader)  # Workers may be on both sides of a round's end.
        rows_per_step = settings.batch_size * self.order.quotas / self.order.quotas.sum()
        self.tokens_per_step = float(rows_per_step @ self.sizes)
        self.epochs_per_step = dict(zip(streams, rows_per_step / self.counts, strict=True))

    def _new_reader(self, round_: int) -> Reader:
        """Rows change blocks together, so each round has its own reader, whose blocks are dropped with it."""
        spans = [self.order.block * size for size in self.sizes] if self.order.block > 1 else []
        return dataclasses.replace(self.reader, spans=spans)

    @property
    def steps_per_epoch(self) -> float:
        return sum(stream.tokens for stream in self.reader.streams) / self.tokens_per_step

    def at(self, step: int, rows: np.ndarray | None = None) -> LoadedBatch:
        """The batch that the model at `step` trains on, or some of its rows. Several threads may call this."""
        rows, seed = np.arange(self.order.batch_size) if rows is None else rows, self.order.seed
        sources, indices = self.order.at(step, rows)
        reader = self._reader_for(self.order.round(step))
        keys = mix(seed, 0, step, rows)
        static_keys = mix(seed, 1, sources, indices)
        windows = reader.read(sources, self._starts(sources, indices), self.sizes, keys, static_keys)
        block_keys = mix(seed, 2, self.order.round(step), rows // 2) if reader.spans else None
        return self._build(dataclasses.replace(windows, block_keys_B=block_keys))


class ValidationLoader(_Windowed):
    """About `tokens` tokens, spread evenly over the stream. Neither seed nor batch size changes a row."""

    def __init__(self, stream: Stream, task: Task, layout: Layout, tokens: float, batch_size: int) -> None:
        task = task.for_validation()
        super().__init__([stream], task, layout._replace(target_len=task.target_len(layout.seq_len)))
        windows = self.counts[0]
        count = min(windows, max(1, int(np.ceil(tokens / self.sizes[0]))))
        chosen = np.arange(count) * windows // count
        # Windows past the stream's end are empty, and fill out the last batch.
        self._indices = np.pad(chosen, (0, -count % batch_size), constant_values=windows).reshape(-1, batch_size)

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[LoadedBatch]:
        return map(self.at, range(len(self)))

    def at(self, number: int, rows: np.ndarray | None = None) -> LoadedBatch:
        """One batch, or some of its rows."""
        own = self._indices[number] if rows is None else self._indices[number, rows]
        return self.rows(np.zeros_like(own), own, mix(own), mix(own))


class _Filler(Stream):
    """One long document of one token."""

    def __init__(self, token: int) -> None:
        self._token, self.documents, self.tokens, self.bytes = token, 1, 2**40, 2**40

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        return [np.full(length, self._token) for _ in starts]


def dummy_batch(task: Task, layout: Layout) -> LoadedBatch:
    """One row of the task's shapes, made from no text."""
    zero = np.zeros(1, np.int64)
    return _Windowed([_Filler(layout.tokenizer.encode("a")[0])], task, layout).rows(zero, zero, mix(zero), mix(zero))


class _Noise(Stream):
    """Random letters and spaces, in documents of random lengths."""

    def __init__(self, tokenizer: Tokenizer, document_length: int = 400) -> None:
        self._alphabet = np.array(tokenizer.encode(string.ascii_letters + " " * 10))
        self._end = tokenizer.special.end
        self._document_length = document_length
        self.tokens = self.bytes = 2**40
        self.documents = self.tokens // document_length

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        places = np.array(list(starts))[:, None] + np.arange(length)
        ids = self._alphabet[mix(0, places) % len(self._alphabet)]
        return list(np.where(mix(1, places) % self._document_length == 0, self._end, ids))


def synthetic(task: Task, layout: Layout, count: int) -> LoadedBatch:
    """Packed rows like those of real text, made from none."""
    rows = np.arange(count)
    return _Windowed([_Noise(layout.tokenizer)], task, layout).rows(np.zeros_like(rows), rows, mix(rows), mix(rows))
