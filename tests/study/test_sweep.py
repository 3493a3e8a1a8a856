import csv
import dataclasses
import html.parser
import json
import shutil

import pytest
from helpers import SMALL, labelled, results, slow, snapshot, write_jsonl

import bertgpt
from bertgpt.checkpoints import runs
from bertgpt.cli import main
from bertgpt.study import experiment, grids
from bertgpt.study.results import read_sweep
from bertgpt.training import metrics

ODD = "=<b>&|_$x$/../%"


def write(folder, text, body, imports=""):
    (folder / "question.py").write_text(
        f'"""Is <i>it</i> so?"""\nfrom bertgpt import *\n{imports}\nSMALL = {SMALL | {"data.train": str(text)}!r}\n'
        f"def get_experiment():\n    return Experiment(base='gpt', config=SMALL, {body})\n"
    )
    return folder / "question.py"


@pytest.fixture(scope="module")
def swept(text, tmp_path_factory):
    """One variant learns, one hardly does, one is the first again, and one diverges."""
    folder = tmp_path_factory.mktemp("swept")
    variants = {"usual": {}, ODD: {"optim.lr": 1e-6}, "same": {}, "wild": {"optim.lr": 1e30}}
    command = ["sweep", str(write(folder, text, f"variants={variants!r}")), "--workdir", str(folder / "out")]
    assert [main([*command, "--shard", f"{index}/2"]) for index in (1, 2)] == [1, 0]
    return command, folder / "out"


def test_a_sweep_judges_its_variants_and_carries_on_past_a_failure(cli, swept):
    command, out = swept
    before = snapshot(out / "usual")
    output = cli(*command, status=1)
    assert (
        "3 of 12 runs failed" in output.err
        and "wild, seed 2 failed: the" in output.out
        and snapshot(out / "usual") == before
    )
    assert "The first one's error: the loss" in output.err.splitlines()[-1]
    rows = cli.json("report", out)["sweeps"][0]["results"]
    assert [(row["variant"], row["verdict"]) for row in rows] == [
        ("usual", None),
        (ODD, "worse"),
        ("same", "within noise"),
        ("wild", "worse"),
    ]
    assert results(out / "usual/seed-1") == results(out / "same/seed-1") != results(out / "same/seed-2")
    assert rows[0]["mean"] == pytest.approx(
        sum(metrics.read(out / f"usual/seed-{n}")[-1]["valid/loss"] for n in range(3)) / 3
    )
    assert sorted(path.name for path in out.parent.iterdir()) == ["out", "question.py"]


def test_a_changed_sweep_is_refused_and_a_grown_one_goes_on(cli, swept, tmp_path):
    copy = shutil.copytree(swept[1].parent, tmp_path / "moved")
    command, before = ["sweep", copy / "question.py", "--workdir", copy / "out"], snapshot(copy / "out")
    assert "steps (was 12, now 13)" in cli.refusal(*command, "--config.steps=13")
    assert "holds no sweep" in cli.refusal("sweep", copy / "question.py", "--workdir", copy)
    (copy / "question.py").write_text((copy / "question.py").read_text().replace("'wild': {'optim.lr': 1e+30}", ""))
    assert "--allow-code-change" in cli.refusal(*command) and snapshot(copy / "out") == before
    assert [row["seeds"] for row in cli.json(*command, "--allow-code-change", "--seeds=4")["results"]] == [4, 4, 4]
    (copy / "question.py").write_text(swept[1].with_name("question.py").read_text().replace("1e+30", "0.1"))
    assert "in variant wild, optim.lr (was" in cli.refusal(*command, "--allow-code-change")


def test_a_report_shows_what_differs_and_keeps_names_as_text(cli, swept, tmp_path):
    outs = [f"--out={tmp_path}/r.{kind}" for kind in ("html", "csv", "md", "tex")]
    found = cli.json("report", swept[1], *outs, "--plot", tmp_path / "a.png", "--x=flops", "--by=optim.lr")
    losses = [row["metrics"]["valid/loss"] for row in found["results"] if row["rank"]]
    assert (
        len(losses) == 9
        and losses == sorted(losses)
        and found["results"][0]["settings"].keys() == {"variant", "seed", "optim.lr"}
    )

    tags, texts, parser = [], [], html.parser.HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page := (tmp_path / "r.html").read_text())
    assert tags.count("svg") == 13 and not {"b", "script", "link", "img"} & set(tags) and "http" not in page
    assert ODD in texts and "Is <i>it</i> so?" in texts
    assert list(csv.DictReader((tmp_path / "r.csv").read_text().splitlines()))[1]["variant"] == "'" + ODD
    assert r"| =\<b\>\&\|\_\$x\$/../% |" in (tmp_path / "r.md").read_text()
    assert r"=\textless{}b\textgreater{}\&\textbar{}\_\$x\$/../\% &" in (tmp_path / "r.tex").read_text()
    assert grids.Grid([{"a": "two\nlines"}]).markdown().count("\n") == 3
    cli("report", swept[1], "--plot", tmp_path / "b.svg", "--x=optim.lr", "--by=variant")
    assert ">1e-06<" in (drawn := (tmp_path / "b.svg").read_text()) and html.escape(ODD) in drawn
    assert "is unfinished" in cli.refusal("scaling", swept[1])
    assert "also differ in optim.lr" in cli.refusal(
        "scaling", swept[1] / "usual", swept[1] / experiment.folder_name(ODD)
    )


