"""Paths that a library could take for a pattern, a URL or a name of its own, and saves that are not whole."""

import contextlib
import os
import shutil
import sys

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from helpers import SMALL, flags, free_port, labelled, results, snapshot, start, write_jsonl

import bertgpt
from bertgpt.checkpoints import checkpoint, runs
from bertgpt.data.sources import Source
from bertgpt.settings import Checkpointing
from bertgpt.utils import storage
from bertgpt.utils.errors import Failed

AWKWARD = os.fsdecode(b"-[old] **?{a}%20#|:@,\\'\"$\n\xc3\xa9\xff.orbax-checkpoint-tmp.__lock")
LONGEST = "n" * (255 - len(storage.PARTIAL)) + storage.PARTIAL
TREES = {"params": {"a": np.random.default_rng(0).random(4096, np.float32), "b": np.ones((2, 3), np.float32)}}


def save(directory, *steps):
    saver = checkpoint.Saver(directory, Checkpointing(keep=1), max(runs.saved_steps(directory), default=0))
    try:
        for step in steps:
            saver.save(step, {"params": {name: jnp.array(leaf) for name, leaf in TREES["params"].items()}}, {})
    finally:
        saver.close()


def check_restores(directory, step):
    restored = checkpoint.restore(directory, TREES)
    assert restored.step == step
    np.testing.assert_array_equal(restored.trees["params"]["a"], TREES["params"]["a"])


@pytest.fixture
def awkward(text, tmp_path, monkeypatch, loss_plots):
    """The current directory, which also holds the text and the cache."""
    folder = tmp_path / AWKWARD
    folder.mkdir()
    shutil.copy(text, folder / f"{AWKWARD}.txt")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("BERTGPT_CACHE", str(folder / "cache"))
    return folder


def test_a_run_under_an_awkward_path_resumes_generates_exports_and_reports(cli, awkward, tmp_path):
    sys.stderr.reconfigure(errors="backslashreplace")  # As Python's own does, unlike pytest's.
    run = f"./{AWKWARD}"
    command = "train", *flags("gpt", "*.txt"), "--workdir", run
    cli(*command)
    whole = results(run)
    shutil.rmtree(f"{run}/checkpoints/12")
    assert "Resuming from step 10" in cli(*command).err
    assert results(run) == whole

    cli("export", f"{run}@10", "--out", LONGEST)
    generated = cli("generate", f"{run}@10", "The cat").out
    assert cli("generate", LONGEST, "The cat").out == generated
    cli("report", awkward, "--out=report.html", "--plot=report.png")
    assert os.listdir(tmp_path) == [AWKWARD]


@pytest.mark.slow
def test_the_other_commands_work_under_an_awkward_path(cli, awkward, tmp_path):
    sys.stderr.reconfigure(errors="backslashreplace")
    text = f"./{AWKWARD}.txt"
    corpus = f"./{AWKWARD}.corpus"
    run = f"./{AWKWARD}"
    cli("tokenizer", "train", text, "--vocab-size=440", "--out", LONGEST)
    cli("prepare", text, "--tokenizer", LONGEST, "--out", corpus)
    cli("train", *flags("gpt", corpus), "--workdir", run)
    cli("train", *flags("gpt", corpus, branch=f"{run}@10"), "--workdir=branch")
    cli("train", *flags("gpt", text, init=run), "--workdir=init")
    cli("export", run, "--format=bertgpt", "--out=export")
    cli("eval", "export", "--task=perplexity", "--data", text)

    rows = write_jsonl(awkward / f"{AWKWARD}.jsonl", labelled(40))
    options = "--task=classify", "--train", rows, "--label=animal", "--config.steps=2", "--config.adapter.rank=2"
    cli("finetune", run, *options, "--workdir=lora")
    assert runs.saved_steps(awkward / "lora" / "base") == [0]
    cli("predict", "lora", "The cat")

    experiment = f"Experiment(base='gpt', config={SMALL | {'data.train': text}!r}, variants={{'a': {{}}}}, then=then)"
    then = f"Evaluate('perplexity', {text!r})"
    source = f"from bertgpt import *\nthen = {then}\ndef get_experiment():\n    return {experiment}\n"
    (awkward / "question.py").write_text(source)
    sweep = f"./{AWKWARD}.sweep"
    cli("sweep", "question.py", "--seeds=1", "--workdir", sweep)
    cli("report", sweep, run, "--out=report.html", "--out=report.tex", "--plot=report.svg")
    assert os.listdir(tmp_path) == [AWKWARD]


@pytest.mark.parametrize("name", ["run[1]", "a**", "a\\b", "a.__lock", "logs:", os.fsdecode(b"\xff")], ids=ascii)
def test_each_name_that_a_library_misreads_holds_checkpoints(tmp_path, name):
    save(tmp_path / name / "checkpoints", 1)
    assert (tmp_path / name / "checkpoints/1/params/manifest.ocdbt").is_file()
    check_restores(tmp_path / name / "checkpoints", 1)
    assert os.listdir(tmp_path) == [name]


def test_a_top_folder_named_like_a_storage_service_is_local():
    link = storage.plain(storage.to_path("/hf/runs"))
    assert os.readlink(link) == "/hf/runs"


