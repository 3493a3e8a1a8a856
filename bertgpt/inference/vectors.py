"""One vector for each text, and the texts nearest to another."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from bertgpt.batch import Tokens
from bertgpt.data.packing import in_batches, pad_rows
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer, pool


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _pooled(model: Transformer, how: str, until: int | None, params: Params, tokens: Tokens) -> jax.Array:
    return pool(model.bind({"params": params}).run(model.arch.stacks[0], tokens, until=until), tokens.segments, how)


def embed(model: Transformer, params: Params, rows: Sequence[list[int]], how: str, until: int | None) -> np.ndarray:
    """`[texts, D]`, from the first stack: an encoder-decoder's encoder."""
    vectors = np.zeros((len(rows), model.arch.width), np.float32)
    for indices in in_batches([len(row) for row in rows]):
        vectors[indices] = _pooled(model, how, until, params, pad_rows([rows[index] for index in indices], 0))
    return vectors


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def nearest(queries: np.ndarray, documents: np.ndarray, top: int) -> list[list[tuple[int, float]]]:
    """For each query, the (index, cosine) of the nearest documents. Ties go to the earlier one."""
    queries, documents = unit(queries), unit(documents)
    cosines = (documents @ query for query in queries)
    return [[(int(index), float(row[index])) for index in np.argsort(-row, kind="stable")[:top]] for row in cosines]
