"""gs:// paths, on the storage emulator; and the lease, on local files, where compare-and-swap is real."""

import contextlib
import gzip
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from gcsfs.retry import HttpError, validate_response
from helpers import flags, results

from bertgpt import UserError
from bertgpt.checkpoints import runs
from bertgpt.data.sources import Source
from bertgpt.training import metrics
from bertgpt.utils import locks, storage
from bertgpt.utils.storage import buckets


def unavailable(*_, **__):
    raise HttpError({"code": 503, "message": "Service Unavailable"})


@pytest.mark.slow
def test_a_run_in_a_bucket_is_the_run_on_a_disk(cli, bucket, text, tmp_path, monkeypatch, loss_plots):
    monkeypatch.setattr("bertgpt.checkpoints.checkpoint.FEW_DEVICES", 0)  # The layout of a pod.
    monkeypatch.setattr("bertgpt.utils.uploads._WRITE_GAP_SECONDS", 0)
    storage.copy(text, bucket / text.name)
    options = {"checkpoint__keep": 1, "checkpoint__keep_every": 10}
    command = "train", *flags("gpt", bucket / text.name, **options), "--workdir", bucket / "run"
    cli("train", *flags("gpt", text, **options), "--workdir", tmp_path / "run")
    cli(*command)
    assert results(bucket / "run") == results(tmp_path / "run")
    assert storage.names(bucket / "run/checkpoints") == ["10", "12"]
    assert {"loss.png", "tensorboard", "tokenizer", ".cache"} < set(storage.names(bucket / "run"))

    (bucket / "run/checkpoints/12" / runs.COMMITTED).unlink()  # As if killed during the save.
    assert "Resuming from step 10" in cli(*command).err
    largest = max(storage.objects(bucket / "run/checkpoints/12/params"), key=lambda file: file.size)
    storage.write_whole(largest.path, b"short")
    with monkeypatch.context() as outage:
        client = buckets.client()
        cat_file = client.cat_file

        def without_progress(name, **options):
            return unavailable() if "12/progress" in name else cat_file(name, **options)

        outage.setattr(client, "cat_file", without_progress)
        assert "just now" in cli(*command, status=1).err
        outage.setattr("bertgpt.checkpoints.checkpoint._read", unavailable)
        assert "just now" in cli(*command, status=1).err
        outage.setattr(buckets, "client", unavailable)
        assert "just now" in cli(*command, status=1).err
    assert storage.names(bucket / "run/checkpoints") == ["10", "12"]
    assert "12 is damaged" in cli(*command).err
    assert storage.names(bucket / "run/checkpoints")[-1].endswith(".damaged")
    assert results(bucket / "run") == results(tmp_path / "run")
    assert len(storage.names(bucket / "run/tensorboard")) == 1
    assert cli.json("info", "--config", bucket / "run") == cli.json("info", "--config", tmp_path / "run")

    expected = cli.json("score", tmp_path / "run@10", "The cat")
    assert cli.json("score", bucket / "run@10", "The cat") == expected
    for format in ("hf", "bertgpt"):
        cli("export", bucket / "run@10", "--out", bucket / format, "--format", format)
        assert cli.json("score", bucket / format, "The cat")["results"] == [pytest.approx(expected["results"][0])]
    assert "already exists" in cli.refusal("export", bucket / "run", "--out", bucket / "hf")
    assert "not empty" in cli.refusal(*command[:-1], bucket / "hf")


@pytest.mark.parametrize("status", [408, 429, 500, 502, 503, 504])
def test_a_passing_error_is_never_taken_for_wrong_input(cli, bucket, text, monkeypatch, status):
    def fail(*_, **__):
        validate_response(status, b"", "a path")

    storage.copy(text, bucket / text.name)
    command = "tokenizer", "train", bucket / text.name, "--vocab-size=440", "--out", bucket / "tokenizer"
    for method in ("_open", "_call"):  # While a reader has the file, and at any request.
        monkeypatch.setattr(type(buckets.client()), method, fail)
        with contextlib.suppress(HttpError):  # It is a traceback, and so status 1.
            assert "just now" in cli(*command, status=1).err


def test_sources_in_a_bucket_are_chosen_as_on_a_disk(bucket, tmp_path):
    for name in ("b.txt", "a.txt", "a/z.txt", "sub/deep/c.md", "sub/d.md", ".git/d.txt", "run/run.json", "run/x.txt"):
        for root in (bucket, tmp_path):
            storage.write_whole(root / name, gzip.compress(name.encode()) if name == "b.txt" else name.encode())
    for pattern in ("", "/a.txt", "/a", "/*.txt", "/**/*.md", "/s*", "/*/*.md"):
        assert list(Source(f"{bucket}{pattern}").documents()) == list(Source(f"{tmp_path}{pattern}").documents())
    before = Source(str(bucket)).key
    storage.write_whole(bucket / "a.txt", b"A.txt")
    assert Source(str(bucket)).key != before


def test_wrong_names_get_one_line(cli, bucket, text):
    assert "no such file" in cli.refusal("batch", *flags("gpt", bucket / "missing"))
    assert "gs://BUCKET" in cli.refusal("train", *flags("gpt", text), "--workdir", "gs://")
    assert "local or start with gs://" in cli.refusal("train", *flags("gpt", text), "--workdir", "s3://b/run")
    assert "cannot reach gs://absent" in cli.refusal("train", *flags("gpt", text), "--workdir", "gs://absent/run")


def test_metrics_are_uploaded_off_the_callers_thread(bucket, monkeypatch):
    monkeypatch.setattr("bertgpt.utils.uploads._UPLOAD_EVERY_SECONDS", 0.05)
    monkeypatch.setattr("bertgpt.utils.uploads._WRITE_GAP_SECONDS", 0)
    threads = set()
    write_whole = storage.write_whole

    def spy(path, content):
        if storage.is_remote(path):
            threads.add(threading.current_thread())
        write_whole(path, content)

    monkeypatch.setattr(storage, "write_whole", spy)
    writer = metrics.Writer(bucket, 0)
    deadline = time.monotonic() + 60
    writer.write({"step": 1, "train/loss": 2.0})
    while not metrics.read(bucket):
        assert time.monotonic() < deadline
    assert threads and threading.current_thread() not in threads
    writer.close()


@pytest.fixture
def brief(monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)


def test_a_live_lease_refuses_and_a_released_one_is_free(brief, tmp_path, capsys):
    with locks.lease(tmp_path, "busy"), pytest.raises(UserError, match="busy"), locks.lease(tmp_path, "busy"):
        pass
    capsys.readouterr()
    with locks.lease(tmp_path, "busy"):
        assert "Waiting" not in capsys.readouterr().err


def test_exactly_one_of_several_takes_over_a_dead_lease(brief, tmp_path):
    (tmp_path / locks.LEASE).write_text("dead")
    settled = threading.Barrier(4)

    def contend(_):
        try:
            with locks.lease(tmp_path, "busy"):
                settled.wait(60)
                return True
        except UserError:
            settled.wait(60)
            return False

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(contend, range(4))) == 1


def test_a_holder_learns_that_it_has_lost_its_lease_and_leaves_the_new_one(brief, tmp_path):
    lost = threading.Event()
    with locks.lease(tmp_path, "busy", lambda _: lost.set()):
        storage.key_values(tmp_path).write(locks.LEASE, "another").result()
        assert lost.wait(60)
    assert (tmp_path / locks.LEASE).read_text() == "another"
