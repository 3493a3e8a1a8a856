"""Each kernel against XLA's plain attention. Splash runs in its interpreter."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import logits, make_job, random_model, rows

from bertgpt import UserError
from bertgpt.model import kernels
from bertgpt.model.arch import Compute
from bertgpt.model.context import AttentionContext
from bertgpt.training import setup
from bertgpt.utils import console


def segments(*lengths, size):
    return np.pad(np.repeat(np.arange(1, len(lengths) + 1), lengths), (0, size - sum(lengths)))[None]


def context(queries, keys, causal, bias=None):
    return AttentionContext(
        np.zeros((1, 256 if queries is None else queries.shape[1]), int), queries, keys, causal, bias_HR=bias
    )


PACKED = segments(100, 30, 110, size=256)
CASES = {
    "causal": (context(None, None, True), 0),
    "causal, packed": (context(PACKED, PACKED, True), 0),
    "causal, local": (context(PACKED, PACKED, True), 40),
    "bidirectional": (context(PACKED, PACKED, False), 0),
    "bidirectional, local": (context(PACKED, PACKED, False), 40),
    # The decoder has padding and the encoder has none, so some queries have no key.
    "cross": (context(segments(40, 50, size=128), segments(200, 56, size=256), False), 0),
    # Validation chooses such lengths.
    "causal, uneven": (AttentionContext(np.zeros((1, 200), int), None, None, True), 0),
    "cross, uneven": (context(segments(40, 50, size=100), segments(130, 6, size=136), False), 0),
}


def outputs(kernel, context, window):
    """The output where a query has keys, and the gradients. Four heads share two heads' keys."""
    L, draw = context.positions_BL.shape[1], np.random.default_rng(0)
    S = L if context.key_segments_BS is None else context.key_segments_BS.shape[1]
    q, k, v, cotangent = (draw.standard_normal((1, h, n, 16), "float32") for h, n in ((4, L), (2, S), (2, S), (4, L)))
    used = context.visible(window, L, S).any(2)[:, None, :, None]

    @jax.jit
    def run(q, k, v):
        out, pull = jax.vjp(lambda *qkv: kernel(*qkv, context, window, 0.3, 0.0) * used, q, k, v)
        return out, *pull(jnp.asarray(cotangent))

    return run(q, k, v)


@pytest.mark.parametrize("case", CASES)
def test_splash_gives_xlas_values_and_gradients(case):
    found, expected = (outputs(kernels.named(name), *CASES[case]) for name in ("splash-interpreted", "xla"))
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


def test_a_query_without_keys_leaves_splashs_gradients_true():
    cross, draw = CASES["cross"][0], np.random.default_rng(0)
    q, k, v, change = (draw.standard_normal((1, 1, n, 16), "float32") for n in (128, 256, 256, 256))
    total = jax.jit(lambda v: kernels.splash(q, k, v, cross, 0, 0.3, 0.0, interpret=True).sum())
    np.testing.assert_allclose(
        (jax.grad(total)(v) * change).sum(), total(v + change) - total(v), atol=0.01
    )  # It is linear.


@pytest.mark.parametrize("case", ["causal, local", "bidirectional", "cross"])
def test_long_rows_in_query_blocks_give_the_same(monkeypatch, case):
    plain, window = CASES[case]
    bias = np.random.default_rng(1).standard_normal((4, 201), "float32")
    run = functools.partial(outputs, kernels.xla, dataclasses.replace(plain, bias_HR=jnp.asarray(bias)), window)
    expected = run()
    monkeypatch.setattr(kernels, "LONG", 100)
    monkeypatch.setattr(kernels, "QUERY_BLOCK", 48)  # It divides neither length.
    for a, b in zip(run(), expected, strict=True):
        np.testing.assert_allclose(a, b, atol=2e-5)


def test_under_splash_a_packed_document_has_its_own_logits():
    model, params = random_model("modern_gpt", windows="0,8", context=128)
    ids = np.random.default_rng(0).integers(50, size=128)
    packed = rows(model, ids, [*range(70), *range(58)], [1] * 70 + [2] * 58)
    fused = logits(model.clone(compute=Compute(kernel="splash-interpreted")), params, packed)
    np.testing.assert_allclose(fused[:, 70:], logits(model, params, rows(model, ids[70:])), atol=1e-4)


@pytest.mark.parametrize(
    "overrides, reason", [({"seq_len": 100}, "divisible by 128"), ({"model__attention_dropout": 0.1}, "dropout")]
)
def test_a_kernel_that_was_asked_for_and_cannot_serve_is_refused(text, overrides, reason):
    with pytest.raises(UserError, match=reason):
        setup.make_trainer(make_job("gpt", text, **{"attention_kernel": "splash", "seq_len": 128} | overrides))


def test_t5_falls_back_for_self_attention_only_and_says_so_once(text, capsys):
    console.say_once.cache_clear()
    job = make_job("t5", text, attention_kernel="splash", seq_len=128, target_len=128)
    compute = [setup.make_trainer(job).model.compute for _ in range(2)][-1]
    assert (compute.kernel, compute.cross_kernel) == ("xla", "splash-interpreted")
    assert capsys.readouterr().err.count("T5's buckets") == 1
