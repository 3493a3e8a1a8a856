"""How well a model predicts plain text: perplexity and bits per byte, or the masked language modelling loss."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertgpt.data.corpus import Stream
from bertgpt.data.sources import Source
from bertgpt.data.token_files import Tokenized
from bertgpt.data.tokenizers import Tokenizer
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
_MASKED_BATCH_TOKENS = 2048  # For each shard of a batch's rows.


class _Document(NamedTuple):
    ids: list[int]
    token_bytes: np.ndarray
    """How many bytes of the text each token stands for."""


def documents(options: Options, tokenizer: Tokenizer | None = None) -> Iterator[str]:
    """The documents in `options.data`, exactly as they stand, blank lines included."""
    sources = [
        Source(name, options.text, options.encoding, 0, options.tfds_dir, trim=False, tokenizer=tokenizer)
        for name in options.data
    ]
    texts = itertools.chain.from_iterable(source.documents() for source in sources)
    return itertools.islice(texts, options.limit)


def score(model: Model, texts: Iterable[str], options: Options) -> Scores:
    """Scores the texts window by window. Each window counts as one example in the confidence intervals."""
    _require_suitable_task(model, options.task)
    model.require_language_model("score text")
    encoded = _encode(texts, model.subject.form.tokenizer, options.max_tokens)
    if options.window:
        window = options.window_for(model.arch.context)
    else:
        window = model.framing.window or min(model.arch.context, LONGEST)

    if options.task == "masked":
        return _score_masked(model, encoded, window)
    stride = options.stride or window // 2
    require(stride <= window, f"--stride {stride} is longer than the window, {window}, so it would skip text")
    return _score_causal(model, encoded, window, stride)


def _require_suitable_task(model: Model, task: str) -> None:
    stack = "encoder" if task == "masked" else "decoder"
    task_for_stacks: dict[tuple[str, ...], str] = {("encoder",): "masked", ("decoder",): "perplexity"}
    suitable_task = task_for_stacks.get(model.arch.stacks, "text2text")
    require(model.arch.stacks == (stack,), f"--task {task} is for {stack}s: for this model, use --task {suitable_task}")


def _encode(texts: Iterable[str], tokenizer: Tokenizer, max_tokens: int | None) -> list[_Document]:
    """Tokenizes the texts, and stops after `max_tokens` in all."""
    encoded = []
    tokens_left = max_tokens or math.inf
    for text in texts:
        ids = text.ids.tolist() if isinstance(text, Tokenized) else tokenizer.encode(text)
        if tokenizer.lossless:
            token_bytes = tokenizer.byte_lengths[ids]
        else:  # Its tokens do not add up to the text, so each stands for an equal part of it.
            text_bytes = len(text.encode(errors="replace"))
            token_bytes = np.full(len(ids), text_bytes / max(1, len(ids)))
        kept_tokens = int(min(tokens_left, len(ids)))
        encoded.append(_Document(ids[:kept_tokens], token_bytes))
        tokens_left -= len(ids)
        if tokens_left <= 0:
            break
    return encoded


def strided(ids: Sequence[int], first: int, window: int, stride: int) -> Iterator[tuple[scoring.Case, slice]]:
    """Sliding windows that score each token from index `first` on exactly once, and the tokens that each scores."""
    next_to_score = first
    for start in range(0, len(ids), stride):
        stop = min(len(ids), start + window)
        if stop > next_to_score:
            context_start = min(start, next_to_score - 1)  # Even with no overlap, a token needs the one before it.
            case = scoring.continuation(ids[context_start:stop], next_to_score - context_start)
            yield case, slice(next_to_score, stop)
            next_to_score = stop


def _score_causal(model: Model, encoded: Sequence[_Document], window: int, stride: int) -> Scores:
    """Nothing predicts a document's first token, unless the model's texts begin with a BOS."""
    prefix = model.framing.prefix
    cases = []
    records = []
    for number, document in enumerate(encoded):
        for case, scored in strided([*prefix, *document.ids], max(1, len(prefix)), window, stride):
            start = scored.start - len(prefix)
            stop = scored.stop - len(prefix)
            text_bytes = float(document.token_bytes[start:stop].sum())
            cases.append(case)
            records.append({"document": number, "first_token": start, "tokens": len(case.at), "bytes": text_bytes})
    require(cases, "the text is too short to score")
    for record, result in zip(records, scoring.score_cases(model.module, model.params, cases), strict=True):
        record["log_probability"] = result.log_p.sum()

    def summarise(stats: np.ndarray) -> dict[str, float]:
        nats, tokens, text_bytes = stats.sum(0)
        loss = nats / tokens
        return {"loss": loss, "perplexity": np.exp(loss), "bits_per_byte": nats / math.log(2) / text_bytes}

    stats = np.array([(-record["log_probability"], record["tokens"], record["bytes"]) for record in records])
    return Scores(stats, summarise, records)


class _InMemoryStream(Stream):
    def __init__(self, encoded: Sequence[_Document], eos: int) -> None:
        self._ids = np.concatenate([[*document.ids, eos] for document in encoded])
        self.documents = len(encoded)
        self.tokens = len(self._ids)
        self.bytes = len(self._ids)

    def read(self, starts: Iterable[int], length: int) -> list[np.ndarray]:
        return [self._ids[start : start + length] for start in starts]


def _score_masked(model: Model, encoded: Sequence[_Document], window: int) -> Scores:
    """Masks the text in the same way as `valid/loss` does in training."""
    require(window >= 8, "--window must be at least 8")
    tokenizer = model.subject.form.tokenizer
    stream = _InMemoryStream(encoded, tokenizer.special.end)
    batch_size = max(1, _MASKED_BATCH_TOKENS // window) * data_parallel.row_shards(model.params)
    loader = ValidationLoader(stream, Masked(), Layout(tokenizer, window, window), stream.tokens, batch_size)

    batch_stats = []
    for loaded in loader:
        losses_BP, correct_BP = sharding.to_host(scoring.token_losses(model.module, model.params, loaded.batch))
        weights_BP = loaded.batch.targets["tokens"].weights
        nats_B = (losses_BP * weights_BP).sum(1)
        correct_B = (correct_BP * weights_BP).sum(1)
        tokens_B = weights_BP.sum(1)
        batch_stats.append(np.stack([nats_B, correct_B, tokens_B], axis=1)[tokens_B > 0])
    stats = np.concatenate(batch_stats).astype(float)
    require(len(stats), "the text is too short to score")

    def summarise(stats: np.ndarray) -> dict[str, float]:
        nats, correct, tokens = stats.sum(0)
        loss = nats / tokens
        return {"loss": loss, "perplexity": np.exp(loss), "accuracy": correct / tokens}

    records = [{"log_probability": -nats, "tokens": int(tokens)} for nats, _, tokens in stats.tolist()]
    return Scores(stats, summarise, records)
