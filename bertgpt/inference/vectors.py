"""One vector for each text, and the texts nearest to another."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from bertgpt.batch import Tokens
from bertgpt.data.packing import pack_rows, share_rows
from bertgpt.devices import sharding
from bertgpt.inference import data_parallel
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer, pool_parts

_SHARING = 16  # The most texts in one row.


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _pooled(model: Transformer, how: str, until: int | None, params: Params, tokens: Tokens) -> jax.Array:
    x_BLD = model.bind({"params": params}).run(model.arch.stacks[0], tokens, until=until)
    return pool_parts(x_BLD, tokens.segments[:, None] == np.arange(1, _SHARING + 1)[:, None], how)


def embed(model: Transformer, params: Params, rows: Sequence[list[int]], how: str, until: int | None) -> np.ndarray:
    """`[texts, D]`, from the first stack: an encoder-decoder's encoder. Short texts share a row."""
    numbers = {text: number for number, text in enumerate(dict.fromkeys(map(tuple, rows)))}  # So that copies tie.
    texts, vectors = list(numbers), np.zeros((len(numbers), model.arch.width), np.float32)
    shared = share_rows(list(map(len, texts)), _SHARING)
    for group in data_parallel.in_batches(params, [sum(len(texts[n]) for n in own) for own in shared], tokens=4096):
        tokens = pack_rows([[texts[n] for n in shared[index]] for index in group])
        found = sharding.to_host(_pooled(model, how, until, params, tokens))
        for index, row in zip(group, found, strict=True):
            vectors[shared[index]] = row[: len(shared[index])]
    return vectors[[numbers[tuple(row)] for row in rows]]


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)


def nearest(queries: np.ndarray, documents: np.ndarray, top: int) -> list[list[tuple[int, float]]]:
    """For each query, the (index, cosine) of the nearest documents. Ties go to the earlier one."""
    queries, documents = unit(queries), unit(documents)
    cosines = (documents @ query for query in queries)
    return [[(int(index), float(row[index])) for index in np.argsort(-row, kind="stable")[:top]] for row in cosines]
