import csv
import json

import helpers
import numpy as np
import pytest

import bertgpt
from bertgpt import config
from bertgpt.check import speed, training
from bertgpt.checkpoints import runs
from bertgpt.data import order
from bertgpt.data.stages import Stage
from bertgpt.study.experiment import Experiment, Source
from bertgpt.study.trials import make_arms
from bertgpt.training import setup
from bertgpt.training.job import Job
from bertgpt.utils.errors import UserError

THREE = [{"from": 6, "batch_size": 16, "weights": [1, 3]}, {"from": 0.7, "seq_len": 48, "weights": [0, 1]}]


@pytest.fixture
def two_texts(text, tmp_path):
    return f"{text},{helpers.write_stories(tmp_path / 'other.txt', seed=1)}"


def staged(recipe, text, stages, **overrides):
    return helpers.make_job(recipe, text, data__stages=json.dumps(stages), **overrides)


def ids(job, step):
    return job.loader.at(step).batch.first.ids


def windows_read(job):
    """The source and the window of every row of the run."""
    read = []
    for stage, loader in zip(job.stages, job.loader._loaders, strict=True):
        end = next((later.first_step for later in job.stages if later.first_step > stage.first_step), job.steps)
        for step in range(stage.first_step, end):
            read += zip(*loader.order.at(step, np.arange(stage.batch_size)), strict=True)
    return read


@pytest.mark.parametrize("recipe", ["gpt", "bert", "t5"])
def test_each_stage_has_its_shape_and_the_first_is_the_plain_run(recipe, two_texts):
    job = staged(recipe, two_texts, THREE, steps=20)
    plain = helpers.make_job(recipe, two_texts, steps=20)
    assert [ids(job, step).shape for step in (0, 5, 6, 13, 14, 19)] == [(8, 32)] * 2 + [(16, 32)] * 2 + [(16, 48)] * 2
    assert np.array_equal(ids(job, 5), ids(plain, 5))
    assert job.model.arch.context >= 48
    sources = [source for source, _ in windows_read(job)]
    assert np.mean(sources[48 : 48 + 128]) == 0.75 and set(sources[48 + 128 :]) == {1}


@pytest.mark.parametrize("large", [False, True])
def test_a_new_batch_size_or_mixture_repeats_no_row(large, two_texts, monkeypatch):
    if large:
        monkeypatch.setattr(order, "LARGE", 1)
        monkeypatch.setattr(order, "BLOCK", 4)
    stages = [{"from": 5, "batch_size": 12}, {"from": 11, "weights": [4, 1]}, {"from": 18, "batch_size": 4}]
    read = windows_read(staged("gpt", two_texts, stages, steps=30))
    assert len(read) == len(set(read)) == 5 * 8 + 13 * 12 + 12 * 4


@pytest.mark.parametrize("start", [10, 0.5])
def test_a_length_in_tokens_ends_at_the_first_step_that_reaches_it(start, text):
    job = staged("gpt", text, [{"from": start, "batch_size": 24}], tokens=20_000)
    read = sum(ids(job, step).size for step in range(job.steps))
    assert 20_000 <= read < 20_000 + 2 * 24 * 32 and job.estimated_steps == job.steps
    assert job.stages[1].first_step == (10 if start == 10 else round(job.steps / 2))


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ("[{from: 1}]", "not valid JSON"),
        ('{"from": 1, "seq_len": 64}', "is a list"),
        ('[{"from": 1, "lr": 64}]', "and not lr"),
        ('[{"seq_len": 64}]', "needs `from`"),
        ('[{"from": 1.5, "seq_len": 64}]', "a step, or a share"),
        ('[{"from": -1, "seq_len": 64}]', "a step, or a share"),
        ('[{"from": 2, "seq_len": 4}]', "from 2: seq_len must be at least 8"),
        ('[{"from": 2, "batch_size": 2.5}]', "batch_size must be a whole number"),
        ('[{"from": 2, "weights": [1, 1]}]', "2 weights for 1 sources"),
        ('[{"from": 0.9, "seq_len": 64}, {"from": 3, "seq_len": 16}]', "in order.*[11, 3]"),
    ],
)
def test_a_bad_stage_is_refused_by_name(stages, cause, text):
    with pytest.raises(UserError, match=f"data.stages.*{cause}"):
        setup.check_schedule(helpers.make_job("gpt", text, data__stages=stages))


