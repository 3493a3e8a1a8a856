"""Whole launches on each route: the stand-in runs the real host script, and the real job, through each fault."""

import contextlib
import itertools
import json
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import stand_in
from cloud.test_watching import until
from helpers import SMALL, exhaustive, flags, losses
from stand_in import machines

from bertgpt.checkpoints import runs
from bertgpt.cli import main
from bertgpt.cloud import host, launch, startup, watcher
from bertgpt.training import metrics
from bertgpt.utils import locks, storage

pytestmark = pytest.mark.slow

WHERE = "--on=v6e-4", "--zone=us-east5-a", "--project=my-project", "--no-plan"
ROUTES = ("queued", "compute", "gke")
FAULTS = Path(stand_in.__file__).with_name("faults.py")
FIRST_STEP = 10
STEPS = 160
_usual_routes = itertools.cycle(ROUTES)


def on_each_route(test):
    """Each test takes the next route in turn, and `make test-all` runs it on the others too."""
    usual = next(_usual_routes)
    return pytest.mark.parametrize("via", [via if via == usual else exhaustive(via) for via in ROUTES])(test)


@contextlib.contextmanager
def meanwhile(action):
    with ThreadPoolExecutor() as pool:
        done = pool.submit(action)
        yield
        done.result()


@pytest.fixture(scope="module")
def unbroken(emulator, text):
    """The flags of a run, and that run, trained in the bucket without a launch."""
    folder = storage.to_path(f"gs://bucket/{uuid.uuid4().hex[:8]}")
    storage.copy(text, folder / text.name)
    every = {"checkpoint__every": 1000, "checkpoint__keep_steps": f"{FIRST_STEP},20", "eval__every": 1000}
    options = flags("gpt", folder / text.name, steps=STEPS, log__callbacks=f"{FAULTS}:crawl", **every)
    assert main(["train", *options, f"--workdir={folder / 'run'}"]) == 0
    return options, folder / "run"


class Launches:
    """Launches that resume the unbroken run from its first checkpoint."""

    def __init__(self, cli, cloud, via, unbroken, workdir):
        self.cli = cli
        self.cloud = cloud
        self.via = via
        self.options, self.unbroken = unbroken
        self.run = runs.Run(workdir)
        for file in storage.objects(self.unbroken):
            name = str(file.path.relative_to(self.unbroken))
            if name.startswith(f"checkpoints/{FIRST_STEP}/") or not name.startswith("checkpoints/"):
                storage.write_whole(workdir / name, storage.read(file.path))
        lines = [line for line in metrics.read(workdir) if line["step"] <= FIRST_STEP]
        storage.write_whole(workdir / "metrics.jsonl", "".join(f"{json.dumps(line)}\n" for line in lines).encode())

    def command(self, *options):
        route = "--tpu=mine" if self.via == "existing" else f"--via={self.via}"
        return "launch", *self.options, *WHERE, route, "--no-check", f"--workdir={self.run.path}", *options

    def unwatched(self, *options):
        """The laptop is closed straight after the launch."""
        with mock.patch.object(watcher, "watch", side_effect=KeyboardInterrupt):
            return self.cli(*self.command(*options), status=75 if self.via in ("queued", "compute") else 0)

    def wait_for_crawl(self):
        until(lambda: "Crawling" in self.cloud.host_log() and 20 in runs.saved_steps(self.run.checkpoints))

    def preempt(self):
        self.wait_for_crawl()
        self.cloud.preempt()
        self.cloud.set_fault("")
        self.free_lease()

    def free_lease(self):
        """Saves the wait for it to run out."""
        (self.run.path / locks.LEASE).unlink(missing_ok=True)

    def ends(self, job, kept=FIRST_STEP):
        """With no help from the laptop, the billing stops, and the run is whole up to step `kept` or a later one."""
        until(lambda: self.cloud.boots and not self.cloud.billed and self.status()["job"] != "under way")
        boots = self.cloud.boots
        time.sleep(2 * host.PAUSE_SECONDS)
        assert not self.cloud.billed and self.cloud.boots == boots
        status = self.status()
        assert status["job"] == job, self.cloud.host_log()
        assert status["checkpoint"] >= kept and status["metrics"]["step"] >= status["checkpoint"]
        found = losses(self.run.path)
        np.testing.assert_allclose(found, losses(self.unbroken)[: len(found)], atol=1e-4, rtol=0)

    def status(self):
        return self.cli.json("launch", "status", self.run.path)

    def logs(self):
        return self.cli("launch", "logs", self.run.path).out


@pytest.fixture
def launches(cli, cloud, via, unbroken, bucket):
    return Launches(cli, cloud, via, unbroken, bucket / "it's a $(run)")


