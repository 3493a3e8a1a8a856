import json
import shutil

import hub_server
import numpy as np
import pytest
from helpers import SMALL, labelled, write_jsonl
from hub_server import card, parquet
from scipy import stats

import bertgpt
from bertgpt.study import bootstrap, steps, suites
from bertgpt.utils import scores

STORIES = list(labelled(24))
# The last three are labelled wrongly, so that a model that knows the stories is not perfect.
PIQA = [
    {"goal": f"The {story['animal']}", "sol1": story["sound"], "sol2": "zqxj", "label": int(number > 20)}
    for number, story in enumerate(STORIES)
]
LAMBADA = [{"text": f"The {story['animal']} {story['sound']}"} for story in STORIES[:21]] + [{"text": "The cat zq"}] * 3


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("base")
    for file, rows in {"PIQA/valid.jsonl": PIQA, "lambada_openai/lambada_test.jsonl": LAMBADA}.items():
        (root / file).parent.mkdir()
        write_jsonl(root / file, rows)
    return root


@pytest.mark.slow
def test_existing_models_are_scored_once_and_compared_over_the_examples(cli, trained, text, data, tmp_path):
    untrained = tmp_path / "untrained"
    bertgpt.train("gpt", untrained, overrides=SMALL | {"data.train": str(text), "steps": 2, "optim.warmup": 1})
    copy = shutil.copytree(trained("gpt"), tmp_path / "copy")
    command = (
        "benchmark",
        trained("gpt"),
        untrained,
        copy,
        "--suite=base",
        "--data",
        data,
        "--workdir",
        tmp_path / "out",
    )
    found = cli.json(*command, "--seeds=3", "--out", tmp_path / "base.tex")
    good, bad, same = found["results"]
    assert len(list(tmp_path.glob("out/*/seed-*"))) == 3

    piqa, lambada = good["tasks"].values()
    alone = cli.json("eval", trained("gpt"), "--task=choice", "--data", data / "PIQA/valid.jsonl")["metrics"]
    assert piqa["score"] == pytest.approx(2 * alone["accuracy_norm"] - 1) and piqa["lr"] is None
    assert (lambada["score"], lambada["examples"]) == (21 / 24, 24)
    assert good["average"] == pytest.approx((piqa["score"] + lambada["score"]) / 2)
    assert good["interval"][0] < good["average"] < good["interval"][1]
    assert good["bits_per_byte"]["average"] == pytest.approx((alone["bits_per_byte"] + lambada["bits_per_byte"]) / 2)

    assert (bad["verdict"], same["verdict"], same["difference_interval"]) == ("worse", "within noise", [0, 0])
    assert "The average lacks hellaswag" in found["notes"][0] and "One seed" not in str(found["notes"])
    assert r"lambada & " in (tmp_path / "base.tex").read_text()
    assert "worse" in cli("report", tmp_path / "out").out

    shutil.rmtree(copy / "checkpoints/400")
    assert "at step 400, and it is now at 200" in cli.refusal(*command)


@pytest.mark.slow
def test_a_sweep_that_pretrains_is_tested_over_its_seeds(cli, text, data, tmp_path):
    experiment = bertgpt.Experiment(
        base="gpt",
        config=SMALL | {"data.train": str(text), "steps": 10, "optim.warmup": 1},
        variants={"usual": {}, "slow": {"optim.lr": 1e-6}},
        then=bertgpt.Benchmark("base", tasks=["lambada"]),
        metric=["base/bits_per_byte", "base/average"],
        seeds=2,
    )
    found = bertgpt.sweep(experiment, tmp_path, overrides={"then.data": str(data), "then.limit": 8})
    usual, slow = found["results"]
    trials = [json.loads(path.read_text())["metrics"] for path in tmp_path.glob("usual/*/result.json")]
    values = [trial["lambada/bits_per_byte"] for trial in trials]
    assert usual["interval"][1] == pytest.approx(stats.t.interval(0.95, 1, np.mean(values), stats.sem(values))[1])
    assert slow["difference"] > 0 and slow["verdict"] and "the first 8 examples" in str(found["notes"])
    assert "Ranked by valid/bits_per_byte" in cli("report", tmp_path, "--y=bits_per_byte").out


