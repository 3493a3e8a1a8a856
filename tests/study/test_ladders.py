import dataclasses
import itertools
import json

import pytest
from helpers import EXAMPLES, SMALL

import bertgpt
from bertgpt import Experiment, Finetune, Variant
from bertgpt.study import experiment, plots, sweep, tuning
from bertgpt.utils.errors import UserError


def arms_of(**fields):
    defaults = {
        "base": "modern_gpt:d2",
        "variants": {"old": {}, "new": Variant(base="speedrun")},
        "ladder": ["d2", "d3"],
    }
    return {arm.name: arm for arm in sweep.plan(experiment.find(Experiment(**defaults | fields)), {}, None)}


def test_a_ladder_runs_each_variant_at_each_size_and_tunes_once():
    arms = arms_of(tune={"optim.lr": None})
    assert len(arms) == 16
    trunk, half = arms["new, d3, 2x"], arms["new, d3, 0.5x"]
    assert trunk.flat["model.width"] == 192 and trunk.flat["model.token_shift"] == 3
    assert half.trunk == trunk.name and half.first_step > 0 and half.steps == pytest.approx(trunk.steps / 4, abs=1)
    assert half.flat["batch_size"] == trunk.flat["batch_size"] and trunk.steps == arms["old, d3, 2x"].steps
    assert [name for name, arm in arms.items() if tuning.least_pretraining_runs(arm)] == ["old, d2, 2x", "new, d2, 2x"]


def test_a_length_in_a_size_is_the_baselines_and_a_variants_own_is_kept():
    variants = {"old": {}, "wide": {"model.mlp_width": 1024}, "own": {"model.mlp_width": 1024, "tokens": 4_000_000}}
    arms = arms_of(variants=variants, ladder={"a": {"tokens": 2_000_000}}, budgets=[1], equal="flops")
    old, wide, own = arms.values()
    assert wide.flops == pytest.approx(old.flops, rel=0.01) and wide.steps < 0.7 * old.steps
    assert own.job.positions == pytest.approx(4_000_000, rel=0.01)


def test_budgets_are_trained_apart_where_they_cannot_branch():
    for config in ({"optim.schedule": "cosine"}, {"optim.warmup": 0.1}):
        assert not any(arm.trunk for arm in arms_of(config=config, ladder=["d2"]).values())


def test_a_warmup_that_bends_the_ladder_is_named_before_any_run(capsys):
    arms_of(ladder=["d2"])
    assert "warmup" not in capsys.readouterr().err
    arms = arms_of(ladder=["d2"], config={"steps": 160, "optim.warmup": 20})
    said = capsys.readouterr().err
    assert "over 25% of 2 run(s), such as old, d2, 0.25x" in said and "2 run(s), such as old, d2, 0.25x, begin" in said
    assert arms["old, d2, 0.5x"].trunk and not arms["old, d2, 0.25x"].trunk


def test_the_small_papers_dry_run_needs_no_workdir_and_marks_cool_downs(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sweep.json").write_text("What an earlier sweep printed.")
    printed = cli("sweep", EXAMPLES / "small_paper.py", "--dry-run", "--json")
    trunk, half, *_ = json.loads(printed.out)["results"]
    assert trunk["first_step"] is None and half["first_step"] + half["steps"] == pytest.approx(
        trunk["steps"] / 2, abs=1
    )
    assert "warning" not in printed.err


def test_variants_that_differ_downstream_share_a_ladder_s_runs():
    variants = {"old": {}, "lora": {"then.adapter.rank": 4}}
    arms = arms_of(variants=variants, ladder=["d2"], then=Finetune("classify", train="a.csv"))
    assert arms["lora, d2, 1x"].pretrained_by == "old, d2, 1x" and arms["lora, d2, 1x"].trunk == "old, d2, 2x"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"ladder": "d2"}, "ladder must list sizes"),
        ({"ladder": ["d2", "d2"]}, "a size twice"),
        ({"ladder": {"a": 64}}, "must give config keys"),
        ({"ladder": ["d3", "d2"]}, "sizes must grow"),
        ({"ladder": (), "budgets": [1, 2]}, "budgets needs a ladder"),
        ({"budgets": 2}, "numbers above 0"),
        ({"budgets": [1, 0]}, "numbers above 0"),
        ({"ladder": ["d4", "d5"]}, "differ in seq_len, tokenizer.vocab_size"),
        ({"variants": {"a": Variant(model="hf:x")}}, "can have no model"),
        ({"base": "gpt", "variants": {}, "ladder": {"a": {}, "b": {}}, "tune": {"optim.lr": None}}, "transfer rules"),
    ],
)
def test_a_ladder_that_would_mislead_is_refused(fields, message):
    with pytest.raises(UserError, match=message):
        arms_of(**fields)