@on_each_route
def test_success_and_a_second_launch(launches, cloud, cli):
    cloud.secrets["my-secret"] = secret = uuid.uuid4().hex
    cloud.set_fault("crawls")
    options = "--env=GREETING=it's $HOME", "--secret=MY_TOKEN=my-secret"
    launches.unwatched(*options)
    launches.wait_for_crawl()
    assert launches.status()["job"] == "under way"
    assert "already launched" in launches.unwatched(*options).err
    assert "another launch is under way" in cli.refusal(*launches.command(*options, "--config.log.every=3"))
    cloud.set_fault("")
    launches.ends("finished", kept=STEPS)
    assert cloud.boots == 1
    assert (cloud.root / "disk-0" / machines.HUGE_PAGES).read_text() == "always\n"

    assert "Crawling, with it's $HOME and [secret]." in launches.logs()
    stored = [file.path.read_bytes() for file in storage.objects(launches.run.path)]
    assert secret.encode() not in b"".join(stored) and secret not in cloud.host_log() + str(cloud.command_lines)

    assert "already finished" in cli(*launches.command()).out
    assert not cloud.resources and cloud.boots == 1
    assert "shrink" in cli.refusal(*launches.command("--config.steps=30"))


@on_each_route
def test_wrong_input(launches, cloud):
    cloud.set_fault("wrong input")
    launches.unwatched()
    launches.ends("refused its input")
    assert cloud.host_log().count("it broke") == 1


@on_each_route
def test_a_failed_install(launches, cloud):
    cloud.set_fault("a failed install")
    launches.unwatched("--max-restarts=1")
    launches.ends("failed")
    assert "No solution found" in launches.logs()


@on_each_route
def test_a_crash_loop(launches, cloud):
    cloud.set_fault("a crash loop")
    launches.unwatched("--max-restarts=1")
    launches.ends("failed")
    assert cloud.host_log().count("it broke") == 2


@on_each_route
def test_a_divergence_is_not_replayed(launches, cloud, bucket, cli):
    launches.run = runs.Run(bucket / "fresh")
    launches.unwatched("--config.optim.lr=1e30")
    until(lambda: cloud.boots and not cloud.billed and launches.status()["job"] != "under way")
    assert launches.status()["job"] == "failed"
    assert cloud.host_log().count("not finite") == 1 and "Restart" not in cloud.host_log() and cloud.boots == 1


@on_each_route
def test_a_hang(launches, cloud, monkeypatch):
    monkeypatch.setattr(host, "HUNG_SECONDS", 2)
    monkeypatch.setattr(host, "SAVE_SECONDS", 1)
    cloud.set_fault("a hang")
    launches.unwatched("--max-restarts=1" if launches.via == "gke" else "--max-restarts=5")
    launches.ends("failed")
    assert cloud.host_log().count("has logged and saved nothing") == 2


@on_each_route
def test_preemption_with_a_watcher(launches, cloud, cli):
    cloud.set_fault("crawls")
    with meanwhile(launches.preempt):
        cli(*launches.command("--spot"))
    launches.ends("finished", kept=STEPS)
    assert cloud.boots == 2 and "Resuming from step 20" in launches.logs()
    assert launches.via == "gke" or not cloud.resources


@on_each_route
def test_preemption_without_a_watcher(launches, cloud, cli):
    cloud.set_fault("crawls")
    launches.unwatched("--spot")
    launches.preempt()
    if launches.via == "queued":  # Nothing replaces it, so it is shown.
        launches.ends("interrupted", kept=20)
        (left,) = cli.json("launch", "list")["results"]
        assert (left["state"], left["workdir"]) == ("SUSPENDED", str(launches.run.path))
        launches.unwatched("--spot")
    until(lambda: cloud.boots == 2)
    launches.ends("finished", kept=STEPS)
    assert "Resuming from step 20" in launches.logs()


@on_each_route
@pytest.mark.exhaustive  # The bucket's clients try again for minutes before they give up.
def test_a_bucket_outage(launches, cloud, emulator):
    cloud.set_fault("crawls")
    launches.unwatched()
    launches.wait_for_crawl()
    outage = emulator.with_name("outage")
    outage.write_text("502")
    try:
        cloud.set_fault("")  # So the run comes to its last checkpoint during the outage.
        until(lambda: "error: " in cloud.host_log())
    finally:
        outage.unlink()
    launches.free_lease()
    launches.ends("finished", kept=STEPS)
    assert "status 2" not in cloud.host_log()


@on_each_route
def test_a_missing_permission(launches, cloud, cli):
    cloud.denied = {"storage.objects.create"}
    if launches.via != "gke":
        assert "--role=roles/storage.admin" in cli.refusal(*launches.command())
        assert not cloud.calls
    launches.unwatched("--no-permission-check", "--max-restarts=1")
    launches.ends("failed" if launches.via == "gke" else "interrupted")
    assert "cannot write to the bucket" in cloud.host_log() and "Resuming" not in cloud.host_log()


