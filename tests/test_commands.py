"""The commands as Python functions, what a `Model` shows of its insides, and the example notebook."""

import dataclasses
import json
import pkgutil

import jax
import numpy as np
import on_notebook
import pandas as pd
import pytest
from helpers import EXAMPLES, OWN, on_eight_devices, random_model, settings

import bertgpt
from bertgpt import aliases
from bertgpt.study import sweep
from bertgpt.study.experiment import find

SHRUNKEN = {"steps": 2, "model.width": 16, "model.decoder_layers": 1, "eval.tokens": 64, "tokenizer.vocab_size": 600}


def test_no_public_name_is_also_a_submodule():
    submodules = {module.name for module in pkgutil.iter_modules(bertgpt.__path__)} | set(aliases.MODULES)
    assert not submodules & set(bertgpt.__all__)


def test_a_function_returns_the_json_of_its_command_and_prints_no_result(cli, trained, text, capsys):
    run = trained("gpt")
    config = bertgpt.get_config("gpt")
    config.model.mlp.name = "experts"
    config.model.mlp.experts = 4
    pairs = [
        (lambda: bertgpt.report([run], y="train/loss"), ["report", run, "--y=train/loss"]),
        (
            lambda: bertgpt.info(config=config),
            ["info", "--config=gpt", "--config.model.mlp.name=experts", "--config.model.mlp.experts=4"],
        ),
        (lambda: bertgpt.config_keys("optim.lr"), ["config", "optim.lr"]),
        (lambda: bertgpt.compare_tokenizers(run, text), ["tokenizer", "compare", run, "--data", text]),
        (lambda: bertgpt.show_batch(run, step=3), ["batch", "--config", run, "--step=3"]),
        (
            lambda: bertgpt.evaluate_model(bertgpt.load(run), "perplexity", text, max_tokens=50),
            ["eval", run, "--task=perplexity", "--data", text, "--max-tokens=50"],
        ),
    ]
    for function, command in pairs:
        capsys.readouterr()
        found = function()
        assert capsys.readouterr().out == ""
        assert json.loads(json.dumps(found)) == cli.json(*command)
    with pytest.raises(bertgpt.UserError, match="unrecognized arguments: --colour"):
        bertgpt.report(run, colour="red")


def test_runs_load_as_a_data_frame(trained):
    (run,) = pd.DataFrame(bertgpt.load_runs(trained("gpt"))).to_dict("records")
    assert (run["state"], run["step"], run["model.width"], run["config.tokens"]) == ("finished", 400, 32, None)
    history = pd.DataFrame(bertgpt.load_runs(trained("gpt"), history=True))
    assert history["step"].tolist() == list(range(50, 401, 50)) and history["valid/loss"].iloc[-1] == run["valid/loss"]


@pytest.mark.parametrize("format", ["bertgpt", "hf"])
def test_save_writes_the_parameters_that_the_model_has_now(trained, tmp_path, format):
    model = bertgpt.load(trained("gpt"))
    halved = dataclasses.replace(model, params=jax.tree.map(lambda x: x / 2, jax.device_get(model.params)))
    halved.save(tmp_path / "out", format)
    jax.tree.map(np.testing.assert_array_equal, bertgpt.load(tmp_path / "out").params, halved.params)


def test_hidden_states_are_what_embed_pools_and_maps_are_causal_distributions(trained):
    model = bertgpt.load(trained("gpt"))
    texts = ["The cat", "The cow moos at bodega."]
    found = model.hidden_states(texts)[0]
    assert "".join(found["tokens"][1:]) == "The cat"
    for layer in (0, -1):
        vector = model.embed(texts[0], layer=layer)[0]["vector"]
        np.testing.assert_allclose(found["hidden_states"][layer].mean(0), vector, atol=1e-4)
    maps = model.attention_maps(texts)[0]["attention"]
    assert list(maps) == list(range(model.arch.layers)) and not np.triu(maps[1], 1).any()
    np.testing.assert_allclose(maps[1].sum(-1), np.ones((model.arch.heads, len(found["ids"]))), rtol=1e-5)


def test_an_encoder_decoder_shows_its_decoder_given_targets(tokenizer):
    module, params = random_model("t5", vocab_size=tokenizer.vocab_size, encoder_layers=1, decoder_layers=1)
    (found,) = bertgpt.Model(module.arch, params, tokenizer).attention_maps("The cat purrs at", targets="The")
    queries, keys = 1 + len(tokenizer.encode("The")), len(tokenizer.encode("The cat purrs at"))
    assert found["attention"][0].shape[1:] == (queries, queries)
    assert found["cross_attention"][0].shape[1:] == (queries, keys)


def test_the_example_sweep_gives_each_layer_the_same_flops():
    rows = bertgpt.sweep(EXAMPLES / "compare_layers.py", dry_run=True, seeds=1)["results"]
    assert [row["flops"] for row in rows] == pytest.approx([rows[0]["flops"]] * 4, rel=1e-3)
    assert rows[1]["steps"] < rows[0]["steps"] < rows[2]["steps"]


def test_a_shared_key_of_a_part_reaches_the_variants_that_have_it():
    variants = {"dense": {}, "sparse": {"model.mlp.name": "experts"}}
    experiment = bertgpt.Experiment("gpt", variants, config={"model.mlp.experts": 4})
    dense, sparse = sweep.plan(find(experiment), {"model.mlp.active": "3"}, None)
    assert "model.mlp.experts" not in dense.flat
    assert (sparse.flat["model.mlp.experts"], sparse.flat["model.mlp.active"]) == (4, 3)
    with pytest.raises(bertgpt.UserError, match=r"no variant has the config key optim\.args\.b1"):
        sweep.plan(find(experiment), {"optim.args.b1": 0.5}, None)


def test_a_sweep_refuses_an_unsound_layer_before_it_trains_any_variant(text, tmp_path):
    variants = {"standard": {}, "leaky": {"model.mlp.name": f"{OWN}:Faulty", "model.mlp.fault": "next"}}
    with pytest.raises(bertgpt.UserError, match=r"variant leaky: .* a later token"):
        bertgpt.sweep(bertgpt.Experiment("gpt", variants, config=settings(text)), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_sweep_counts_its_diverged_seeds(text, tmp_path):
    experiment = bertgpt.Experiment("gpt", {"usual": {}, "wild": {"optim.lr": 3}}, config=settings(text), seeds=1)
    found = bertgpt.sweep(experiment, tmp_path)
    assert [row["diverged"] for row in found["results"]] == [0, 1] and "wild, seed 0 diverged" in found["notes"][0]


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    variables = on_notebook.run(**SHRUNKEN)
    assert variables["verdicts"]["seeds"].tolist() == [2, 2] and (tmp_path / "exported/squared_relu/code").is_dir()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_the_notebook_runs_on_eight_devices(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [row["seeds"] for row in on_eight_devices("on_notebook.py", json.dumps(SHRUNKEN))] == [2, 2]
