import json
import math
import re

import numpy as np
import pytest
from helpers import SMALL, labelled, snapshot, write_jsonl

import bertgpt
from bertgpt import Experiment, Finetune, Metric, Probe, Variant, config
from bertgpt.checkpoints import runs
from bertgpt.study import plots, search
from bertgpt.study.report import Report
from bertgpt.training import metrics
from bertgpt.training.job import Job


def bowl(best):
    return lambda value: (abs(math.log(value / best)),)


def anything(value):
    return True


def test_a_search_widens_until_the_best_is_inside():
    assert search.widening(1.0, bowl(1.1), anything) == (1, False, [0.5, 1, 2])
    assert search.widening(1.0, bowl(7), anything) == (8, False, [0.5, 1, 2, 4, 8, 16])
    assert search.widening(1.0, lambda value: (0,), anything) == (1, False, [0.5, 1, 2])


def test_a_search_says_when_it_ends_at_an_edge():
    assert search.widening(1.0, bowl(1e9), anything)[:2] == (64, True)
    assert search.widening(4, bowl(0.1), lambda value: isinstance(value, int)) == (1, True, [1, 2, 4, 8])
    assert search.among([3, 1, 2], bowl(9))[:2] == (3, True)
    assert search.among([3, 1, 2], bowl(2))[:2] == (2, False)


def test_a_search_backs_away_from_rates_that_diverge():
    found = search.widening(1.0, lambda rate: None if rate > 0.2 else bowl(0.06)(rate), anything)
    assert found[:2] == (0.0625, False)


def test_the_losses_of_two_objectives_are_each_drawn_from_their_best():
    curves = [plots.TuningCurve(str(n), "optim.lr", "loss", [1, 2, 4], [n + 0.5, n, None], 2) for n in (3, 30)]
    (panel,) = plots.tuning(curves, "").axes
    assert panel.get_ylim()[1] < 1 and panel.get_ylabel() == "loss, less its best"


@pytest.fixture
def small(text):
    return SMALL | {"data.train": str(text)}


def job(recipe, keys):
    return Job(config.resolve(config.override(config.to_flat(bertgpt.get_config(recipe)), keys)))


def test_tuning_text_is_cut_from_the_training_text(small):
    def tokens(streams):
        (stream,) = streams.values()
        return stream.read([0], 10**9)[0]

    usual = job("gpt", small).data.streams
    tuning = job("gpt", small | {"data.tuning": True}).data.streams
    assert np.array_equal(np.concatenate([tokens(tuning.train), tokens(tuning.valid)]), tokens(usual.train))
    assert len(tokens(tuning.valid)) == pytest.approx(len(tokens(usual.valid)), abs=1)


@pytest.mark.parametrize("has_valid", [False, True])
def test_tuning_examples_are_not_the_reported_ones(trained, tmp_path, has_valid):
    rows = [{"text": f"{number} {row['text']}", "label": row["animal"]} for number, row in enumerate(labelled(120))]
    keys = {
        "init": str(trained("gpt")),
        "data.train": str(write_jsonl(tmp_path / "a.jsonl", rows[:100])),
        "seq_len": 32,
    }
    if has_valid:
        keys["data.valid"] = str(write_jsonl(tmp_path / "b.jsonl", rows[100:]))
    usual, tuning = (job("finetune", keys | {"data.tuning": flag}).data for flag in (False, True))
    assert tuning.valid and sorted(x.texts for x in tuning.train + tuning.valid) == sorted(x.texts for x in usual.train)


