import contextlib
import json
import math
import os
import shutil
import struct
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import environment
import pytest
from helpers import flags, results
from training import tracker_servers

from bertgpt.cli import main
from bertgpt.training import trackers
from bertgpt.utils.errors import UserError

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def leaves_no_trace(tmp_path, monkeypatch, capfd):
    """Every test also checks that stdout and the current folder stay empty."""
    current = tmp_path / "current"
    current.mkdir()
    monkeypatch.chdir(current)
    home = tmp_path / "home"
    with mock.patch.dict(os.environ, HOME=str(home), XDG_CACHE_HOME=str(home), XDG_CONFIG_HOME=str(home)):
        yield
    assert capfd.readouterr().out == ""
    assert list(current.iterdir()) == []


@pytest.fixture
def wandb():
    library = pytest.importorskip("wandb")
    yield library
    library.teardown()  # It reads its variables once.


@pytest.fixture
def wandb_server(wandb):
    server = tracker_servers.Wandb()
    with tracker_servers.serving(server) as address:
        os.environ.update(WANDB_BASE_URL=address, WANDB_API_KEY="0" * 40)
        yield server
        wandb.teardown()


@pytest.fixture
def mlflow_server():
    pytest.importorskip("mlflow")
    server = tracker_servers.Mlflow()
    with tracker_servers.serving(server) as address:
        os.environ.update(MLFLOW_TRACKING_URI=address)
        yield server


@pytest.fixture
def workdir(tmp_path):
    folder = tmp_path / "sweep" / "wide" / "seed-1"
    folder.mkdir(parents=True)
    return folder


def line_at(step):
    return {"step": step, "train/loss": 1 / step, "unmeasured": None}


def start(name, workdir, step=0, steps=6):
    """Returns a tracker that has started from the checkpoint at `step`, and its progress."""
    history = [line_at(earlier) for earlier in range(1, step + 1)]
    config = {"steps": steps, "model.family": "gpt"}
    progress = SimpleNamespace(workdir=workdir, config=config, step=step, steps=steps, line=None, history=history)
    tracker = trackers.make(name)
    tracker.start(progress)
    return tracker, progress


def write(tracker, progress, line):
    progress.step = line["step"]
    progress.line = line
    tracker.write(progress)


def train(name, workdir, first, last, steps=6):
    tracker, progress = start(name, workdir, first, steps)
    for step in range(first + 1, last + 1):
        write(tracker, progress, line_at(step))
    tracker.close(progress)


def steps_of(points):
    return [point["step"] for point in points]


def offline_rows(path):
    """Reads a W&B log of one block: a header, then records that each follow a checksum, a length and a type."""
    from wandb.proto.wandb_internal_pb2 import Record

    content = path.read_bytes()[7:]
    while content:
        _, length, _ = struct.unpack("<IHB", content[:7])
        record = Record.FromString(content[7 : 7 + length])
        content = content[7 + length :]
        if record.HasField("history"):
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}


@pytest.mark.parametrize("name", ["wandb", "mlflow"])
def test_a_missing_library_says_what_to_install(name, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match=rf"pip install 'bertgpt\[{name}\]'"):
        trackers.make(name)


def test_log_to_sends_a_resumed_run_to_one_tracker_run(wandb_server, text, workdir):
    command = ["train", *flags("gpt", text, log__to="wandb"), f"--workdir={workdir}"]
    with contextlib.redirect_stdout(sys.stderr):
        assert main(command) == 0
        shutil.rmtree(workdir / "checkpoints/12")
        assert main(command) == 0
    (run,) = wandb_server.runs.values()
    expected = [(line["step"], line["train/loss"]) for line in results(workdir)]
    assert [(row["_step"], row["train/loss"]) for row in run.rows] == expected and run.exit_code == 0


def test_wandb_has_each_step_once_across_resumes(wandb_server, workdir):
    train("wandb", workdir, 0, 3)
    (run,) = wandb_server.runs.values()
    assert run.exit_code == 1
    train("wandb", workdir, 2, 4)  # Step 3 is replayed.
    train("wandb", workdir, 6, 8, steps=8)  # Steps 5 and 6 never arrived.

    assert list(wandb_server.runs.values()) == [run]
    assert [(row["_step"], row["train/loss"]) for row in run.rows] == [(step, 1 / step) for step in range(1, 9)]
    assert wandb_server.rows_received == 8
    assert (run.project, run.name, run.exit_code) == ("bertgpt", "sweep/wide/seed-1", 0)
    assert run.config["steps"] == {"value": 8}


