"""Training and validation batches from streams of tokens."""

import bisect
import dataclasses
import functools
import math
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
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

# Each use of the data seed gets independent keys. These values are part of the run format.
_DRAW_STEP_KEYS = 0
_DRAW_STATIC_KEYS = 1
_DRAW_BLOCK_KEYS = 2

_ENDLESS = 2**40  # The length of a synthetic stream, in tokens.


class LoadedBatch(NamedTuple):
    batch: Batch
    tokens: int
    """How many corpus tokens it was built from."""
    bytes: float
    """The size of those tokens' text."""


class _WindowLoader:
    """Cuts token streams into windows of the length that a task asks for, and has the task build batches of them."""

    def __init__(self, streams: list[Stream], task: Task, layout: Layout) -> None:
        self.task = task
        self.layout = layout
        self.reader = Reader(streams, layout.tokenizer.special.end)
        # For each stream: the tokens in a window, and the number of windows.
        self.sizes = [task.window(layout, stream.tokens / stream.documents) for stream in streams]
        self.counts = [math.ceil(stream.tokens / size) for stream, size in zip(streams, self.sizes, strict=True)]

    def rows(self, sources: np.ndarray, indices: np.ndarray, keys: np.ndarray, static_keys: np.ndarray) -> LoadedBatch:
        """A batch with one row for each window. `sources` says which stream it is in, and `indices` where."""
        windows = self.reader.read(sources, self._starts(sources, indices), self.sizes, keys, static_keys)
        return self._build(windows)

    def unseeded_batch(self, indices_B: np.ndarray) -> LoadedBatch:
        """A batch of these windows of the first stream. Its random draws, such as masks, depend only on the indices."""
        keys_B = mix(indices_B)
        return self.rows(np.zeros_like(indices_B), indices_B, keys_B, static_keys=keys_B)

    def _starts(self, sources_B: np.ndarray, indices_B: np.ndarray) -> np.ndarray:
        """Where each window starts in its stream."""
        return indices_B * np.array(self.sizes)[sources_B]

    def _build(self, windows: Windows) -> LoadedBatch:
        tokenizer = self.layout.tokenizer
        if tokenizer.lossless:
            text_bytes = tokenizer.byte_lengths[windows.ids_BW].sum()
        else:  # Its tokens do not add up to the text, so go by each source's mean.
            bytes_per_token = np.array([stream.bytes / stream.tokens for stream in self.reader.streams])
            text_bytes = windows.lengths_B @ bytes_per_token[windows.sources_B]
        batch = self.task.batch(windows, self.layout)
        return LoadedBatch(batch, tokens=int(windows.lengths_B.sum()), bytes=float(text_bytes))


