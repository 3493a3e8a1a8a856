import contextlib
import csv
import json
import shutil

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import exhaustive, labelled, released, results, rows, slow, snapshot, write_jsonl

import bertgpt
from bertgpt.checkpoints import checkpoint, runs
from bertgpt.model.layers import Dense
from bertgpt.model.stack import unstack
from bertgpt.training import loop, setup, validation
from bertgpt.training.job import Job
from bertgpt.utils import records

RECORDS = {
    "classify": lambda x: {"text": x["text"], "label": x["animal"]},
    "multilabel": lambda x: {"text": x["text"], "labels": [x["animal"], *["short"] * (len(x["animal"]) == 3)]},
    "regress": lambda x: {"text": x["text"], "score": 2000 + 100 * len(x["sound"] + x["animal"])},
    "tag": lambda x: {"tokens": x["text"].split()[:5], "tags": ["O", "B-ACT", "I-ACT", "O", "B-NAME"]},
    "qa": lambda x: {"question": "at", "context": x["text"].partition(".")[0], "answer": x["animal"]},
    "text2text": lambda x: {"source": x["animal"], "target": x["sound"]},
    "contrastive": lambda x: {"query": x["animal"], "document": x["sound"]},
}
QUICK = ("--config.batch_size=16", "--config.steps=60", "--config.eval.every=30", "--config.optim.lr=5e-3")


@pytest.fixture
def tune(trained, tmp_path):
    def command(recipe, task, *more, run="run"):
        train, valid = (write_jsonl(tmp_path / f"{n}.jsonl", map(RECORDS[task], labelled(n, n))) for n in (160, 32))
        model = trained(recipe) if isinstance(recipe, str) else recipe
        return (
            "finetune",
            model,
            "--task",
            task,
            "--train",
            train,
            "--valid",
            valid,
            "--workdir",
            tmp_path / run,
            *QUICK,
            *more,
        )

    return command


@pytest.mark.parametrize(
    ("recipe", "task", "metric", "arguments", "expected"),
    [
        ("modern_bert", "classify", "accuracy", ["The owl hoots at bodega."], {"label": "owl"}),
        slow("modern_bert", "multilabel", "f1", ["The owl hoots at bodega."], {"labels": ["owl", "short"]}),
        slow(
            "modern_bert",
            "regress",
            "spearman",
            ["The frog croaks at bodega."],
            {"score": pytest.approx(3000, abs=150)},
        ),
        slow(
            "modern_bert",
            "qa",
            "f1",
            ["at", "--context", "The cow moos at bo"],
            {"answer": "cow", "start": 4, "end": 7},
        ),
        slow("gpt", "text2text", "exact_match", ["dog"], {"text": "barks"}),
        slow("t5", "text2text", "exact_match", ["dog"], {"text": "barks"}),
        exhaustive("t5", "tag", "f1", ["The cow moos"], {}),
        slow("modern_bert", "contrastive", "mrr", None, None),
    ],
)
def test_each_task_is_learnt_scored_and_exported(cli, tune, tmp_path, recipe, task, metric, arguments, expected):
    longer = []
    if task in ("text2text", "contrastive"):  # These have the most to unlearn.
        longer = ["--config.steps=240", "--config.eval.every=120", "--config.optim.lr=1e-2"]
    found = cli.json(*tune(recipe, task, *longer))
    low, high = found["intervals"][metric]
    assert low <= found["metrics"][metric] <= high and found["metrics"][metric] > 0.85
    assert (found["train_examples"], found["examples"]) == (160, 6 if task == "contrastive" else 32)

    cli("export", tmp_path / "run", "--out", tmp_path / "hf")
    again = cli.json("eval", tmp_path / "hf", "--task", task, "--data", tmp_path / "32.jsonl")
    assert again["metrics"][metric] == pytest.approx(found["metrics"][metric], abs=1e-3)
    for model in ("run", "hf") if arguments else ():
        (result,) = cli.json("predict", tmp_path / model, *arguments)["results"]
        assert {key: result[key] for key in expected} == expected
        assert task != "tag" or [(e["type"], e["start"], e["end"]) for e in result["entities"]] == [("ACT", 4, 12)]


@pytest.mark.slow
def test_a_model_remembers_how_it_was_taught_to_pool(cli, tune, tmp_path):
    found = cli.json(*tune("modern_bert", "contrastive", "--config.task.pooling=first", "--config.steps=2"))
    cli("export", tmp_path / "run", "--out", tmp_path / "hf")
    for model in (tmp_path / "run", tmp_path / "hf"):
        usual, first, mean = (
            cli.json("embed", model, "The cat", *pool) for pool in ([], ["--pool=cls"], ["--pool=mean"])
        )
        assert usual == first != mean
        again = cli.json("eval", model, "--task=retrieval", "--data", tmp_path / "32.jsonl")
        assert again["metrics"]["loss"] == pytest.approx(found["metrics"]["loss"], abs=1e-3)