def test_wandb_offline_keeps_the_whole_run_in_the_newest_folder(wandb, workdir):
    os.environ["WANDB_MODE"] = "offline"
    train("wandb", workdir, 0, 3)
    train("wandb", workdir, 2, 6)

    first, second = sorted(workdir.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    assert first.name == second.name
    rows = list(offline_rows(second))
    assert [row["train/loss"] for row in rows] == [1 / step for step in range(1, 7)]
    assert "unmeasured" not in rows[0]


def test_wandb_offline_folders_sync_into_one_run(wandb_server, workdir):
    os.environ["WANDB_MODE"] = "offline"
    train("wandb", workdir, 0, 3)
    train("wandb", workdir, 2, 6)
    assert not wandb_server.runs

    command = [sys.executable, "-m", "wandb", "sync", *workdir.glob("wandb/offline-run-*")]
    online = {name: value for name, value in os.environ.items() if name not in ("WANDB_MODE", "WANDB_SERVICE")}
    subprocess.run(command, env=online, cwd=workdir, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    (run,) = wandb_server.runs.values()
    assert [(row["_step"], row["train/loss"]) for row in run.rows] == [(step, 1 / step) for step in range(1, 7)]


def test_wandb_without_a_login_is_refused_without_a_prompt(wandb, workdir):
    with pytest.raises(UserError, match=r"not logged in.*wandb login"):
        start("wandb", workdir)
    assert list(workdir.iterdir()) == []


def test_wandb_without_its_server_is_refused(wandb, workdir):
    os.environ.update(WANDB_API_KEY="0" * 40, WANDB_HTTP_TIMEOUT="1")
    with pytest.raises(UserError, match=r"^log.to=wandb cannot start: .*WANDB_BASE_URL"):
        start("wandb", workdir)


def test_mlflow_has_each_step_once_across_resumes(mlflow_server, workdir):
    train("mlflow", workdir, 0, 3)
    (run,) = mlflow_server.runs.values()
    assert run.info["status"] == "KILLED"
    train("mlflow", workdir, 2, 4)  # Step 3 is replayed.
    train("mlflow", workdir, 6, 8, steps=8)  # Steps 5 and 6 never arrived.

    assert list(mlflow_server.runs.values()) == [run]
    assert list(run.metrics) == ["train/loss"]
    points = [(point["step"], point["value"]) for point in run.metrics["train/loss"]]
    assert points == [(step, 1 / step) for step in range(1, 9)]
    assert run.info["experiment_id"] == "bertgpt"
    assert run.info["run_name"] == "sweep/wide/seed-1"
    assert run.info["status"] == "FINISHED"
    assert run.params == {"steps": "6", "model.family": "gpt"}
    assert run.tags == {"resumed.steps": "8"}


def test_mlflow_takes_any_name_and_keeps_names_apart(mlflow_server, workdir):
    files = ["my file (2).txt", "my file [2].txt", "../up.txt", "/root.txt", "folder/", "a" * 300, "a" * 301]
    line = {"step": 1} | {f"valid/loss/{file}": math.nan for file in files}
    tracker, progress = start("mlflow", workdir)
    write(tracker, progress, line)
    tracker.close(progress)

    (run,) = mlflow_server.runs.values()
    assert len(run.metrics) == len(files)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_mlflow_completes_a_line_that_an_outage_cut(mlflow_server, workdir, capfd, is_resumed):
    lines = [{"step": step} | {f"layers/{layer}/norm": 1.0 for layer in range(1500)} for step in (1, 2)]
    tracker, progress = start("mlflow", workdir)
    mlflow_server.batches_before_outage = 1
    for line in lines:
        write(tracker, progress, line)
    tracker._thread.submit(lambda: None).result()
    (run,) = mlflow_server.runs.values()
    assert len(run.metrics) == 1000

    if is_resumed:
        tracker.close(progress)
    mlflow_server.batches_before_outage = math.inf
    if is_resumed:
        progress.history = lines
        tracker = trackers.make("mlflow")
        tracker.start(progress)
    tracker.close(progress)

    assert [steps_of(points) for points in run.metrics.values()] == [[1, 2]] * 1500
    output = capfd.readouterr()
    assert output.err.count("warning: cannot log to mlflow") == 1
    assert output.out == ""


def test_mlflow_does_not_make_training_wait(mlflow_server, workdir):
    tracker, progress = start("mlflow", workdir)
    mlflow_server.is_answering.clear()
    began = time.monotonic()
    write(tracker, progress, line_at(1))
    seconds = time.monotonic() - began
    mlflow_server.is_answering.set()
    tracker.close(progress)
    assert seconds < 5


def test_mlflow_replaces_a_run_that_is_gone(mlflow_server, workdir):
    train("mlflow", workdir, 0, 2)
    mlflow_server.runs.clear()
    train("mlflow", workdir, 2, 3)
    train("mlflow", workdir, 3, 4)

    (run,) = mlflow_server.runs.values()
    assert steps_of(run.metrics["train/loss"]) == [1, 2, 3, 4]


def test_mlflow_without_its_server_is_refused(workdir):
    pytest.importorskip("mlflow")
    with pytest.raises(UserError, match=r"no server is set.*MLFLOW_TRACKING_URI"):
        start("mlflow", workdir)
    os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{environment.free_port()}"
    tracker = trackers.make("mlflow")
    progress = SimpleNamespace(workdir=workdir)
    with pytest.raises(UserError, match=r"^log.to=mlflow cannot start: .*127\.0\.0\.1"):
        tracker.start(progress)
    tracker.close(progress)
    assert list(workdir.iterdir()) == []


def test_each_run_in_a_bucket_has_its_own_run_in_both_trackers(wandb_server, mlflow_server, bucket):
    os.environ.update(WANDB_PROJECT="mine", MLFLOW_EXPERIMENT_NAME="mine")
    trial = bucket / "sweep/wide/seed-1"
    train("wandb", trial, 0, 1)
    train("mlflow", trial, 0, 1)
    train("wandb", trial, 1, 2)
    train("wandb", trial / "then/sst2", 0, 1)
    train("mlflow", bucket / "alone", 0, 1)

    wandb_runs = [(run.project, run.name, len(run.rows)) for run in wandb_server.runs.values()]
    assert wandb_runs == [("mine", "sweep/wide/seed-1", 2), ("mine", "sweep/wide/seed-1/then/sst2", 1)]
    assert [run.info["run_name"] for run in mlflow_server.runs.values()] == ["sweep/wide/seed-1", "alone"]
    assert mlflow_server.experiments == ["mine"]