def test_a_bucket_holds_checkpoints_under_any_name_that_is_not_refused(bucket):
    run = runs.Run(bucket / "a] {b}%20|:@,&+\\'\"é.__lock")
    with run.lock():
        save(run.checkpoints, 1, 2)
    assert runs.saved_steps(run.checkpoints) == [2]
    check_restores(run.checkpoints, 2)
    assert storage.names(bucket) == [run.path.name]


@pytest.mark.parametrize(
    "name", ["a[1]", "a*", "a?", "a#", "a;", "a\t", "a\n", "logs:", "n" * 800], ids=lambda name: name[:5]
)
def test_a_workdir_that_a_bucket_cannot_serve_is_refused_before_any_write(cli, bucket, text, name):
    for command in (("train", *flags("gpt", text)), ("sweep", "modern_recipe")):
        message = cli.refusal(*command, "--workdir", f"{bucket}/{name}")
        assert "in a bucket" in message or "at most 768" in message
    assert not storage.objects(bucket)


def test_a_workdir_too_deep_for_its_files_is_refused_before_any_write(cli, text, tmp_path):
    deep = (str(tmp_path) + f"/{'n' * 99}" * 41)[: os.pathconf("/", "PC_PATH_MAX") - 60]
    assert "at most" in cli.refusal("train", *flags("gpt", text), "--workdir", deep)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("place", ["tmp_path", "bucket"])
def test_what_exists_under_its_literal_name_is_no_pattern(request, place):
    root = request.getfixturevalue(place)
    for name in ("set[1]/a[1].txt", "set[1]/a1.txt", "set1/a1.txt"):
        storage.write_whole(root / name, name.encode())

    def read(name):
        return list(Source(f"{root}/{name}").documents())

    assert read("set[1]/a[1].txt") == ["set[1]/a[1].txt"]
    assert read("set[1]") == read("set[1]/*.txt") == ["set[1]/a1.txt", "set[1]/a[1].txt"]
    assert read("set[12]/a[1].txt") == ["set1/a1.txt"]


def drop_index(tree):
    (tree / "manifest.ocdbt").unlink()
    shutil.rmtree(tree / "d")


def drop_data(tree):
    shutil.rmtree(tree / "ocdbt.process_0")


def drop_chunk(tree):
    (tree / "a" / "0").unlink()


@pytest.mark.parametrize("place, damage", [("tmp_path", drop_index), ("tmp_path", drop_data), ("bucket", drop_chunk)])
def test_a_save_that_is_not_whole_fails_and_prunes_nothing(request, monkeypatch, place, damage):
    directory = request.getfixturevalue(place) / "checkpoints"
    save(directory, 1)
    finalize = ocp.StandardCheckpointHandler.finalize

    def faulty(handler, tree):
        finalize(handler, tree)
        damage(tree)

    monkeypatch.setattr(ocp.StandardCheckpointHandler, "finalize", faulty)
    with pytest.raises(Failed, match="checkpoints/2 was not saved whole"):
        save(directory, 2, 3)
    assert runs.saved_steps(directory) == [1]
    check_restores(directory, 1)


@pytest.mark.slow
def test_a_save_that_is_not_whole_ends_every_host(text, tmp_path):
    """The step before it shows that two hosts can save under an awkward path."""
    (tmp_path / "faulty.py").write_text(
        "import shutil, bertgpt, orbax.checkpoint as ocp\n"
        "finalize = ocp.StandardCheckpointHandler.finalize\n"
        "def faulty(handler, tree):\n"
        "    if tree.parent.name.startswith('10'):\n"
        "        shutil.rmtree(tree / 'ocdbt.process_1')\n"
        "    finalize(handler, tree)\n"
        "ocp.StandardCheckpointHandler.finalize = faulty\n"
        "def get_config():\n"
        "    return bertgpt.get_config('gpt')\n"
    )
    run = runs.Run(tmp_path / AWKWARD)
    options = flags(tmp_path / "faulty.py", text, checkpoint__keep=1, mesh__fsdp=2)
    together = f"--coordinator=127.0.0.1:{free_port()}", "--processes=2"
    with contextlib.ExitStack() as stack:
        hosts = []
        for number in range(2):
            host = start("train", *options, "--workdir", run.path, *together, f"--process-id={number}")
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        for host in hosts:
            said = host.communicate(timeout=300)[1]
            assert host.returncode == 1, said
            assert "checkpoints/10 was not saved whole" in said
            assert "Traceback" not in said
    assert runs.saved_steps(run.checkpoints) == [5]
    assert bertgpt.load(run.path).step == 5


def test_a_checkpoint_that_lacks_only_its_index_opens_and_is_not_changed(tmp_path, monkeypatch):
    directory = tmp_path / "run[1]"
    with monkeypatch.context() as patch:
        patch.setattr(storage, "plain", lambda path: path)
        patch.setattr(checkpoint, "_check_whole", lambda *_: None)
        save(directory, 1)
    shutil.rmtree(directory / "1/params/d", ignore_errors=True)  # In case Orbax learns to write the index here.
    (directory / "1/params/manifest.ocdbt").unlink(missing_ok=True)
    before = snapshot(directory)
    check_restores(directory, 1)
    assert snapshot(directory) == before
