"""The experiments that are named after a paper's table. `make tables` also runs the exhaustive cases."""

import dataclasses

import pytest
from helpers import exhaustive, labelled, slow, write_glue, write_jsonl

import bertgpt
from bertgpt import Experiment, Probe, Variant
from bertgpt.devices import sharding, tpus
from bertgpt.study import experiment, sweep
from bertgpt.training import setup

TABLES = [name for name in experiment.built_in() if "_table" in name]


@pytest.mark.parametrize("size", ["tiny", slow("small"), slow("base")])
def test_every_variant_of_every_table_resolves(size):
    assert len(TABLES) == 14
    for name in TABLES:
        source = experiment.find(f"{name}:{size}")
        arms = sweep.plan(source, {}, None)
        assert all(variant.published for variant in source.experiment.each.values()), name
        assert len({repr(arm.describe()) for arm in arms}) == len(arms) > 1, name
        if name == "electra_table5":
            assert [arm.flops for arm in arms] == pytest.approx([arms[0].flops] * 5, rel=0.002)


def test_the_published_column_and_its_rank_agreement(cli, trained, tmp_path):
    def variant(ours, published):
        return Variant(then=Probe("own", lambda model, trial: {"f1": ours}), published=published)

    variants = {"a": variant(0.1, 70), "b": variant(0.2, 90), "c": variant(0.3, 80)}
    found = bertgpt.sweep(Experiment(model=str(trained("gpt")), variants=variants, metric="f1", seeds=1), tmp_path)
    assert [row["published"] for row in found["results"]] == [70, 90, 80]
    assert found["rank_agreement"] == pytest.approx(0.5)
    assert "published scores (Spearman): 0.50" in cli("report", tmp_path).out


@pytest.mark.parametrize(
    "name",
    [
        exhaustive(name)
        if name != "bert_table7"
        else pytest.param(name, marks=[pytest.mark.exhaustive, pytest.mark.hub])
        for name in TABLES
    ],
)
def test_every_variant_trains_for_a_few_steps(text, tmp_path, name):
    table = experiment.find(name).experiment
    keys = {"then.steps": 2, "then.optim.lr": 1e-3, "then.limit": 8}
    if table.base:
        keys |= {
            "data.train": str(text),
            "tokenizer.vocab_size": 440,
            "tokens": 8000,
            "eval.tokens": 500,
            "optim.warmup": 0,
        }
    if isinstance(table.then, bertgpt.Benchmark):
        keys |= {"then.data": str(write_glue(tmp_path / "glue")), "then.tasks": "sst2"}
    else:
        rows = [
            {"tokens": row["text"].split()[:2], "tags": ["O", "B-ANIMAL"]}
            if table.then.task == "tag"
            else {"context": row["text"], "question": "Who?", "answers": {"text": [row["animal"]], "answer_start": [4]}}
            for row in labelled(40)
        ]
        keys["then.train"] = str(write_jsonl(tmp_path / "a.jsonl", rows))
    found = bertgpt.sweep(dataclasses.replace(table, tune={}), tmp_path / "out", seeds=1, overrides=keys)
    assert all(0 <= row["mean"] <= 1 for row in found["results"])


@pytest.mark.parametrize("name", [exhaustive(name) for name in TABLES if name != "bert_table7"])
def test_the_published_size_lowers_for_a_tpu(name):
    for arm in sweep.plan(experiment.find(f"{name}:base"), {}, None):
        job = arm.job
        trainer = setup.trainer_on(job, sharding.abstract_mesh(job.settings.mesh, tpus.find("v5p-64")))
        assert "bf16" in trainer.trace(job.data.abstract_batch()).lower(lowering_platforms=("tpu",)).as_text(), arm.name
