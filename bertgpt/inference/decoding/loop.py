"""The compiled decoding loop, for decoders and encoder-decoders, with or without beams.

`prefill` reads the prompts into a new KV cache, and `decode` then adds one token at a time. If a layer has no
cache, each token takes a whole forward pass instead.
R counts rows, one for each beam of each of the B prompts. T counts a row's slots: the prompt's, then the new tokens'.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from bertgpt.batch import Batch, Tokens
from bertgpt.inference import data_parallel
from bertgpt.inference.decoding import beams, rules
from bertgpt.inference.decoding.options import Generation
from bertgpt.inference.decoding.rules import NO_TOKEN
from bertgpt.inference.decoding.sampling import Sampling, sample
from bertgpt.model import kv_cache
from bertgpt.model.context import Memory
from bertgpt.model.dropout import fold_in
from bertgpt.model.kv_cache import KVCache
from bertgpt.model.stacking import Params
from bertgpt.model.transformer import Transformer


class Plan(NamedTuple):
    """The loop's static arguments. A new value compiles it again."""

    model: Transformer
    settings: Generation
    vocab_size: int  # The tokenizer's. The model's embedding may have more rows.
    eos_ids: tuple[int, ...]
    new_slots: int  # The KV cache's room for new tokens.


class Request(NamedTuple):
    """The loop's traced arguments."""

    batch: Batch  # The decoder's rows are padded on the left, so that all write to the same slot of the KV cache.
    max_new_tokens_B: Any
    seeds_B: Any
    sampling: Sampling | None  # None is greedy decoding, or beam search.


class State(NamedTuple):
    length: Array  # New tokens so far.
    history_RT: Array  # The decoder's prompt, then the new tokens, padded with NO_TOKEN.
    done_B: Array
    kv_cache: KVCache
    beams: beams.Beams | None

    @property
    def output_BT(self) -> Array:
        """Each prompt with its best continuation so far."""
        return self.history_RT if self.beams is None else self.beams.best_BT


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=0)
def prefill(plan: Plan, params: Params, request: Request) -> State:
    """Allocates the KV cache, fills it from the prompts, and chooses the first token. `params` are unstacked."""
    memory = None
    if request.batch.encoder is not None:
        memory = plan.model.bind({"params": params}).encode(request.batch.encoder)

    prompts = request.batch.last
    prompt_ids = jnp.where(prompts.segments, prompts.ids, NO_TOKEN)
    history_BT = jnp.pad(prompt_ids, [(0, 0), (0, plan.new_slots)], constant_values=NO_TOKEN)
    if plan.model.arch.has_cache:  # Given none, each attention layer allocates its own, as long as the segments.
        tokens = prompts._replace(segments=_cache_segments(plan, request), types=_prompt_slots(plan, request))
        logits_BV, cache = _next_logits(plan, params, {}, tokens, memory, offset=0)
    else:
        logits_BV = _recomputed_logits(plan, params, history_BT, memory, _prompt_slots(plan, request))
        cache = {}

    first_beams = None
    if plan.settings.beams > 1:
        first_beams = beams.Beams.start(history_BT, plan.settings.beams)
    state = State(
        length=jnp.int32(0),
        history_RT=_repeat_for_beams(plan, history_BT),
        done_B=request.max_new_tokens_B <= 0,
        kv_cache=_repeat_for_beams(plan, cache),
        beams=first_beams,
    )
    return _add_token(plan, request, state, _repeat_for_beams(plan, logits_BV))


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def decode(plan: Plan, params: Params, request: Request, state: State, until: int) -> State:
    """Adds tokens until every prompt is done, or there are `until` new ones."""
    prompts = request.batch.last
    segments_RT = _repeat_for_beams(plan, _cache_segments(plan, request))
    last_prompt_position_R1 = _repeat_for_beams(plan, prompts.positions[:, -1:])
    memory = None
    if request.batch.encoder is not None:
        # The encoder's keys and values are already in the KV cache.
        memory = Memory(x_BSD=None, segments_BS=_repeat_for_beams(plan, request.batch.encoder.segments))
        if not plan.model.arch.has_cache:
            memory = plan.model.bind({"params": params}).encode(_repeat_for_beams(plan, request.batch.encoder))

    def is_unfinished(state: State) -> Array:
        return ~state.done_B.all() & (state.length < until)

    def step(state: State) -> State:
        """Feeds the model the latest token, and chooses the next."""
        if not plan.model.arch.has_cache:
            prefix_RT = _repeat_for_beams(plan, _prompt_slots(plan, request))
            logits_RV = _recomputed_logits(plan, params, state.history_RT, memory, prefix_RT)
            return _add_token(plan, request, state, logits_RV)
        slot = prompts.ids.shape[1] + state.length - 1
        # A row that is done still runs, so its position and its id are kept in range.
        positions_R1 = jnp.minimum(last_prompt_position_R1 + state.length, plan.model.arch.context - 1)
        ids_R1 = jnp.maximum(state.history_RT[:, slot, None], 0)
        tokens = Tokens(ids_R1, positions_R1, segments_RT)
        logits_RV, cache = _next_logits(plan, params, state.kv_cache, tokens, memory, offset=slot)
        return _add_token(plan, request, state._replace(kv_cache=cache), logits_RV)

    return jax.lax.while_loop(is_unfinished, step, state)