@pytest.mark.slow
def test_lora_saves_only_the_adapter_needs_no_parent_and_resumes_exactly(cli, tune, trained, tmp_path, monkeypatch):
    parent = shutil.copytree(trained("modern_bert"), tmp_path / "parent")
    whole = cli.json(*tune(parent, "classify", "--lora=2", run="whole"))
    with monkeypatch.context() as patch:
        patch.setattr(loop.hosts, "stop_requests", lambda: contextlib.nullcontext(iter([False] * 16 + [True]).__next__))
        cli(*tune(parent, "classify", "--lora=2"), status=75)
    base = bertgpt.load(parent).params
    shutil.rmtree(parent)
    assert cli.json(*tune(parent, "classify", "--lora=2")) == whole and results(tmp_path / "run") == results(
        tmp_path / "whole"
    )
    assert whole["metrics"]["accuracy"] > 0.85 and whole["trained_parameters"] < 0.2 * whole["parameters"]

    run, merged = runs.Run(tmp_path / "run"), bertgpt.load(tmp_path / "run@last")
    job = Job(bertgpt.config.resolve(run.config()), run)
    saved = checkpoint.restore(run.checkpoints, {"params": setup.make_trainer(job).abstract_state.params}).trees[
        "params"
    ]
    assert saved.keys() == {"lora", "head_classify", "transform"}
    np.testing.assert_array_equal(merged.params["embedding"], base["embedding"])

    def beside(call, arguments, options, context):  # LoRA as a second path through each layer, with nothing merged.
        y, path = call(*arguments, **options), context.module.path
        if not (isinstance(context.module, Dense) and path[0] == "encoder"):
            return y
        factors, layer = saved["lora"]["encoder"]["layers"][path[2]][path[3]], int(path[1].removeprefix("layer_"))
        return y + 16 / 2 * arguments[0] @ factors["down"][layer] @ factors["up"][layer]

    batch, unmerged = (
        rows(merged.module, [merged.tokenizer.encode("The cat purrs")]),
        unstack(merged.params | {"encoder": base["encoder"]}),
    )
    with nn.intercept_methods(beside):
        expected = merged.apply(unmerged, batch)
    np.testing.assert_allclose(merged.apply(merged.params, batch), expected, atol=1e-4)
    assert np.abs(merged.apply(unmerged, batch) - expected).max() > 0.1


@pytest.mark.slow
def test_a_frozen_body_stays_and_its_layer_mix_is_reported(cli, tune, trained, tmp_path):
    found = cli.json(*tune("modern_bert", "tag", "--frozen", "--config.unroll=false"))
    weights, before, after = (
        found["layer_weights"],
        bertgpt.load(trained("modern_bert")),
        bertgpt.load(tmp_path / "run"),
    )
    assert (
        len(weights) == 3
        and sum(weights) == pytest.approx(1)
        and np.ptp(weights) > 0.02
        and found["metrics"]["f1"] > 0.8
    )
    jax.tree.map(np.testing.assert_array_equal, before.params["encoder"], after.params["encoder"])
    assert "mix_layers" in cli.refusal("export", tmp_path / "run", "--out", tmp_path / "hf")
    cli("export", tmp_path / "run", "--out", tmp_path / "own", "--format", "bertgpt")
    assert bertgpt.load(tmp_path / "own").layer_weights == weights


def test_the_best_checkpoint_outlasts_pruning_and_is_the_run_s_model(cli, tune, tmp_path, monkeypatch):
    marks = iter([0.5, 0.9, float("nan"), 0.6, 0.7, 0.8])
    monkeypatch.setattr(validation, "on_examples", lambda *_: {"valid/loss": 1.0, "valid/accuracy": next(marks)})
    more = "--config.eval.every=10", "--config.checkpoint.every=10", "--config.checkpoint.keep=1"
    found, run = (
        cli.json(*tune("modern_bert", "classify", *more, "--predictions", tmp_path / "rows.csv")),
        tmp_path / "run",
    )
    assert found["step"] == 20 and runs.saved_steps(run / "checkpoints") == [20, 60]
    assert [cli.json("info", f"{run}{which}")["step"] for which in ("", "@best", "@last")] == [20, 20, 60]
    written = list(csv.DictReader((tmp_path / "rows.csv").read_text().splitlines()))
    assert np.mean([row["label"] == row["expected"] for row in written]) == found["metrics"]["accuracy"]

    asked = cli.json("predict", run, "--input", tmp_path / "32.jsonl")["results"]
    assert [one["scores"] for one in asked] == [pytest.approx(json.loads(row["scores"])) for row in written]
    before = snapshot(run)
    assert "optim.lr" in cli.refusal(*tune("modern_bert", "classify", *more, "--config.optim.lr=1"))
    assert snapshot(run) == before


