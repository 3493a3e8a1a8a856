"""How well a model predicts plain text."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bertgpt.data.corpus import Stream
from bertgpt.data.sources import Source
from bertgpt.devices import sharding
from bertgpt.evaluate.options import Options
from bertgpt.inference import data_parallel, scoring
from bertgpt.loaders.text import ValidationLoader
from bertgpt.pretrained import Model
from bertgpt.tasks import Layout
from bertgpt.tasks.pretraining.masked import Masked
from bertgpt.utils.errors import require
from bertgpt.utils.scores import Scores

LONGEST = 2048  # The default window, for a model whose context is longer.


def documents(options: Options) -> Iterator[str]:
    """As they stand, blank lines included."""
    sources = [Source(name, options.text, options.encoding, 0, options.tfds_dir, trim=False) for name in options.data]
    return itertools.islice((text for source in sources for text in source.documents()), options.limit)


def score(model: Model, texts: Iterable[str], options: Options) -> Scores:
    """An example is one window."""
    stack = "encoder" if options.task == "masked" else "decoder"
    suits = {"encoder": "masked", "decoder": "perplexity"}.get("".join(model.arch.stacks), "text2text")
    require(
        model.arch.stacks == (stack,),
        f"--task {options.task} is for {stack}s: for this model, use --task {suits}",
    )
    model.require_language_model("score text")
    tokenizer, encoded, left = model.subject.form.tokenizer, [], options.max_tokens or math.inf
    for text in texts:
        ids = tokenizer.encode(text)
        # A lossy tokenizer's pieces do not add up to the text, so each stands for an equal part of it.
        sizes = (
            tokenizer.byte_lengths[ids]
            if tokenizer.lossless
            else np.ones(len(ids)) * len(text.encode(errors="replace")) / max(1, len(ids))
        )
        encoded.append((ids[: int(min(left, len(ids)))], sizes))
        if (left := left - len(ids)) <= 0:
            break
    window = (
        options.window_for(model.arch.context)
        if options.window
        else model.framing.window or min(model.arch.context, LONGEST)
    )
    if options.task == "masked":
        return _masked(model, [ids for ids, _ in encoded], window)
    stride = options.stride or window // 2
    require(stride <= window, f"--stride {stride} is longer than the window, {window}, so it would skip text")
    return _causal(model, encoded, window, stride)


def strided(ids: Sequence[int], first: int, window: int, stride: int) -> Iterator[tuple[scoring.Case, slice]]:
    """Windows that score each token from `first` on exactly once, and which tokens those are."""
    for start in range(0, len(ids), stride):
        end, begin = min(len(ids), start + window), min(start, first - 1)
        if end > first:
            yield scoring.continuation(ids[begin:end], first - begin), slice(first, end)
            first = end


def _causal(model: Model, encoded: Sequence[tuple[list[int], np.ndarray]], window: int, stride: int) -> Scores:
    """Nothing predicts a document's first token, unless the model's texts begin with a start token."""
    lead, cases, rows = len(model.framing.prefix), [], []
    for number, (ids, sizes) in enumerate(encoded):
        for case, part in strided([*model.framing.prefix, *ids], max(1, lead), window, stride):
            cases.append(case)
            size = float(sizes[part.start - lead : part.stop - lead].sum())
            rows.append({"document": number, "first_token": part.start - lead, "tokens": len(case.at), "bytes": size})
    require(cases, "the text is too short to score")
    for row, verdict in zip(rows, scoring.score_cases(model.module, model.params, cases), strict=True):
        row["log_probability"] = verdict.log_p.sum()

    def summarise(stats: np.ndarray) -> dict[str, float]:
        nats, tokens, size = stats.sum(0)
        return {"loss": nats / tokens, "perplexity": np.exp(nats / tokens), "bits_per_byte": nats / math.log(2) / size}

    return Scores(np.array([(-row["log_probability"], row["tokens"], row["bytes"]) for row in rows]), summarise, rows)


class _InMemory(Stream):
    def __init__(self, encoded: Sequence[list[int]], end: int) -> None:
        self._ids = np.concatenate([[*ids, end] for ids in encoded])
        self.documents, self.tokens, self.bytes = len(encoded), len(self._ids), len(self._ids)

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        return [self._ids[start : start + length] for start in starts]


def _masked(model: Model, encoded: Sequence[list[int]], window: int) -> Scores:
    """With the masks of `valid/loss`."""
    tokenizer, stats = model.subject.form.tokenizer, []
    require(window >= 8, "--window must be at least 8")
    stream = _InMemory(encoded, tokenizer.special.end)
    batch_size = max(1, 2048 // window) * data_parallel.row_shards(model.params)
    for rows in ValidationLoader(stream, Masked(), Layout(tokenizer, window, window), stream.tokens, batch_size):
        losses, right = sharding.to_host(scoring.token_losses(model.module, model.params, rows.batch))
        stats.append(np.stack([(x * rows.batch.targets["tokens"].weights).sum(1) for x in (losses, right, 1.0)], 1))
    found = np.concatenate(stats).astype(float)
    found = found[found[:, 2] > 0]
    require(len(found), "the text is too short to score")

    def summarise(stats: np.ndarray) -> dict[str, float]:
        nats, right, tokens = stats.sum(0)
        return {"loss": nats / tokens, "perplexity": np.exp(nats / tokens), "accuracy": right / tokens}

    return Scores(
        found, summarise, [{"log_probability": -nats, "tokens": int(count)} for nats, _, count in found.tolist()]
    )
