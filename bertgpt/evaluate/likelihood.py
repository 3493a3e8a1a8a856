"""How probable a model finds a text, and what it would put in a gap."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from bertgpt.batch import Batch, Target
from bertgpt.data.packing import bucket, in_batches, pad_rows
from bertgpt.framing import Framing
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer
from bertgpt.tokenizers import Tokenizer


@functools.partial(jax.jit, static_argnums=0)
def _log_probabilities(model: Transformer, params: Params, batch: Batch) -> jax.Array:
    bound, target = model.bind({"params": params}), batch.targets["tokens"]
    return -(bound.surprisals(bound(batch), target) * target.weights).sum(1)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _likeliest(model: Transformer, pieces: int, top: int, params: Params, batch: Batch, at_BP: Any) -> Any:
    bound = model.bind({"params": params})
    return jax.lax.top_k(jax.nn.softmax(bound.logits(bound(batch), at_BP))[..., :pieces], top)


@dataclass(frozen=True)
class Judge:
    """Its methods take rows of ids that are already framed."""

    model: Transformer
    params: Params
    tokenizer: Tokenizer
    framing: Framing

    def causal(self, rows: Sequence[list[int]]) -> np.ndarray:
        """The log-probability of each row's tokens after the first."""
        scores, scored = np.zeros(len(rows)), [index for index, row in enumerate(rows) if len(row) > 1]
        for group in in_batches([len(rows[index]) for index in scored]):
            indices = [scored[member] for member in group]
            inputs, labels = (pad_rows([rows[n][part] for n in indices], 0) for part in (slice(-1), slice(1, None)))
            batch = Batch(decoder=inputs, targets={"tokens": Target(None, labels.ids, labels.segments)})
            scores[indices] = _log_probabilities(self.model, self.params, batch)
        return scores

    def pseudo(self, rows: Sequence[list[int]]) -> np.ndarray:
        """Pseudo-log-likelihood (Salazar et al. 2020): each token of the text is masked in turn, alone."""
        first, trailing = len(self.framing.prefix), len(self.framing.suffix)
        cases = [(index, place) for index, row in enumerate(rows) for place in range(first, len(row) - trailing)]
        scores = np.zeros(len(cases))
        for group in in_batches([len(rows[index]) for index, _ in cases]):
            tokens = pad_rows([rows[cases[case][0]] for case in group], 0)
            at = np.array([[cases[case][1]] for case in group])
            targets = {"tokens": Target(at, np.take_along_axis(tokens.ids, at, 1), np.ones(at.shape, np.float32))}
            np.put_along_axis(tokens.ids, at, self.tokenizer.special.mask, 1)
            scores[group] = _log_probabilities(self.model, self.params, Batch(encoder=tokens, targets=targets))
        return np.bincount(np.array([index for index, _ in cases], int), scores, len(rows))

    def fills(self, rows: Sequence[list[int]], top: int) -> list[list[list[dict[str, Any]]]]:
        """For each row, for each of its masks, the likeliest tokens."""
        tokenizer, start = self.tokenizer, self.framing.decoder_start
        masks = [np.flatnonzero(np.array(row) == tokenizer.special.mask) for row in rows]
        found: list[Any] = [None] * len(rows)
        for indices in in_batches([len(row) for row in rows]):
            # A decoder is given the text up to each mask, as if it had copied it.
            decoder = None if start is None else pad_rows([[start, *rows[index][:-1]] for index in indices], 0)
            batch = Batch(pad_rows([rows[index] for index in indices], 0), decoder)
            most = max(len(masks[index]) for index in indices)
            at = np.stack([np.resize(masks[index], 2 if most <= 2 else bucket(most)) for index in indices])
            shares, ids = jax.device_get(_likeliest(self.model, tokenizer.vocab_size, top, self.params, batch, at))
            for row, index in enumerate(indices):
                found[index] = [
                    [
                        {"token": tokenizer.show(token), "id": token, "probability": share}
                        for token, share in zip(ids[row, mask].tolist(), shares[row, mask].tolist(), strict=True)
                    ]
                    for mask in range(len(masks[index]))
                ]
        return found
