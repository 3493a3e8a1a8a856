"""What a model computes on the way: every layer's hidden states and attention maps."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from bertgpt.batch import Tokens
from bertgpt.data.packing import pad_rows
from bertgpt.devices import sharding
from bertgpt.inference import data_parallel
from bertgpt.model import sown
from bertgpt.model.context import read_both_ways
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer

Rows = tuple[list[int], ...]  # The ids for the first stack, and perhaps for the second.
_TOKENS_PER_BATCH = 1024


def hidden_states(model: Transformer, params: Params, inputs: Sequence[Rows]) -> list[np.ndarray]:
    """For each input, `[1 + layers, L, D]` of the last stack that it has a row for."""
    states = {}
    for indices, (states_NBLD, _) in _in_batches(model, params, inputs, with_maps=False):
        for row, index in enumerate(indices):
            states[index] = states_NBLD[:, row, : len(inputs[index][-1])]
    return [states[index] for index in range(len(inputs))]


def attention_maps(model: Transformer, params: Params, inputs: Sequence[Rows]) -> list[dict[str, Any]]:
    """For each input and kind of attention, `[H, L, S]` by layer."""
    results: list[dict[str, Any]] = [{"attention": {}} for _ in inputs]
    for indices, (_, maps) in _in_batches(model, params, inputs, with_maps=True):
        for (layer, kind), parts in sorted(maps.items()):
            weights_BHLS = np.concatenate(parts, axis=1)  # A layer that attends twice has twice the heads.
            for row, index in enumerate(indices):
                queries = len(inputs[index][-1])
                keys = len(inputs[index][0]) if kind == "cross_attention" else queries
                results[index].setdefault(kind, {})[layer] = weights_BHLS[row, :, :queries, :keys]
    return results


def _in_batches(
    model: Transformer, params: Params, inputs: Sequence[Rows], with_maps: bool
) -> Iterator[tuple[list[int], Any]]:
    lengths = [max(map(len, rows)) for rows in inputs]
    for indices in data_parallel.in_batches(params, lengths, _TOKENS_PER_BATCH):
        by_stack = zip(*(inputs[index] for index in indices), strict=True)
        tokens = [pad_rows(rows, 0) for rows in by_stack]
        yield indices, sharding.to_host(_run(model, with_maps, params, tokens))


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(model: Transformer, with_maps: bool, params: Params, tokens: list[Tokens]) -> Any:
    stack = model.arch.stacks[len(tokens) - 1]
    bound = model.bind({"params": params}, mutable=[sown.ATTENTION_MAPS] if with_maps else [])
    memory = bound.encode(tokens[0]) if len(tokens) == 2 else None
    states_NBLD = bound.run(stack, read_both_ways(tokens[-1], model.arch), memory=memory, all_layers=True)
    maps: dict[tuple[int, str], list[jax.Array]] = {}
    for found in sown.by_layer(bound.variables, sown.ATTENTION_MAPS):
        if found.stack == stack:
            maps.setdefault((found.layer, found.name), []).append(found.value)
    return None if with_maps else states_NBLD.astype("float32"), maps
