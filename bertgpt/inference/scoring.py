"""The log-probability that a model gives to a text, and its likeliest tokens for a mask."""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.packing import bucket, pad_rows, with_prompts
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference import data_parallel
from bertgpt.model.context import read_both_ways
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer

# A batch with no more predictions in a row than this is padded only this far. The smallest `bucket` would waste logits.
_FEW_PREDICTIONS = 2

Rows = tuple[Sequence[int], ...]
Candidates = list[dict[str, Any]]  # For one mask: {token, id, probability}, the likeliest first.


class Case(NamedTuple):
    """One input to score, and the tokens to predict at some of its positions."""

    rows: Rows
    """Token ids: one row for each stack."""
    at: Sequence[int]
    """Positions in the last row."""
    labels: Sequence[Any]


class LabelScores(NamedTuple):
    """For each of a case's labels: its log-probability, and whether it was the likeliest token."""

    log_p: np.ndarray
    likeliest: np.ndarray


def continuation(ids: Sequence[int], first: int) -> Case:
    """The case in which a decoder predicts the tokens from index `first` on."""
    return Case(rows=(ids[:-1],), at=range(first - 1, len(ids) - 1), labels=ids[first:])


def each_masked(ids: Sequence[int], positions: Iterable[int], mask: int) -> list[Case]:
    """The cases of an encoder's pseudo-log-likelihood (Salazar et al. 2020): each position is masked in turn, alone."""
    cases = []
    for position in positions:
        masked = list(ids)
        masked[position] = mask
        cases.append(Case(rows=(masked,), at=[position], labels=[ids[position]]))
    return cases


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=0)
def token_losses(model: Transformer, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
    """`Transformer.token_losses` for the batch's `tokens` target."""
    bound = model.bind({"params": params})
    return bound.token_losses(bound(batch), batch.targets["tokens"])


def score_cases(model: Transformer, params: Params, cases: Sequence[Case]) -> list[LabelScores]:
    """Scores each case. Those with the same rows, such as one prompt's one-token answers, share a forward pass."""
    indices_by_rows = collections.defaultdict(list)
    for index, case in enumerate(cases):
        if len(case.at):
            rows = tuple(tuple(row) for row in case.rows)
            indices_by_rows[rows].append(index)
    groups = list(indices_by_rows.values())
    lengths = [max(map(len, rows)) for rows in indices_by_rows]

    no_labels = LabelScores(np.zeros(0), np.zeros(0, bool))
    scores = [no_labels] * len(cases)
    for group_indices in data_parallel.in_batches(params, lengths):
        batch_groups = [groups[index] for index in group_indices]
        batch = _to_batch(model, [_merge([cases[index] for index in group]) for group in batch_groups])
        losses_BP, is_likeliest_BP = sharding.to_host(token_losses(model, params, batch))
        for row, group in enumerate(batch_groups):
            start = 0
            for index in group:
                end = start + len(cases[index].at)
                log_p = -losses_BP[row, start:end].astype(float)
                scores[index] = LabelScores(log_p, is_likeliest_BP[row, start:end])
                start = end
    return scores


def _merge(cases: Sequence[Case]) -> Case:
    """One case with all the predictions, in order, of several that have the same rows."""
    at: list[int] = []
    labels: list[Any] = []
    for case in cases:
        at.extend(case.at)
        labels.extend(case.labels)
    return Case(cases[0].rows, at, labels)


def _to_batch(model: Transformer, cases: Sequence[Case]) -> Batch:
    """A padded batch with one row for each case."""
    inputs = {}
    for index, stack in enumerate(model.arch.stacks):
        inputs[stack] = pad_rows([case.rows[index] for case in cases], 0)
    if model.arch.bidirectional == "prefix":
        inputs["decoder"] = with_prompts(inputs["decoder"], [min(case.at) for case in cases])
    at_BP = pad_rows([case.at for case in cases], 0).ids
    labels_BP = pad_rows([case.labels for case in cases], 0).ids
    if max(len(case.at) for case in cases) <= _FEW_PREDICTIONS:
        at_BP = at_BP[:, :_FEW_PREDICTIONS]
        labels_BP = labels_BP[:, :_FEW_PREDICTIONS]
    target = Target(at_BP, labels_BP, weights=None)
    return Batch(inputs.get("encoder"), inputs.get("decoder"), {"tokens": target})


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _top_tokens(model: Transformer, vocab_size: int, top: int, params: Params, batch: Batch, at_BP: Any) -> Any:
    """The probabilities and the ids, each `[B, P, top]`, of the likeliest of the tokenizer's `vocab_size` tokens."""
    bound = model.bind({"params": params})
    probabilities_BPV = jax.nn.softmax(bound.logits(bound(batch), at_BP))
    return jax.lax.top_k(probabilities_BPV[..., :vocab_size], top)


@dataclass(frozen=True)
class Scorer:
    """A model with its tokenizer. The methods take rows of ids that already have their special tokens."""

    model: Transformer
    params: Params
    tokenizer: Tokenizer
    framing: TokenTemplate

    def totals(self, groups: Sequence[Sequence[Case]]) -> tuple[np.ndarray, np.ndarray]:
        """For each group of cases, its labels' summed log-probability, and whether every one was the likeliest."""
        cases = list(itertools.chain.from_iterable(groups))
        remaining_scores = iter(score_cases(self.model, self.params, cases))
        log_p = []
        all_likeliest = []
        for group in groups:
            scores = list(itertools.islice(remaining_scores, len(group)))
            log_p.append(sum(score.log_p.sum() for score in scores))
            all_likeliest.append(all(score.likeliest.all() for score in scores))
        return np.array(log_p, float), np.array(all_likeliest)

    def fills(self, rows: Sequence[list[int]], top: int) -> list[list[Candidates]]:
        """For each row, for each of its masks, the `top` likeliest tokens."""
        fills: dict[int, list[Candidates]] = {}
        for indices in data_parallel.in_batches(self.params, [len(row) for row in rows]):
            batch_fills = self._fill_batch([rows[index] for index in indices], top)
            fills.update(zip(indices, batch_fills, strict=True))
        return [fills[index] for index in range(len(rows))]

    def _fill_batch(self, rows: list[list[int]], top: int) -> list[list[Candidates]]:
        decoder = None
        if self.framing.decoder_start is not None:
            # A decoder is given the text up to each mask, as if it had copied it.
            decoder = pad_rows([[self.framing.decoder_start, *row[:-1]] for row in rows], 0)
        batch = Batch(pad_rows(rows, 0), decoder)

        mask_positions = [np.flatnonzero(np.array(row) == self.tokenizer.special.mask) for row in rows]
        most_masks = max(len(positions) for positions in mask_positions)
        P = _FEW_PREDICTIONS if most_masks <= _FEW_PREDICTIONS else bucket(most_masks)
        at_BP = np.stack([np.resize(positions, P) for positions in mask_positions])
        if self.model.arch.bidirectional == "rows":  # GPT-BERT predicts a token at the position before it.
            batch = Batch(decoder=read_both_ways(pad_rows(rows, 0), self.model.arch))
            at_BP -= 1

        top_tokens = _top_tokens(self.model, self.tokenizer.vocab_size, top, self.params, batch, at_BP)
        probabilities, ids = sharding.to_host(top_tokens)
        fills = []
        for row, positions in enumerate(mask_positions):
            fills.append([self._candidates(ids[row, mask], probabilities[row, mask]) for mask in range(len(positions))])
        return fills

    def _candidates(self, ids: np.ndarray, probabilities: np.ndarray) -> Candidates:
        return [
            {"token": self.tokenizer.show(token), "id": token, "probability": probability}
            for token, probability in zip(ids.tolist(), probabilities.tolist(), strict=True)
        ]
