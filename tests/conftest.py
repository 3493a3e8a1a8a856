import gc
import json
import os
import subprocess
import sys
import uuid
from pathlib import Path
from unittest import mock

import environment
import pytest

PORT = environment.free_port()  # The storage emulator's.
environment.settle(PORT)

import filelock
import helpers
import hub_server
import jax

from bertgpt.cli import main
from bertgpt.devices import process
from bertgpt.training import metrics
from bertgpt.utils import storage

gc.set_threshold(50_000, 20, 100)  # With JAX and torch loaded, each full collection walks millions of objects.


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """One folder for all of pytest's workers, or for several runs of pytest on the same code."""
    if given := os.environ.get("BERTGPT_TEST_SHARED"):
        return Path(given)
    base = tmp_path_factory.getbasetemp()
    return base.parent if "PYTEST_XDIST_WORKER" in os.environ else base


@pytest.fixture(scope="session", autouse=True)
def cache(shared, tmp_path_factory):
    """Tests share tokenizers, corpora and compiled code with each other, and none with the user."""
    os.environ["BERTGPT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    compiled = str(shared / "xla")
    os.environ["JAX_COMPILATION_CACHE_DIR"] = compiled
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    jax.config.update("jax_compilation_cache_dir", compiled)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    process.prepare()


@pytest.fixture(scope="session", autouse=True)
def no_cloud(tmp_path_factory):
    """Hides this machine's gcloud and kubectl, which would call a real service."""
    folder = tmp_path_factory.mktemp("bin")
    for tool in ("gcloud", "kubectl"):
        (folder / tool).write_text("#!/bin/sh\necho 'ERROR: this test needs the cloud fixture' >&2; exit 1\n")
        (folder / tool).chmod(0o755)
    os.environ["PATH"] = f"{folder}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session", autouse=True)
def draw_losses():
    """The real `Writer._draw`. Drawing is a tenth of a small run, so runs in this process go without it."""
    draw = metrics.Writer._draw
    with mock.patch.object(metrics.Writer, "_draw", lambda writer: None):
        yield draw


@pytest.fixture(scope="module", autouse=True)
def few_programs():
    process.release_old_programs()


@pytest.fixture
def loss_plots(draw_losses, monkeypatch):
    """Makes this test's runs write their `loss.png`."""
    monkeypatch.setattr(metrics.Writer, "_draw", draw_losses)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return helpers.write_stories(tmp_path_factory.mktemp("text") / "stories.txt")


@pytest.fixture(scope="session")
def tokenizer(text):
    return helpers.make_job("gpt", text).data.tokenizer


@pytest.fixture(scope="session")
def trained(text, shared, draw_losses):
    """`trained(recipe)` is a run that has learnt the stories. Do not change it."""

    def run(recipe):
        with filelock.FileLock(shared / f"{recipe}.lock"):
            if not (shared / recipe).exists():
                every = {"log__every": 50, "eval__every": 200, "checkpoint__every": 200}
                options = helpers.flags(recipe, text, steps=400, batch_size=16, **every)
                with mock.patch.object(metrics.Writer, "_draw", draw_losses):
                    assert main(["train", *options, "--workdir", str(shared / recipe)]) == 0
        return shared / recipe

    return run


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    """A file to which the storage emulator adds a line for each request."""
    requests = tmp_path_factory.mktemp("emulator") / "requests"
    command = [sys.executable, Path(__file__).with_name("emulator.py"), str(PORT), requests]
    with subprocess.Popen(command, cwd=requests.parent) as server:
        try:
            helpers.wait_for(requests.exists, server)
            yield requests
        finally:
            server.kill()


@pytest.fixture
def bucket(emulator):
    """A new folder on the emulator."""
    return storage.to_path(f"gs://bucket/{uuid.uuid4().hex[:8]}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in for the hub, to which `hub.push` adds data sets."""
    with hub_server.serving(tmp_path / "hub", monkeypatch) as server:
        yield server


@pytest.fixture
def real_data():
    if not os.environ.get("BERTGPT_TEST_DATA"):
        pytest.skip("BERTGPT_TEST_DATA is not set")
    return Path(os.environ["BERTGPT_TEST_DATA"])


class Cli:
    """Runs commands in this process."""

    def __init__(self, capsys):
        self._capsys = capsys

    def __call__(self, *arguments, status=0):
        self._capsys.readouterr()
        actual_status = main([str(argument) for argument in arguments])
        output = self._capsys.readouterr()
        assert actual_status == status, output.err
        return output

    def json(self, *arguments):
        return json.loads(self(*arguments, "--json").out)

    def refusal(self, *arguments):
        """The message of a command that must exit with status 2 and one line of error."""
        output = self(*arguments, status=2)
        assert output.out == "" and output.err.splitlines()[-1].startswith("error: ")
        return output.err.splitlines()[-1]


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


def pytest_collection_modifyitems(config, items):
    """The `exhaustive` cases run only if BERTGPT_TEST_ALL is set."""
    if os.environ.get("BERTGPT_TEST_ALL"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("exhaustive")])
    items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not os.environ.get("BERTGPT_TEST_HUB"):
        pytest.skip("BERTGPT_TEST_HUB is not set")
