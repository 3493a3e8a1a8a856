"""Text embeddings: one vector for each text, and search by cosine similarity."""

import functools
from collections.abc import Sequence

import jax
import numpy as np

from bertgpt.batch import Tokens
from bertgpt.data.packing import pack_rows, share_rows
from bertgpt.devices import sharding
from bertgpt.inference import data_parallel
from bertgpt.model.context import read_both_ways
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer, pool_parts

_MAX_TEXTS_PER_ROW = 16
_TOKENS_PER_BATCH = 4096


def embed(model: Transformer, params: Params, rows: Sequence[list[int]], how: str, until: int | None) -> np.ndarray:
    """`[texts, D]`: the first stack's hidden states, pooled as `how` says. Short texts are packed into one row."""
    # Each distinct text is embedded once, so that its copies get exactly the same vector.
    texts = list(dict.fromkeys(tuple(row) for row in rows))
    # A user's layer may have been trained without packing, and mix the texts of a row.
    texts_per_row = 1 if model.arch.own_parts else _MAX_TEXTS_PER_ROW
    packs = share_rows([len(text) for text in texts], texts_per_row)  # The indices of each packed row's texts.
    pack_lengths = [sum(len(texts[index]) for index in pack) for pack in packs]

    vectors = np.zeros((len(texts), model.arch.width), np.float32)
    for pack_indices in data_parallel.in_batches(params, pack_lengths, _TOKENS_PER_BATCH):
        batch_packs = [packs[index] for index in pack_indices]
        tokens = pack_rows([[texts[index] for index in pack] for pack in batch_packs])
        pooled_BND = sharding.to_host(_embed_segments(model, how, until, params, tokens))
        for pack, pooled_ND in zip(batch_packs, pooled_BND, strict=True):
            vectors[pack] = pooled_ND[: len(pack)]

    index_of_text = {text: index for index, text in enumerate(texts)}
    return vectors[[index_of_text[tuple(row)] for row in rows]]


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _embed_segments(model: Transformer, how: str, until: int | None, params: Params, tokens: Tokens) -> jax.Array:
    """`[B, N, D]`: a vector for each of a row's N possible segments."""
    x_BLD = model.bind({"params": params}).run(model.arch.stacks[0], read_both_ways(tokens, model.arch), until=until)
    segment_ids_N = np.arange(1, _MAX_TEXTS_PER_ROW + 1)
    inside_BNL = tokens.segments[:, None] == segment_ids_N[:, None]
    return pool_parts(x_BLD, inside_BNL, how)


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scales each row to length 1. A row of zeros stays as it is."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return vectors / np.maximum(norms, 1e-12)


def nearest(queries: np.ndarray, documents: np.ndarray, top: int) -> list[list[tuple[int, float]]]:
    """For each query, the (index, cosine) of the `top` nearest documents. Ties go to the earlier one."""
    documents = unit(documents)
    hits = []
    for query in unit(queries):
        cosines = documents @ query
        best = np.argsort(-cosines, kind="stable")[:top]
        hits.append([(int(index), float(cosines[index])) for index in best])
    return hits
