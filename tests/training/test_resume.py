"""Stopping, damaging and resuming runs."""

import json
import os
import random
import shutil
import signal
import time

import pytest
from helpers import flags, make_job, results, snapshot, start, wait_for, write_stories

from bertgpt import load
from bertgpt.checkpoints import runs
from bertgpt.training import metrics


@pytest.fixture(scope="module")
def command(text):
    """Checkpoints fall between logged steps, and dropout is on."""

    def make(workdir, **overrides):
        return ["train", *flags("bert", text, **{"model__dropout": 0.1, **overrides}), "--workdir", str(workdir)]

    return make


@pytest.fixture(scope="module")
def finished(command, tmp_path_factory):
    from bertgpt.cli import main

    run = tmp_path_factory.mktemp("resume") / "run"
    assert main(command(run, checkpoint__keep=3)) == 0
    assert runs.saved_steps(run / "checkpoints") == [5, 10, 12]
    return run


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def largest_file(folder):
    return max((path for path in folder.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)


@pytest.mark.slow
def test_signals_at_any_moment_change_no_result(cli, command, tmp_path):
    options = {"steps": 400, "log__every": 7, "eval__every": 30, "checkpoint__every": 10}
    cli(*command(tmp_path / "unbroken", **options))
    run, draw = tmp_path / "broken", random.Random(0)

    def passed(step):
        return lambda: any(line["step"] > step for line in metrics.read(run))

    def saving():
        return any(run.glob("checkpoints/*tmp*"))

    moments = [
        (signal.SIGKILL, (run / "run.json").exists),
        (signal.SIGKILL, lambda: passed(30)() and saving()),
        (signal.SIGTERM, passed(90)),
        (signal.SIGKILL, passed(150)),
        (signal.SIGINT, passed(210)),
    ]
    for kind, moment in moments:
        with start(*command(run, **options)) as process:
            try:
                wait_for(moment, process)
                time.sleep(draw.uniform(0, 0.02))
                process.send_signal(kind)
                _, said = process.communicate(timeout=120)
            finally:
                process.kill()
        assert process.returncode == (-9 if kind == signal.SIGKILL else 75), said
        if kind != signal.SIGKILL:
            saved = runs.saved_steps(run / "checkpoints")[-1]
            assert f"Saved step {saved}." in said and saved >= results(run)[-1]["step"]
    cli(*command(run, **options))
    assert results(run) == results(tmp_path / "unbroken")
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["390", "400"]


@pytest.mark.slow
def test_a_live_workdir_is_refused(cli, command, tmp_path):
    arguments = command(tmp_path / "run", steps=10**6)
    with start(*arguments) as process:
        try:
            wait_for((tmp_path / "run/run.json").exists, process)
            assert "another process" in cli.refusal(*arguments)
            assert process.poll() is None
        finally:
            process.kill()


@pytest.mark.parametrize("damage", ["truncate", "flip", "progress", "format", "delete"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(cli, command, finished, copy, damage):
    victim = largest_file(copy / "checkpoints/12/params")
    content = bytearray(victim.read_bytes())
    content[len(content) // 2] ^= 1
    if damage == "delete":
        shutil.rmtree(copy / "checkpoints/12/optimizer")
    elif damage in ("progress", "format"):
        victim, key = copy / "checkpoints/12/progress/metadata", '"tokens": ' if damage == "progress" else '"format": '
        victim.write_text(victim.read_text().replace(key, key + "1"))
    else:
        victim.write_bytes(content if damage == "flip" else content[:100])
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 14, "train/lo')
    said = cli(*command(copy)).err
    assert "12 is damaged" in said and "Resuming from step 10" in said
    assert results(copy) == results(finished)  # With the evaluation at the lost step.
    assert load(copy).step == 12


def test_with_no_readable_checkpoint_the_run_stops(cli, command, copy):
    for step in (5, 10, 12):
        largest_file(copy / f"checkpoints/{step}/params").write_bytes(b"")
    before = snapshot(copy)
    assert "no checkpoint could be read" in cli.refusal(*command(copy))
    assert snapshot(copy) == before


def test_a_different_run_is_refused_and_left_alone(cli, command, copy, tmp_path):
    before = snapshot(copy)
    message = cli.refusal(*command(copy, optim__lr=0.5, seed=2, accumulate=2))
    assert "optim.lr (was" in message and "seed (was 0, now 2)" in message and "accumulate" not in message
    other = write_stories(tmp_path / "other.txt", seed=1)
    assert "data.train" in cli.refusal(*command(copy, data__train=other))
    assert "precision" in cli.refusal(*command(copy, precision="bfloat16"))
    assert "shrink" in cli.refusal(*command(copy, steps=11))
    assert "rate of steps already taken" in cli.refusal(*command(copy, steps=20))
    assert "task.name" in cli.refusal(*command(copy), "--config=gpt")
    assert cli.json(*command(copy))["step"] == 12
    assert snapshot(copy) == before


@pytest.mark.slow
def test_keys_that_change_no_result_may_differ_and_the_text_may_move(cli, command, finished, copy, text, tmp_path):
    shutil.rmtree(copy / "checkpoints/12")
    moved = tmp_path / text.name
    moved.write_bytes(text.read_bytes().replace(b"\n", b"\r\n"))
    cli(*command(copy, data__train=moved, accumulate=2, remat="full", checkpoint__keep=1, precision="auto"))
    assert results(copy)[-1] == pytest.approx(results(finished)[-1], rel=1e-4)
    assert runs.saved_steps(copy / "checkpoints") == [12]


@pytest.mark.slow
def test_a_run_grows_if_its_past_stays_the_same(cli, command, tmp_path):
    for workdir, steps in (("grown", 6), ("grown", 12), ("whole", 12)):
        cli(*command(tmp_path / workdir, steps=steps, optim__schedule="constant"))
    assert results(tmp_path / "grown") == results(tmp_path / "whole")


@pytest.mark.slow
def test_the_same_line_resumes_with_the_defaults_that_the_run_recorded(cli, command, finished, copy):
    record = json.loads((copy / "run.json").read_text())
    record["recipe"]["values"]["checkpoint"]["minutes"] = 3  # As if an earlier release had had these.
    record["recipe"]["values"]["optim"]["clip"] = record["config"]["optim"]["clip"] = 1e9
    (copy / "run.json").write_text(json.dumps(record))
    shutil.rmtree(copy / "checkpoints/12")
    cli(*command(copy))
    resumed = json.loads((copy / "run.json").read_text())["config"]
    assert (resumed["optim"]["clip"], resumed["checkpoint"]["minutes"]) == (1e9, 3)


def test_a_branch_goes_on_as_its_parent_did_until_a_setting_differs(cli, command, finished, copy, text, tmp_path):
    same = "train", "--config", copy, f"--config.branch={copy}@5", "--workdir", tmp_path / "same"
    cli(*same)
    assert results(tmp_path / "same") == results(finished)[2:]

    cooled = command(tmp_path / "cool", branch=f"{copy}@5", steps=8, checkpoint__keep=5)
    cli(*cooled)
    first = results(tmp_path / "cool")
    assert [line["step"] for line in first] == [6, 8] and first[1]["lr"] < results(finished)[3]["lr"]
    assert first[1]["tokens"] == results(finished)[3]["tokens"]

    assert "model.width" in cli.refusal(*command(tmp_path / "wide", branch=copy, model__width=64))
    assert "[5, 10, 12]" in cli.refusal(*command(tmp_path / "gone", branch=f"{copy}@7"))
    assert "past the branch point" in cli.refusal(*command(tmp_path / "late", branch=copy))
    assert "tokenizer.vocab_size" in cli.refusal(*command(tmp_path / "big", branch=copy, tokenizer__vocab_size=450))
    # Twice the batch reads the remaining tokens in half the steps.
    per_step = results(finished)[-1]["tokens"] / 12
    job = make_job("bert", text, branch=f"{copy}@10", batch_size=16, tokens=round(29.9 * per_step))
    assert job.steps == 20
    shutil.rmtree(copy)
    cli(*same)
    shutil.rmtree(tmp_path / "cool/checkpoints/8")
    cli(*cooled)
    assert results(tmp_path / "cool") == first


def test_a_loss_that_is_not_finite_stops_the_run_and_keeps_the_last_good_checkpoint(
    cli, command, tmp_path, monkeypatch
):
    monkeypatch.setattr("bertgpt.training.loop.learning_rate", lambda _, __, step: 1e-3 if step < 7 else float("inf"))
    # Saved at every step, the fault is in the parameters first; otherwise it is in the loss.
    for every, kept, cause in ((1, 7, "parameters"), (5, 5, "loss or its gradient is not finite at step 9")):
        said = cli(*command(tmp_path / str(every), checkpoint__every=every, checkpoint__keep=1), status=1).err
        assert cause in said and f"last good checkpoint is step {kept}" in said
        assert load(tmp_path / str(every)).step == kept


def test_checkpoints_by_the_clock_and_for_good(cli, command, tmp_path):
    cli(*command(tmp_path / "kept", checkpoint__keep=1, checkpoint__keep_every=4))
    assert runs.saved_steps(tmp_path / "kept/checkpoints") == [4, 8, 12]
    shutil.rmtree(tmp_path / "kept/checkpoints/12")
    cli(*command(tmp_path / "kept", checkpoint__keep=1))
    assert runs.saved_steps(tmp_path / "kept/checkpoints") == [4, 8, 12]
    cli(*command(tmp_path / "clock", steps=3, checkpoint__minutes=1e-9, checkpoint__keep=9))
    assert runs.saved_steps(tmp_path / "clock/checkpoints") == [1, 2, 3]


def test_an_evaluation_due_at_the_step_of_a_crash_is_not_lost(cli, command, finished, tmp_path, monkeypatch):
    arguments = command(tmp_path / "run", checkpoint__every=3)
    with monkeypatch.context() as crash, pytest.raises(ZeroDivisionError):
        crash.setattr("bertgpt.training.validation.on_text", lambda *_: 1 / 0)
        cli(*arguments)
    cli(*arguments)
    assert results(tmp_path / "run") == results(finished)


def interrupted(cli, text, run, **overrides):
    """Trains, and removes the last checkpoint."""
    cli("train", *flags("gpt", text, model__dropout=0.1, **overrides), "--workdir", run)
    whole = results(run)
    shutil.rmtree(run / "checkpoints/12")
    return whole


@pytest.mark.slow
def test_a_resume_keeps_the_runs_dropout_bits_with_any_number_of_workers(cli, text, tmp_path):
    whole = interrupted(cli, text, tmp_path, dropout_bits="hash")
    command = "train", *flags("gpt", text, model__dropout=0.1), "--workdir", tmp_path
    assert "trained with hash" in cli.refusal(*command, "--config.dropout_bits=threefry")
    assert "CPU core" not in cli(*command, "--config.data.workers=4").err
    assert results(tmp_path) == whole


def test_a_resume_on_another_number_of_cores_says_that_it_will_round_differently(cli, text, tmp_path, monkeypatch):
    interrupted(cli, text, tmp_path, dropout_bits="hash")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(1000), raising=False)
    said = cli("train", *flags("gpt", text, model__dropout=0.1), "--workdir", tmp_path).err
    assert "is now on 1000" in said and "bit for bit" in said