@pytest.mark.parametrize("asked", ["auto", "float32"])
def test_it_is_said_when_auto_chose_two_precisions(cli, swept, tmp_path, asked):
    out = shutil.copytree(swept[1], tmp_path / "out")
    for name, chosen in (("usual", "float32"), ("same", "bfloat16")):
        record = (run := runs.Run(out / name / "seed-0")).record()
        run.write_record(record | {"precision": chosen, "config": record["config"] | {"precision": asked}})
    for folders in ([out], [out / "usual", out / "same"]):
        assert cli("report", *folders).out.count("auto chose") == (asked == "auto")
        assert "bfloat16 for some runs" in cli.json("report", *folders)["note"]


@pytest.mark.slow
def test_losses_under_other_tokenizers_or_objectives_are_not_ranked(cli, text, tmp_path, trained):
    file = write(
        tmp_path, text, "grid={'tokenizer.vocab_size': [440, 420]}, seeds=2, metric=['valid/loss', 'bits_per_byte']"
    )
    found = cli.json("sweep", file, "--workdir", tmp_path / "out")
    assert found["results"][1]["verdict"] is None and found["other_metrics"][1]["verdict"]
    assert "differ in tokenizer. Compare valid/bits_per_byte" in found["notes"][0]
    assert not any(row["rank"] for row in cli.json("report", tmp_path / "out")["results"])
    assert all(row["rank"] for row in cli.json("report", tmp_path / "out", "--y=bits_per_byte")["results"])
    assert "differ in objective. Compare a downstream" in cli("report", trained("gpt"), trained("modern_bert")).out


@pytest.mark.parametrize("equal", ["steps", "tokens", "flops"])
def test_a_dry_run_shows_equal_budgets_and_writes_nothing(cli, text, tmp_path, equal):
    file = write(tmp_path, text, f"variants=[{{}}, {{'batch_size': 16, 'model.width': 64}}], equal={equal!r}, seeds=1")
    small, large = cli.json("sweep", file, "--dry-run", "--config.steps=1000", "--workdir", tmp_path / "out")["results"]
    described = bertgpt.info(config="gpt", overrides=SMALL | {"model.width": 64})
    assert small["parameters"] < large["parameters"] == described["parameters"]
    assert (
        small["steps"] == 1000
        and large["variant"] == "batch_size=16,model.width=64"
        and not (tmp_path / "out").exists()
    )
    assert (
        large["flops"] == pytest.approx(small["flops"], rel=0.005)
        if equal == "flops"
        else large["steps"] == {"steps": 1000, "tokens": 500}[equal]
    )


@pytest.mark.slow
def test_a_cool_down_branch_equals_a_run_of_its_own(cli, text, tmp_path):
    variants = "{'long': {}, 'branch': Variant(length=0.5, branch='long'), 'short': Variant(length=0.5)}"
    options = "--config.steps=40", "--config.optim.schedule=wsd", "--config.checkpoint.keep=1"
    long, branch, short = cli.json(
        "sweep", write(tmp_path, text, f"variants={variants}, seeds=1"), *options, "--workdir", tmp_path / "out"
    )["results"]
    assert branch["mean"] == short["mean"] != long["mean"] and branch["verdict"] is None
    assert runs.Run(tmp_path / "out/branch/seed-0").record()["parent"]["step"] == 16


@pytest.mark.slow
def test_steps_follow_pretraining_and_their_data_is_checked_first(cli, text, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ({"text": x["text"][:20], "label": x["animal"]} for x in labelled(40)))
    then = "Finetune('classify'), Evaluate('classify', name='asked'), "
    then += "Probe('own', lambda m, t: {'step': m.step + t.seed, 'say': 'hi'})"
    file = write(
        tmp_path,
        text,
        f"variants={{'a': {{}}}}, then=[{then}], metric=['classify/accuracy', 'asked/f1', 'own/step'], seeds=2",
    )
    command = "sweep", file, "--workdir", tmp_path / "out", "--then.classify.steps=4", f"--then.valid={data}"
    assert (
        "missing.csv: no such file" in cli.refusal(*command, "--then.train=missing.csv")
        and not (tmp_path / "out").exists()
    )
    found = cli.json(*command, f"--then.train={data}")
    tuned = [metrics.read(tmp_path / f"out/a/seed-{seed}/then/classify")[-1] for seed in (0, 1)]
    assert (
        found["results"][0]["mean"] == pytest.approx(sum(line["valid/accuracy"] for line in tuned) / 2)
        and tuned[0]["step"] == 4
    )
    assert [row["metric"] for row in found["other_metrics"]] == ["asked/f1", "own/step"] and found["other_metrics"][1][
        "mean"
    ] == 12.5
    assert found["notes"] == ["a, own/say: 'hi'"]