@pytest.mark.slow
def test_the_hubs_data_gives_the_scores_of_files_and_is_not_mixed_with_a_later_commits(
    cli, hub, trained, data, tmp_path
):
    hub.push("baber/piqa", {"README.md": card(default={"validation": "v.parquet"}), "v.parquet": parquet(PIQA)})
    lambada = {"README.md": card(default={"test": "t.parquet"}), "t.parquet": parquet(LAMBADA)}
    hub.push("EleutherAI/lambada_openai", lambada)
    models = [trained("gpt")]

    def benchmark(source, workdir):
        flags = "--suite=base", "--tasks=piqa,lambada", "--data", source, "--workdir", tmp_path / workdir
        return cli.json("benchmark", *models, *flags)

    def report_after(changes, workdir):
        hub.push("EleutherAI/lambada_openai", lambada | changes)
        hub_server.forget()
        benchmark("hf", workdir)
        return cli.json("report", tmp_path / "from-hub", tmp_path / workdir, "--y=lambada/accuracy")

    assert benchmark("hf", "from-hub")["results"] == benchmark(data, "from-files")["results"]
    assert report_after({"LICENSE": b"MIT"}, "licensed")["comparable"]
    edited = report_after({"t.parquet": parquet(LAMBADA[:21] + LAMBADA[:3])}, "edited")
    assert "differ in the data scored" in edited["note"]

    models.append(shutil.copytree(trained("gpt"), tmp_path / "copy"))  # It is scored at the workdir's first commit.
    assert benchmark("hf", "from-hub")["results"][-1]["verdict"] == "within noise"


def test_the_averages_error_is_that_of_paired_examples_and_independent_tasks():
    rng = np.random.default_rng(0)
    control = rng.random(400) < 0.5
    own = control | (rng.random(400) < 0.1)
    tasks = suites.expand(bertgpt.Benchmark("base", "hf", ["boolq", "copa"]))

    def average(correct):
        by_task = {task.name: scores.centred([0.5] * 400, centred=correct) for task in tasks}
        return bootstrap.of_tasks(tasks, by_task)["base/average"]

    differences = 2 * (own.astype(float) - control)
    found = bootstrap.paired_difference(differences.mean(), average(own), average(control))
    assert found.standard_error == pytest.approx(stats.sem(differences) / np.sqrt(2), rel=0.08)
    certain = bootstrap.paired_difference(2, average(np.ones(400)), average(np.zeros(400)))
    assert certain.confidence_interval is None


def test_what_cannot_be_scored_is_named_before_any_run(cli, trained, data, tmp_path):
    def refusal(*options, model="gpt", folder=data):
        arguments = trained(model), "--suite=base", "--data", folder, "--workdir", tmp_path / "out"
        return cli.refusal("benchmark", *arguments, *options)

    assert "modern_bert: it is an encoder" in refusal(model="modern_bert")
    assert "has no folder for arc_easy" in refusal("--tasks=piqa,ARC-Easy")
    assert "TFDS does not have lambada" in refusal("--tasks=lambada", folder="tfds")
    assert "optim.lr would do nothing" in refusal("--config.optim.lr=1")
    assert "--until has no seeds" in refusal("--until=0.1")
    (tmp_path / "hellaswag").mkdir()
    write_jsonl(tmp_path / "hellaswag/hellaswag_test.jsonl", PIQA)
    assert "has no validation.jsonl" in refusal(folder=tmp_path)
    write_jsonl(tmp_path / "hellaswag/hellaswag_val.jsonl", PIQA)
    assert "lacks the columns of HellaSwag" in refusal(folder=tmp_path)
    assert not (tmp_path / "out").exists()


