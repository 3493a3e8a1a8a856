import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import logits, random_model, rows

from bertgpt.data.packing import pad_rows
from bertgpt.devices import sharding
from bertgpt.inference import vectors
from bertgpt.model import kernels
from bertgpt.model.matmul import matmul, on_cpu
from bertgpt.model.transformer import pool
from bertgpt.settings import MeshShape


@pytest.mark.parametrize(
    "spec, left, right",
    [
        ("ti,io->to", (5, 7), (7, 3)),
        ("td,vd->tv", (1, 7), (9, 7)),
        ("bgqk,bgsk->bgqs", (2, 3, 5, 4), (2, 3, 6, 4)),
        ("bgqs,bgsk->bgqk", (2, 3, 5, 6), (2, 3, 6, 4)),
    ],
)
def test_a_bfloat16_product_has_the_value_and_gradients_of_an_einsum(spec, left, right):
    draw = np.random.default_rng(0)
    a, b = (draw.integers(-3, 4, shape).astype("float32") for shape in (left, right))  # Exact in bfloat16.
    expected, pull = jax.vjp(lambda a, b: jnp.einsum(spec, a, b), a, b)
    found, our_pull = jax.vjp(lambda a, b: matmul(spec, a.astype("bfloat16"), b, jnp.float32), a, b)
    cotangent = draw.integers(-3, 4, expected.shape).astype("float32")
    jax.tree.map(np.testing.assert_array_equal, (found, our_pull(cotangent)), (expected, pull(cotangent)))


@pytest.mark.parametrize("fields", [{"windows": "0,40", "kv_heads": 2}, {"positions": "buckets"}])
def test_skipping_the_hidden_quarter_of_causal_attention_changes_nothing(monkeypatch, fields):
    model, params = random_model("modern_gpt", **fields)
    segments = np.repeat([1, 2, 0], [100, 150, 7])
    batch = rows(model, np.arange(257) % 50, segments=segments)
    found = logits(model, params, batch)
    monkeypatch.setattr(kernels, "on_cpu", lambda: False)
    np.testing.assert_allclose(
        found[:, :250], jax.jit(lambda: logits.__wrapped__(model, params, batch))()[:, :250], atol=1e-4
    )


@pytest.mark.parametrize("recipe, how", [("bert", "first"), ("modern_gpt", "last"), ("t5", "mean")])
def test_texts_that_share_a_row_get_the_vectors_that_they_have_alone(recipe, how):
    model, params = random_model(recipe)
    draw = np.random.default_rng(0)
    texts = [draw.integers(50, size=length).tolist() for length in [*draw.integers(1, 33, 20), *[1] * 40]]
    alone = pad_rows(texts, 0)
    x_BLD = jax.jit(lambda: model.bind({"params": params}).run(model.arch.stacks[0], alone))()
    np.testing.assert_allclose(
        vectors.embed(model, params, texts, how, None), pool(x_BLD, alone.segments, how), atol=1e-4
    )


def test_a_step_planned_for_a_tpu_is_not_given_the_cpus_products():
    mesh = sharding.make_mesh(MeshShape()).abstract_mesh
    tpu = mesh.update(abstract_device=dataclasses.replace(mesh.abstract_device, device_kind="TPU v5 lite"))
    for given, expected in ((mesh, True), (tpu, False)):
        with jax.sharding.use_abstract_mesh(given):
            assert on_cpu() == expected
