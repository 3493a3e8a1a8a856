import json
import shlex

import jax
import pytest
from helpers import make_job, on_eight_devices, start

from bertgpt.check import attention, speed, training
from bertgpt.model import kernels, loss
from bertgpt.training import setup

TINY = "--config=gpt", "--config.model.width=32", "--config.batch_size=4", "--config.seq_len=16"


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(attention, "CASES", {"causal, T5's bias": attention.CASES["causal, T5's bias"]})
    monkeypatch.setattr(speed, "ROUND_SECONDS", 0.01)


@pytest.mark.slow
def test_every_check_passes_on_four_devices_and_leaves_nothing_behind(tmp_path):
    with start("check", *TINY, "--config.optim.name=muon", "--workdir", tmp_path, "--json", devices=4) as process:
        printed, said = process.communicate()
    assert process.returncode == 0, said
    report = json.loads(printed)
    assert report["ok"] and report["devices"] == 4 and len(report["results"]) == len(attention.CASES) + 4
    assert all(result["error"] < 1e-4 for result in report["results"] if "bfloat16" not in result["name"])
    assert report["tokens_per_second"] > 0 and 0 < report["mfu"] < 1
    assert "overrides" not in report and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_timing_queues_no_steps_on_simulated_devices():
    assert on_eight_devices("check/on_queued_steps.py") == {"most_unfinished": 0}


def test_a_kernel_with_a_wrong_gradient_or_an_exception_fails_the_command(cli, quick, monkeypatch):
    monkeypatch.setattr(training, "run", lambda *_: [])
    xla = kernels.xla
    monkeypatch.setattr(kernels, "xla", lambda q, k, *rest: xla(q, 2 * k - jax.lax.stop_gradient(k), *rest))
    report = json.loads(cli("check", *TINY, "--json", status=1).out)
    assert not report["ok"] and report["tokens_per_second"] is None
    assert report["results"][0]["error"] == pytest.approx(1, abs=0.05)

    monkeypatch.setattr(kernels, "xla", lambda *_: 1 / 0)
    assert "FAILED xla attention" in (printed := cli("check", *TINY, status=1).out) and "ZeroDivisionError" in printed


def test_a_launched_run_with_a_wrong_kernel_trains_nothing_and_is_not_restarted(cli, quick, tmp_path, monkeypatch):
    xla = kernels.xla
    monkeypatch.setattr(kernels, "xla", lambda q, *rest: xla(2 * q, *rest))
    command = "train", *TINY, "--check", "--workdir", tmp_path / "run"
    assert "nothing was trained" in cli(*command, status=1).err and not (tmp_path / "run").exists()
    monkeypatch.setenv("BERTGPT_LAUNCHED_FROM", str(tmp_path))
    cli(*command, status=78)


@pytest.mark.slow
def test_a_step_with_wrong_gradients_fails_although_its_losses_are_right(text, monkeypatch):
    train, right = training.train, loss._chunk_gradients

    def with_fault(job, overrides, devices):
        def wrong(*arguments):
            total, d_lm_head, d_x = right(*arguments)
            return total, d_lm_head, 1.2 * d_x

        monkeypatch.setattr(loss, "_chunk_gradients", wrong if "accumulate" in overrides else right)
        return train(job, overrides, devices)

    monkeypatch.setattr(training, "train", with_fault)
    monkeypatch.setattr(setup, "_shared", lambda trainer: trainer)  # So that no other test meets the fault.
    step, saving = training.run(make_job("modern_gpt", text), None)
    assert not step.ok and 0.05 < step.error < 0.3
    assert saving.ok and saving.error == 0


def test_tune_prints_the_fastest_settings_that_fit_as_flags(cli, monkeypatch):
    def measure(job):
        compute = setup.make_trainer(job).model.compute
        pace = {"none": None, "minimal": 90, "save_attention": 100, "save_qkv": 101, "full": 80}[compute.remat]
        return pace and speed.Speed(pace + 10 * (compute.loss_chunk == 1024), 0.5)

    monkeypatch.setattr(attention, "run", lambda *_: [])
    monkeypatch.setattr(training, "run", lambda *_: [])
    monkeypatch.setattr(speed, "measure", measure)
    report = cli.json("check", *TINY, "--tune")
    assert report["overrides"] == {"remat": "save_attention", "loss_chunk": 1024} and report["tokens_per_second"] == 110
    flags = shlex.split(cli("check", *TINY, "--tune").out.splitlines()[-1])
    assert cli.json("check", *TINY, *flags)["tokens_per_second"] == 110
    assert "gpt fits in memory" in cli("check", *TINY, status=1).err


def test_a_config_that_cannot_run_is_refused_before_any_check(cli, trained):
    assert "does not fit the 1 device" in cli.refusal("check", *TINY, "--config.mesh.tensor=2")
    assert "neither init nor branch" in cli.refusal("check", *TINY, f"--config.init={trained('gpt')}")
