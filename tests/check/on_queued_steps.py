"""Times a stand-in for the train step, and prints the most steps that were unfinished when another was queued."""

import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp

from bertgpt.check import speed
from bertgpt.devices import sharding
from bertgpt.settings import MeshShape

mesh = sharding.make_mesh(MeshShape())
results = []
unfinished = []


@jax.jit
def step(x):
    x = jax.lax.fori_loop(0, 10, lambda _, x: jnp.tanh(x @ x), x)  # Each product needs an all-gather.
    return x, x.sum()


def train_step(state, *_):
    unfinished.append(sum(not result.is_ready() for result in results))
    state, result = step(state)
    results.append(result)
    return state, result


trainer = SimpleNamespace(
    mesh=mesh,
    compile=lambda batch: train_step,
    new_state=lambda seed: jnp.ones((128, 128), device=sharding.by_rows(mesh)),
)
speed.ROUND_SECONDS = 0.3
speed._seconds_per_step(trainer, SimpleNamespace(batch=None))
print(json.dumps({"most_unfinished": max(unfinished)}))