@on_each_route
def test_the_deadline(launches, cloud):
    cloud.set_fault("crawls")
    assert "at most 8 chip-hours, which cost 24.00" in launches.unwatched("--max-hours=2", "--price=3").err
    launches.wait_for_crawl()
    deadline = launch.find(launches.run.path).deadline
    cloud.move_clock(deadline - host.SAVE_SECONDS - startup.DELETE_SECONDS - cloud.now())
    launches.ends("reached its deadline", kept=24)
    assert launches.status()["checkpoint"] == launches.status()["metrics"]["step"] < STEPS


@pytest.mark.parametrize("via", ["existing"])
def test_stop_saves_and_never_deletes_the_users_own_tpu(launches, cloud, cli):
    cloud.set_fault("crawls")
    launches.unwatched()
    launches.wait_for_crawl()
    stopped = cli.json("launch", "stop", launches.run.path)
    assert stopped["job"] == "stopped" and 24 <= stopped["checkpoint"] < STEPS
    assert cloud.calls == ["ssh"]


def test_a_slice_of_two_hosts_with_the_users_files(cli, cloud, bucket, text, tmp_path, monkeypatch):
    """Compute Engine does not replace such a slice, so the watcher does."""
    (tmp_path / "shapes.py").write_text("WIDTH = int(open('width.txt').read())")
    (tmp_path / "width.txt").write_text("32")
    (tmp_path / "my config.py").write_text(
        "import bertgpt, shapes\ndef get_config():\n    c = bertgpt.get_config('gpt')\n"
        "    c.model.width = shapes.WIDTH\n    return c"
    )
    storage.copy(text, bucket / text.name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")  # Hosts keep theirs in the bucket.
    cloud.hosts = 2
    options = flags("my config.py", bucket / text.name, steps=40, batch_size=16, checkpoint__every=10, eval__every=20)
    options.remove(f"--config.model.width={SMALL['model.width']}")
    run = runs.Run(bucket / "run")

    def preempt():
        until(lambda: runs.saved_steps(run.checkpoints))
        cloud.preempt()
        (run.path / locks.LEASE).unlink()

    with meanwhile(preempt):
        where = *WHERE, "--on=v6e-16", "--via=compute", "--spot", "--no-check"
        assert cli.json("launch", *options, *where, "--workdir", run.path)["job"] == "finished"
    assert cloud.calls[:4] == ["create in us-east5-a", "preempt", "delete by laptop", "create in us-east5-a"]
    assert not cloud.resources
    logs = cli("launch", "logs", run.path).out
    assert "Resuming from step" in logs and "-w-1-" in logs
    assert run.record()["devices"]["count"] == 2 and (run.path / "code/my config.py").exists()
    assert storage.names(run.cache / "xla")

    cli("train", *options, "--workdir", tmp_path / "here")
    np.testing.assert_allclose(losses(run.path), losses(tmp_path / "here"), atol=1e-4, rtol=0)


def test_a_sweep_on_several_tpus(cli, cloud, bucket, text, tmp_path):
    """One share diverges. Each TPU is released as its share ends, and a second launch takes only what is left."""
    storage.copy(text, bucket / text.name)
    (tmp_path / "rates.py").write_text(
        "import bertgpt\ndef get_experiment():\n"
        "    return bertgpt.Experiment(base='gpt', grid={'optim.lr': [1e30, 1e-2]}, seeds=1)"
    )
    keys = flags("gpt", bucket / text.name, steps=STEPS, checkpoint__every=1000, log__callbacks=f"{FAULTS}:crawl")[2:]
    root = bucket / "sweep"
    command = "launch", f"--experiment={tmp_path}/rates.py", *keys, *WHERE, "--no-check", f"--workdir={root}"
    cloud.set_fault("crawls")
    with mock.patch.object(watcher, "watch", side_effect=KeyboardInterrupt):
        cli(*command, "--tpus=3", status=75)
    assert cloud.calls.count("create in us-east5-a") == 2  # The third would have nothing to do.
    until(lambda: "Crawling" in cloud.host_log() and len(cloud.billed) == 1)
    assert [part["job"] for part in cli.json("launch", "status", root)["results"]] == ["failed", "under way"]
    assert "another number of TPUs" in cli.refusal(*command, "--tpus=2")
    cloud.set_fault("")
    until(lambda: not cloud.billed)

    assert "1 of 1 runs failed" in cli(*command, "--tpus=3", status=1).err
    assert cloud.boots == 3 and not cloud.resources and "it diverged before" in cloud.host_log()
    assert [row["state"] for row in cli.json("report", root)["results"]].count("finished") == 1
