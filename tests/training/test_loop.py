import json
import math
import shutil
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import flags, losses, make_job, results, write_stories
from tensorboardX.proto.event_pb2 import Event

import bertgpt
from bertgpt.data import tfds
from bertgpt.devices import process
from bertgpt.training import metrics
from bertgpt.training.meter import Meter


def test_the_run_directory(trained):
    run = trained("modern_gpt")
    entries = {"run.json", "code", "tokenizer", "checkpoints", "metrics.jsonl", "tensorboard", "loss.png"}
    assert {path.name for path in run.iterdir()} == entries
    record, lines = json.loads((run / "run.json").read_text()), metrics.read(run)
    assert record["format"] == 2 and record["config"]["model"]["width"] == 32
    assert record["versions"]["jax"] == jax.__version__ and record["compute"]["remat"] == "none"
    assert [line["step"] for line in lines] == list(range(50, 401, 50))
    last = lines[-1]
    assert last["tokens"] == pytest.approx(400 * 16 * 32, rel=0.002)
    assert last["flops"] == pytest.approx(400 * 16 * 32 * record["flops_per_token"])
    assert last["grad_norm_max"] >= last["grad_norm"] > 0 and last["mfu"] > 0 and last["tokens_per_second"] > 0
    assert last["valid/loss"] < 0.5 * lines[0]["train/loss"]
    events = [Event.FromString(content) for content in tfds._tf_records(next((run / "tensorboard").iterdir()))]
    shown = [(e.step, v.simple_value) for e in events for v in e.summary.value if v.tag == "train/loss"]
    assert shown == [(line["step"], pytest.approx(line["train/loss"])) for line in lines] and events[0].file_version


def test_validation_is_the_loss_of_the_whole_text_in_nats_and_bits(cli, text, tmp_path):
    documents = ["The cat purrs at bodega.", "Naïve."]
    (tmp_path / "valid.txt").write_text("<|endoftext|>".join(documents))
    line = cli.json("train", *flags("gpt", text, data__valid=tmp_path / "valid.txt"), "--workdir", tmp_path / "run")
    model, nats, count = bertgpt.load(tmp_path / "run"), 0, 0
    for document in documents:
        ids = np.array(
            [[model.tokenizer.special.start, *model.tokenizer.encode(document), model.tokenizer.special.end]]
        )
        batch = bertgpt.Batch(decoder=bertgpt.Tokens(ids[:, :-1], np.arange(ids.size - 1)[None]))
        nats -= np.take_along_axis(jax.nn.log_softmax(model.apply(model.params, batch)), ids[:, 1:, None], 2).sum()
        count += ids.size - 1
    assert line["valid/loss"] == line["valid/loss/valid.txt"] == pytest.approx(float(nats) / count, rel=1e-5)
    assert line["valid/bits_per_byte"] == pytest.approx(
        float(nats) / math.log(2) / len("".join(documents).encode()), rel=1e-5
    )


@pytest.mark.slow
def test_a_mixture_with_a_length_in_tokens(cli, text, tmp_path):
    other = write_stories(tmp_path / "other.txt", 100, seed=1)
    options = flags("gpt", f"{text},{other}", data__weights="1,3", tokens="2.5e3", optim__name="adafactor")
    said = cli("train", *options, "--workdir", tmp_path / "run").err
    first, *_, last = results(tmp_path / "run")
    assert last["step"] == 10 and last["train/loss"] < first["train/loss"]
    assert {"valid/loss/stories.txt", "valid/loss/other.txt"} <= last.keys()
    windows = make_job("gpt", f"{text},{other}").data.loader.counts
    assert f"{20 / windows[0]:.3g} epochs" in said and f"{60 / windows[1]:.3g} epochs" in said


def test_the_device_is_waited_for_only_at_logged_steps(cli, text, tmp_path, monkeypatch):
    waits, settle = [], Meter.settle
    monkeypatch.setattr(Meter, "settle", lambda meter: waits.extend(list(meter._pending)[-1:]) or settle(meter))
    cli("train", *flags("gpt", text, log__every=4, eval__every=99, checkpoint__every=99), "--workdir", tmp_path / "run")
    assert waits == [4, 8, 12]


