"""On 8 simulated devices, which need a process of their own."""

import itertools
import json
import math
import os
import shutil

import numpy as np
import pytest
from helpers import PAIRED, RECIPES, flags, losses, on_eight_devices, sample

from bertgpt import UserError
from bertgpt.devices import sharding
from bertgpt.settings import MeshShape

KEYS = ("mesh__data", "mesh__fsdp", "mesh__tensor", "mesh__context", "accumulate", "gather_once")
LAYOUTS = {
    "bert": [(4, 1, 1, 2, 2, False)],
    "modern_gpt": [(1, 8, 1, 1, 1, False), (1, 2, 4, 1, 4, True)],
    "speedrun": [(1, 2, 2, 2, 2, False)],
    "t5": [(1, 2, 2, 2, 1, False)],
    "bart": [(2, 4, 1, 1, 2, False)],
    "electra": [(2, 2, 2, 1, 2, False)],
    "gpt_bert": [(1, 2, 2, 2, 1, False)],
}
if os.environ.get("BERTGPT_TEST_ALL_MESHES"):
    MESHES = [
        sizes for sizes in itertools.product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2, 4), (1, 2)) if math.prod(sizes) == 8
    ]
    EVERY = [(*sizes, 1 + (sizes[0] == sizes[1]), sizes[2] == 1) for sizes in MESHES if sizes[2:] != (4, 2)]
    LAYOUTS = dict.fromkeys([*RECIPES, *PAIRED, "speedrun"], EVERY)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sample(LAYOUTS, "modern_gpt", "speedrun", "t5"))
def test_every_layout_gives_the_one_device_losses_and_splits_the_state(cli, text, tmp_path, recipe):
    def command(name, **overrides):
        fixed = {"steps": 20, "batch_size": 16, "log__every": 1, "eval__every": 10, "checkpoint__every": 10}
        if recipe == "t5":  # Rounding can put a unit on the other side of ReLU's kink, and then the runs drift apart.
            overrides["model__activation"] = "gelu_tanh"
        if recipe == "speedrun":  # Its layout splits the heads four ways.
            overrides["model__heads"] = 4
        options = flags(recipe, text, model__dropout=0.1, optim__warmup=10, **fixed, **overrides)
        return ["train", *options, "--workdir", str(tmp_path / name)]

    cli(*command("one"))
    shutil.copytree(tmp_path / "one", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/20")
    layouts = LAYOUTS[recipe]
    cases = {str(layout): layout for layout in layouts} | {"resumed": layouts[-1]}
    commands = [command(name, **dict(zip(KEYS, layout, strict=True))) for name, layout in cases.items()]
    shares = on_eight_devices("training/on_mesh.py", json.dumps(commands))

    assert shares == [[math.prod(layout[1:4])] for layout in cases.values()]
    tolerance = 5e-3 if recipe == "electra" else 1e-4  # Its loss has a factor of 50 in it.
    for name in cases:
        np.testing.assert_allclose(
            losses(tmp_path / name), losses(tmp_path / "one"), atol=tolerance, rtol=0, err_msg=name
        )
    assert cli.json("embed", tmp_path / "resumed", "The cat")["results"][0]["vector"] == pytest.approx(
        cli.json("embed", tmp_path / "one", "The cat")["results"][0]["vector"], abs=1e-3
    )


@pytest.mark.parametrize(
    "asked, expected",
    [
        ({}, (1, 8, 1, 1)),
        ({"tensor": 2}, (1, 4, 2, 1)),
        ({"fsdp": 2}, (4, 2, 1, 1)),
        ({"data": 2, "tensor": -1}, (2, 1, 4, 1)),
        ({"context": 4}, (1, 2, 1, 4)),
    ],
)
def test_one_axis_takes_the_remaining_devices(asked, expected):
    assert tuple(sharding.mesh_sizes(MeshShape(**asked), 8).values()) == (*expected, 1)
    with pytest.raises(UserError, match="does not fit the 8 device"):
        sharding.mesh_sizes(MeshShape(**asked | {"tensor": 3}), 8)


def test_only_the_data_axis_crosses_slices():
    assert sharding.mesh_sizes(MeshShape(tensor=2), 16, slices=2).items() >= {"data": 2, "fsdp": 4}.items()
    with pytest.raises(UserError, match="multiple of the 2 slices"):
        sharding.mesh_sizes(MeshShape(fsdp=16), 16, slices=2)


@pytest.mark.slow
def test_no_device_repeats_the_work_of_another_in_the_step_or_the_optimizer():
    shares = on_eight_devices("training/on_shards.py")
    assert len(shares) == 4 and max(shares.values()) < 1.25 / 8, shares


@pytest.mark.slow
def test_training_queues_no_steps_on_simulated_devices(text, tmp_path):
    assert on_eight_devices("training/on_queued_steps.py", text, tmp_path) == {"train": 0, "validation": 0}
