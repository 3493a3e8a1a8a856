"""Estimates, and where libtpu is installed the real TPU compiler. Neither needs a TPU."""

import importlib.util
import itertools
import math
import re

import pytest

from bertgpt import UserError, config
from bertgpt.cloud import plan
from bertgpt.devices import tpus
from bertgpt.model import remat
from bertgpt.training.job import Job
from bertgpt.utils import console

pytestmark = pytest.mark.filterwarnings("ignore:Error reading persistent compilation cache")


def compiling(test):
    present = importlib.util.find_spec("libtpu")
    return pytest.mark.libtpu(pytest.mark.skipif(not present, reason="the tpu extra is not installed")(test))


def planned(name, on, slices=1, make=plan.make, **overrides):
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    job = Job(config.resolve(config.override(config.to_flat(config.get_config(name)), overrides)))
    return make(job, tpus.find(on, slices))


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
    with pytest.raises(UserError, match="nearest sizes are 8 and 16"):
        tpus.find("h100-12")
    with pytest.raises(UserError, match="--slices is for TPUs"):
        tpus.find("h100-8", slices=2)


@pytest.mark.parametrize(
    "kind, tflops", [("TPU v5e", 197), ("TPU v5 lite", 197), ("TPU v5", 459), ("TPU v5p", 459), ("TPU v6e", 918)]
)
def test_each_spelling_of_a_device_kind_is_known(kind, tflops):
    assert tpus.BY_KIND[kind].tflops == tflops


@pytest.fixture
def no_libtpu(monkeypatch):
    monkeypatch.setattr(plan, "can_compile", lambda tpu: False)


WIDE = {"tokenizer__vocab_size": 32768, "model__decoder_layers": 48, "model__width": 3072, "model__windows": "0"}


@pytest.mark.parametrize(
    "name, on, overrides, compiled",
    [
        ("gpt:small", "v5e-8", {"batch_size": 128, "tokenizer__vocab_size": 50304}, 1.36e9),
        ("gpt:gpt3-125m", "v6e-32", {"batch_size": 128, **WIDE}, 6.80e9),
        ("gpt:gpt3-175b", "v5p-1024", {"batch_size": 2048, "mesh__tensor": 8, "tokenizer__vocab_size": 50304}, 31.97e9),
        ("gpt:gpt3-175b", "v5p-1024", {}, 27.5e9),
        ("t5:11b", "v6e-256", {}, 3.9e9),
    ],
)
def test_the_memory_estimate_is_near_what_the_compiler_gave(name, on, overrides, compiled):
    assert planned(name, on, make=plan.estimate, remat="full", **overrides).peak == pytest.approx(compiled, rel=0.25)


def test_more_remat_needs_less_memory_and_more_time():
    plans = [planned("gpt:small", "v5p-8", make=plan.estimate, remat=policy) for policy in remat.POLICIES]
    assert all(one.peak > other.peak for one, other in itertools.pairwise(plans))
    seconds = [one.roofline.seconds["compute"] for one in plans]
    assert seconds == sorted(seconds) and 1.1 < seconds[-1] / seconds[0] < 4 / 3


def test_without_libtpu_plan_estimates_and_says_so(cli, no_libtpu):
    options = "--config=gpt:small", "--config.remat=none", "--config.batch_size=64"
    report = cli.json("plan", *options, "--on=h100-8")
    assert report["estimated"] and report["fits"] and report["attention_kernel"] == "cudnn"
    flops = cli.json("info", *options)["flops_per_token"] * 64 * 1024
    assert report["limited_by"] == "compute" and report["step_seconds"] == pytest.approx(flops / (8 * 989e12))
    assert "(estimated)" in cli("plan", *options, "--on=v5e-8").out


@pytest.mark.parametrize("on, limit", [(["--on=v6e-64"], "interconnect"), (["--on=v6e-8", "--slices=8"], "network")])
def test_a_small_batch_on_many_chips_is_limited_by_its_exchanges(cli, no_libtpu, on, limit):
    report = cli.json("plan", "--config=gpt:xl", "--config.batch_size=64", "--config.seq_len=128", *on)
    assert report["limited_by"] == limit
    assert report["hours"] == pytest.approx(report["steps"] * report["step_seconds"] / 3600)