def _next_logits(
    plan: Plan, params: Params, cache: KVCache, tokens: Tokens, memory: Memory | None, offset: int | Array
) -> Any:
    """The logits that follow `tokens`, and the KV cache with their keys and values written from slot `offset` on."""

    def run(model: Transformer) -> Array:
        x_BLD = model.run("decoder", tokens, memory=memory, offset=offset)
        logits_BV = model.logits(x_BLD[:, -1])
        return logits_BV[:, : plan.vocab_size]

    return plan.model.apply({"params": params, **cache}, method=run, mutable=kv_cache.COLLECTIONS)


def _recomputed_logits(
    plan: Plan, params: Params, history_RT: Array, memory: Memory | None, prefix_RT: Array | None
) -> Array:
    """The logits that follow each row. The rows are moved to the left, so no padding comes before a token."""
    is_token_RT = history_RT != NO_TOKEN
    aligned_RT = jax.vmap(jnp.roll)(history_RT, -is_token_RT.argmax(1))
    ids_RL = aligned_RT[:, : plan.model.arch.context]
    positions_RL = jnp.broadcast_to(jnp.arange(ids_RL.shape[1]), ids_RL.shape)
    tokens = Tokens(jnp.maximum(ids_RL, 0), positions_RL, (ids_RL != NO_TOKEN).astype(jnp.int32))
    if prefix_RT is not None:
        tokens = tokens.with_prefix(positions_RL < prefix_RT.sum(1, keepdims=True))

    model = plan.model.bind({"params": params})
    x_RLD = model.run("decoder", tokens, memory=memory)
    last_R1 = tokens.segments.sum(1, keepdims=True) - 1
    return model.logits(x_RLD, last_R1)[:, 0, : plan.vocab_size]


def _add_token(plan: Plan, request: Request, state: State, logits_RV: Array) -> State:
    """Chooses each row's next token, and appends it to the history."""
    column = request.batch.last.ids.shape[1] + state.length
    length = state.length + 1
    is_last_B = length >= request.max_new_tokens_B

    scores_RV = logits_RV if state.beams is None else jax.nn.log_softmax(logits_RV)
    is_last_R = _repeat_for_beams(plan, is_last_B)
    scores_RV = rules.apply(scores_RV, state.history_RT, column, state.length, is_last_R, plan.settings, plan.eos_ids)

    if state.beams is None:
        tokens_B = _sample_or_argmax(request, scores_RV, state.length)
        history_RT = state.history_RT.at[:, column].set(jnp.where(state.done_B, NO_TOKEN, tokens_B))
        is_eos_B = jnp.isin(tokens_B, jnp.array(plan.eos_ids))
        return State(length, history_RT, state.done_B | is_last_B | is_eos_B, state.kv_cache, None)

    new_beams, parents_R, tokens_R, done_B = beams.step(
        state.beams, scores_RV, state.history_RT, column, length, state.done_B, is_last_B, plan.settings, plan.eos_ids
    )
    # A new beam may continue any of the old ones, so the history and the KV cache are reordered to follow.
    history_RT = state.history_RT[parents_R].at[:, column].set(tokens_R)
    cache = kv_cache.reorder(state.kv_cache, parents_R)
    return State(length, history_RT, done_B, cache, new_beams)


def _sample_or_argmax(request: Request, scores_BV: Array, step: Array) -> Array:
    if request.sampling is None:
        return scores_BV.argmax(-1)
    prompt_keys_B = jax.vmap(jax.random.wrap_key_data)(request.seeds_B)
    step_keys_B: Any = fold_in(prompt_keys_B, step)
    return sample(scores_BV, step_keys_B, request.sampling)


def _cache_segments(plan: Plan, request: Request) -> Array:
    """`[B, T]`: the segment id of each slot in the KV cache. New tokens join their prompt's segment."""
    return jnp.pad(request.batch.last.segments, [(0, 0), (0, plan.new_slots)], constant_values=1)


def _prompt_slots(plan: Plan, request: Request) -> Array | None:
    """`[B, T]`: 1 in the slots that a prefix LM reads both ways. Any other model has none."""
    if plan.model.arch.bidirectional != "prefix":
        return None
    return jnp.pad(request.batch.last.segments, [(0, 0), (0, plan.new_slots)])


def _repeat_for_beams(plan: Plan, tree: Any) -> Any:
    """From `[B, ...]` to `[R, ...]`."""
    return jax.tree.map(lambda x_B: x_B.repeat(plan.settings.beams, axis=0), tree)
