"""A user's attention, MLP or block: how it is counted, checked and decoded."""

import dataclasses

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import (
    CONVOLUTION,
    DIFFERENTIAL,
    OWN,
    PARALLEL,
    exhaustive,
    flags,
    logits,
    make_job,
    random_model,
    rows,
    slow,
)

import bertgpt
from bertgpt.model import cost, roles
from bertgpt.model.stacking import restack, unstack
from bertgpt.training.setup import check_layers

D = 32
L = 32  # Equal to the width, so that no count can go by sizes alone.
F = 128  # The MLP's width in `modern_gpt`.
ATTENTION = 4 * D * D + 2 * D * L / 2
MLP = 3 * D * F


@pytest.mark.parametrize(
    "keys, first_layer, second_layer",
    [
        ({}, ATTENTION + MLP, ATTENTION + MLP),
        ({"attention__name": f"{OWN}:PlainAttention"}, ATTENTION + MLP, ATTENTION + MLP),
        ({"attention__name": f"{OWN}:Linear"}, 2 * D * D + MLP, 2 * D * D + MLP),
        ({"block__name": PARALLEL}, ATTENTION + MLP, ATTENTION + MLP),
        ({"attention__name": DIFFERENTIAL, "attention__layers": "0,1"}, ATTENTION + MLP, ATTENTION + D * L / 2 + MLP),
        ({"attention__name": CONVOLUTION, "attention__layers": "1,0"}, 4 * D * D + MLP, ATTENTION + MLP),
        ({"attention__name": f"{OWN}:Recurrent", "attention__layers": "1,0"}, 5 * 2 * D + D * D + MLP, ATTENTION + MLP),
        ({"mlp__name": f"{OWN}:LowRank", "mlp__rank": 4}, ATTENTION + 2 * D * 4, ATTENTION + 2 * D * 4),
        ({"mlp__name": f"{OWN}:Stated", "mlp__layers": "1,0"}, ATTENTION + (1000 + L) / 6, ATTENTION + MLP),
        ({"mlp__name": "experts", "mlp__active": 3}, ATTENTION + 8 * D + 3 * MLP, ATTENTION + 8 * D + 3 * MLP),
    ],
)
def test_flops_are_those_counted_by_hand(keys, first_layer, second_layer):
    model, _ = random_model("modern_gpt", decoder_layers=2, **keys)
    assert cost.flops_per_token(model, L, predicted=0) == pytest.approx(6 * (first_layer + second_layer))


@pytest.mark.parametrize("recipe, keys", [("gpt", {"windows": [0, 5]}), ("modern_bert", {}), ("t5", {})])
def test_plain_attention_counts_as_ours_under_every_mask(recipe, keys):
    ours, _ = random_model(recipe, **keys)
    plain, _ = random_model(recipe, attention__name=f"{OWN}:PlainAttention", **keys)
    assert cost.flops_per_token(plain, 24, 1) == cost.flops_per_token(ours, 24, 1)


def test_info_gives_active_parameters_and_roles(cli):
    keys = ["--config=modern_gpt", "--config.model.width=32", "--config.model.decoder_layers=2"]
    dense = cli.json("info", *keys)
    sparse = cli.json("info", *keys, "--config.model.mlp.name=experts", "--config.model.mlp.active=1", "--parameters")
    assert dense["active_parameters"] == dense["parameters"]
    assert sparse["active_parameters"] == dense["parameters"] + 2 * 8 * D
    assert sparse["parameters"] == sparse["active_parameters"] + 2 * 7 * MLP
    assert {"path": "decoder/layers/mlp/experts_up", "shape": [2, 8, D, F], "role": "matrices"} in sparse["results"]


def test_roles_and_sharding_follow_from_shapes_unless_stated():
    model, _ = random_model("gpt", attention__name=CONVOLUTION, mlp__name=f"{OWN}:LowRank", mlp__rank=64)
    layers = model.abstract_params()["decoder"]["layers"]
    found = roles.of(model.abstract_params())["decoder"]["layers"]
    assert found["mlp"] == {"down": "matrices", "Dense_0": {"kernel": "matrices", "bias": "vectors"}}
    assert found["self"]["filters"] == "vectors" and nn.unbox(layers)["self"]["filters"].shape[1:] == (3, D)
    assert layers["mlp"]["down"].names == ("layers", None, "embed")
    assert layers["mlp"]["Dense_0"]["kernel"].names == ("layers", "embed", None)


@pytest.mark.parametrize("pattern, depth, stacks", [("0,1", 4, 2), ("1,0,0", 4, 4), ("1,1", 4, 1)])
def test_a_pattern_gives_the_same_logits_scanned_and_unrolled(pattern, depth, stacks):
    model, params = random_model("gpt", decoder_layers=depth, attention__name=DIFFERENTIAL, attention__layers=pattern)
    assert len(params["decoder"]["layers"]) == stacks or stacks == 1
    unstacked = unstack(params)
    uses = [int("lambdas" in unstacked["decoder"][f"layer_{layer}"]["self"]) for layer in range(depth)]
    assert uses == [int(digit) for digit in (pattern.split(",") * depth)[:depth]]
    batch = rows(model, np.arange(12))
    np.testing.assert_allclose(logits(model, params, batch), logits(model, unstacked, batch), atol=1e-4)
    jax.tree.map(np.testing.assert_array_equal, restack(unstacked, params), params)


