import jax
import numpy as np
import optax
import pytest
from helpers import random_model

from bertgpt.settings import Optim
from bertgpt.training import optimizer
from bertgpt.training.schedule import learning_rate


@pytest.mark.parametrize(
    "schedule, expected",
    [
        ("constant", [0.1, 1, 1, 1, 1]),
        ("linear", [0.1, 1, 0.6, 0.28, 0.2]),
        ("cosine", [0.1, 1, 0.6, 0.2 + 0.4 * (1 + np.cos(0.9 * np.pi)), 0.2]),
        ("rsqrt", [0.1, 1, (10 / 61) ** 0.5, (10 / 101) ** 0.5, (10 / 111) ** 0.5]),
        ("wsd", [0.1, 1, 1, 0.6, 0.2]),
    ],
)
@pytest.mark.parametrize("warmup, decay", [(10, 20), (1 / 11, 2 / 11)])
def test_schedules(schedule, expected, warmup, decay):
    optim = Optim(lr=2, schedule=schedule, warmup=warmup, decay=decay, final_lr_ratio=0.2)
    np.testing.assert_allclose(learning_rate(optim, 110, np.array([0, 9, 60, 100, 110])) / 2, expected)


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine", "rsqrt", "wsd"])
def test_no_warmup_starts_at_the_peak(schedule):
    assert learning_rate(Optim(lr=2, schedule=schedule, warmup=0), 100, 0) == 2


def moves(optim, params, grads):
    """How far one step at a rate of 1 moves each parameter, by its path."""
    state = optimizer.direction(optim).init(params)
    new, _, _ = jax.jit(optimizer.update, static_argnums=0)(optim, params, state, grads, 1.0)
    moved = jax.tree.leaves_with_path(jax.tree.map(np.subtract, params, new))
    return {jax.tree_util.keystr(path, simple=True, separator="/"): move for path, move in moved}


def test_adamw_is_optax_adamw_with_clipping_and_bias_correction():
    _, params = random_model("bert")
    optim, theirs = Optim(weight_decay=0.3), params
    decays = jax.tree.map_with_path(lambda path, _: path[-1].key not in ("bias", "scale"), params)
    reference = optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.01, b2=0.95, weight_decay=0.3, mask=decays))
    state, their_state = optimizer.direction(optim).init(params), reference.init(params)
    for scale in (5, -1e-3, 2):
        grads = jax.tree.map(lambda x, scale=scale: scale * np.sin(x), theirs)
        params, state, _ = jax.jit(optimizer.update, static_argnums=0)(optim, params, state, grads, 0.01)
        updates, their_state = jax.jit(reference.update)(grads, their_state, theirs)
        theirs = optax.apply_updates(theirs, updates)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), params, theirs)


@pytest.mark.parametrize("name", ["adamw", "muon", "adafactor"])
def test_norms_and_biases_have_no_weight_decay(name):
    _, params = random_model("bert")
    moved = moves(Optim(name=name), params, jax.tree.map(np.zeros_like, params))
    still = {path for path, move in moved.items() if not move.any()}
    assert still == {path for path in moved if "norm" in path or path.endswith("bias")}


def test_muon_orthogonalises_each_layer_and_leaves_the_rest_to_adam():
    _, params = random_model("modern_gpt")
    moved = moves(Optim(name="muon", weight_decay=0, clip=0, muon_rms=0.2), params, params)
    for layer in moved["decoder/layers/mlp/up/kernel"]:
        singular = np.linalg.svd(layer, compute_uv=False) / (0.2 * max(layer.shape) ** 0.5)
        assert singular.min() > 0.6 and singular.max() < 1.25
    for path in ("embedding", "decoder/layers/mlp_norm/scale"):
        np.testing.assert_allclose(np.abs(moved[path]), 1, atol=1e-3)


def test_adafactor_keeps_little_state():
    _, params = random_model("gpt", width=128)
    assert optax.tree.size(optimizer.direction(Optim(name="adafactor")).init(params)) < 0.1 * optax.tree.size(params)


@pytest.mark.parametrize("dtype, tolerance", [("float32", 1e-4), ("bfloat16", 0.06)])
def test_muon_is_optax_muon(dtype, tolerance):
    draw = np.random.default_rng(0)
    grads = {
        "layers": {
            name: {"kernel": draw.standard_normal(shape, "float32")}
            for name, shape in {"up": (2, 16, 48), "down": (2, 48, 16), "experts": (2, 3, 16, 48)}.items()
        }
    }
    ours = optimizer.direction(Optim(name="muon", muon_rms=48**-0.5), dtype)
    axes = jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), grads)
    theirs = optax.contrib.scale_by_muon(weight_dimension_numbers=axes)
    found, expected = (jax.tree.leaves(jax.jit(each.update)(grads, each.init(grads))[0]) for each in (ours, theirs))
    for a, b in zip(found, expected, strict=True):
        assert np.linalg.norm(a - b) < tolerance * np.linalg.norm(b)