def test_plan_takes_the_largest_stages_memory_and_every_stages_time(cli):
    def plan(size, *flags):
        return cli.json("plan", f"--config=bert:{size}", "--on=v5e-8", *flags)

    long, short, both = plan("base"), plan("base", "--config.seq_len=128"), plan("base-staged")
    assert both["peak_bytes"] == long["peak_bytes"] > short["peak_bytes"]
    assert both["hours"] == pytest.approx(0.9 * short["hours"] + 0.1 * long["hours"])
    assert "from 0: batch_size=32 must be" in cli.refusal("plan", "--config=gpt:gpt3-125m-staged", "--on=v5e-64")


def test_stages_from_python_reach_a_launchs_hosts_whole():
    where = {"on": "v5e-8", "zone": "us-east5-a", "project": "my-project", "workdir": "gs://bucket/run"}
    stages = [{"from": 6, "batch_size": 64, "weights": [1]}]
    found = bertgpt.launch(config="gpt", **where, overrides={"data.stages": stages}, dry_run=True, no_plan=True)
    *_, flag = json.loads(found["files"]["job.json"])["arguments"]
    assert json.loads(flag.removeprefix("--config.data.stages=")) == stages


def test_gpt3s_ramp_takes_the_papers_tokens_with_fewer_micro_batches_at_first():
    flat = config.to_flat(bertgpt.get_config("gpt:gpt3-175b-staged"))
    job = Job(config.resolve(flat | {"accumulate": 16}))
    *ramp, full = job.data.stages_of(job.estimated_steps)
    assert [stage.batch_size for stage in (ramp[0], full)] == [192, 1536]
    assert job.total(job.estimated_tokens_per_step, full.first_step) == pytest.approx(12e9, rel=1e-3)
    assert job.total(job.estimated_tokens_per_step, job.estimated_steps) == pytest.approx(300e9, rel=1e-4)
    assert [setup._accumulation(job, stage, 8) for stage in (ramp[0], ramp[2], full)] == [2, 6, 16]


def test_a_sweep_matches_flops_over_all_stages_and_branches_only_where_they_agree(text):
    ramp = {"data.stages": [{"from": 40, "batch_size": 32}]}
    shared = helpers.settings(text, steps=100)
    experiment = Experiment(base="gpt", config=shared, variants={"plain": {}, "ramp": ramp}, equal="flops")
    plain, ramped = make_arms(Source(experiment, "", "", None), {}, {})
    assert ramped.steps == 40 + 60 // 4 and ramped.flops == pytest.approx(plain.flops)

    variants = {
        "early": {"data.stages": [{"from": 0.1, "seq_len": 48}]},
        "late": {"data.stages": [{"from": 0.9, "seq_len": 48}]},
    }
    shared = {key: value for key, value in shared.items() if key != "model.width"}
    ladder = Experiment(base="gpt", config=shared, variants=variants, ladder=["d1", "d2", "d3"], budgets=[0.5, 1])
    branches = {arm.name.partition(",")[0] for arm in make_arms(Source(ladder, "", "", None), {}, {}) if arm.trunk}
    assert branches == {"late"}


