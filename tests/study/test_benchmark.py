import json

import numpy as np
import pytest
from helpers import write_glue
from hub_server import card, parquet

import bertgpt
from bertgpt.checkpoints import runs
from bertgpt.study import steps, suites
from bertgpt.training import metrics


@pytest.fixture(scope="module")
def glue(tmp_path_factory):
    return write_glue(tmp_path_factory.mktemp("glue"))


def test_the_protocol_is_berts():
    tasks = {task.name: task for task in suites.expand(bertgpt.Benchmark())}
    scored = [metric for task in tasks.values() for metric in task.scores.values()]
    assert len(scored) == 9 and {"cola/matthews", "mrpc/f1_binary", "qqp/f1_binary", "stsb/spearman"} < set(scored)
    assert tasks["mnli"].mismatched == "tfds:glue/mnli:validation_mismatched"
    assert tasks["mrpc"].config["task.labels"][1] == "equivalent"
    assert all((task.config["batch_size"], task.config["epochs"]) == (32, 3) for task in tasks.values())


@pytest.mark.slow
def test_every_task_is_scored_on_its_own_files_and_averaged(cli, trained, glue, tmp_path):
    options = "--config.optim.lr=3e-3", "--config.steps=30", "--seeds=2", f"--out={tmp_path}/glue.tex"
    (found,) = cli.json("benchmark", trained("modern_bert"), "--data", glue, *options, "--workdir", tmp_path / "out")[
        "results"
    ]
    assert list(found["tasks"]) == ["cola", "sst2", "mrpc", "mnli", "mnli_mismatched"]
    assert all(task["score"] > 0.8 and task["lr"] == 3e-3 for task in found["tasks"].values())
    assert found["average"] == pytest.approx(np.mean([task["score"] for task in found["tasks"].values()]))
    assert "The average lacks qqp, stsb, qnli, rte" in (tmp_path / "glue.tex").read_text()

    (trial,) = tmp_path.glob("out/*/seed-0")
    scores = json.loads((trial / "result.json").read_text())["metrics"]
    assert scores["mnli/loss"] != scores["mnli/mismatched_loss"]
    assert scores["cola/matthews"] == metrics.read(trial / "then/cola")[-1]["valid/matthews"]


@pytest.mark.slow
def test_the_hubs_copy_is_read_with_its_class_names(hub, trained, tmp_path):
    rows = [
        {
            "sentence1": f"The {'cat' if number % 3 == 0 else 'dog'}.",
            "sentence2": "So",
            "label": int(number % 3 == 0),
            "idx": number,
        }
        for number in range(90)
    ]
    features = {"label": {"names": ["not_equivalent", "equivalent"], "_type": "ClassLabel"}}
    content = parquet(rows, {"huggingface": json.dumps({"info": {"features": features}})})
    splits = {split: f"mrpc/{split}-00000-of-00001.parquet" for split in ("train", "validation")}
    hub.push("nyu-mll/glue", {"README.md": card(mrpc=splits)} | dict.fromkeys(splits.values(), content))
    overrides = {"optim.lr": 3e-3, "steps": 30}
    found = bertgpt.benchmark(trained("modern_bert"), "hf", tmp_path, tasks="mrpc", seeds=1, overrides=overrides)
    assert found["results"][0]["tasks"]["mrpc"]["score"] == 1

    for path in splits.values():
        (tmp_path / "copy" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "copy" / path).write_bytes(content)
    (task,) = suites.expand(bertgpt.Benchmark("glue", str(tmp_path / "copy")))
    assert task.config["task.labels"] == ("not_equivalent", "equivalent")


def test_a_result_records_every_file_that_it_scored(tokenizer, tmp_path):
    write_glue(tmp_path)
    then = [bertgpt.Benchmark("glue", str(tmp_path)), bertgpt.Evaluate("perplexity", f"{tmp_path}/MNLI/dev_m*.tsv")]
    resolved = steps.resolve(then, {}, {})
    before = steps.all_conditions(resolved, tokenizer)
    with (tmp_path / "MNLI/dev_mismatched.tsv").open("a") as file:
        file.write("one more\n")
    after = steps.all_conditions(resolved, tokenizer)
    assert {name for name in before if before[name] != after[name]} == {"mnli", "glue", "perplexity"}


def test_an_evaluations_check_finds_what_eval_would(tmp_path):
    for name in ("valid_text_document.bin", "valid_text_document.idx"):
        (tmp_path / name).touch()

    def check(name):
        steps.check(bertgpt.Evaluate("perplexity", str(tmp_path / name)), read_data=True)

    for name in ("valid_text_document", "valid_????_document.bin"):
        check(name)
    with pytest.raises(bertgpt.UserError, match="no file matches it"):
        check("train_*.bin")


@pytest.mark.slow
def test_each_model_gets_its_own_rate(trained, glue, tmp_path):
    models = [trained("modern_bert"), trained("gpt")]
    found = bertgpt.benchmark(models, glue, tmp_path, tasks="SST-2", seeds=1, overrides={"steps": 5})
    for result, trial in zip(found["results"], sorted(tmp_path.glob("*/seed-0"), reverse=True), strict=True):
        assert result["tasks"]["sst2"]["lr"] == runs.Run(trial / "then/sst2").config()["optim.lr"]
        assert len(list((tmp_path / "tuning" / trial.parent.name).glob("*/seed-*"))) >= 3


def test_what_is_missing_is_named_before_any_run(cli, trained, glue, tmp_path):
    def refusal(*options, model=None):
        return cli.refusal("benchmark", model or trained("gpt"), *options, "--workdir", tmp_path / "out")

    assert "has no folder for rte" in refusal("--data", glue, "--tasks=sst2,rte")
    assert "the nearest is cola" in refusal("--data", glue, "--tasks=colla")
    assert "no folder for a task" in refusal("--data", glue / "CoLA")
    assert "nowhere" in refusal("--data", glue, model="nowhere")
    assert not (tmp_path / "out").exists()


def test_flags_for_other_steps_and_for_the_suite_keep_apart(glue, text):
    then = [bertgpt.Benchmark(), bertgpt.Evaluate("perplexity", data=str(text))]
    task, evaluation = steps.resolve(then, {"data": str(glue), "tasks": "sst2", "train": "other.tsv"}, {})
    assert task.train == str(glue / "SST-2/train.tsv") and evaluation.data == str(text)
    assert not steps.takes(task, "train") and not steps.takes(task, "sst2.data") and steps.takes(task, "sst2.train")


def test_the_hubs_shards_are_one_split(tmp_path):
    names = ["train-00000-of-00002.parquet", "train-00001-of-00002.parquet", "validation-00000-of-00001.parquet"]
    (tmp_path / "rte").mkdir()
    for name in names:
        (tmp_path / "rte" / name).touch()
    (task,) = suites.expand(bertgpt.Benchmark(data=str(tmp_path)))
    assert task.train.count(".parquet") == 2 and task.valid.endswith(names[2])