@pytest.mark.parametrize("step, damage, chosen", [(20, "0.", 10), (10, "9", 20), (20, '"', 10)])
def test_a_damaged_merit_is_neither_believed_nor_passed_over_in_silence(cli, tmp_path, step, damage, chosen):
    checkpoints = released(tmp_path) / "tuned/checkpoints"
    for number in (10, 20):
        record = runs.progress(shutil.copytree(checkpoints / "4", checkpoints / str(number)))
        record["progress"]["merit"] = number
        text = json.dumps(records.seal(record))
        text = text.replace('"merit": ', f'"merit": {damage}') if number == step else text
        (checkpoints / f"{number}/progress/metadata").write_text(text)
    output = cli("info", checkpoints.parent, "--json")
    assert json.loads(output.out)["step"] == chosen and f"checkpoints/{step} is damaged" in output.err


def test_a_damaged_best_checkpoint_is_refused_with_the_steps_that_remain(cli, tmp_path):
    checkpoints = released(tmp_path) / "tuned/checkpoints"
    shutil.copytree(checkpoints / "4", checkpoints / "2")
    shutil.rmtree(checkpoints / "4/params")
    assert cli.refusal("embed", checkpoints.parent, "a").endswith("RUN@STEP names another: the run also has [2]")
    assert cli.json("embed", f"{checkpoints.parent}@2", "a")["results"]


@pytest.mark.slow
def test_further_causal_training_holds_text_out_and_lowers_its_loss(cli, trained, tmp_path):
    text = tmp_path / "new.txt"
    text.write_text("<|endoftext|>".join(f"The {x['sound']} {x['animal']} at {x['name']}." for x in labelled(400)))
    before = cli.json("eval", trained("gpt"), "--task", "causal", "--data", text, "--limit", 40)["metrics"]["loss"]
    after = cli.json(
        "finetune", trained("gpt"), "--task", "causal", "--train", text, "--workdir", tmp_path / "run", *QUICK
    )
    assert after["metrics"]["loss"] < before - 0.5 and 320 < after["train_examples"] < 390


def test_faults_are_refused_before_anything_is_written(cli, tune, trained, tmp_path):
    odd = write_jsonl(
        tmp_path / "odd.jsonl", [{"text": "The cat", "label": "cat"}, {"text": "The yak", "label": "yak"}]
    )
    for message, arguments in {
        "odd.jsonl, line 2: the label 'yak' was not seen": tune("gpt", "classify", "--valid", odd),
        "line 2: the label 'yak'": tune("gpt", "classify", "--test", odd),
        "needs a model with a decoder": tune("modern_bert", "text2text"),
        "accumulate must be 1": tune("gpt", "contrastive", "--config.accumulate=2"),
        "would learn nothing": tune("gpt", "text2text", "--frozen"),
        "eval.best must be one of accuracy": tune("gpt", "classify", "--config.eval.best=bleu"),
        "no column 'body': it has 'text', 'label'": tune("gpt", "classify", "--text=body"),
        "is an input": tune("gpt", "classify", "--predictions", tmp_path / "32.jsonl"),
        "has no task head": ("predict", trained("gpt"), "The cat"),
    }.items():
        assert message in cli.refusal(*arguments) and not (tmp_path / "run").exists()


@pytest.mark.torch
@pytest.mark.parametrize(
    ("recipe", "task"), [("gpt", "classify"), exhaustive("t5", "classify"), ("modern_bert", "regress")]
)
def test_transformers_gives_the_same_predictions_for_pairs(cli, tune, tmp_path, recipe, task):
    hf = pytest.importorskip("transformers")
    cli(*tune(recipe, task, "--lora=2", "--config.steps=4"))
    cli("export", tmp_path / "run", "--out", tmp_path / "hf")
    theirs, pair = hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "hf"), ("The cat purrs", "The dog")
    logits = theirs(**hf.AutoTokenizer.from_pretrained(tmp_path / "hf")(*pair, return_tensors="pt")).logits[0].detach()
    (ours,) = bertgpt.load(tmp_path / "run").predict([pair])
    if task == "regress":
        assert ours["score"] == pytest.approx(float(logits), rel=1e-4)
    else:
        expected = dict(zip(theirs.config.id2label.values(), logits.softmax(0).tolist(), strict=True))
        assert ours["scores"] == pytest.approx(expected, abs=1e-4)
