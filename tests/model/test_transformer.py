import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import RECIPES, logits, random_model, rows

from bertgpt.batch import Target
from bertgpt.model.arch import Compute
from bertgpt.model.dropout import dropout
from bertgpt.model.stack import unstack

IDS = np.arange(3, 15)


def reach(model, params, place):
    """The positions whose logits move when the token at `place` changes."""
    before, after = (logits(model, params, rows(model, ids))[0] for ids in (IDS, IDS + 20 * (place + 3 == IDS)))
    return np.flatnonzero(np.abs(before - after).max(-1) > 1e-6).tolist()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_decoder_sees_the_past_and_an_encoder_everything(recipe):
    assert reach(*random_model(recipe), 7) == list(range(7 if "gpt" in recipe else 0, 12))


def test_the_mask_can_be_switched():
    assert reach(*random_model("gpt", causal=False), 7) == list(range(12))
    assert reach(*random_model("bert", causal=True), 7) == list(range(7, 12))


def test_each_layer_reaches_as_far_as_its_window():
    assert reach(*random_model("gpt", windows=[2, 4], decoder_layers=3), 1) == list(range(1, 7))
    assert reach(*random_model("modern_bert", windows=[2, 3]), 5) == list(range(2, 9))


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_packed_document_gives_the_logits_it_gives_alone(recipe):
    model, params = random_model(recipe, windows=[0, 3])
    packed = rows(model, IDS, [0, 1, 2, 3, 0, 1, 2, 3, 4, 5, 0, 0], [1] * 4 + [2] * 6 + [0] * 2)
    alone = logits(model, params, rows(model, IDS[4:10]))
    np.testing.assert_allclose(logits(model, params, packed)[:, 4:10], alone, atol=2e-5)


def test_rotary_positions_are_relative():
    model, params = random_model("modern_gpt")
    base, shifted, spread = (logits(model, params, rows(model, IDS, p)) for p in (IDS - 3, IDS + 9, 2 * IDS))
    np.testing.assert_allclose(base, shifted, atol=1e-4)
    assert np.abs(base - spread).max() > 1e-2


def test_shared_keys_equal_repeated_ones():
    grouped, params = random_model("modern_gpt", kv_heads=2)
    expected, attention = logits(grouped, params, rows(grouped, IDS)), params["decoder"]["layers"]["self"]
    for name in ("key", "value"):
        attention[name]["kernel"] = attention[name]["kernel"].reshape(2, 32, 2, 8).repeat(2, 2).reshape(2, 32, 32)
    np.testing.assert_allclose(logits(random_model("modern_gpt")[0], params, rows(grouped, IDS)), expected, atol=2e-5)


def loss_and_gradient(model, params, **compute):
    model = model.clone(compute=Compute(**compute))
    batch, target = rows(model, [IDS, IDS[::-1]]), Target(None, np.stack([IDS + 1, IDS]), np.ones((2, 12)))

    def loss(params):
        bound = model.bind({"params": unstack(params) if model.compute.unroll else params})
        return bound.cross_entropy(bound(batch, jax.random.split(jax.random.key(0))), target) / 24

    value, gradient = jax.jit(jax.value_and_grad(loss))(params)
    return np.concatenate([[value], *map(np.ravel, jax.tree.leaves(gradient))])


def test_remat_unrolling_and_chunks_change_nothing():
    options = {"dropout": 0.2, "attention_dropout": 0.2, "windows": [0, 3], "rotary_bases": [100, 10_000]}
    model, params = random_model("modern_bert", **options)
    expected = loss_and_gradient(model, params)
    for compute in ({"remat": "full", "loss_chunk": 10}, {"remat": "minimal", "unroll": True}):
        np.testing.assert_allclose(loss_and_gradient(model, params, **compute), expected, atol=1e-5)
    error = np.linalg.norm(loss_and_gradient(model, params, dtype="bfloat16") - expected) / np.linalg.norm(expected)
    assert 1e-5 < error < 0.05


def test_the_chunked_loss_is_optax_cross_entropy_without_the_whole_logits():
    model, params = random_model("bert", vocab_size=53)
    model, batch = model.clone(compute=Compute(loss_chunk=4)), rows(model, [IDS, IDS + 1])
    at = np.array([[0, 2, 3, 5, 7, 8, 11]] * 2)
    target = Target(at, at + 1, np.linspace(0, 2, 14).reshape(2, 7))

    def ours(params):
        bound = model.bind({"params": params})
        return 0.5 * bound.cross_entropy(bound(batch), target)

    def plain(params):
        picked = logits(model, params, batch)[:, at[0]]
        return 0.5 * (optax.softmax_cross_entropy_with_integer_labels(picked, target.labels) * target.weights).sum()

    found, expected = (jax.tree.leaves(jax.jit(jax.value_and_grad(f))(params)) for f in (ours, plain))
    for one, other in zip(found, expected, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-4, atol=1e-4)
    program = jax.jit(jax.grad(ours)).lower(params).as_text()
    assert "<4x53xf32>" in program and not any(f"<{shape}x53xf32>" in program for shape in ("14", "2x7", "16", "2x12"))


def test_dropout_keeps_the_mean_and_is_drawn_by_row():
    keys = jax.random.split(jax.random.key(0), 4)
    dropped = dropout(jnp.ones((4, 101, 99)), 0.25, keys)
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01) and dropped.mean() == pytest.approx(1, abs=0.01)
    assert (dropped[0] != dropped[1]).any()
    assert (dropout(jnp.ones((1, 101, 99)), 0.25, keys[2:3]) == dropped[2]).all()


@pytest.mark.parametrize("recipe, std", [("gpt", 0.01), ("bert", 0.02), ("modern_gpt", 0), ("modern_bert", 0)])
def test_how_output_projections_start(recipe, std):
    model, _ = random_model(recipe)
    params = nn.unbox(jax.jit(model.new_params)(jax.random.key(0)))
    layers = params["decoder" if "gpt" in recipe else "encoder"]["layers"]
    assert [layers["mlp"]["down"]["kernel"].std(), layers["self"]["out"]["kernel"].std()] == pytest.approx(
        [std] * 2, rel=0.1
    )
    assert (layers["mlp"]["up"]["kernel"][0] != layers["mlp"]["up"]["kernel"][1]).all()
