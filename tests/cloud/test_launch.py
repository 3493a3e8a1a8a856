"""Whole launches, against a stand-in gcloud and the storage emulator."""

import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import SMALL, flags, losses

from bertgpt.checkpoints import runs
from bertgpt.cloud import host, launch
from bertgpt.utils import locks, storage

WHERE = "--on=v5e-8", "--zone=us-west4-a", "--project=my-project", "--no-plan"


class Cloud:
    def __init__(self, root):
        self.root = root

    def calls(self):
        return (self.root / "calls").read_text().splitlines()

    def do(self, action):
        subprocess.run(["gcloud", "compute", "tpus", "queued-resources", action], capture_output=True)

    def host_log(self):
        return "".join(log.read_text() for log in self.root.glob("disk-*/.bertgpt/*/log"))

    def has_tpu(self):
        return (self.root / "tpu.json").exists()


@pytest.fixture
def cloud(tmp_path, monkeypatch, emulator):
    root, script = tmp_path / "cloud", Path(__file__).with_name("stand_in.py")
    (root / "bin").mkdir(parents=True)
    tools = {tool: f'exec "{sys.executable}" -S "{script}" {tool} "$@"' for tool in ("gcloud", "curl", "python3")}
    for tool, body in (tools | {"hostname": 'echo "$STAND_IN_HOST"'}).items():
        (root / "bin" / tool).write_text(f"#!/bin/bash\n{body}\n")
        (root / "bin" / tool).chmod(0o755)
    monkeypatch.setenv("PATH", f"{root / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("STAND_IN", str(root))
    assert shutil.which("curl") == str(root / "bin/curl")  # The real one would call Google.
    assert os.environ["GCE_METADATA_HOST"].startswith("127.0.0.1:")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # Hosts keep theirs in the bucket.
    monkeypatch.setattr(host, "PAUSE_SECONDS", 0.25)
    yield Cloud(root)
    Cloud(root).do("delete")


@pytest.fixture
def remote_text(bucket, text):
    storage.copy(text, bucket / text.name)
    return bucket / text.name


def until(condition, seconds=400):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def leave(*_):
    raise KeyboardInterrupt


@pytest.mark.slow
def test_create_train_preempt_recreate_resume_finish_release(cli, cloud, bucket, remote_text, tmp_path, monkeypatch):
    (tmp_path / "shapes.py").write_text("WIDTH = int(open('width.txt').read())")
    (tmp_path / "width.txt").write_text("32")
    (tmp_path / "my config.py").write_text(
        "import bertgpt, shapes\ndef get_config():\n    c = bertgpt.get_config('gpt')\n"
        "    c.model.width = shapes.WIDTH\n    return c"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STAND_IN_HOSTS", "2")
    options = flags("my config.py", remote_text, steps=40, optim__warmup=20, checkpoint__every=10, eval__every=20)
    options.remove(f"--config.model.width={SMALL['model.width']}")
    run = runs.Run(bucket / "it's a $(run)")
    command = "launch", *options, *WHERE, "--spot", "--workdir", run.path

    with monkeypatch.context() as closing:  # The laptop is closed, and opened again.
        closing.setattr(launch, "watch", leave)
        cli(*command, status=75)
    assert cli.json("launch", "status", run.path)["job"] == "under way"
    assert "another launch is under way" in cli.refusal(*command, "--config.log.every=3")

    def preempt():
        until(lambda: runs.saved_steps(run.checkpoints))
        cloud.do("preempt")
        (run.path / locks.LEASE).unlink()  # Saves the wait for it to run out.

    with ThreadPoolExecutor() as pool:
        preempted = pool.submit(preempt)
        output = cli(*command, "--json")
        preempted.result()
    assert "already launched" in output.err and json.loads(output.out)["job"] == "finished"
    assert cloud.calls()[:4] == ["create by laptop", "preempt by laptop", "delete by laptop", "create by laptop"]
    assert cloud.calls()[4].startswith("delete") and not cloud.has_tpu()
    logs = cli("launch", "logs", run.path).out
    assert "Resuming from step" in logs and "==> host-1" in logs
    assert run.record()["devices"]["count"] == 2 and (run.path / "code/my config.py").exists()
    assert storage.names(run.cache / "xla")

    calls = cloud.calls()
    assert "already finished" in cli(*command).out and "shrink" in cli.refusal(*command, "--config.steps=30")
    assert cloud.calls() == calls

    cli("train", *options, "--workdir", tmp_path / "here")
    np.testing.assert_allclose(losses(run.path), losses(tmp_path / "here"), atol=1e-4, rtol=0)


@pytest.fixture
def launch_unwatched(cli, cloud, bucket, monkeypatch):
    """Launches a job whose installation fails, and leaves its TPU to the host."""

    def run():
        monkeypatch.setenv("STAND_IN_INSTALL", "fails")
        monkeypatch.setattr(launch, "watch", leave)
        cli("launch", "--config=gpt", *WHERE, "--workdir", bucket, status=75)

    return run


@pytest.mark.slow
def test_a_failed_install_releases_the_tpu_with_no_one_watching(cli, cloud, bucket, launch_unwatched):
    launch_unwatched()
    until(lambda: not cloud.has_tpu(), seconds=90)
    assert cloud.calls() == ["create by laptop", "delete by host"]
    assert cli.json("launch", "status", bucket)["job"] == "failed"
    assert "No solution found" in cli("launch", "logs", bucket).out


def test_a_host_releases_its_tpu_without_gcloud(cloud, launch_unwatched, monkeypatch):
    monkeypatch.setenv("STAND_IN_GCLOUD", "broken")
    launch_unwatched()
    until(lambda: not cloud.has_tpu(), seconds=90)
    assert cloud.calls() == ["create by laptop", "delete by host"]


@pytest.mark.slow
def test_a_host_asks_until_its_tpu_is_gone_and_never_shows_its_token(cli, cloud, bucket, launch_unwatched, monkeypatch):
    setbacks = ["forbidden", "busy", "unreachable", "no-project", "no-page", "fails-later"]
    monkeypatch.setenv("STAND_IN_DELETES", " ".join(setbacks))
    launch_unwatched()
    until(lambda: not cloud.has_tpu(), seconds=120)
    assert cloud.calls().count("delete by host") == len(setbacks) + 1
    logs = cli("launch", "logs", bucket).out
    assert logs.count("roles/tpu.admin") == 1
    assert "PROVISIONING" in logs and "timed out" in logs
    assert "ya29" not in cloud.host_log()
    assert "ya29" not in (cloud.root / "command-lines").read_text()


@pytest.mark.slow
def test_a_host_stops_asking_once_its_tpu_is_not_found(cloud, launch_unwatched, monkeypatch):
    monkeypatch.setenv("STAND_IN_DELETES", "gone")
    launch_unwatched()
    until(lambda: "The TPU is released." in cloud.host_log(), seconds=90)
    time.sleep(3 * host.PAUSE_SECONDS)
    assert cloud.calls() == ["create by laptop", "delete by host"]


@pytest.mark.parametrize("status, tries", [(3, 3), (2, 1)])
@pytest.mark.slow
def test_a_crash_that_repeats_is_given_up_and_a_user_error_at_once(cli, cloud, bucket, tmp_path, status, tries):
    (tmp_path / "crash.py").write_text(
        "import os, bertgpt\ndef get_config():\n    if 'STAND_IN_HOST' in os.environ:\n"
        f"        print('error: it broke', flush=True)\n        os._exit({status})\n"
        "    return bertgpt.get_config('gpt')"
    )
    command = "launch", "--config", tmp_path / "crash.py", *WHERE, "--max-restarts=2", "--workdir", bucket
    assert "it broke. The TPU is released" in cli(*command, status=2 if status == 2 else 1).err
    assert cli("launch", "logs", bucket).out.count("it broke") == tries and not cloud.has_tpu()


def test_preemptions_without_progress_are_given_up(cli, cloud, bucket, monkeypatch):
    preempt = "sleep 0.3; env -u STAND_IN_HOST gcloud compute tpus queued-resources preempt"
    monkeypatch.setattr("bertgpt.cloud.host.script", lambda *_: preempt)
    said = cli("launch", "--config=gpt", *WHERE, "--max-restarts=1", "--workdir", bucket, status=1).err
    assert "lost 2 times in a row" in said and cloud.calls().count("create by laptop") == 2 and not cloud.has_tpu()


def test_hosts_that_never_write_are_released(cli, cloud, bucket, monkeypatch):
    monkeypatch.setattr("bertgpt.cloud.host.script", lambda *_: "")
    monkeypatch.setattr(launch, "SILENT_LOOKS", 2)
    assert "no log" in cli("launch", "--config=gpt", *WHERE, "--workdir", bucket, status=1).err
    assert not cloud.has_tpu()


def test_an_earlier_launchs_watcher_leaves_a_later_ones_tpu_alone(cli, cloud, bucket, monkeypatch):
    monkeypatch.setattr("bertgpt.cloud.host.script", lambda *_: "")
    monkeypatch.setattr(launch, "STOP_SECONDS", 0)
    watch, command = launch.watch, ("launch", "--config=gpt", *WHERE, "--workdir", bucket)
    monkeypatch.setattr(launch, "watch", leave)
    cli(*command, status=75)
    earlier = launch.find(bucket)
    cli("launch", "stop", bucket)
    cli(*command, status=75)
    with pytest.raises(SystemExit):
        watch(earlier)
    assert cloud.has_tpu()


def test_a_hung_run_is_killed(bucket, monkeypatch):
    monkeypatch.setattr(host, "HUNG_SECONDS", 1)
    monkeypatch.setattr(host, "SAVE_SECONDS", 0.1)
    deaf = subprocess.Popen(["bash", "-c", "trap '' TERM; exec sleep 600"])
    assert host._attend(deaf, runs.Run(bucket), [], lambda: False, 0.1) == -9


@pytest.mark.slow
def test_stop_saves_and_never_deletes_the_users_own_tpu(cli, cloud, bucket, remote_text):
    run = runs.Run(bucket / "run")
    options = flags("gpt", remote_text, steps=10**6, checkpoint__every=10**6, log__every=100, eval__every=10**6)
    cli("launch", *options, *WHERE, "--tpu=mine", "--workdir", run.path)
    try:
        until(lambda: (run.path / "metrics.jsonl").exists())
    finally:
        stopped = cli.json("launch", "stop", run.path)
    assert stopped["job"] == "stopped" and stopped["checkpoint"] > 0
    assert cloud.calls() == ["ssh by laptop"]


def test_local_text_is_refused_with_the_commands_that_mend_it(cli, cloud, bucket, text, monkeypatch):
    command = "launch", *flags("gpt", text), *WHERE, "--workdir", bucket
    _, mending, advice = cli.refusal(*command).split("`")
    assert not (cloud.root / "calls").exists()
    for line in mending.split(" && "):
        cli(*shlex.split(line)[1:])
    mended = shlex.split(advice.partition("launch with ")[2])
    assert cli.json("batch", *flags("gpt", text), *mended) == cli.json("batch", *flags("gpt", text))
    assert cli.json(*command, *mended, "--dry-run")["commands"]
    assert "no such file" in cli.refusal(*command, f"--config.data.train={bucket}/missing")