@pytest.mark.slow
def test_a_misspelt_metric_is_named_after_the_first_run_and_mended_without_training(cli, text, tmp_path):
    command = (
        "sweep",
        write(tmp_path, text, "variants=[{}], seeds=2, metric='valid/los'"),
        "--workdir",
        tmp_path / "out",
    )
    said = cli(*command, status=2).err
    assert said.index("the nearest is valid/loss") < said.index("[2/2]")
    said = cli(*command, "--seeds=4", status=2).err
    assert said.index("the nearest is valid/loss") < said.index("[4/4]")
    write(tmp_path, text, "variants=[{}], seeds=4, metric='valid/loss'")
    output = cli(*command, "--allow-code-change", "--json")
    assert "seed 0" not in output.err and '"seeds": 4' in output.out

    (result,) = tmp_path.glob("out/*/seed-1/result.json")
    result.write_text("{")
    assert "Delete it and run the sweep again" in cli("report", tmp_path / "out").err
    result.unlink()
    before = snapshot(result.parent / "checkpoints")
    assert cli.json(*command, "--allow-code-change") == json.loads(output.out)
    assert snapshot(result.parent / "checkpoints") == before
    assert "--then.steps" in cli.refusal(*command, "--then.config.steps=3")


@pytest.mark.slow
def test_scaling_reads_a_ladder_of_runs(cli, text, tmp_path):
    file = write(tmp_path, text, "grid={'model.width': [8, 16, 32], 'steps': [6, 12, 24]}, seeds=1, verdicts=False")
    cli("sweep", file, "--config.model.decoder_layers=1", "--config.eval.every=99", "--workdir", tmp_path / "out")
    (found,) = cli.json("scaling", tmp_path / "out")["results"]
    run = tmp_path / "out/model.width=16,steps=12/seed-0"
    parameters = cli.json("info", run)["parameters"]
    last = metrics.read(run)[-1]
    fitted = found["E"] + found["A"] / parameters ** found["alpha"] + found["B"] / last["tokens"] ** found["beta"]
    assert found["runs"] == 9 and fitted == pytest.approx(last["valid/loss"], rel=0.1)


@pytest.mark.parametrize("size", ["tiny", slow("base")])
def test_every_built_in_experiment_plans_without_data(cli, size):
    names = [row["experiment"] for row in cli.json("sweep", "--list")["results"]]
    assert len(names) == 31
    for name in (name for name in names if "_table" not in name):  # test_tables.py has those.
        rows = cli.json("sweep", f"{name}:{size}", "--dry-run", "--seeds=1")["results"]
        assert len(rows) > 1 and all(row["flops"] or row["then"] for row in rows), name


def test_scores_on_different_data_get_no_verdict_and_idle_keys_are_refused(cli, trained, text, tmp_path):
    then = {
        name: f"Variant(then=Evaluate('perplexity', {str(text)!r}, {{'limit': {limit}}}))"
        for name, limit in (("a", 1), ("b", 2))
    }
    (file := tmp_path / "hub.py").write_text(
        f"from bertgpt import *\nIT = Experiment(model={str(trained('gpt'))!r}, metric='loss', seeds=2, "
        f"variants=dict(a={then['a']}, b={then['b']}))"
    )
    command = "sweep", f"{file}:IT", "--workdir", tmp_path / "out"
    assert "takes --then.vaild" in cli.refusal(*command, "--then.vaild=x")
    assert "steps would do nothing" in cli.refusal(*command, "--config.steps=3")
    found = cli.json(*command)
    assert found["results"][1]["difference"] is None and "differ in the data scored" in found["notes"][0]


def test_a_scored_file_is_known_by_its_content_in_any_folder(cli, trained, tmp_path):
    def scored(folder, content):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "exam.txt").write_text(content)
        then = bertgpt.Evaluate("perplexity", str(tmp_path / folder / "exam.txt"))
        question = bertgpt.Experiment(
            model=str(trained("gpt")), variants={"only": {}}, then=then, metric="perplexity/loss", seeds=1
        )
        bertgpt.sweep(question, tmp_path / folder / "sweep")
        return tmp_path / folder / "sweep"

    first = scored("first", "The cat sat.")
    moved = scored("moved", "The cat sat.")
    edited = scored("edited", "The dog sat.")
    assert cli.json("report", first, moved, "--y=perplexity/loss")["comparable"]
    assert "differ in the data scored" in cli.json("report", first, edited, "--y=perplexity/loss")["note"]


def test_a_mean_over_seeds_that_scored_different_data_is_flagged(trained, tmp_path):
    exam = tmp_path / "exam.txt"
    then = bertgpt.Evaluate("perplexity", str(exam))
    question = bertgpt.Experiment(model=str(trained("gpt")), variants={"only": {}}, then=then, metric="perplexity/loss")

    def notes(content, seeds):
        exam.write_text(content)
        bertgpt.sweep(dataclasses.replace(question, seeds=seeds), tmp_path / "sweep")
        return " ".join(read_sweep(tmp_path / "sweep", "sweep").comparison.notes)

    assert "seeds of only differ" not in notes("The cat sat.", seeds=2)
    assert "seeds of only differ in the data scored" in notes("The dog sat.", seeds=3)