def test_without_libtpu_a_launch_is_checked_and_fit_leaves_a_margin(cli, no_libtpu):
    options = "--config=gpt:gpt3-1.3b", "--config.data.train=gs://bucket/a", "--config.batch_size=2048", "--on=v5e-8"
    launch = "launch", *options, "--zone=us-east5-a", "--project=p", "--workdir=gs://bucket/a", "--dry-run"
    assert "--no-plan" in cli.refusal(*launch)
    flags = cli("plan", *options, "--fit").out.splitlines()[-1].split()
    assert "Fits on v5e-8" in cli(*launch, *flags).err
    report = cli.json("plan", *options, *flags)
    assert report["accumulate"] > 1 and 1.25 * report["peak_bytes"] <= report["memory_bytes"]
    assert "TPUs only" in cli.refusal(*launch, "--on=h100-8")


def test_fit_searches_the_axes_that_no_flag_sets(cli, no_libtpu, tmp_path):
    fixed = "--config.remat=full", "--config.accumulate=1", "--fit"
    few_rows = cli.json("plan", "--config=gpt", "--config.batch_size=4", "--config.mesh.data=1", "--on=v5e-8", *fixed)
    assert few_rows["mesh"]["fsdp"] <= 4 and "mesh.data" not in few_rows["overrides"]

    (tmp_path / "long.py").write_text(
        "import bertgpt\ndef get_config():\n    config = bertgpt.get_config('gpt')\n"
        "    config.mesh.context = 2\n    return config"
    )
    one_chip = cli.json("plan", "--config", tmp_path / "long.py", "--on=v5e-1", *fixed)
    assert one_chip["overrides"]["mesh.context"] == 1


def test_fit_splits_rows_that_are_too_few_and_too_long(cli, no_libtpu):
    long_rows = "--config.seq_len=65536", "--config.model.context=65536", "--config.batch_size=1"
    report = cli.json("plan", "--config=modern_gpt:small", *long_rows, "--on=v5e-4", "--fit")
    assert report["fits"] and report["mesh"]["context"] == 4


@pytest.mark.parametrize("flag, cause", [("seq_len=1022", "seq_len=1022"), ("model.heads=6", "model.heads=6")])
def test_a_context_axis_that_does_not_divide_is_refused(cli, no_libtpu, flag, cause):
    assert cause in cli.refusal(
        "plan", "--config=gpt:small", "--config.mesh.context=4", f"--config.{flag}", "--on=v5e-8"
    )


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
    assert dict(found.trainer.mesh.shape) == {"data": slices, "fsdp": 8, "tensor": 1, "context": 1, "expert": 1}
    by_data = [{getattr(device, "slice_index", 0) for device in row.flat} for row in found.trainer.mesh.devices]
    assert by_data == [{number} for number in range(slices)]

    calls = re.findall(r'%splash\S* = [^\n]*"tpu_custom_call".*?op_name="(.*?)"', program, re.DOTALL)
    assert any("/self/" in line for line in calls) == (kernels[0] == "splash")
    assert any("/cross/" in line for line in calls) == (len(job.model.arch.stacks) == 2)
    assert ("T5's buckets" in capsys.readouterr().err) == (kernels[0] == "xla")

    shapes = [[*map(int, shape.split(","))] for shape in set(re.findall(r"\w\[([\d,]+)\]", program))]
    vocabulary = job.model.arch.vocab_size
    predictions = (
        job.settings.batch_size // (8 * slices) * job.data.target_len * job.task.predicted(job.settings.seq_len)
    )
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
    said = cli(
        "launch", *options, "--zone=us-east5-a", "--project=p", "--workdir=gs://bucket/a", "--dry-run", status=2
    ).err
    assert re.search(r"Does not fit on v5e-1: [\d,.]+ GB of 16.91 GB", said) and "plan --fit" in said
    report = cli.json("plan", *options, "--fit", "--price=2", "--utilisation=0.5")
    assert report["fits"] and report["parameter_bytes"] < report["peak_bytes"] < report["memory_bytes"]
    assert report["accumulate"] == report["overrides"]["accumulate"] > 1
    flops = cli.json("info", *options[:-1])["flops_per_token"] * 2000 * 262144 * 128
    seconds = max(flops / (0.5 * 197e12), 2000 * report["step_seconds"])
    assert report["hours"] == pytest.approx(seconds / 3600) and report["cost"] == 2 * report["hours"]
    assert not report["estimated"]