@pytest.mark.slow
def test_a_run_counts_each_stage_and_a_branch_goes_on_in_its_trunks_order(cli, two_texts, tmp_path):
    options = {
        "steps": 20,
        "data__stages": json.dumps(THREE),
        "checkpoint__keep_every": 5,
        "optim__schedule": "constant",
    }
    flags = helpers.flags("gpt", two_texts, **options)
    said = cli("train", *flags, "--workdir", tmp_path / "run").err
    assert "Steps 7 to 14: 16 rows of 32 tokens, mixed as 1:3." in said
    job = staged("gpt", two_texts, THREE, steps=20)
    last = helpers.results(tmp_path / "run")[-1]
    assert last["tokens"] == pytest.approx(6 * 8 * 32 + 8 * 16 * 32 + 6 * 16 * 48, abs=100)
    long_rows = helpers.make_job("gpt", two_texts, seq_len=48).model.flops_per_token
    assert last["flops"] == pytest.approx((6 * 8 + 8 * 16) * 32 * job.model.flops_per_token + 6 * 16 * 48 * long_rows)
    assert "moves a stage" in cli.refusal("train", *flags, "--config.steps=30", "--workdir", tmp_path / "run")

    branch = "--config", tmp_path / "run", f"--config.branch={tmp_path}/run@10"
    cli("train", *branch, "--workdir", tmp_path / "same")
    assert helpers.results(tmp_path / "same")[-1] == last
    in_vain = cli.refusal("train", *branch, "--config.data.weights=0,1", "--workdir", tmp_path / "other")
    assert "data.weights would apply to none of its steps, since the stage from 6" in in_vain

    cli("train", *branch, "--config.data.stages=none", "--config.tokens=4000", "--workdir", tmp_path / "plain")
    run = runs.Run(tmp_path / "plain")
    resumed = Job(config.resolve(run.config()), run)
    assert resumed.stages == [Stage(0, 8, 32, ()), Stage(6, 16, 32, (1, 3)), Stage(10, 8, 32, ())]
    assert resumed.steps == 12 and len(set(windows_read(resumed))) == 6 * 8 + 4 * 16 + 2 * 8


@pytest.mark.slow
@pytest.mark.parametrize("trunk_stages", [[], helpers.exhaustive([{"from": 4, "batch_size": 16}])])
def test_a_branch_on_another_mixture_repeats_none_of_its_trunks_rows(trunk_stages, cli, two_texts, tmp_path):
    first, second = two_texts.split(",")
    third = helpers.write_stories(tmp_path / "third.txt", seed=2)

    def train(name, sources, **options):
        flags = helpers.flags("gpt", sources, optim__schedule="constant", **options)
        cli("train", *flags, "--workdir", tmp_path / name)
        run = runs.Run(tmp_path / name)
        return Job(config.resolve(run.config()), run)

    def rows(job):
        return [row.tobytes() for step in range(job.start.first_step, job.steps) for row in ids(job, step)]

    seen = rows(train("trunk", two_texts, data__weights="9,1", data__stages=json.dumps(trunk_stages)))
    mixtures = {"even": (two_texts, "1,1"), "more": (f"{two_texts},{third}", "9,1,5"), "fewer": (first, "1")}
    for name, (sources, weights) in mixtures.items():
        branch = train(name, sources, data__weights=weights, branch=tmp_path / "trunk", steps=20)
        assert len(set(seen + rows(branch))) == len(set(seen)) + 8 * 8, name

    again = train("again", first, data__weights="1", branch=f"{tmp_path}/fewer@15", steps=20)
    assert rows(again) == rows(branch)[3 * 8 :]
    back = train("back", f"{first},{second}", data__weights="1,0", branch=tmp_path / "fewer", steps=24)
    assert not set(rows(back)) & set(seen + rows(branch))


def test_a_ladders_budgets_are_equal_although_a_stage_begins_at_a_step(text):
    shared = {key: value for key, value in helpers.settings(text, steps=200).items() if key != "model.width"}
    ramp = {"data.stages": [{"from": 0, "batch_size": 2}, {"from": 200, "batch_size": 16}]}
    ladder = Experiment(base="gpt", config=shared, variants={"plain": {}, "ramp": ramp}, ladder=["d1"], equal="flops")
    arms = {arm.name: arm for arm in make_arms(Source(ladder, "", "", None), {}, {})}
    for budget in ("2x", "1x", "0.25x"):
        plain, ramped = (arms[f"{name}, d1, {budget}"].job for name in ("plain", "ramp"))
        assert ramped.positions == pytest.approx(plain.positions, rel=0.01)
    branch = arms["ramp, d1, 1x"]
    assert branch.trunk and branch.flops == branch.job.total(branch.job.flops_per_step, branch.steps, branch.first_step)