@pytest.mark.slow
def test_python_trains_and_init_starts_from_a_model(trained, text, tmp_path):
    parent = trained("modern_bert")
    config = bertgpt.get_config("bert:tiny")
    config.update(init=str(parent), steps=1, seq_len=32)
    config.data.train, config.optim.lr = [text], 0
    model = bertgpt.train(config, tmp_path / "run")
    assert model.arch == bertgpt.load(parent).arch and "head_next_sentence" in model.params
    assert bertgpt.get_config(tmp_path / "run").model.width == 32
    moved = shutil.move(tmp_path / "run", tmp_path / "moved")
    assert (
        model.score("The cat purrs")
        == bertgpt.load(moved).score("The cat purrs")
        == bertgpt.load(parent).score("The cat purrs")
    )


def test_a_task_and_a_config_of_ones_own(cli, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = """
        import dataclasses
        import numpy as np
        import bertgpt

        @dataclasses.dataclass(frozen=True)
        class Echo(bertgpt.Task):
            lag: int = 0

            def batch(self, windows, layout):
                ids = windows.ids_BW
                tokens = bertgpt.Tokens(ids, np.indices(ids.shape)[1])
                target = bertgpt.Target(None, np.roll(ids, self.lag, 1), windows.real_BW.astype("float32"))
                return bertgpt.Batch(decoder=tokens, targets={"tokens": target})

        def get_config(size):
            config = bertgpt.get_config(f"gpt:{size}")
            config.task.name = "mine.py:Echo"
            return config
    """
    Path("mine.py").write_text(textwrap.dedent(source))
    options = flags("mine.py", text, task__lag=1)
    row = cli.json("batch", *options)["results"][0]
    assert row["target_ids"][1:] == row["input_ids"][:-1]
    assert "task.lag" in cli.refusal("batch", *options, "--config.task.lagg=1")

    cli("train", *options, "--workdir", "run")
    monkeypatch.chdir("run")
    assert cli.json("info", "--config", ".") == cli.json("info", *flags("../mine.py", text))
    monkeypatch.chdir(tmp_path)
    assert Path("run/code/mine.py").read_text() == Path("mine.py").read_text()
    Path("mine.py").write_text(textwrap.dedent(source) + "# Changed.\n")
    assert "--allow-code-change" in cli.refusal("train", *options, "--workdir", "run")
    cli("train", *options, "--workdir", "run", "--allow-code-change")
    Path("mine.py").unlink()
    assert cli.json("info", "run")["step"] == bertgpt.load("run").step == 12


def test_a_torn_compilation_cache_entry_is_replaced():
    def compile_afresh():
        def torn_entry(x):
            return x * 3

        jax.jit(torn_entry)(np.ones(3))

    least = jax.config.jax_persistent_cache_min_compile_time_secs
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        compile_afresh()
        (entry,) = Path(jax.config.jax_compilation_cache_dir).glob("jit_torn_entry-*")
        entry.write_bytes(entry.read_bytes()[:50])
        with warnings.catch_warnings(action="always"), process.mending_compilation_cache():
            compile_afresh()
    finally:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", least)
    assert entry.stat().st_size > 50


@pytest.mark.parametrize("steps", [2, 12])
@pytest.mark.slow
def test_profile_writes_a_trace_with_named_scopes_and_changes_no_result(cli, text, tmp_path, steps):
    cli("train", *flags("gpt", text, steps=steps), "--workdir", tmp_path / "plain")
    cli("train", *flags("gpt", text, steps=steps), "--workdir", tmp_path / "traced", "--profile")
    (trace,) = (tmp_path / "traced/profile").glob("plugins/profile/*/*.xplane.pb")
    assert all(scope in trace.read_bytes() for scope in (b"train_step)/optimizer/", b"/mlp/up/", b"cross_entropy"))
    assert losses(tmp_path / "traced") == losses(tmp_path / "plain")


def test_logging_does_not_load_torch_and_leaves_it_importable(tmp_path):
    (tmp_path / "torch.py").write_text("print('loaded')\nTensor = None")
    program = (
        "import pathlib, bertgpt.training.metrics as m; m.Writer(pathlib.Path('run'), 0); print('logged'); import torch"
    )
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.split() == ["logged", "loaded"], done.stderr
