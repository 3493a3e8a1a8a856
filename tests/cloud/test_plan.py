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


@compiling
@pytest.mark.parametrize(
    "name, slices, kernels",
    [
        ("gpt:small", 1, ("splash", "splash")),
        ("bert:base", 2, ("splash", "splash")),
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

    calls = re.findall(r'%splash\S* = [^\n]*"tpu_custom_call".*?op_name="(.*?)"', program, re.DOTALL)
    assert any("/self/" in line for line in calls) == (kernels[0] == "splash")
    assert any("/cross/" in line for line in calls) == (len(job.model.arch.stacks) == 2)
    assert ("T5's buckets" in capsys.readouterr().err) == (kernels[0] == "xla")

    shapes = [[*map(int, shape.split(","))] for shape in set(re.findall(r"\w\[([\d,]+)\]", program))]
    vocabulary = job.model.arch.vocab_size
    predictions = job.settings.batch_size // (8 * slices) * job.target_len * job.task.predicted(job.settings.seq_len)
    assert max(math.prod(shape) for shape in shapes if vocabulary in shape) <= vocabulary * predictions / 2


@compiling
@pytest.mark.parametrize("on, devices", [("v4-8", 4), ("v5p-16", 8), ("tpu7x-8", 8), ("v6e-1", 1)])
def test_each_chip_gives_the_devices_that_jax_sees_on_it(on, devices):
    tpu, found = tpus.find(on), plan.devices(tpus.find(on))
    assert len(found) == devices and tpus.BY_KIND[found[0].device_kind] == tpu.chip
    assert found[0].device_memory_bytes_limit == pytest.approx(tpu.chip.gigabytes * 2**30 / tpu.chip.devices, rel=0.05)


@compiling
def test_what_does_not_fit_is_not_launched_and_fit_mends_it(cli):
    options = (
        "--config=gpt",
        "--config.batch_size=262144",
        "--config.seq_len=128",
        "--config.unroll=false",
        "--on=v5e-1",
    )
    said = cli("launch", *options, "--zone=a", "--project=p", "--workdir=gs://bucket/a", "--dry-run", status=2).err
    assert re.search(r"Does not fit on v5e-1: [\d,.]+ GB of 16.91 GB", said) and "plan --fit" in said
    report = cli.json("plan", *options, "--fit", "--price=2", "--utilisation=0.5")
    assert report["fits"] and report["parameter_bytes"] < report["peak_bytes"] < report["memory_bytes"]
    assert report["accumulate"] == report["overrides"]["accumulate"] > 1
    flops = cli.json("info", *options[:-1])["flops_per_token"] * 2000 * 262144 * 128
    assert report["hours"] == pytest.approx(flops / (0.5 * 197e12) / 3600) and report["cost"] == 2 * report["hours"]
