"""A run, its corpus and its export, as the first release wrote them, with the figures that it gave."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import losses


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy"))


@pytest.mark.parametrize("model", ["run", "export"])
def test_they_load(cli, model):
    (found,) = cli.json("score", model, "The cat purrs")["results"]
    assert found == {"log_probability": pytest.approx(-46.16108, abs=1e-3), "tokens": 8}


def test_the_run_resumes_on_its_corpus_and_is_reported(cli):
    cli("train", "--config=run", "--config.steps=8", "--workdir=run")
    assert losses("run")[4:7] == pytest.approx([5.63311, 5.41716, 5.28626], abs=1e-4)
    assert cli.json("report", "run")["results"][0]["rank"] == 1


@pytest.mark.parametrize(
    "file, command",
    [
        ("run/run.json", "info run"),
        ("run/checkpoints/4/progress/metadata", "score run The"),
        ("run/tokenizer/bertgpt-tokenizer.json", "score run The"),
        ("export/bertgpt-model.json", "score export The"),
        ("corpus/corpus.json", "batch --config=run"),
    ],
)
def test_a_newer_format_is_refused_by_name(cli, file, command):
    record = json.loads(Path(file).read_text()) | {"format": 99}
    Path(file).write_text(json.dumps(record))
    said = cli.refusal(*command.split())
    assert "format 99" in said and file.removesuffix("/progress/metadata") in said and "upgrade" in said
