"""`RECIPE:dN`, and the tokens, batch size, rate and decay that follow from it."""

import json
import shutil

import numpy as np
import pytest
from helpers import PAIRED, RECIPES, flags, labelled, logits, losses, random_model, results, rows, sample, write_jsonl

import bertgpt
from bertgpt import config
from bertgpt.devices import sharding, tpus
from bertgpt.model.arch import Adapter
from bertgpt.study.experiment import Source
from bertgpt.study.scaling import reading
from bertgpt.study.trials import make_arms
from bertgpt.training import finetune, setup
from bertgpt.training.job import Job

EVERY_RECIPE = [*RECIPES, *PAIRED, "speedrun", "electra", "ul2", "gpt_bert"]


def job(name, **overrides):
    keys = {key.replace("__", "."): value for key, value in overrides.items()}
    return Job(config.resolve(config.override(config.to_flat(config.get_config(name)), keys)))


def test_info_shows_what_follows_from_the_depth(cli):
    run = cli.json("info", "--config", "speedrun:d12")["run"]
    tokens = 12 * (12 * 12 * 768**2 + 32_768 * 768)  # nanochat's, which has a batch of 2^19 tokens.
    assert run["tokens"] == pytest.approx(tokens, rel=1e-3)
    assert (run["batch_size"], run["width_ratio"], run["branch_scale"]) == (2**19 // 2048, 6, 1 / 3)
    assert run["steps"] == pytest.approx(tokens / 2**19, rel=1e-3)
    assert "peak learning rate" in cli("info", "--config", "speedrun:d12").out


@pytest.mark.parametrize("recipe", EVERY_RECIPE)
def test_every_recipe_goes_from_d1_to_d64(cli, recipe):
    for depth in (1, 64):
        arch = job(f"{recipe}:d{depth}").model.arch
        assert (arch.width, arch.head_size, {arch.depth(stack) for stack in arch.stacks}) == (64 * depth, 64, {depth})
    assert "d1 to d64" in cli.refusal("info", "--config", f"{recipe}:d65")
    assert "d1 to d64" in cli.refusal("info", "--config", f"{recipe}:huge")


def test_tokens_and_batch_size_follow_the_keys_that_are_set():
    plain = job("gpt:d12")
    wide = job("gpt:d12", model__width=1536, model__heads=24)
    assert wide.tokens == pytest.approx(20 * (12 * 12 * 1536**2 + 32_768 * 1536), rel=2e-3)
    assert wide.settings.batch_size > plain.settings.batch_size
    assert job("gpt:d12", seq_len=1024).settings.batch_size == 2 * plain.settings.batch_size
    assert job("gpt:d12", tokens=1e8).settings.batch_size == 16
    assert job("gpt:d12", batch_size=24).settings.batch_size == 24
    assert (job("gpt:d12", steps=7).steps, job("gpt:d12", tokens_per_parameter=40).tokens) == (7, 2 * plain.tokens)


def test_the_rate_and_every_decay_follow_the_batch_and_the_length():
    keys = {"model__base_width": 128, "optim__base_batch": 512, "optim__base_tokens": 512_000}
    keys |= {"optim__groups__head__weight_decay": 0.2, "optim__groups__embedding__weight_decay": 0}
    optim = job("gpt", batch_size=32, steps=8000, **keys).optim  # 4 times the batch, and 32 times the tokens.
    assert optim.lr == pytest.approx(4e-3 * 2 / 32**0.3)
    assert optim.lr * optim.weight_decay * 8000 == pytest.approx(4e-3 * 0.1 * 1000)
    assert optim.groups.head.weight_decay == pytest.approx(2 * optim.weight_decay)
    assert (optim.groups.embedding.weight_decay, optim.groups.matrices.weight_decay) == (0, None)


def test_one_key_turns_all_the_rules_off():
    off = job("speedrun:d12", model__base_width=None)
    assert off.optim == off.settings.optim and off.model.arch.branch_scale == 1
    with pytest.raises(bertgpt.UserError, match=r"optim\.base_batch needs model\.base_width"):
        job("gpt", optim__base_batch=512)
    with pytest.raises(bertgpt.UserError, match="needs tokens or tokens_per_parameter"):
        job("gpt", batch_size=None)


def test_a_run_that_grows_and_a_branch_keep_the_batch_size_and_the_peak_rate(cli, text, tmp_path):
    def train(name, tokens, **keys):
        options = flags("speedrun:d1", text, tokens=tokens, batch_size=None, optim__schedule="constant", **keys)
        cli("train", *options, "--workdir", tmp_path / name)
        return {line["lr"] for line in results(tmp_path / name)}

    (rate,) = train("run", 8000)
    assert rate == pytest.approx(config.get_config("speedrun").optim.lr * (8000 / 1_638_400) ** -0.3)
    assert json.loads((tmp_path / "run/run.json").read_text())["config"]["batch_size"] == 2048 // 32
    assert train("run", 16_000) == train("branch", 24_000, branch=tmp_path / "run") == {rate}


def test_a_ladder_on_the_dial_may_differ_in_batch_size_and_repeated_text_is_warned_of(cli, text, tmp_path):
    def train(name, **keys):
        return cli("train", *flags("gpt:d1", text, **keys), "--workdir", tmp_path / name).err

    assert "memorise" not in train("short", batch_size=16)
    assert "memorise" in train("long", steps=None, epochs=4.5, batch_size=64)
    (ladder,) = reading.read([str(tmp_path)], reading.Choice()).ladders
    assert len(ladder.runs.loss) == 2


@pytest.mark.slow
def test_speedrun_resumes_and_fine_tunes(cli, text, tmp_path):
    options = flags("speedrun", text)
    cli("train", *options, "--workdir", tmp_path / "whole")
    shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(tmp_path / "resumed/checkpoints/12")
    cli("train", *options, "--workdir", tmp_path / "resumed")
    assert losses(tmp_path / "resumed") == losses(tmp_path / "whole")

    data = write_jsonl(tmp_path / "a.jsonl", ({"text": x["text"], "label": x["animal"]} for x in labelled(200)))
    tuning = "--task=classify", "--train", data, "--config.steps=60", "--config.optim.lr=3e-3"
    assert (
        cli.json("finetune", tmp_path / "whole", *tuning, "--workdir", tmp_path / "tuned")["metrics"]["accuracy"] > 0.6
    )


def test_only_the_dials_large_embeddings_are_fine_tuned_faster():
    names = "modern_bert:d2", "speedrun:d2", "gpt:d2", "t5:d2", "t5:tiny", "modern_bert:tiny"
    archs = [job(name).model.arch for name in names]
    assert [finetune.embedding_rate_scale(arch, Adapter()) for arch in archs] == [50, 50, 1, 1, 1, 1]
    assert finetune.embedding_rate_scale(archs[0], Adapter(rank=2)) == 1


def test_a_new_width_keeps_the_head_size_and_a_new_depth_has_one_local_layer(cli):
    assert job("speedrun:d12", model__width="1536").model.arch.heads == 24
    assert job("gpt:small", model__width=1536).model.arch.heads == 12
    assert "changes the head size" in cli("info", "--config=speedrun:d2", "--config.model.width=96").err
    deeper = job("modern_bert:d2", model__encoder_layers=5).model.arch
    assert deeper.each_layer(deeper.windows) == [2, 0, 0, 0, 0]
    assert job("gpt:d2", steps="5", batch_size=8, tokens_per_parameter="none").steps == 5


def test_the_dials_optimizer_is_refused_for_a_model_without_the_rules(cli, text, trained, tmp_path):
    options = flags("modern_gpt:d1", text, init=trained("gpt"))
    assert "was trained without them" in cli.refusal("train", *options, "--workdir", tmp_path / "run")


def test_the_arms_of_a_sweep_share_the_baselines_batch_and_steps():
    variants = {"plain": {}, "wide": {"model.width": 1536}}
    experiment = bertgpt.Experiment(base="gpt:d8", variants=variants, config={"data.train": "builtin"}, seeds=1)
    plain, wide = make_arms(Source(experiment, "", "", None), {}, {})
    assert plain.job.settings.batch_size == wide.job.settings.batch_size == job("gpt:d8").settings.batch_size
    assert plain.steps == wide.steps


def test_the_transfer_experiment_gives_every_size_one_batch_and_checks_coordinates_at_the_tuned_rate():
    experiment = bertgpt.transfer_experiment("modern_gpt:d2", widths=(64,), coordinate_widths=(64, 1024), rates=[0.02])
    narrow, wide, trained = (arm.job for arm in make_arms(Source(experiment, "", "", None), {}, {}))
    assert {each.settings.batch_size for each in (narrow, wide, trained)} == {16}
    assert (trained.model.arch.base_width, trained.model.arch.base_depth) == (128, 4)
    assert narrow.optim.lr == wide.optim.lr == config.get_config("modern_gpt:d2").optim.lr


@pytest.mark.parametrize("recipe", ["modern_gpt:d2", "modern_bert:d2"])
def test_the_modern_recipes_still_export(tokenizer, tmp_path, recipe):
    module, params = random_model(recipe, vocab_size=tokenizer.vocab_size)
    bertgpt.Model(module.arch, params, tokenizer).save(tmp_path / "out", "hf")
    exported = bertgpt.load(tmp_path / "out")
    batch = rows(module, range(20))
    expected = logits(module, params, batch)
    np.testing.assert_allclose(logits(exported.module, exported.params, batch), expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("size", sample([f"{name}:d{n}" for name in EVERY_RECIPE for n in (12, 32)], "speedrun:d12"))
def test_it_lowers_for_a_tpu_and_has_a_cost(cli, size):
    planned = job(size)
    trainer = setup.trainer_on(planned, sharding.abstract_mesh(planned.settings.mesh, tpus.find("v5p-64")))
    program = trainer.trace(planned.data.abstract_batch()).lower(lowering_platforms=("tpu",)).as_text()
    assert "bf16" in program
    report = cli.json("plan", "--config", size, "--on=v5p-64", "--price=2")
    print(size, {key: report[key] for key in ("fits", "steps", "hours", "cost")})
    assert report["steps"] == planned.estimated_steps and report["cost"] > 0
