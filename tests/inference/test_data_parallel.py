"""Inference on several devices, and on several hosts, against one device."""

import json
import os
import subprocess
import sys

import pytest
from helpers import on_hosts, stories

from bertgpt.data.packing import in_batches

TEXTS = [story[:50] for story in stories(11, seed=1)]
# Prints each method's results, and the share of one device's FLOPs that scoring leaves each device with.
SCRIPT = """
import dataclasses, json, sys
import jax, numpy as np
import bertgpt
from bertgpt.devices import sharding
from bertgpt.batch import Batch, Target, Tokens
from bertgpt.inference import scoring
from bertgpt.settings import MeshShape

runs, texts, tensor = json.loads(sys.argv[1])
mesh = sharding.make_mesh(MeshShape(tensor=tensor))
found = {}
for recipe, run in runs.items():
    model = bertgpt.load(run)
    placed, _ = sharding.place(mesh, model.module.abstract_params())
    model = dataclasses.replace(model, params=jax.device_put(model.params, sharding.of(placed)))
    if recipe == "t5":
        found["beams"] = [result["ids"] for result in model.generate(texts[:3], 6, beams=2)]
        found["vector"] = model.embed(texts)[7]["vector"]
        continue
    found["samples"] = [result["ids"] for result in model.generate(texts, 6, temperature=1.0, stop="zy")]
    found["scores"] = [result["log_probability"] for result in model.score(texts)]
    ids = np.ones((16, 32), np.int32)  # One chunk of the loss, since XLA counts a loop's body once.
    batch = Batch(decoder=Tokens(ids, ids, ids), targets={"tokens": Target(None, ids, None)})
    with sharding.using(mesh):
        lowered = scoring.token_losses.__wrapped__.lower(model.module, model.params, batch)
        found["flops"] = lowered.compile().cost_analysis()["flops"]
print(json.dumps(found))
"""


def test_every_device_gets_as_many_rows():
    batches = list(in_batches([10] * 700, shards=6))
    assert [len(batch) for batch in batches] == [6 * 64, 6 * 64]
    assert sorted({index for batch in batches for index in batch}) == list(range(700))
    assert [len(batch) for batch in in_batches([10] * 7, shards=6)] == [12]


@pytest.mark.slow
def test_a_mesh_shares_the_work_and_gives_one_devices_results(trained):
    def run(devices, tensor):
        job = json.dumps([{recipe: str(trained(recipe)) for recipe in ("modern_gpt", "t5")}, TEXTS, tensor])
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
        done = subprocess.run([sys.executable, "-c", SCRIPT, job], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout)

    one, eight = run(1, 1), run(8, 2)
    assert (eight["samples"], eight["beams"]) == (one["samples"], one["beams"])
    assert eight["scores"] == pytest.approx(one["scores"], abs=1e-3)
    assert eight["vector"] == pytest.approx(one["vector"], abs=1e-4)
    assert eight["flops"] < 1.3 * one["flops"] / 8


def on_two_hosts(*commands):
    with on_hosts(*([*command, "--json"] for command in commands)) as hosts:
        return [(*host.communicate(timeout=300), host.returncode) for host in hosts]


@pytest.mark.slow
def test_two_hosts_generate_as_one_does_and_only_the_first_prints(cli, trained):
    command = "generate", trained("modern_gpt"), *TEXTS[:3], "--max-new-tokens=6"
    (printed, said, status), (other_printed, _, other_status) = on_two_hosts(command, command)
    assert (status, other_status) == (0, 0), said
    assert json.loads(printed.splitlines()[-1]) == cli.json(*command) and "results" not in other_printed


@pytest.mark.slow
def test_hosts_with_different_texts_are_refused(trained):
    for _, said, status in on_two_hosts(*(("score", trained("modern_gpt"), text) for text in ("A cat", "A dog"))):
        assert status == 2 and "different texts" in said