def test_accumulate_need_only_divide_the_largest_stage(cli):
    flags = "--config=gpt", "--on=v5e-8", "--config.batch_size=8", "--config.accumulate=4"
    assert cli.json("plan", *flags, '--config.data.stages=[{"from": 3, "batch_size": 64}]')["accumulate"] == 4
    backwards = '--config.data.stages=[{"from": 0.9, "batch_size": 64}, {"from": 0.2, "batch_size": 32}]'
    assert "must be in order" in cli.refusal("plan", *flags, backwards)


def test_check_times_the_largest_stage_and_compares_a_model_without_stages(text):
    job = staged("gpt", text, [{"from": 3, "batch_size": 16, "seq_len": 48, "weights": [1]}])
    assert speed.synthetic_batch(job, setup.make_trainer(job)).batch.first.ids.shape == (16, 48)
    assert len(training._small_job(job, {}).stages) == 1


def test_the_epochs_count_the_rows_that_a_stage_skips_in_a_large_corpus(text, monkeypatch):
    monkeypatch.setattr(order, "LARGE", 1)
    job = staged("gpt", text, [{"from": 1, "batch_size": 16}], steps=2)
    (windows,) = job.data.loader.counts
    assert f"{(64 * 8 + 16) / windows:.3g} epochs" in job.data.describe(2)[-1]


RECORDER = """
import dataclasses, os, pathlib, signal
import bertgpt

@dataclasses.dataclass(frozen=True)
class Recorded(bertgpt.Causal):
    def batch(self, windows, layout):
        batch = super().batch(windows, layout)
        if windows.reader.streams[1:]:  # Only training has both sources.
            for key, row in zip(windows.keys_B, batch.decoder.ids):
                pathlib.Path(os.environ["ROWS"], f"{windows.step}-{key}-{row.tobytes().hex()[:200]}").touch()
        return batch

class Killer:
    def write(self, progress):
        if progress.step == int(os.environ["KILL_AT"]):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_killed_in_each_stage_and_resumed_on_other_hosts_it_has_the_unbroken_batches(two_texts, tmp_path, monkeypatch):
    (tmp_path / "own.py").write_text(RECORDER)
    own = {"task__name": f"{tmp_path}/own.py:Recorded", "log__callbacks": f"{tmp_path}/own.py:Killer"}
    flags = helpers.flags("gpt", two_texts, steps=20, data__stages=json.dumps(THREE), checkpoint__every=1, **own)

    def train(name, hosts, kill_at=-1):
        (tmp_path / f"{name}-rows").mkdir(exist_ok=True)
        monkeypatch.setenv("ROWS", str(tmp_path / f"{name}-rows"))
        monkeypatch.setenv("KILL_AT", str(kill_at))
        command = ["train", *flags, "--workdir", tmp_path / name]
        with helpers.on_hosts(*[command] * hosts) as (first, *_):
            _, said = first.communicate()
        assert first.returncode == (0 if kill_at < 0 else -9), said
        return sorted(path.name for path in (tmp_path / f"{name}-rows").iterdir())

    unbroken = train("unbroken", hosts=1)
    for hosts, kill_at, stage in [(2, 4, range(1, 6)), (1, 12, range(7, 14)), (2, 18, range(15, 20))]:
        train("broken", hosts, kill_at)
        assert runs.saved_steps(tmp_path / "broken" / "checkpoints")[-1] in stage
    assert train("broken", hosts=1) == unbroken and len(unbroken) == 6 * 8 + 14 * 16
    losses = [helpers.losses(tmp_path / name) for name in ("broken", "unbroken")]
    np.testing.assert_allclose(*losses, rtol=1e-4)


def test_a_report_shows_the_tokens_trained_apart_from_the_key(cli, text, tmp_path):
    for name, length in {"by-steps": {"steps": 4}, "by-tokens": {"tokens": 1000}}.items():
        cli("train", *helpers.flags("gpt", text, **length), "--workdir", tmp_path / name)
    cli("report", tmp_path / "by-steps", tmp_path / "by-tokens", "--out", tmp_path / "runs.csv")
    with (tmp_path / "runs.csv").open(encoding="utf-8-sig") as file:
        shown = {row["run"]: (row["tokens"], row["config.tokens"]) for row in csv.DictReader(file)}
    assert shown == {"by-steps": ("1024", ""), "by-tokens": ("1024", "1000")}
