"""A run, its corpus and its export, as the first release wrote them, with the figures that it gave."""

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
