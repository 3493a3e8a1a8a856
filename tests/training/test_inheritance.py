"""What a run takes from `init`, from a prepared corpus and from its task, and what it records of them."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
from helpers import flags, labelled, make_job, write_jsonl

import bertgpt
from bertgpt.checkpoints import runs
from bertgpt.inference.decoding.options import Generation
from bertgpt.training import first_state, setup


def test_init_names_the_model_keys_that_it_overrules(text, trained, capsys):
    parent = trained("gpt")
    for keys, warning in (({"model__dropout": 0.3}, ""), ({"model__norm": "rms"}, "model.norm=rms (it has layer)")):
        job = make_job("gpt", text, init=str(parent), **keys)
        capsys.readouterr()
        setup.describe(job, setup.make_trainer(job))
        warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("warning")]
        assert [line.rpartition(": ")[2] for line in warnings] == ([warning] if warning else [])


def test_init_does_not_inherit_generation_settings(text, trained, tmp_path):
    dataclasses.replace(bertgpt.load(trained("gpt")), generation=Generation(beams=3)).save(tmp_path / "parent")
    assert bertgpt.load(tmp_path / "parent").generation.beams == 3
    assert make_job("gpt", text, init=str(tmp_path / "parent")).data.generation == Generation()


@pytest.mark.parametrize("how", ["repeat", "interpolate"])
def test_learned_positions_can_be_lengthened(text, trained, tmp_path, how):
    keys = {"init": str(trained("gpt")), "seq_len": 64}
    with pytest.raises(bertgpt.UserError, match="set extend_positions=repeat or interpolate"):
        _ = make_job("gpt", text, **keys).model
    job = make_job("gpt", text, extend_positions=how, **keys)
    new = first_state.find(job, setup.make_trainer(job), runs.Run(tmp_path)).state.params["decoder"]["positions"]
    old = bertgpt.load(trained("gpt")).params["decoder"]["positions"]
    if how == "repeat":
        np.testing.assert_array_equal(new, np.concatenate([old, old]))
    else:
        np.testing.assert_allclose(new[1:-1:2], 0.75 * old[:-1] + 0.25 * old[1:], atol=1e-6)


@pytest.mark.slow
def test_a_tasks_settings_reach_predict_and_eval_through_every_format(trained, tmp_path):
    rows = [{"question": "Who?", "context": x["text"], "answer": x["name"]} for x in labelled(24)]
    data = write_jsonl(tmp_path / "qa.jsonl", rows)
    overrides = {"steps": 2, "batch_size": 8, "task.longest_answer": 1, "precision": "float32"}
    in_training = bertgpt.finetune(trained("gpt"), "qa", data, tmp_path / "run", valid=data, overrides=overrides)
    for format in ("hf", "bertgpt"):
        bertgpt.export(tmp_path / "run", tmp_path / format, format)
    for name in ("run", "hf", "bertgpt"):
        model = bertgpt.load(tmp_path / name)
        answers = [found["answer"] for found in model.predict(["Who?"] * 24, [row["context"] for row in rows])]
        assert model.labelled_task("qa").longest_answer == 1 and not any(" " in answer.strip() for answer in answers)
        assert bertgpt.evaluate_model(model, "qa", data)["metrics"] == pytest.approx(in_training["metrics"], abs=1e-4)


@pytest.fixture
def corpus(text, tmp_path):
    options = {"kind": "bpe", "vocab_size": 200, "lowercase": True, "normalize": "nfkc", "special": ["<mine>"]}
    bertgpt.train_tokenizer(text, tmp_path / "tokenizer", **options)
    bertgpt.prepare(text, tmp_path / "tokenizer", tmp_path / "corpus")
    return tmp_path / "corpus", options


def test_a_run_records_the_tokenizer_of_its_corpus(cli, corpus, tmp_path):
    folder, options = corpus
    command = "train", *flags("gpt", folder, model__decoder_layers=1, steps=6), "--workdir", tmp_path / "run"
    cli(*command)
    assert json.loads((tmp_path / "run/run.json").read_text())["config"]["tokenizer"] == options | {"path": None}
    shutil.rmtree(tmp_path / "run/checkpoints/6")
    assert "Resuming" in cli(*command).err


def test_a_corpus_in_a_bucket_gives_a_sweep_its_vocabulary_and_a_plan_its_epochs(corpus, text, bucket, tmp_path):
    folder, _ = corpus
    bertgpt.prepare(text, tmp_path / "tokenizer", str(bucket))
    experiment = bertgpt.Experiment(base="gpt", variants={"a": {}}, seeds=1, config={"epochs": 2})
    local, remote = (
        bertgpt.sweep(experiment, dry_run=True, overrides={"data.train": str(x)}) for x in (folder, bucket)
    )
    assert local == remote
    plan = bertgpt.plan("gpt", "v5e-8", overrides={"data.train": str(bucket), "epochs": 2})
    assert (plan["steps"], plan["vocab_size"]) == (local["results"][0]["steps"], 200)
