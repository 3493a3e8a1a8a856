import io
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import flags

from bertgpt.cli import COMMANDS, demo


@pytest.mark.slow
def test_help_has_an_example_and_loads_nothing_heavy():
    program = f"""
import contextlib, sys
from bertgpt.cli import main
for command in [[], *([name] for name in {COMMANDS})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {{"jax", "numpy", "rich"}} & sys.modules.keys()
import bertgpt, jax._src.xla_bridge
[getattr(bertgpt, name) for name in bertgpt.__all__], bertgpt.get_config("bert")
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    shown = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    assert shown.count("\nexample") == len(COMMANDS) + 1


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"data__train": "nowhere/*.txt"}, "no such file"),
        ({"data__train": ""}, "data.train is not set"),
        ({"data__train": "empty.txt"}, "holds no text"),
        ({"data__valid": "empty.txt"}, "holds no text"),
        ({"data__train": "s3://bucket/text"}, "start with gs://"),
        ({"data__weights": "1,2"}, "2 weights for 1 sources"),
        ({"optim__lrr": 1}, "unknown config key optim.lrr: the nearest is optim.lr"),
        ({"lr": 1}, "the nearest is optim.lr"),
        ({"task__mask_rate": 0.2}, "task.mask_rate for task causal"),
        ({"task__name": "masked"}, "needs model.encoder_layers"),
        ({"task__name": "nope"}, "task.name=nope is unknown"),
        ({"steps": "1.5"}, "steps must be a whole number"),
        ({"data__seed": "1e20"}, "data.seed must be from 0"),
        ({"steps": 0}, "steps must be at least 1"),
        ({"optim__lr": "nan"}, "optim.lr must be a number"),
        ({"optim__schedule": "step"}, "one of constant, linear"),
        ({"data__isolate": "maybe"}, "true or false"),
        ({"model__heads": 5}, "model.heads=5 does not divide model.width=32"),
        ({"model__context": 16}, "longer than model.context"),
        ({"accumulate": 3}, "batch_size=8 must be a multiple"),
        ({"mesh__tensor": 2}, "does not fit the 1 device"),
        ({"mesh__data": -1, "mesh__fsdp": -1}, "only one mesh axis"),
        ({"tokenizer__vocab_size": 50_000}, "too large for this text"),
        ({"tokenizer__path": "nowhere"}, "nowhere"),
        ({"attention_kernel": "cudnn"}, "needs an NVIDIA GPU"),
        ({"branch": "nowhere@5"}, "no such directory"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line_before_anything_is_compiled_or_written(
    cli, text, tmp_path, monkeypatch, overrides, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("bertgpt.training.step.Trainer.new_state", None)
    (tmp_path / "empty.txt").write_text(" \n")
    said = cli("train", *flags("gpt", text, **overrides), "--workdir", "runs/new", status=2).err
    assert message in said and said.count("\n") == 1
    assert not (tmp_path / "runs").exists()


def test_other_mistakes(cli, text, trained):
    assert "model.token_types=2" in cli.refusal("info", "--config", "roberta", "--config.task.nsp=true")
    assert "nearest is train" in cli.refusal("trian")
    assert "--workdir" in cli.refusal("train", "--config", "gpt", "--work", "x")
    assert "tiny, base, large" in cli.refusal("info", "--config", "roberta:huge")
    assert "modern_gpt" in cli.refusal("info", "--config", "gtp")
    assert "holds no run" in cli.refusal("train", *flags("gpt", text), "--workdir", text.parent)
    assert "not a run directory" in cli.refusal("score", text.parent, "x")
    assert "inside it are run, tuned" in cli.refusal("score", Path(__file__).parents[1] / "released/format-1", "x")
    assert "too long to be the name" in cli.refusal("generate", "Once upon a time " * 20, "x")
    assert "--config.KEY=VALUE" in cli.refusal("info", "--config=gpt", "--steps", "20")
    assert "is an encoder" in cli.refusal("generate", trained("modern_bert"), "The")
    assert "is a decoder" in cli.refusal("fill", trained("modern_gpt"), "The [MASK]")
    assert "text 2 has no [MASK]" in cli.refusal("fill", trained("modern_bert"), "The [MASK]", "The")
    assert "top-p" in cli.refusal("generate", trained("modern_gpt"), "The", "--top-p", 2)
    assert "cannot read" in cli.refusal("score", trained("modern_gpt"), "--input", "nowhere.txt")


def test_texts_come_from_arguments_files_or_stdin(cli, trained, tmp_path, monkeypatch):
    texts, run = ["The cat purrs", "The cat barks"], trained("modern_gpt")
    expected = cli.json("score", run, texts[0], "--precision", "float32", texts[1])
    assert expected["results"][0]["log_probability"] > expected["results"][1]["log_probability"] + 2
    (tmp_path / "a.txt").write_bytes("\r\n\r\n".join(texts).encode("utf-8-sig"))
    assert cli.json("score", run, "--input", tmp_path / "a.txt") == expected
    piped = "\n".join(json.dumps({"prompt": text}) for text in texts).encode()
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(piped))))
    assert cli.json("score", run, "--input", "-", "--text", "prompt") == expected


def test_generate_and_fill_print_for_people(cli, trained):
    assert cli("generate", trained("modern_gpt"), "The cow", "--max-new-tokens", 2).out == "The cow moos at\n"
    assert cli("fill", trained("modern_bert"), "The cow [MASK] at", "--top", 1).out.split()[-2] == "moos"


def test_batch_shows_masks_and_targets(cli, text, trained):
    options = flags("bert", text, task__mix="1,0,0")
    rows = cli.json("batch", *options, "--step", 3)["results"]
    assert len(rows) == 8 and all(row["inputs"].count("<mask>") == len(row["target_ids"]) for row in rows)
    assert cli("batch", *options, "--step", 3).out.count("[<mask>→") == sum(len(row["target_ids"]) for row in rows)
    of_run = cli.json("batch", "--config", trained("modern_gpt"), "--step", 9)
    assert of_run == cli.json("batch", *flags("modern_gpt", text, batch_size=16), "--step", 9)


@pytest.mark.slow
@pytest.mark.exhaustive  # `.ci/install` runs the demo too.
def test_the_demo_ends_with_fills_a_sample_and_a_plot(cli, tmp_path):
    shown = cli("demo", "--workdir", tmp_path, "--steps=2").out
    assert all(text in shown for text in (*demo.GAPS, demo.PROMPT, "bertgpt train"))
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_embed_and_search(cli, trained, tmp_path):
    run, texts = trained("modern_bert"), ["The cat purrs", "The owl hoots"]
    found = cli.json("embed", run, *texts, "--out", tmp_path / "new/vectors.npy")["results"]
    assert np.load(tmp_path / "new/vectors.npy").tolist() == [result["vector"] for result in found]
    (tmp_path / "documents.txt").write_text("\n".join(texts))
    (result,) = cli.json("search", run, "--documents", tmp_path / "documents.txt", "The owl hoots at")["results"]
    assert [hit["index"] for hit in result["hits"]] == [1, 0]
    assert "from 0 (the embeddings) to 2" in cli.refusal("embed", run, "The", "--layer", 3)


def test_a_terminal_gets_the_same_text_as_a_pipe(cli, trained, monkeypatch):
    command = "generate", trained("modern_gpt"), "The cow", "--max-new-tokens", 9
    piped = cli(*command).out
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert cli(*command).out == piped
