"""Disks, storage servers and downloads that fail."""

import contextlib
import hashlib
import http.server
import json
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
from helpers import flags, results, snapshot

import bertgpt
from bertgpt.checkpoints import checkpoint, runs
from bertgpt.cli import main
from bertgpt.settings import Checkpointing
from bertgpt.utils import storage


@pytest.fixture(scope="module")
def small_disk(text, trained, tmp_path_factory):
    unshare = ["unshare", "--map-root-user", "--mount"]
    folder = tmp_path_factory.mktemp("small")
    if not shutil.which("unshare") or subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", folder]).returncode:
        pytest.skip("a small disk needs a mount namespace")
    commands = {
        "train": ["train", *flags("gpt", text, checkpoint__keep=1), "--workdir=OUT"],
        "export": ["export", str(trained("gpt")), "--out=OUT"],
        "prepare": ["prepare", str(text), f"--tokenizer={trained('gpt')}", "--out=OUT"],
    }
    for name, command in commands.items():
        assert main([word.replace("OUT", str(folder / name)) for word in command]) == 0
    script = [sys.executable, Path(__file__).with_name("on_small_disk.py"), json.dumps(commands)]
    done = subprocess.run([*unshare, *script], cwd=folder, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr[-3000:]
    return folder, json.loads(done.stdout)


def check_message(said, name, reason):
    status, message = said[name]
    status_again, _ = said[f"{name} again"]
    assert (status, status_again) == (1, 0) and "Traceback" not in message, message
    assert message.count("error: ") == 1 and message.splitlines()[-1].startswith(f"error: {reason}"), message


@pytest.mark.parametrize("name, reason", [("full", "No space left"), ("read-only", "Read-only file system")])
@pytest.mark.slow
def test_a_save_that_fails_keeps_the_last_checkpoint_and_the_run_goes_on_from_it(small_disk, name, reason):
    folder, said = small_disk
    check_message(said, name, reason)
    assert bertgpt.load(folder / "kept" / name / name).step == 5
    assert results(folder / "kept" / f"{name} again" / name) == results(folder / "train")


@pytest.mark.parametrize("name", ["export", "prepare"])
@pytest.mark.slow
def test_a_full_disk_leaves_no_result_that_looks_whole(cli, small_disk, name):
    def contents(root):
        return {path.relative_to(root): path.read_bytes() for path in root.rglob("*") if path.is_file()}

    folder, said = small_disk
    check_message(said, name, "No space left")
    left = folder / "kept" / name
    assert not list(left.rglob(f"*{storage.PARTIAL}"))
    if name == "export":
        assert not (left / name).exists()
    else:
        assert "is unfinished" in cli.refusal("batch", *flags("gpt", left / name))
    assert contents(folder / "kept" / f"{name} again" / name) == contents(folder / name)


@pytest.mark.slow
def test_a_run_outlasts_a_storage_server_that_fails_for_some_seconds(
    cli, bucket, emulator, text, tmp_path, monkeypatch
):
    outage = emulator.with_name("outage")
    save = checkpoint.Saver.save

    def failing(saver, step, *rest):
        if step == 5:
            outage.touch()
            threading.Timer(3, outage.unlink).start()
        save(saver, step, *rest)

    cli("train", *flags("gpt", text), "--workdir", tmp_path / "run")
    monkeypatch.setattr(checkpoint.Saver, "save", failing)
    cli("train", *flags("gpt", text), "--workdir", bucket)
    assert " 503\n" in emulator.read_text() and runs.saved_steps(bucket / "checkpoints") == [10, 12]
    assert results(bucket) == results(tmp_path / "run")


@pytest.fixture
def hub(cli, trained, tmp_path, monkeypatch):
    """A hub on loopback. It breaks off each download of the files named in the set that this yields."""
    cli("export", trained("gpt"), "--out", tmp_path / "model")
    files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
    broken = set()
    commit = "a" * 40
    hashes = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            tree = [{"type": "file", "path": path, "size": len(files[path]), "oid": hashes[path]} for path in files]
            content = (
                files.get(name) or json.dumps(tree if "/tree/" in self.path else {"id": "a/b", "sha": commit}).encode()
            )
            self.send_response(200 if "a/b" in self.path else 404)
            for header in {"Content-Length": len(content), "ETag": hashes.get(name), "X-Repo-Commit": commit}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content[: len(content) // 2] if name in broken else content)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(time, "sleep", lambda _: None)
        huggingface_hub.close_session()  # A session reads the proxy settings once.
        yield broken
        huggingface_hub.close_session()
        server.shutdown()


def test_offline_mode_is_named_when_it_stops_a_download(cli, hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE forbids" in cli("score", "hf:a/b", "The cat", status=1).err


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer_config.json"])
def test_an_interrupted_download_gets_one_line_and_works_the_next_time(cli, hub, tmp_path, name):
    hub.add(name)
    said = cli("score", "hf:a/b", "The cat", status=1).err
    assert said.splitlines()[-1].startswith("error: hf:a/b: cannot download it just now") and "Traceback" not in said
    hub.clear()
    assert cli.json("score", "hf:a/b", "The cat") == cli.json("score", tmp_path / "model", "The cat")
    assert "check the name" in cli.refusal("score", "hf:a/missing", "The cat")


TREES = {"params": {"weights": np.ones(4, np.float32)}}


def save_once(directory):
    with contextlib.closing(checkpoint.Saver(directory, Checkpointing(), 0)) as saver:
        saver.save(1, jax.device_put(TREES), {})
        logging.getLogger("absl").warning("the user's own warning")


@pytest.fixture
def users_logging(monkeypatch, caplog):
    """Sets up logging as a user might. Returns a function that says whether it is still so."""
    monkeypatch.setattr(sys, "unraisablehook", lambda report: None)
    loggers = [logging.getLogger(name) for name in ("absl", "asyncio", "huggingface_hub")]
    for logger in loggers:
        caplog.set_level(logging.WARNING, logger.name)
        monkeypatch.setattr(logger, "filters", [])

    def state():
        levels_and_filters = [(logger.level, list(logger.filters)) for logger in loggers]
        return sys.unraisablehook, levels_and_filters, huggingface_hub.utils.are_progress_bars_disabled()

    before = state()
    return lambda: state() == before


def test_saves_restores_and_downloads_leave_logging_as_it_was(hub, users_logging, tmp_path, caplog):
    save_once(tmp_path / "checkpoints")
    checkpoint.restore(tmp_path / "checkpoints", TREES)
    bertgpt.load("hf:a/b")
    assert users_logging()
    assert "the user's own warning" in caplog.messages


def test_logging_is_as_it_was_soon_after_a_restore_fails(users_logging, tmp_path, monkeypatch):
    monkeypatch.setattr("bertgpt.checkpoints.quiet._SECONDS_AFTER_FAILURE", 0.05)
    save_once(tmp_path)
    shutil.rmtree(tmp_path / "1/params")
    with pytest.raises(bertgpt.UserError, match="damaged"):
        checkpoint.restore(tmp_path, TREES)
    deadline = time.monotonic() + 30
    while not users_logging():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_finished_run_whose_last_line_is_torn_says_how_to_get_it_back(cli, text, tmp_path):
    command = "train", *flags("gpt", text), "--workdir", tmp_path
    cli(*command)
    whole = results(tmp_path)
    os.truncate(tmp_path / "metrics.jsonl", (tmp_path / "metrics.jsonl").stat().st_size - 20)
    assert "delete checkpoints/12" in cli(*command).err
    shutil.rmtree(tmp_path / "checkpoints/12")
    assert "warning" not in cli(*command).err and results(tmp_path) == whole


def test_no_command_writes_to_a_folder_that_it_did_not_make(cli, text, trained, tmp_path):
    (tmp_path / "rows.csv").write_text("text,label\n" + "".join(f"The cat {n},{n % 2}\n" for n in range(20)))
    mine = tmp_path / "mine"
    mine.mkdir()
    for name in ("loss.png", "config.json", "metrics.jsonl", f".notes{storage.PARTIAL}"):
        (mine / name).write_text("mine")
    before = snapshot(mine)
    model = trained("gpt")
    for command in (
        ("demo", "--workdir"),
        ("train", *flags("gpt", text), "--workdir"),
        ("finetune", model, "--task=classify", "--train", tmp_path / "rows.csv", "--workdir"),
        ("sweep", "modern_recipe", "--workdir"),
        ("prepare", text, "--tokenizer", model, "--out"),
        ("tokenizer", "train", text, "--vocab-size=440", "--out"),
        ("export", model, "--out"),
    ):
        assert "name a new folder" in cli.refusal(*command, mine), command
    assert snapshot(mine) == before and len(os.listdir(mine)) == 4
