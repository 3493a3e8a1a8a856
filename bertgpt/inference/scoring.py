"""How probable a model finds a text, and what it would put in a gap."""

import collections
import functools
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.packing import bucket, pad_rows
from bertgpt.data.tokenizers import Tokenizer
from bertgpt.data.tokenizers.template import TokenTemplate
from bertgpt.devices import sharding
from bertgpt.inference import data_parallel
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer


class Case(NamedTuple):
    """Tokens to look for at some positions of a row."""

    rows: tuple[Sequence[int], ...]
    """One for each stack."""
    at: Sequence[int]
    labels: Sequence[Any]


class LabelScores(NamedTuple):
    """Of each label."""

    log_p: np.ndarray
    likeliest: np.ndarray


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=0)
def token_losses(model: Transformer, params: Params, batch: Batch) -> tuple[jax.Array, jax.Array]:
    bound = model.bind({"params": params})
    return bound.token_losses(bound(batch), batch.targets["tokens"])


def score_cases(model: Transformer, params: Params, cases: Sequence[Case]) -> list[LabelScores]:
    """Cases with the same rows, such as one prompt's one-token answers, share a pass through the model."""
    shared = collections.defaultdict(list)
    for index, case in enumerate(cases):
        if len(case.at):
            shared[tuple(map(tuple, case.rows))].append(index)
    inputs, found = list(shared), [LabelScores(np.zeros(0), np.zeros(0, bool))] * len(cases)
    for group in data_parallel.in_batches(params, [max(map(len, rows)) for rows in inputs]):
        members = [shared[inputs[index]] for index in group]
        stacks = {name: pad_rows([inputs[index][n] for index in group], 0) for n, name in enumerate(model.arch.stacks)}
        at = pad_rows([[place for n in own for place in cases[n].at] for own in members], 0)
        labels = pad_rows([[label for n in own for label in cases[n].labels] for own in members], 0)
        width = 2 if at.segments.sum(1).max() <= 2 else None
        target = Target(at.ids[:, :width], labels.ids[:, :width], None)
        batch = Batch(stacks.get("encoder"), stacks.get("decoder"), {"tokens": target})
        for own, losses, right in zip(members, *sharding.to_host(token_losses(model, params, batch)), strict=True):
            start = 0
            for index in own:
                part = slice(start, start := start + len(cases[index].at))
                found[index] = LabelScores(-losses[part].astype(float), right[part])
    return found


def continuation(ids: Sequence[int], first: int) -> Case:
    """For a decoder: the tokens from `first` on."""
    return Case((ids[:-1],), range(first - 1, len(ids) - 1), ids[first:])


def each_masked(ids: Sequence[int], places: Iterable[int], mask: int) -> list[Case]:
    """For an encoder's pseudo-log-likelihood (Salazar et al. 2020): each of the places is masked in turn, alone."""
    return [Case(([*ids[:place], mask, *ids[place + 1 :]],), [place], [ids[place]]) for place in places]


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _likeliest(model: Transformer, pieces: int, top: int, params: Params, batch: Batch, at_BP: Any) -> Any:
    bound = model.bind({"params": params})
    return jax.lax.top_k(jax.nn.softmax(bound.logits(bound(batch), at_BP))[..., :pieces], top)


@dataclass(frozen=True)
class Scorer:
    """Its methods take rows of ids that are already framed."""

    model: Transformer
    params: Params
    tokenizer: Tokenizer
    framing: TokenTemplate

    def totals(self, groups: Sequence[Sequence[Case]]) -> tuple[np.ndarray, np.ndarray]:
        """For each group, its labels' summed log-probability, and whether every one was the likeliest."""
        found = iter(score_cases(self.model, self.params, [case for group in groups for case in group]))
        verdicts = [list(itertools.islice(found, len(group))) for group in groups]
        log_p = [sum(verdict.log_p.sum() for verdict in own) for own in verdicts]
        return np.array(log_p, float), np.array([all(verdict.likeliest.all() for verdict in own) for own in verdicts])

    def fills(self, rows: Sequence[list[int]], top: int) -> list[list[list[dict[str, Any]]]]:
        """For each row, for each of its masks, the likeliest tokens."""
        tokenizer, start = self.tokenizer, self.framing.decoder_start
        masks = [np.flatnonzero(np.array(row) == tokenizer.special.mask) for row in rows]
        found: list[Any] = [None] * len(rows)
        for indices in data_parallel.in_batches(self.params, [len(row) for row in rows]):
            # A decoder is given the text up to each mask, as if it had copied it.
            decoder = None if start is None else pad_rows([[start, *rows[index][:-1]] for index in indices], 0)
            batch = Batch(pad_rows([rows[index] for index in indices], 0), decoder)
            most = max(len(masks[index]) for index in indices)
            at = np.stack([np.resize(masks[index], 2 if most <= 2 else bucket(most)) for index in indices])
            shares, ids = sharding.to_host(_likeliest(self.model, tokenizer.vocab_size, top, self.params, batch, at))
            for row, index in enumerate(indices):
                found[index] = [
                    [
                        {"token": tokenizer.show(token), "id": token, "probability": share}
                        for token, share in zip(ids[row, mask].tolist(), shares[row, mask].tolist(), strict=True)
                    ]
                    for mask in range(len(masks[index]))
                ]
        return found
