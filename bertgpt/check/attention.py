"""Attention kernels against the textbook formula: values and gradients."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertgpt.check.outcome import TOLERANCES, Outcome, attempt, relative_error
from bertgpt.devices import hardware
from bertgpt.model import kernels
from bertgpt.model.arch import Splash
from bertgpt.model.context import AttentionContext
from bertgpt.model.matmul import matmul_precision

ROWS, HEADS, KV_HEADS, HEAD_SIZE = 2, 4, 2, 64
SCALE = HEAD_SIZE**-0.5
FARTHEST = 32  # The distance at which the bias stops changing.


class Case(NamedTuple):
    causal: bool
    packed: bool = True
    window: int = 0
    cross: bool = False
    bias: bool = False


CASES = {
    "causal": Case(causal=True, packed=False),
    "causal, packed": Case(causal=True),
    "causal, local": Case(causal=True, packed=False, window=40),
    "bidirectional, packed, local": Case(causal=False, window=40),
    "cross, padded": Case(causal=False, cross=True),
    "bidirectional, packed, T5's bias": Case(causal=False, bias=True),
    "causal, T5's bias": Case(causal=True, packed=False, bias=True),
}


def run(blocks: Splash) -> Iterator[Outcome]:
    """This hardware's fused kernel, and XLA's attention for what that cannot do. A CPU interprets Splash."""
    device = jax.local_devices()[0]
    dtype = "bfloat16" if hardware.has_fast_bfloat16(device) else "float32"
    fused = {"tpu": "splash", "cpu": "splash-interpreted"}.get(device.platform, "cudnn")
    if fused == "cudnn" and dtype == "float32":
        fused = "xla"
    trials = []
    for name, case in CASES.items():
        trials.append(("xla" if case.bias and fused != "cudnn" else fused, dtype, name))
    if device.platform == "tpu":
        trials.append((fused, "float32", "causal, packed"))

    length = 256 if device.platform == "cpu" else 2 * max(blocks.block_q, blocks.block_kv)  # More than one block.
    for kernel, dtype, name in trials:
        measure = functools.partial(error, kernels.named(kernel, blocks), dtype, CASES[name], length)
        yield attempt(f"{kernel} attention in {dtype}: {name}", TOLERANCES[dtype], measure)


def error(kernel: kernels.Kernel, dtype: str, case: Case, length: int) -> float:
    """The worst of the output's and each gradient's."""
    context = _view(case, length)
    L = context.positions_BL.shape[1]
    draw = np.random.default_rng(0)

    def random(*shape: int) -> Array:
        return jnp.asarray(draw.standard_normal(shape, np.float32), dtype)

    inputs = {
        "q": random(ROWS, HEADS, L, HEAD_SIZE),
        "k": random(ROWS, KV_HEADS, length, HEAD_SIZE),
        "v": random(ROWS, KV_HEADS, length, HEAD_SIZE),
    }
    if case.bias:
        inputs["bias"] = random(HEADS, 2 * FARTHEST + 1).astype(jnp.float32)
    has_keys = context.visible(case.window, L, length).any(2)[:, None, :, None]
    d_out = random(ROWS, HEADS, L, HEAD_SIZE) * has_keys

    def with_kernel(inputs: dict[str, Array]) -> Array:
        own = dataclasses.replace(context, bias_HR=inputs.get("bias"))
        return kernel(inputs["q"], inputs["k"], inputs["v"], own, case.window, SCALE, 0.0)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def differentiate(attend: Callable[..., Array], dtype: str, inputs: dict[str, Array]) -> dict[str, Array]:
        with matmul_precision(dtype):
            out, pull_back = jax.vjp(attend, inputs)
            return {"out": out * has_keys, **pull_back(d_out.astype(out.dtype))[0]}

    found = differentiate(with_kernel, dtype, inputs)
    widened = {name: x.astype(jnp.float32) for name, x in inputs.items()}
    expected = differentiate(functools.partial(_plain, context, case.window), "float32", widened)
    return max(relative_error(found[name], expected[name]) for name in expected)


def _plain(context: AttentionContext, window: int, inputs: dict[str, Array]) -> Array:
    k, v = (inputs[name].repeat(HEADS // KV_HEADS, axis=1) for name in "kv")
    scores = SCALE * inputs["q"] @ k.mT
    L, S = scores.shape[2:]
    if "bias" in inputs:
        scores += inputs["bias"][:, FARTHEST + context.distances(L, S).clip(-FARTHEST, FARTHEST)]
    return jax.nn.softmax(jnp.where(context.visible(window, L, S)[:, None], scores, -1e30)) @ v


def _view(case: Case, length: int) -> AttentionContext:
    queries = length // 2 if case.cross else length
    positions_BL = jnp.zeros((ROWS, queries), jnp.int32)
    if not case.packed:
        return AttentionContext(positions_BL, None, None, case.causal)
    # In cross-attention only the queries have padding, so some of them have no key.
    keys_BS = _segments(length, padding=0 if case.cross else 19)
    return AttentionContext(positions_BL, _segments(queries, padding=19), keys_BS, case.causal)


def _segments(length: int, padding: int) -> Array:
    """Two documents in each row, which end at different places."""
    places = np.arange(length)
    ends_B = length // 3 + 7 * np.arange(ROWS)
    return jnp.where(places < length - padding, 1 + (places >= ends_B[:, None]), 0)
