"""The transfer rules, their exports, and the experiment that checks them."""

import dataclasses
import re
import types

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict
from helpers import OWN, exhaustive, logits, make_job, random_model, rows, settings, slow

import bertgpt
from bertgpt.batch import Batch, Tokens
from bertgpt.model import transfer
from bertgpt.model.arch import Adapter
from bertgpt.model.transformer import Transformer
from bertgpt.study.transfer_findings import Findings
from bertgpt.training import finetune
from bertgpt.training import transfer as optimizer_rules
from bertgpt.training.setup import make_trainer

FOUR_TIMES = {"model__width": 128, "model__heads": 8, "model__base_width": 32, "model__tied": False}
LOW_RANK = {"model__mlp__name": f"{OWN}:LowRank"}
PARAMETERS = ("self/query/kernel", "mlp/down", "mlp/Dense_0/kernel", "mlp/Dense_0/bias")


@pytest.mark.parametrize(
    "name, expected",
    [
        ("adamw", [1 / 4, 1 / 4, 1, 1]),
        # Width to width keeps its spectral norm. Width to rank has half of it, and rank to width twice.
        ("muon", [1 / 2, 1 / 4, 1, 1]),
    ],
)
def test_rates_follow_each_matrixs_own_fans(text, name, expected):
    trainer = make_trainer(make_job("gpt", text, optim__name=name, **FOUR_TIMES, **LOW_RANK))
    factors = optimizer_rules.rate_factors(trainer.model, trainer.optim, trainer.abstract_state.params, trainer.roles)
    factors = flatten_dict(factors, sep="/")
    assert [factors[f"decoder/layers/{path}"] for path in PARAMETERS] == pytest.approx(expected)
    assert factors["embedding"] == factors["output/table"] == 1


def test_initial_weights_shrink_with_their_fan_in_and_not_with_depth(text):
    depth = {"model__decoder_layers": 8, "model__base_depth": 2}
    model = make_job("gpt", text, **FOUR_TIMES, **LOW_RANK, **depth).model.module
    params = flatten_dict(nn.unbox(jax.jit(model.new_params)(jax.random.key(0))), sep="/")
    expected = {"embedding": 0.02, "output/table": 0.02, "decoder/layers/self/query/kernel": 0.01}
    expected |= {"decoder/layers/self/out/kernel": 0.01 / 2, "decoder/layers/mlp/Dense_0/kernel": 16**-0.5}
    assert {path: float(params[path].std()) for path in expected} == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    "recipe, keys",
    [("gpt", {}), ("modern_gpt", {"tied": False, "mlp__name": "experts"}), ("bert", {}), ("bart", {}), slow("t5", {})],
)
def test_folding_the_rules_into_the_weights_keeps_the_logits(recipe, keys):
    model, params = random_model(recipe, base_width=8, base_depth=1, **keys)
    plain = Transformer(dataclasses.replace(model.arch, base_width=None, base_depth=None), model.heads)
    folded = unflatten_dict(transfer.fold(model.arch, flatten_dict(jax.device_get(params), sep="/")), sep="/")
    tokens = Tokens(np.arange(10)[None], np.arange(10)[None])
    batch = Batch(**dict.fromkeys(model.arch.stacks, tokens))
    expected = logits(model, params, batch)
    np.testing.assert_allclose(logits(plain, folded, batch), expected, atol=1e-5)
    assert np.abs(logits(plain, params, batch) - expected).max() > 0.1


def test_a_block_inside_a_plain_block_is_scaled_for_depth_once():
    """With its attention silenced, a block has one branch, so scaling that equals scaling the block's change."""
    shape = {"decoder_layers": 1, "base_width": 32, "base_depth": 4}
    model, params = random_model("gpt", **shape)
    wrapped, _ = random_model("gpt", **shape, block__name=f"{OWN}:Wrapper")
    layers = params["decoder"]["layers"]
    layers["self"]["out"] = jax.tree.map(np.zeros_like, layers["self"]["out"])
    wrapped_params = params | {"decoder": params["decoder"] | {"layers": {"inner": layers}}}
    batch = rows(model, range(6))
    np.testing.assert_allclose(logits(wrapped, wrapped_params, batch), logits(model, params, batch), atol=1e-5)