@pytest.mark.slow
def test_each_variant_is_tuned_and_then_run_at_its_own_best(cli, small, tmp_path):
    data = write_jsonl(tmp_path / "a.jsonl", ({"text": x["text"][:20], "label": x["animal"]} for x in labelled(80)))
    experiment = Experiment(
        base="gpt",
        config=small,
        variants={
            "usual": {},
            "slowed": {"optim.groups.matrices.lr_scale": 0.1},
            "frozen": {"then.adapter.frozen": True},
        },
        then=Finetune("classify", train=str(data), config={"steps": 4}),
        tune={"optim.lr": 0.01, "then.optim.lr": [1e-9, 1e-3]},
        metric=("valid/loss", "classify/loss"),
        seeds=1,
    )
    out = tmp_path / "out"
    assert bertgpt.sweep(experiment, dry_run=True)["tuning_flops"] > 0
    found = bertgpt.sweep(experiment, out)
    for row in found["results"][:2]:
        candidates = {path.parent.name: path for path in out.glob(f"tuning/{row['variant']}/optim.lr=*/seed-*")}
        losses = {
            float(name.partition("=")[2]): metrics.read(path)[-1]["valid/loss"] for name, path in candidates.items()
        }
        best = min(losses, key=losses.get)
        assert min(losses) < best < max(losses)
        assert row["tuned"] == {"optim.lr": best, "then.classify.optim.lr": 1e-3} and row["tuned_at_edge"]

        reported = runs.Run(out / row["variant"] / "seed-0")
        tried = runs.Run(candidates[f"optim.lr={best}"])
        assert reported.config()["optim.lr"] == best and reported.config()["seed"] != tried.config()["seed"]
        assert reported.record()["data"]["valid"] != tried.record()["data"]["valid"]
        assert runs.Run(reported.path / "then/classify").config()["optim.lr"] == 1e-3

    usual, _, frozen = found["results"]
    assert frozen["mean"] == usual["mean"] and not runs.Run(out / "frozen/seed-0").exists()
    assert f"Tuning took {len(list(out.glob('tuning/*/*/seed-*')))} runs" in " ".join(found["notes"])

    before = snapshot(out / "tuning")
    (out / "tuning/usual/tuning.json").unlink()
    (out / "usual/seed-0/result.json").unlink()
    assert bertgpt.sweep(experiment, out)["results"] == found["results"]
    assert snapshot(out / "tuning").keys() == before.keys()

    cli("report", out, "--x=tuning", "--plot", tmp_path / "a.pdf", "--out", tmp_path / "a.html")
    assert "<h3>Tuning</h3>" in (tmp_path / "a.html").read_text()
    assert re.search(rb"/MediaBox \[ 0 0 234 ", (tmp_path / "a.pdf").read_bytes())
    assert Report.of([str(out)], None, None).plot("tuning", None).axes[0].get_xscale() == "log"


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"tune": {"optim.lrr": 1}}, "no variant has optim.lrr"),
        ({"tune": {"then.optim.lr": 1}}, "no variant has then.optim.lr"),
        ({"tune": {"optim.lr": -1}}, "must be a number above 0"),
        ({"tune": {"seq_len": 16}}, "do not compare"),
        ({"tune": ["optim.lr"]}, "must be a dict"),
        ({"tune": {"seed": 3}}, "lucky seed"),
        ({"tune": {"optim.lr": 1}, "grid": {"optim.lr": [1, 2]}}, "both grid and tune"),
        ({"grid": {"then.optim.lr": [1, 2]}}, "none of its steps takes then.optim.lr"),
    ],
)
def test_a_search_that_cannot_work_is_refused(small, fields, message):
    with pytest.raises(bertgpt.UserError, match=message):
        bertgpt.sweep(Experiment(base="gpt", config=small, variants={"a": {}}, **fields), dry_run=True)


def drawn(mean, spread, key):
    def measure(model, trial):
        return {"cost": mean + spread * np.random.default_rng([key, trial.seed]).standard_normal()}

    return Variant(then=Probe("own", measure))


