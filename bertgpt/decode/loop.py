"""Generation with a key/value cache, as one compiled loop."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Batch, Tokens
from bertgpt.decode.sampling import Sampling, sample
from bertgpt.model.layers import fold_in
from bertgpt.model.transformer import Params, Transformer


class Vocabulary(NamedTuple):
    size: int  # The model may have more rows than this.
    end: int


class _State(NamedTuple):
    length: Array  # Tokens chosen so far.
    new_BN: Array  # -1 once a row is done.
    done_B: Array
    cache: Any


@functools.partial(jax.jit, static_argnames=("model", "vocabulary", "slots"))
def decode(
    model: Transformer,
    vocabulary: Vocabulary,
    slots: int,
    params: Params,
    prompts: Tokens,
    limits_B: Array,
    seeds_B: Array,
    sampling: Sampling | None,
) -> Array:
    """`[B, slots]` new ids, padded with -1. No `sampling` is greedy.

    `params` are unstacked, and prompts are padded on the left, so that all rows write to the same cache slot.
    """
    B, L = prompts.ids.shape
    segments = jnp.pad(prompts.segments, [(0, 0), (0, slots)], constant_values=1)
    keys_B = jax.vmap(jax.random.wrap_key_data)(seeds_B)

    def advance(state: _State, ids: Array, positions: Array, offset: int | Array) -> _State:
        def last_logits(model: Transformer) -> Array:
            x_BLD = model(Batch(decoder=Tokens(ids, positions, segments)), offset=offset)
            return model.logits(x_BLD[:, -1])[:, : vocabulary.size]

        logits_BV, cache = model.apply({"params": params, **state.cache}, method=last_logits, mutable="cache")
        chosen_B = sample(logits_BV, fold_in(keys_B, state.length), sampling) if sampling else logits_BV.argmax(-1)
        new_BN = state.new_BN.at[:, state.length].set(jnp.where(state.done_B, -1, chosen_B))
        done_B = state.done_B | (chosen_B == vocabulary.end) | (state.length + 1 >= limits_B)
        return _State(state.length + 1, new_BN, done_B, cache)

    def step(state: _State) -> _State:
        ids = jnp.maximum(state.new_BN[:, state.length - 1, None], 0)
        positions = jnp.minimum(prompts.positions[:, -1:] + state.length, model.arch.context - 1)
        return advance(state, ids, positions, L + state.length - 1)

    state = advance(_State(jnp.int32(0), jnp.full((B, slots), -1), limits_B <= 0, {}), *prompts[:2], 0)
    return jax.lax.while_loop(lambda state: ~state.done_B.all(), step, state).new_BN
