import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import random_model, rows

from bertgpt.model import sown
from bertgpt.model.grouped import grouped_matmul


@pytest.mark.parametrize("sizes", [[10, 0, 37, 3], [0, 0, 50, 0], [1, 2, 3, 4], [0, 0, 0, 0]])
def test_the_tiled_matmul_and_its_gradients_are_those_of_ragged_dot(sizes):
    draw = np.random.default_rng(0)
    x, matrices, d_y = (draw.standard_normal(shape, "float32") for shape in ((50, 6), (4, 6, 5), (50, 5)))

    @jax.jit(static_argnums=0)
    def run(textbook, sizes):
        y, backward = jax.vjp(lambda x, matrices: grouped_matmul(x, matrices, sizes, textbook), x, matrices)
        return y, backward(d_y)

    found, expected = (run(textbook, np.array(sizes, np.int32)) for textbook in (False, True))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), found, expected)


@pytest.mark.parametrize("is_even", [True, False])
def test_the_balance_loss_is_1_for_even_probabilities_and_the_count_of_experts_for_collapse(is_even):
    keys = {"mlp__name": "experts", "mlp__active": 1, "mlp__balance_loss": 0.5, "mlp__router_z_loss": 2}
    model, params = random_model("gpt", decoder_layers=1, **keys)
    layer = params["decoder"]["layers"]
    layer["mlp_norm"] = {"scale": jnp.zeros((1, 32)), "bias": jnp.ones((1, 32))}  # Every token is the same.
    layer["mlp"]["router"] = jnp.zeros((1, 32, 8)).at[:, 0, 3].set(0 if is_even else 30)

    _, variables = model.apply({"params": params}, rows(model, np.arange(6)), mutable=[sown.LOSSES, sown.METRICS])
    found = {value.name: value.value.mean() for kind in variables for value in sown.by_layer(variables, kind)}
    log_normaliser = np.log(8) if is_even else 30
    expected = {"balance": 0.5 if is_even else 4, "router_z": 2 * log_normaliser**2}
    assert found == pytest.approx(expected | {"expert_load_max": 8, "expert_load_min": 0}, rel=1e-5)
