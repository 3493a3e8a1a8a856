"""With the real TPU compiler, and no TPU."""

import importlib.util
import math
import re

import pytest

from bertgpt import UserError, config, console, tpus
from bertgpt.cloud import plan
from bertgpt.training.job import Job

pytestmark = pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")


def compiling(test):
    present = importlib.util.find_spec("libtpu")
    return pytest.mark.libtpu(pytest.mark.skipif(not present, reason="the tpu extra is not installed")(test))


def planned(name, on, slices=1, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    job = Job(config.resolve(config.override(config.to_flat(config.get_config(name)), overrides)))
    return plan.make(job, tpus.find(on, slices))


@pytest.mark.parametrize(
    "name, shape, chips",
    [
        ("v5e-8", "2x4", 8),
        ("v5litepod-32", "4x8", 32),
        ("v6e-256", "16x16", 256),
        ("v4-8", "2x2x1", 4),
        ("v5p-1024", "8x8x8", 512),
        ("v5p-512", "4x8x8", 256),
        ("tpu7x-128", "4x4x4", 64),
    ],
)
def test_names(name, shape, chips):
    assert (tpus.find(name).shape, tpus.find(name).chips) == (shape, chips)


def test_an_unknown_name_is_refused():
    with pytest.raises(UserError, match="nearest sizes are 8 and 16"):
        tpus.find("v5e-12")
    with pytest.raises(UserError, match="v4, v5e, v5p, v6e, tpu7x"):
        tpus.find("h100")


def test_without_libtpu_it_says_what_to_install(cli, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *rest: None if name == "libtpu" else find(name, *rest))
    assert "bertgpt[tpu]" in cli.refusal("plan", "--config", "gpt:small", "--on", "v5e-8")


@compiling
@pytest.mark.parametrize(
    "name, slices, kernels",
    [
        ("gpt:small", 1, ("splash", "splash")),
        ("bert:base", 2, ("splash", "splash")),
        ("modern_bert:base", 1, ("splash", "splash")),
        ("bart:base", 1, ("splash", "splash")),
        ("t5:base", 1, ("xla", "splash")),
    ],
)
def test_each_family_compiles_with_the_fused_kernel_and_without_whole_logits(capsys, name, slices, kernels):
    console.say_once.cache_clear()
    # BERT and T5 predict so few tokens that with fewer rows one chunk of the loss would hold them all.
    found = planned(
        name, "v5e-8", slices, batch_size=(128 if name.startswith(("gpt", "bart")) else 512) * slices, remat="full"
    )
    compute, program, job = found.trainer.model.compute, found.compiled.as_text(), found.job
    assert found.fits and (compute.kernel, compute.cross_kernel) == kernels
    assert dict(found.trainer.mesh.shape) == {"data": slices, "fsdp": 8, "tensor": 1}
    by_data = [{getattr(device, "slice_index", 0) for device in row.flat} for row in found.trainer.mesh.devices]
    assert by_data == [{number} for number in range(slices)]

    calls = [line for line in program.splitlines() if "tpu_custom_call" in line and "splash" in line]
    assert any("/self/" in line for line in calls) == (kernels[0] == "splash")
    assert any("/cross/" in line for line in calls) == (len(job.model.arch.stacks) == 2)
    assert ("T5's buckets" in capsys.readouterr().err) == (kernels[0] == "xla")

    shapes = [[*map(int, shape.split(","))] for shape in set(re.findall(r"\w\[([\d,]+)\]", program))]
    vocabulary = job.model.arch.vocab_size
    predictions = job.settings.batch_size // (8 * slices) * job.target_len * job.task.predicted(job.settings.seq_len)
    assert max(math.prod(shape) for shape in shapes if vocabulary in shape) <= vocabulary * predictions / 2
    if name == "gpt:small":
        assert found.peak <= 0.6 * 3_992_717_312  # MaxText's.


@compiling
@pytest.mark.parametrize("name, on", [("gpt:gpt3-175b", "v5p-1024"), ("t5:11b", "v6e-256")])
def test_the_largest_recipes_plan(cli, name, on):
    report = cli.json("plan", "--config", name, "--on", on, "--price", 2)
    assert report["fits"] and report["parameter_bytes"] < report["peak_bytes"] < report["memory_bytes"]
    assert report["cost"] == pytest.approx(2 * tpus.find(on).chips * report["hours"])
    if "175b" in name:  # Its paper gives 3.14e23 FLOPs, without attention.
        assert report["hours"] == pytest.approx(3.14e23 / (0.4 * 512 * 459e12) / 3600, rel=0.02)


@compiling
@pytest.mark.parametrize("on, devices", [("v4-8", 4), ("tpu7x-8", 8), ("v6e-1", 1)])
def test_other_chips(on, devices):
    found = planned("gpt", on, seq_len=128, unroll=False, mesh__tensor=min(2, devices))
    assert found.fits and found.trainer.mesh.size == devices


@compiling
def test_what_does_not_fit_is_reported_and_fit_mends_it(cli):
    command = "plan", "--config", "gpt:small", "--config.batch_size=2048", "--on", "v5e-4"
    report = cli.json(*command)
    assert not report["fits"] and report["peak_bytes"] > report["memory_bytes"]
    fitted = cli.json(*command, "--fit", "--config.remat=full")
    assert fitted["fits"] and fitted["accumulate"] == fitted["overrides"]["accumulate"] > 1
    assert "remat" not in fitted["overrides"]