@pytest.mark.slow
def test_a_ladder_ends_in_multipliers_and_forecasts_a_live_run(cli, text, tmp_path):
    config = SMALL | {"data.train": str(text), "steps": 30, "optim.warmup": 2, "model.base_width": 16}
    ladder = Experiment(
        base="modern_gpt",
        config=config,
        variants={"slow": Variant({"optim.lr": 1e-3}, tune={}), "tuned": {}},
        ladder={f"width {width}": {"model.width": width} for width in (16, 24, 32)},
        tune={"optim.lr": [2e-3, 4e-3]},
        budgets=(0.5, 1, 1.5, 2),
        seeds=1,
    )
    root = tmp_path / "ladder"
    found = bertgpt.sweep(ladder, root)
    assert {row["group"] for row in found["multipliers"]} == {"tuned"} and (root / "ladder.png").exists()
    assert found["multipliers"][0]["interval"][0] > 1
    assert cli.json("scaling", root)["multipliers"] == found["multipliers"]
    by_size = cli.json("scaling", root, "--within=ladder_size")["multipliers"]
    assert found["by_size"]["multipliers"] == by_size and len(by_size) == 12
    with pytest.raises(UserError, match=r"would branch at step \d+ of slow, width 16, 2x, which has not kept"):
        bertgpt.sweep(dataclasses.replace(ladder, budgets=(0.5, 0.75, 1, 1.5, 2)), root, dry_run=True)
    largest = json.loads((root / "tuned, width 32, 1x/seed-0/run.json").read_text())
    assert largest["config"]["optim"]["lr"] == 4e-3 and "tuned, width 32, 2x" in largest["config"]["branch"]
    assert not (root / "tuning/tuned, width 32, 2x/optim.lr=0.004").exists()

    run = tmp_path / "run"
    bertgpt.train(
        "modern_gpt", run, overrides=config | {"model.width": 32, "optim.lr": 4e-3, "steps": 40, "log.every": 10}
    )
    (finished,) = cli.json("report", run, "--forecast", root)["forecasts"]
    assert finished["group"] == "tuned" and finished["interval"][0] < finished["latest"] < finished["interval"][1]
    (other,) = cli.json("report", run, "--forecast", root, "--variant=slow")["forecasts"]
    assert other["loss"] > finished["interval"][1]
    assert [law["group"] for law in cli.json("scaling", root, "--only=slow")["results"]] == ["slow"]
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:2]))
    (cut_short,) = cli.json("report", run, "--forecast", root)["forecasts"]
    assert (cut_short["done"], cut_short["latest"], cut_short["error"]) == (1, None, None)
    assert "has lost its final loss" in cli.refusal("scaling", run)
    (run / "checkpoints").rename(tmp_path / "checkpoints")
    arguments = "--forecast", root, "--plot", tmp_path / "live.png", "--out", tmp_path / "live.html"
    (live,) = cli.json("report", run, *arguments)["forecasts"]
    assert live["done"] < 1 and live["error"] is None and live["loss"] == pytest.approx(finished["loss"], rel=0.01)
    assert "<h2>Forecasts</h2>" in (tmp_path / "live.html").read_text()


def history(flops):
    return [{"step": step, "flops": flops * step / 4, "valid/loss": 5 - step} for step in range(1, 5)]


@pytest.mark.parametrize(("longest", "scale"), [(5e9, "linear"), (5e10, "log")])
def test_the_curves_of_a_ladder_get_a_logarithmic_axis(longest, scale):
    groups = {"small": [[history(1e9)]], "large": [[history(longest)]]}
    assert plots.curves(groups, "flops", "valid/loss").axes[0].get_xscale() == scale


@pytest.mark.parametrize("longest", [1.1e18, 3e18, 4.9e18, 1e22])
@pytest.mark.parametrize("size", [{"small": True}, {"width": plots.COLUMN_INCHES}])
def test_the_labels_of_a_logarithmic_axis_do_not_touch(longest, size):
    groups = {"small": [[history(1e17)]], "large": [[history(longest)]]}
    figure = plots.curves(groups, "flops", "valid/loss", **size)
    figure.draw_without_rendering()
    (panel,) = figure.axes
    low, high = panel.get_xlim()
    boxes = [label.get_window_extent() for label in panel.get_xticklabels() if low <= label.get_position()[0] <= high]
    assert len(boxes) >= 2 and all(left.x1 + 3 < right.x0 for left, right in itertools.pairwise(boxes))