@pytest.mark.parametrize("layer, named", [("Latent", ["decoder/layers/self/up/kernel"]), ("PlainAttention", [])])
def test_a_kernel_whose_inputs_cannot_be_told_from_its_shape_is_named(capsys, layer, named):
    experts = {"mlp__name": "experts", "mlp__width": 16}
    random_model("gpt", width=128, heads=8, base_width=32, attention__name=f"{OWN}:{layer}", **experts)
    assert re.findall(r"the axis of (\S+)", capsys.readouterr().err) == named


def test_the_rules_leave_loras_rate_alone():
    model, _ = random_model("bert", width=768, heads=1, encoder_layers=1, mlp_width=8, base_width=64)
    assert finetune.learning_rate(model.arch, Adapter(rank=8)) == 4.2e-4


def test_the_experiment_scales_grouped_heads_and_can_turn_a_configs_rules_off():
    keys = {"model.width": 64, "model.heads": 4, "model.kv_heads": 2, "model.base_width": 64}
    experiment = bertgpt.transfer_experiment("gpt", rules=False, settings=keys)
    assert experiment.config["model.base_width"] is None
    assert experiment.variants["coordinates at width 256"].config["model.kv_heads"] == 8


def test_an_export_has_the_rules_in_its_weights(tokenizer, tmp_path):
    module, params = random_model("modern_gpt", base_width=8, base_depth=1, vocab_size=tokenizer.vocab_size)
    model = bertgpt.Model(module.arch, params, tokenizer)
    model.save(tmp_path / "out", "hf")
    exported = bertgpt.load(tmp_path / "out")
    batch = Batch(decoder=Tokens(np.arange(10)[None], np.arange(10)[None]))
    assert exported.arch.base_width is None
    np.testing.assert_allclose(
        logits(exported.module, exported.params, batch), logits(module, params, batch), atol=1e-5
    )


@pytest.mark.parametrize(
    "small, large, verdict",
    [
        ([4.2, 4.1, 4.3], [4.0, 4.01, 4.1], "The best rate stayed put: 0.02, the best at small,"),
        ([4.2, 4.1, 4.3], [4.0, 4.03, 4.1], "The best rate moved"),
        ([4.0, 4.1, 4.3], [3.9, 4.0, 4.1], "There is no verdict: 0.01"),
        ([4.2, 4.1, 4.3], [None, 9.0, 9.1], "There is no verdict on the rate, since these have no result: large 0.01."),
    ],
)
def test_the_statement_of_whether_the_best_rate_stayed_put(small, large, verdict):
    entries = [
        types.SimpleNamespace(
            variant=f"{size} {rate}",
            result=loss,
            tags={"transfer_size": size},
            settings={"optim.lr": rate},
            final_metrics={"valid/loss": loss},
        )
        for size, losses in (("small", small), ("large", large))
        for rate, loss in zip((0.01, 0.02, 0.04), losses, strict=True)
    ]
    assert Findings(entries).notes()[-1].startswith(verdict)


@pytest.mark.slow
@pytest.mark.parametrize(
    "removed",
    [None, "bertgpt.training.transfer.rate_factors", exhaustive("bertgpt.model.arch.Arch.logit_scale")],
)
def test_the_coordinate_check_is_flat_unless_a_rule_is_removed(text, tmp_path, monkeypatch, removed):
    if removed:
        monkeypatch.setattr(removed, 1.0 if removed.endswith("scale") else lambda *_: None)
    # Its own epsilon keeps each case from reusing the step that another has traced.
    keys = settings(text, model__decoder_layers=1, model__heads=2, optim__eps=1e-9 * len(str(removed)))
    del keys["steps"]
    experiment = bertgpt.transfer_experiment("gpt", widths=(), coordinate_widths=(32, 256), settings=keys)
    note = bertgpt.sweep(experiment, tmp_path)["notes"][0]
    assert note.startswith("The coordinate check fails" if removed else "The coordinate check is flat")
    assert (tmp_path / "transfer.png").exists()