def test_until_adds_seeds_where_a_comparison_is_open(trained, tmp_path):
    variants = {
        "base": drawn(0, 0.01, 0),
        "low": drawn(-9, 0.01, 1),
        "same": drawn(0, 0.01, 2),
        "vague": drawn(0, 9, 3),
    }
    variants["broken"] = drawn(math.nan, 1, 4)
    experiment = Experiment(model=str(trained("gpt")), variants=variants, metric=Metric("cost", lower_is_better=True))
    found = bertgpt.sweep(experiment, tmp_path, until=1)
    assert [(row["seeds"], row["verdict"]) for row in found["results"]] == [
        (8, None),
        (3, "better"),
        (3, "equivalent"),
        (8, "within noise"),
        (0, "worse"),
    ]
    assert "broken, seed 0: own/cost is not a number" in " ".join(found["notes"])
    assert bertgpt.sweep(experiment, tmp_path) == bertgpt.sweep(experiment, tmp_path, until=1) == found
    assert json.loads((tmp_path / "sweep.json").read_text())["until"] == {"margin": 1, "looks": [3, 5, 8]}
    assert bertgpt.sweep(experiment, tmp_path, until=1, max_seeds=9)["results"][3]["seeds"] == 9
    assert "Tested at 3, 5, 8, 9 seeds" in " ".join(bertgpt.sweep(experiment, tmp_path, until=1)["notes"])
    assert "Tested at" not in " ".join(bertgpt.sweep(experiment, tmp_path, seeds=10)["notes"])
    for flags, message in (
        ({"until": 0}, "above 0"),
        ({"max_seeds": 5}, "needs --until"),
        ({"until": 1, "shard": "1/2"}, "every variant"),
    ):
        with pytest.raises(bertgpt.UserError, match=message):
            bertgpt.sweep(experiment, tmp_path, **flags)


def test_a_metric_with_no_declared_direction_gets_a_note(trained, tmp_path):
    variants = {"a": drawn(0, 0.01, 0), "b": drawn(9, 0.01, 1)}
    found = bertgpt.sweep(Experiment(model=str(trained("gpt")), variants=variants, metric="cost"), tmp_path)
    assert found["results"][1]["verdict"] == "better" and "own/cost declares no direction" in found["notes"][0]


@pytest.mark.slow
def test_a_variant_that_does_not_compare_leaves_the_others_their_verdicts(small, tmp_path):
    variants = {"a": {}, "b": {"optim.lr": 1e-6}, "c": {"data.isolate": False}, "d": {"seq_len": 8}}
    found = bertgpt.sweep(Experiment(base="gpt", config=small, variants=variants), tmp_path)
    assert [row["verdict"] for row in found["results"]] == [None, "worse", None, None]
    assert re.search("For c: .* differ in data.isolate.*For d: .* differ in seq_len", " ".join(found["notes"]))

    report = Report.of([str(tmp_path)], None, None)
    legend = report.plot("optim.lr", None).legends[0]
    assert len(legend.texts) == 3, "only a and b differ in nothing but the rate"
    bands = report.plot("step", "train/loss").axes[0].collections
    assert len(bands) == 4


@pytest.mark.slow
def test_a_branch_on_other_text_keeps_the_validation_set_of_its_trunk(small, text, tmp_path):
    other = write_jsonl(
        tmp_path / "other.jsonl", ({"text": f"{n} {row['text']}"} for n, row in enumerate(labelled(400)))
    )
    bertgpt.train("gpt", tmp_path / "trunk", overrides=small)
    branch_keys = small | {"branch": str(tmp_path / "trunk"), "steps": 16, "data.train": str(other)}
    for _ in ("begin", "resume"):
        bertgpt.train("gpt", tmp_path / "branch", overrides=branch_keys)
    trunk, branch = (runs.Run(tmp_path / name).record()["data"] for name in ("trunk", "branch"))
    assert branch["valid"] == trunk["valid"] and branch["train"] != trunk["train"]


@pytest.mark.slow
def test_losses_on_tuning_data_compare_only_under_one_objective(small, tmp_path):
    variants = {"usual": {}, "copies": {"task.mix": [0, 0, 1]}}
    experiment = Experiment(
        base="roberta", config=small | {"data.tuning": True, "steps": 2}, variants=variants, seeds=1
    )
    assert "differ in objective" in bertgpt.sweep(experiment, tmp_path)["notes"][0]


def test_a_plot_keeps_models_apart(trained, tmp_path):
    probe = Probe("own", lambda model, trial: {"f1": model.arch.encoder_layers})
    variants = {
        f"{recipe} {x}": Variant(model=str(trained(recipe)), tags={"x": x})
        for recipe in ("gpt", "modern_bert")
        for x in (1, 2)
    }
    bertgpt.sweep(Experiment(variants=variants, then=probe, metric="f1", seeds=1), tmp_path)
    lines = Report.of([str(tmp_path)], None, None).plot("x", None).axes[0].lines
    assert {tuple(line.get_ydata()) for line in lines} == {(0, 0), (2, 2)}
