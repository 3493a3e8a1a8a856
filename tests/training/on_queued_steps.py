"""Trains briefly, and prints the most train and validation steps that were unfinished when another was queued."""

import json
import sys

import helpers
import jax

import bertgpt
from bertgpt.training import loop
from bertgpt.training.step import Trainer

text, workdir = sys.argv[1:]
unfinished = {"train": [], "validation": []}


def watched(name, step):
    outputs = []

    def queue(*arguments):
        unfinished[name].append(sum(not jax.tree.leaves(output)[-1].is_ready() for output in outputs))
        outputs.append(step(*arguments))
        return outputs[-1]

    return queue


compiled_step, evaluate = loop._compiled_step, Trainer.evaluate.func
loop._compiled_step = lambda *arguments: watched("train", compiled_step(*arguments))
Trainer.evaluate.func = lambda trainer: watched("validation", evaluate(trainer))

large = {"model__width": 128, "seq_len": 64, "batch_size": 32}  # So that the host could run ahead of the devices.
values = helpers.settings(text, steps=8, log__every=8, eval__every=8, checkpoint__every=8, eval__tokens=12_000, **large)
bertgpt.train("gpt", workdir, overrides={**values, "data.valid": text})
print(json.dumps({name: max(counts[1:]) for name, counts in unfinished.items()}))
