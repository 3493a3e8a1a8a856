"""Generation with a key/value cache: one compiled loop for decoders and encoder-decoders, beams or not.

R counts rows: one for each beam of each of the B prompts.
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
from bertgpt.inference.decoding.sampling import Sampling, sample
from bertgpt.model.context import Memory
from bertgpt.model.dropout import fold_in
from bertgpt.model.stack import Params
from bertgpt.model.transformer import Transformer


class Plan(NamedTuple):
    """What is compiled in."""

    model: Transformer
    rules: Generation
    pieces: int  # The tokenizer's size. The model may have more rows.
    ends: tuple[int, ...]
    slots: int  # Room for new tokens.


class Request(NamedTuple):
    batch: Batch  # The decoder's rows are padded on the left, so that all write to the same cache slot.
    limits_B: Any
    seeds_B: Any
    sampling: Sampling | None


class State(NamedTuple):
    length: Array  # New tokens so far.
    history_RT: Array  # The decoder's prompt, then the new tokens. -1 is padding.
    done_B: Array
    variables: dict[str, Any]  # The model's caches.
    beams: beams.Beams | None

    @property
    def found_BT(self) -> Array:
        return self.history_RT if self.beams is None else self.beams.best_BT


def _next_logits(plan: Plan, params: Params, variables: Any, tokens: Tokens, memory: Any, offset: Any) -> Any:
    def run(model: Transformer) -> Array:
        return model.logits(model.run("decoder", tokens, memory=memory, offset=offset)[:, -1])[:, : plan.pieces]

    return plan.model.apply({"params": params, **variables}, method=run, mutable=["cache", "memory"])


def _segments(plan: Plan, request: Request) -> Array:
    return jnp.pad(request.batch.last.segments, [(0, 0), (0, plan.slots)], constant_values=1)


def _by_beam(plan: Plan, tree: Any) -> Any:
    return jax.tree.map(lambda x_B: x_B.repeat(plan.rules.beams, axis=0), tree)


def _choose(plan: Plan, request: Request, state: State, logits_RV: Array) -> State:
    history, variables, end = state.history_RT, state.variables, request.batch.last.ids.shape[1] + state.length
    last_B = state.length + 1 >= request.limits_B
    scores = logits_RV if state.beams is None else jax.nn.log_softmax(logits_RV)
    scores = rules.apply(scores, history, end, state.length, _by_beam(plan, last_B), plan.rules, plan.ends)
    if state.beams is not None:
        arguments = end, state.length + 1, state.done_B, last_B, plan.rules, plan.ends
        found, parents, tokens, done_B = beams.step(state.beams, scores, history, *arguments)
        history, cache = jax.tree.map(lambda x_R: x_R[parents], (history, variables["cache"]))
        return State(state.length + 1, history.at[:, end].set(tokens), done_B, {**variables, "cache": cache}, found)
    keys_B: Any = fold_in(jax.vmap(jax.random.wrap_key_data)(request.seeds_B), state.length)
    tokens = sample(scores, keys_B, request.sampling) if request.sampling else scores.argmax(-1)
    history = history.at[:, end].set(jnp.where(state.done_B, -1, tokens))
    return State(
        state.length + 1, history, state.done_B | last_B | jnp.isin(tokens, jnp.array(plan.ends)), variables, None
    )


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=0)
def begin(plan: Plan, params: Params, request: Request) -> State:
    """Reads the prompts and chooses the first token. `params` are unstacked."""
    source, prompts = request.batch.encoder, request.batch.last
    memory = source and plan.model.bind({"params": params}).encode(source)
    logits_BV, variables = _next_logits(
        plan, params, {}, prompts._replace(segments=_segments(plan, request)), memory, 0
    )
    history_BT = jnp.pad(jnp.where(prompts.segments, prompts.ids, -1), [(0, 0), (0, plan.slots)], constant_values=-1)
    search = beams.Beams.start(history_BT, plan.rules.beams) if plan.rules.beams > 1 else None
    history_RT, variables, logits_RV = _by_beam(plan, (history_BT, variables, logits_BV))
    return _choose(plan, request, State(jnp.int32(0), history_RT, request.limits_B <= 0, variables, search), logits_RV)


@data_parallel.over_mesh
@functools.partial(jax.jit, static_argnums=0, donate_argnums=3)
def proceed(plan: Plan, params: Params, request: Request, state: State, until: int) -> State:
    """Goes on until every prompt is done, or there are `until` new tokens."""
    source, prompts = request.batch.encoder, request.batch.last
    memory = source and Memory(None, source.segments)
    segments, reached, memory = _by_beam(plan, (_segments(plan, request), prompts.positions[:, -1:], memory))

    def step(state: State) -> State:
        offset = prompts.ids.shape[1] + state.length - 1
        positions = jnp.minimum(reached + state.length, plan.model.arch.context - 1)
        tokens = Tokens(jnp.maximum(state.history_RT[:, offset, None], 0), positions, segments)
        logits_RV, variables = _next_logits(plan, params, state.variables, tokens, memory, offset)
        return _choose(plan, request, state._replace(variables=variables), logits_RV)

    return jax.lax.while_loop(lambda state: ~state.done_B.all() & (state.length < until), step, state)
