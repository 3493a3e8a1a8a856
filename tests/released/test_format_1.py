"""A run, its corpus and its export, a LoRA run and a sweep, as the first release wrote them, with the figures it gave.

The sweep's runs have lost their checkpoints and tokenizers, for size. /ROOT stands for the folder that holds them all.
"""

import json
import shutil
from pathlib import Path

import pytest
from helpers import losses, released

from bertgpt import storage


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(released(tmp_path))


@pytest.mark.parametrize("model", ["run", "export"])
def test_they_load(cli, model):
    (found,) = cli.json("score", model, "The cat purrs")["results"]
    assert found == {"log_probability": pytest.approx(-46.16108, abs=1e-3), "tokens": 8}


def test_the_run_resumes_on_its_corpus_and_is_reported(cli):
    cli("train", "--config=run", "--config.steps=8", "--workdir=run")
    assert losses("run")[4:7] == pytest.approx([5.63311, 5.41716, 5.28626], abs=1e-4)
    assert cli.json("report", "run")["results"][0]["rank"] == 1


def test_the_lora_run_predicts_and_resumes_without_its_parent(cli):
    shutil.rmtree("export")
    assert cli.json("predict", "tuned", "The cat purrs")["results"][0]["scores"]["cat"] == pytest.approx(
        0.56516, abs=1e-4
    )
    cli("train", "--config=tuned", "--config.steps=8", "--workdir=tuned")
    assert losses("tuned")[-3:] == pytest.approx([0.55976, 0.55976, 0.45030], abs=1e-4)


def test_the_sweep_is_judged_and_found_to_be_finished(cli):
    for found in (cli.json("report", "sweep")["sweeps"][0], cli.json("sweep", "question.py", "--workdir=sweep")):
        slow = found["results"][1]
        assert (slow["difference"], slow["verdict"]) == (pytest.approx(0.2242065), "within noise")


@pytest.mark.parametrize(
    "file, command",
    [
        ("run/run.json", "info run"),
        ("run/checkpoints/4/progress/metadata", "score run The"),
        ("run/tokenizer/bertgpt-tokenizer.json", "score run The"),
        ("export/bertgpt-model.json", "score export The"),
        ("corpus/corpus.json", "batch --config=run"),
        ("sweep/sweep.json", "report sweep"),
        ("sweep/slow/seed-0/result.json", "report sweep"),
    ],
)
def test_a_newer_format_is_refused_by_name(cli, file, command):
    record = json.loads(Path(file).read_text()) | {"format": 99}
    if "checkpoints" in file:
        del record["fingerprint"]
        record["fingerprint"] = storage.fingerprint(record)
    Path(file).write_text(json.dumps(record))
    said = cli.refusal(*command.split())
    assert "format 99" in said and file.removesuffix("/progress/metadata") in said and "upgrade" in said
