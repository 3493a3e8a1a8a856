"""Two processes on loopback, which form a real `jax.distributed` job."""

import signal

import numpy as np
import pytest
from helpers import flags, labelled, losses, on_hosts, results, wait_for, write_jsonl

from bertgpt.checkpoints import runs
from bertgpt.utils import locks, storage


def ended(hosts, seconds=300):
    """Their statuses, and what each said."""
    said = ["".join(host.communicate(timeout=seconds)) for host in hosts]
    return [host.returncode for host in hosts], said


@pytest.mark.slow
def test_two_hosts_in_a_bucket_survive_signals_and_give_the_one_host_losses(cli, bucket, text, tmp_path, monkeypatch):
    monkeypatch.setenv("BERTGPT_HEARTBEAT_SECONDS", "10")
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)  # For the last process, which is this one.
    # The clock makes a save at every eighth step, which also keeps the hosts slow enough to be interrupted.
    options = flags("gpt", text, steps=56, model__dropout=0.1, optim__warmup=28, eval__every=14, checkpoint__every=1000)
    command, run = ["train", *options, "--config.checkpoint.minutes=1e-9", "--workdir", bucket], runs.Run(bucket)
    cli("train", *options, "--workdir", tmp_path / "one")

    with on_hosts(command, command) as hosts:
        wait_for(lambda: runs.saved_steps(run.checkpoints), hosts[0], every=0.2)
        hosts[1].send_signal(signal.SIGTERM)
        statuses, said = ended(hosts)
    saved = runs.saved_steps(run.checkpoints)[-1]
    assert statuses == [75, 75] and f"Saved step {saved}." in said[0], said
    assert said[0].count("Trained a") == 1 and "Trained a" not in said[1] and "loss" not in said[1]
    assert run.record()["devices"]["count"] == 2

    with on_hosts(command, command) as hosts:
        wait_for(lambda: runs.saved_steps(run.checkpoints)[-1] > saved, hosts[0], every=0.2)
        hosts[0].kill()
        assert 0 not in ended(hosts, seconds=90)[0]

    assert "Resuming from step" in cli("train", *options, "--workdir", bucket).err
    np.testing.assert_allclose(losses(bucket), losses(tmp_path / "one"), atol=1e-4, rtol=0)
    for found, expected in zip(results(bucket), results(tmp_path / "one"), strict=True):
        assert found["tokens"] == expected["tokens"]
        assert found.get("valid/bits_per_byte") == pytest.approx(expected.get("valid/bits_per_byte"), abs=1e-4)


@pytest.mark.slow
def test_hosts_that_hold_the_same_rows_count_them_once(cli, text, tmp_path):
    """Here Splash also runs under `shard_map`, with its heads split over the hosts."""
    options = flags("gpt", text, steps=2, seq_len=128, batch_size=2, eval__tokens=200, unroll=False)
    cli("train", *options, "--workdir", tmp_path / "one")
    command = (
        "train",
        *options,
        "--config.mesh.tensor=2",
        "--config.attention_kernel=splash",
        "--workdir",
        tmp_path / "two",
    )
    with on_hosts(command, command) as hosts:
        statuses, said = ended(hosts)
    assert statuses == [0, 0], said
    assert results(tmp_path / "two") == [pytest.approx(line, rel=1e-4) for line in results(tmp_path / "one")]


@pytest.mark.parametrize("faulty", [0, 1])
@pytest.mark.slow
def test_a_user_error_on_one_host_ends_all_with_status_2(text, tmp_path, faulty):
    commands = [["train", *flags("gpt", text), "--workdir", tmp_path / "run"] for _ in range(2)]
    commands[faulty].append(f"--config.data.train={tmp_path / 'missing'}")
    with on_hosts(*commands) as hosts:
        statuses, said = ended(hosts, seconds=120)
    assert statuses == [2, 2], said
    assert all(
        "missing: no such file" in text and f"on host {faulty}" in text and "Traceback" not in text for text in said
    )
    assert not storage.exists(tmp_path / "run/run.json")


def test_the_three_flags_go_together(cli, text, tmp_path):
    command = "train", *flags("gpt", text), "--workdir", tmp_path, "--processes=2"
    assert "together" in cli.refusal(*command)
    assert "HOST:PORT" in cli.refusal(*command, "--process-id=0", "--coordinator=127.0.0.1")
    assert "below --processes" in cli.refusal(*command, "--process-id=2", "--coordinator=127.0.0.1:9")


@pytest.mark.slow
def test_two_hosts_run_a_sweep_that_fine_tunes_with_lora_as_one_device_does(cli, trained, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ({"query": x["animal"], "document": x["name"]} for x in labelled(30)))
    keys = {"adapter.rank": 2, "steps": 6, "batch_size": 8, "log.every": 1, "eval.every": 3, "optim.lr": 1e-3}
    keys["precision"] = "float32"
    (tmp_path / "a.py").write_text(
        f"from bertgpt import *\nIT = Experiment(model={str(trained('modern_bert'))!r}, variants={{'a': {keys}}}, "
        f"then=Finetune('contrastive', {str(data)!r}, {str(data)!r}), metric='mrr', seeds=1)"
    )
    command = "sweep", f"{tmp_path}/a.py:IT", "--workdir"
    cli(*command, tmp_path / "one")
    with on_hosts(*[[*command, tmp_path / "two", "--then.mesh.tensor=2"]] * 2, devices=2) as hosts:
        statuses, said = ended(hosts, 900)
    assert statuses == [0, 0] and "contrastive/mrr" in said[0] and "mrr" not in said[1], said
    one, two = (tmp_path / name / "a/seed-0/then/contrastive" for name in ("one", "two"))
    np.testing.assert_allclose(losses(two), losses(one), atol=1e-3)
    assert results(two)[-1]["tokens"] == results(one)[-1]["tokens"] and len(results(two)) == 6