class TrainLoader(_WindowLoader):
    """Training batches from a mixture of streams. `Order` decides which window each row of each step reads."""

    def __init__(
        self,
        streams: Mapping[str, Stream],
        task: Task,
        layout: Layout,
        settings: Settings,
        origin: Origin,
        earlier_turns: Sequence[int] = (),
    ) -> None:
        super().__init__(list(streams.values()), task, layout)
        token_weights = np.array(settings.data.weights or [stream.tokens for stream in streams.values()], float)
        row_weights = list(token_weights / self.sizes)
        self.order = Order(self.counts, row_weights, settings.batch_rows, settings.data_seed, origin, earlier_turns)
        self._reader_for = functools.lru_cache(2)(self._new_reader)  # Workers may be on both sides of a round's end.

        rows_per_step = settings.batch_rows * self.order.quotas / self.order.quotas.sum()  # From each stream.
        self.tokens_per_step = float(rows_per_step @ self.sizes)
        self.epochs_per_step = dict(zip(streams, rows_per_step / self.counts, strict=True))

    def _new_reader(self, round_: int) -> Reader:
        """All rows move to new blocks when a round ends. So each round has a reader, whose cached blocks go with it."""
        block_tokens = [self.order.block * size for size in self.sizes] if self.order.block > 1 else []
        return dataclasses.replace(self.reader, spans=block_tokens)

    @property
    def steps_per_epoch(self) -> float:
        return sum(stream.tokens for stream in self.reader.streams) / self.tokens_per_step

    def at(self, step: int, rows: np.ndarray | None = None) -> LoadedBatch:
        """The batch that the model at `step` trains on, or some of its rows. Several threads may call this."""
        if rows is None:
            rows = np.arange(self.order.batch_size)
        seed = self.order.seed
        round_ = self.order.round(step)
        sources_B, indices_B = self.order.at(step, rows)

        keys_B = mix(seed, _DRAW_STEP_KEYS, step, rows)
        static_keys_B = mix(seed, _DRAW_STATIC_KEYS, sources_B, indices_B)
        reader = self._reader_for(round_)
        windows = reader.read(sources_B, self._starts(sources_B, indices_B), self.sizes, keys_B, static_keys_B)
        windows = dataclasses.replace(windows, step=step)
        if reader.spans:
            block_keys_B = mix(seed, _DRAW_BLOCK_KEYS, round_, rows // 2)
            windows = dataclasses.replace(windows, block_keys_B=block_keys_B)
        return self._build(windows)


class Handover(NamedTuple):
    """The step from which a run has its present sources, and the turns that each had had by then."""

    step: int = 0
    turns: Mapping[str, Sequence[int]] = {}
    """By `seq_len`, as text, since each row length cuts other windows."""


class StagedLoader:
    """Training batches from a loader for each stage.

    A stage goes on in each source where the last one with its row length stopped, so it repeats none of those rows.
    """

    def __init__(
        self,
        streams: Mapping[str, Stream],
        task: Task,
        each_stage: Sequence[tuple[Origin, Layout, Settings]],
        handover: Handover,
    ) -> None:
        self._handover = handover
        self._loaders: list[TrainLoader] = []
        for origin, layout, settings in each_stage:
            earlier_turns = self.turns_before(origin.step).get(str(layout.seq_len), ())
            self._loaders.append(TrainLoader(streams, task, layout, settings, origin, earlier_turns))
        self._later_starts = [loader.order.origin.step for loader in self._loaders[1:]]

    def turns_before(self, step: int) -> dict[str, Sequence[int]]:
        """The turns that each source has begun by then, as in `Handover`."""
        turns = dict(self._handover.turns)
        begun = [loader for loader in self._loaders if loader.order.origin.step <= step]
        ends = [*(loader.order.origin.step for loader in begun[1:]), step]
        for loader, end in zip(begun, ends, strict=False):
            turns[str(loader.layout.seq_len)] = loader.order.turns_before(end).tolist()
        return turns

    def at(self, step: int, rows: np.ndarray | None = None) -> LoadedBatch:
        return self._loaders[bisect.bisect_right(self._later_starts, step)].at(step, rows)


class ValidationLoader(_WindowLoader):
    """About `tokens` tokens, spread evenly over the stream. Neither seed nor batch size changes a row."""

    def __init__(
        self, stream: Stream, task: Task, layout: Layout, tokens: float, batch_size: int, as_trained: bool = False
    ) -> None:
        """`as_trained` keeps the task's own settings, such as its mask rate, where validation has standard ones."""
        standard = task.for_validation()
        task = task if as_trained and type(standard) is type(task) else standard
        super().__init__([stream], task, layout._replace(target_len=task.target_len(layout.seq_len)))
        (window_size,) = self.sizes
        (available,) = self.counts
        count = min(available, max(1, math.ceil(tokens / window_size)))
        indices = np.arange(count) * available // count
        # Windows past the stream's end are empty, and fill up the last batch.
        padded = np.pad(indices, (0, -count % batch_size), constant_values=available)
        self._indices_by_batch = padded.reshape(-1, batch_size)

    def __len__(self) -> int:
        return len(self._indices_by_batch)

    def __iter__(self) -> Iterator[LoadedBatch]:
        return map(self.at, range(len(self)))

    def at(self, number: int, rows: np.ndarray | None = None) -> LoadedBatch:
        """One batch, or some of its rows."""
        indices_B = self._indices_by_batch[number]
        return self.unseeded_batch(indices_B if rows is None else indices_B[rows])


class ConstantStream(Stream):
    """It repeats one token, and stands for a stream of which only the size matters."""

    def __init__(self, token: int, tokens: int = _ENDLESS, documents: int = 1) -> None:
        self._token = token
        self.documents = documents
        self.tokens = tokens
        self.bytes = tokens

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        return [np.full(length, self._token) for _ in starts]


def dummy_batch(task: Task, layout: Layout) -> LoadedBatch:
    """A batch of one row, with the task's shapes. It needs no corpus."""
    any_token = layout.tokenizer.encode("a")[0]
    loader = _WindowLoader([ConstantStream(any_token)], task, layout)
    return loader.unseeded_batch(np.zeros(1, np.int64))


class _RandomStream(Stream):
    """Random letters and spaces, in documents of random lengths."""

    def __init__(self, tokenizer: Tokenizer, mean_document_length: int = 400) -> None:
        self._alphabet = np.array(tokenizer.encode(string.ascii_letters + " " * 10))
        self._eos = tokenizer.special.end
        self._mean_document_length = mean_document_length
        self.documents = _ENDLESS // mean_document_length
        self.tokens = _ENDLESS
        self.bytes = _ENDLESS

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        offsets = np.array(list(starts))[:, None] + np.arange(length)
        ids = self._alphabet[mix(0, offsets) % len(self._alphabet)]
        ends_document = mix(1, offsets) % self._mean_document_length == 0
        return list(np.where(ends_document, self._eos, ids))


def synthetic(task: Task, layout: Layout, count: int) -> LoadedBatch:
    """A batch of `count` rows of random text, packed as real text would be. It needs no corpus."""
    loader = _WindowLoader([_RandomStream(layout.tokenizer)], task, layout)
    return loader.unseeded_batch(np.arange(count))