@pytest.mark.parametrize(
    "recipe, keys, message",
    [
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "next"}, "Faulty: a later token changes"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "expert choice"}, "a later token changes"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "deep"}, "a later token changes"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "training"}, "a later token changes"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "training collection"}, "collection 'aux_loss'"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "training parameter"}, "it has other parameters when"),
        ("gpt", {"mlp__name": f"{OWN}:NoContext"}, "must have the method __call__(self, x, context)"),
        ("gpt", {"block__name": f"{OWN}:Faulty", "block__fault": "batch"}, "another row of the batch"),
        ("gpt", {"attention__name": f"{OWN}:Recurrent", "attention__layers": "0,1"}, "another document in the row"),
        ("gpt", {"attention__name": f"{OWN}:FalseCache"}, "it sets has_cache"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "shape"}, "Faulty must return one array of its input's"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "rng"}, "use context.dropout"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "collection"}, "the Flax collection 'loss'"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "sown shape"}, "sow one value for each token"),
        ("gpt", {"mlp__name": f"{OWN}:Faulty", "mlp__fault": "axis"}, "the logical axis 'embd'"),
        ("gpt", {"block__name": f"{OWN}:LowRank", "mlp__name": "experts"}, "never calls model.mlp.name=experts"),
        ("t5", {"block__name": f"{OWN}:LowRank"}, "never reads the encoder"),
        ("gpt", {"mlp__name": f"{OWN}:LowRank", "mlp__rnak": 3}, "the nearest is model.mlp.rank"),
        ("gpt", {"mlp__name": f"{OWN}:LowRank", "mlp__rank": 2.5}, "model.mlp.rank must be a whole number"),
        ("gpt", {"mlp__name": f"{OWN}:halves"}, "not a subclass of flax.linen.Module"),
        ("gpt", {"mlp__name": "expert"}, "use standard, experts or FILE.py:Class"),
        ("gpt", {"mlp__name": "experts", "mlp__layers": "0"}, "leaves no layer to experts"),
        ("gpt", {"mlp__name": "experts", "mlp__active": 9}, "model.mlp.active must be from 1 to"),
    ],
)
def test_an_unsound_layer_is_refused_before_anything_is_written(cli, text, tmp_path, recipe, keys, message):
    options = flags(recipe, text, **{f"model__{key}": value for key, value in keys.items()})
    assert message in cli.refusal("train", *options, "--workdir", tmp_path / "run")
    assert not (tmp_path / "run/run.json").exists()


def test_a_cache_that_takes_in_the_padding_is_refused(text):
    with pytest.raises(bertgpt.UserError, match="decodes a left-padded prompt to other outputs"):
        check_layers(make_job("gpt", text, model__attention__name=f"{OWN}:CountsPadding", data__isolate=False))


def test_mixing_documents_is_allowed_without_isolation_and_is_a_warning_in_an_encoder(text, capsys):
    check_layers(make_job("gpt", text, model__attention__name=f"{OWN}:Recurrent", data__isolate=False))
    assert "warning" not in capsys.readouterr().err
    check_layers(make_job("bert", text, model__attention__name=f"{OWN}:Recurrent"))
    assert "warning: in Recurrent, another document" in capsys.readouterr().err


@pytest.mark.parametrize(
    "keys, has_cache",
    [
        ({"attention__name": CONVOLUTION, "attention__layers": "1,0", "mlp__name": "experts"}, True),
        slow({"attention__name": DIFFERENTIAL, "block__name": PARALLEL}, True),
        ({"attention__name": f"{OWN}:Recurrent"}, False),
    ],
)
def test_generation_follows_the_whole_forward_pass(tokenizer, keys, has_cache):
    module, params = random_model("modern_gpt", decoder_layers=2, vocab_size=tokenizer.vocab_size, **keys)
    model = bertgpt.Model(module.arch, params, tokenizer)
    assert model.arch.has_cache == has_cache
    prompts = ["The", "The cat purrs at"]
    for prompt, result in zip(prompts, model.generate(prompts, 6), strict=True):
        ids = tokenizer.encode(prompt) + result["ids"]
        likeliest = logits(module, params, rows(module, np.pad(ids, (0, 24 - len(ids)))))[0].argmax(-1)
        assert likeliest[len(ids) - 7 : len(ids) - 1].tolist() == result["ids"]


@pytest.mark.parametrize("recipe", [slow("t5"), exhaustive("gpt")])
def test_beams_without_a_cache_are_the_beams_with_one(tokenizer, recipe):
    module, params = random_model(recipe, vocab_size=tokenizer.vocab_size)
    uncached, _ = random_model(recipe, vocab_size=tokenizer.vocab_size, attention__name=f"{OWN}:Uncached")
    model = bertgpt.Model(module.arch, params, tokenizer)
    other = dataclasses.replace(model, arch=uncached.arch)
    assert not other.arch.has_cache
    prompts = ["The owl", "The cat purrs at"]
    assert other.generate(prompts, 5, beams=3) == model.generate(prompts, 5, beams=3)
