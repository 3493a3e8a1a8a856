import importlib.util
import runpy

import pytest


@pytest.fixture(autouse=True)
def no_extras(monkeypatch):
    find, missing = importlib.util.find_spec, ("tensorflow_datasets", "apache_beam", "lm_eval", "libtpu")
    monkeypatch.setattr("importlib.util.find_spec", lambda name, *rest: None if name in missing else find(name, *rest))


def test_each_missing_extra_says_what_to_install(cli, text, tmp_path, tokenizer):
    tokenizer.save(tmp_path / "tokenizer")
    prepare = "prepare", "--tokenizer", tmp_path / "tokenizer", "--out", tmp_path / "out"
    assert "pip install 'bertgpt[tfds]'" in cli.refusal(*prepare, "tfds:c4")
    assert "pip install 'bertgpt[beam]'" in cli.refusal(*prepare, text, "--apache-beam=--runner=DirectRunner")
    assert cli.json("plan", "--config=gpt:small", "--on=v5e-8")["estimated"]
    with pytest.raises(SystemExit, match=r"pip install 'bertgpt\[harness\]'"):
        runpy.run_path(importlib.util.find_spec("bertgpt.harness").origin, run_name="__main__")