def test_openbookqa_has_its_own_prompt_in_its_makers_layout(cli, trained, tmp_path):
    choices = [{"text": "purrs", "label": "A"}, {"text": "barks", "label": "B"}]
    (tmp_path / "openbookqa").mkdir()
    row = {"question": {"stem": "The cat", "choices": choices}, "answerKey": "A"}
    write_jsonl(tmp_path / "openbookqa/test.jsonl", [row])
    said = cli("benchmark", trained("gpt"), "--suite=base", "--data", tmp_path, "--workdir", tmp_path / "out").err
    assert "'The cat' -> ' purrs'" in said


def test_prompts_that_were_cut_are_noted_in_every_later_table(cli, trained, tmp_path):
    (tmp_path / "lambada").mkdir()
    write_jsonl(tmp_path / "lambada/test.jsonl", [*LAMBADA[:3], {"text": "The cat purrs. " * 100 + "The dog barks"}])
    command = "benchmark", trained("gpt"), "--suite=base", "--data", tmp_path, "--workdir", tmp_path / "out"
    assert cli.json(*command)["results"][0]["tasks"]["lambada"]["truncated_prompts"] == 0.25
    for printed in (cli(*command), cli("report", tmp_path / "out")):
        assert "prompts lost their start to fit the context: 25% in lambada." in printed.out


def test_flags_for_another_evaluation_leave_the_suite_alone(data, text):
    then = [bertgpt.Benchmark("base", tasks=["piqa"]), bertgpt.Evaluate("choice", data=str(text))]
    task, other = steps.resolve(then, {"data": str(data), "valid": "a.csv", "template": "{a}", "limit": 5}, {})
    assert (task.data, task.options["template"], task.options["limit"]) == (str(data / "PIQA/valid.jsonl"), None, 5)
    assert other.options["template"] == "{a}" and not steps.takes(task, "template")


def test_the_hubs_names_are_those_of_the_harness():
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks._yaml_loader import load_yaml

    files = {
        "arc_easy": "arc/arc_easy",
        "arc_challenge": "arc/arc_challenge",
        "winogrande": "winogrande/default",
        "boolq": "super_glue/boolq/default",
        "copa": "super_glue/copa/default",
        "social_iqa": "siqa/siqa",
        "commonsense_qa": "commonsense_qa/default",
        "lambada": "lambada/lambada_openai",
    } | {name: f"glue/{name}/default" for name in suites.GLUE}
    for step in steps.resolve([bertgpt.Benchmark("base", "hf"), bertgpt.Benchmark("glue", "hf")], {}, {}):
        if step.name == "stsb":  # The harness has no regression.
            continue
        file = files.get(step.name, f"{step.name}/{step.name}")
        task = load_yaml(f"{lm_eval.__path__[0]}/tasks/{file}.yaml")
        split = task.get("test_split") or task["validation_split"]
        scored = step.data if step.suite == "base" else step.valid
        assert scored == f"hf:{task['dataset_path']}:{task.get('dataset_name') or 'default'}:{split}"
        if step.suite == "base":
            assert (step.metric == "centred_norm") == any(each["metric"] == "acc_norm" for each in task["metric_list"])


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.real_data
@pytest.mark.exhaustive
def test_gpt2_has_the_scores_of_transformers(real_data, tmp_path):
    options = {"suite": "base", "tasks": ["lambada", "piqa"], "limit": 500}
    (found,) = bertgpt.benchmark("hf:openai-community/gpt2", real_data, tmp_path, **options)["results"]
    lambada, piqa = found["tasks"].values()
    assert (lambada["accuracy"], lambada["perplexity"]) == pytest.approx((0.32, 42.1727), rel=1e-4)
    assert (piqa["accuracy"], piqa["accuracy_norm"]) == pytest.approx((0.628, 0.622))
    assert found["average"] == pytest.approx((0.32 + 0.244) / 2)
