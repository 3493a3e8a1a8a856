"""Prints the share of one device's FLOPs that each of 8 is left with, in the programs that accelerators get."""

import json
import sys

import jax
import numpy as np
from helpers import make_job

from bertgpt.devices import sharding
from bertgpt.training import muon, optimizer, setup

muon.on_cpu = lambda: False  # A CPU loops over a stack's matrices, and XLA counts a loop's FLOPs once.


def flops(part, devices, **overrides):
    job = make_job("modern_gpt", "unread", model__width=128, unroll=False, model__decoder_layers=8, **overrides)
    trainer = setup.make_trainer(job, jax.devices()[:devices])
    state = trainer.abstract_state
    shardings = sharding.of(state.params)

    def update(state, grads):
        with sharding.using(trainer.mesh):
            arguments = grads, np.float32(1), "float32", shardings
            return optimizer.update(trainer.optim, state.params, state.optimizer, *arguments)[:2]

    if part == "update":
        compiled = jax.jit(update, out_shardings=sharding.of(state[:2])).lower(state, state.params).compile()
    else:
        compiled = trainer.compile(jax.tree.map(lambda x: x.repeat(8, 0), job.data.dummy_batch().batch))
    return compiled.cost_analysis()["flops"]


shares = {}
for part, name, tensor in (("update", "adamw", 1), ("update", "muon", 1), ("update", "muon", 2), ("step", "adamw", 1)):
    whole = flops(part, 1, optim__name=name)
    shares[f"{part} {name} {tensor}"] = flops(part, 8, optim__name=name, mesh__tensor=tensor) / whole
json.dump(shares, sys.stdout)
