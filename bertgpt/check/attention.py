"""Checks the attention kernels' values and gradients against the textbook formula."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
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
from bertgpt.utils.errors import Failed, Fatal

ROWS = 2
HEADS = 4
KV_HEADS = 2
HEAD_SIZE = 64
SCALE = HEAD_SIZE**-0.5
MAX_DISTANCE = 32  # Beyond this, the relative position bias stops changing.
PADDING = 19  # Positions at the end of a packed row.
CPU_LENGTH = 256


class Case(NamedTuple):
    """One kind of attention mask, with or without T5's relative position bias."""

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
    """Checks this hardware's fused kernel, and XLA's attention on the cases that the fused one cannot serve."""
    device = jax.local_devices()[0]
    dtype = "bfloat16" if hardware.has_fast_bfloat16(device) else "float32"
    fused = _fused_kernel(device.platform, dtype)
    length = CPU_LENGTH
    if device.platform != "cpu":
        length = 2 * max(blocks.block_q, blocks.block_kv)  # More than one block.

    def check(kernel: str, dtype: str, case_name: str) -> Outcome:
        measure = functools.partial(kernel_error, kernels.named(kernel, blocks), dtype, CASES[case_name], length)
        return attempt(f"{kernel} attention in {dtype}: {case_name}", TOLERANCES[dtype], measure)

    for name, case in CASES.items():
        is_unsupported = case.bias and fused != "cudnn"
        yield check("xla" if is_unsupported else fused, dtype, name)
    if device.platform == "tpu":
        yield check(fused, "float32", "causal, packed")


def require_correct(all_blocks: Iterable[Splash]) -> None:
    """Ends the command if a kernel is wrong with any of these block sizes. If none is given, it takes the default."""
    outcomes = [outcome for blocks in dict.fromkeys(all_blocks) or [Splash()] for outcome in run(blocks)]
    failed = [outcome for outcome in outcomes if not outcome.ok]
    if not failed:
        return
    gave_wrong_values = any(outcome.error is not None for outcome in failed)
    kind = Fatal if gave_wrong_values else Failed
    raise kind(f"these devices failed a check, so nothing was trained: {'; '.join(outcome.name for outcome in failed)}")


def _fused_kernel(platform: str, dtype: str) -> str:
    if platform == "tpu":
        return "splash"
    if platform == "cpu":
        return "splash-interpreted"
    return "cudnn" if dtype == "bfloat16" else "xla"


def kernel_error(kernel: kernels.Kernel, dtype: str, case: Case, length: int) -> float:
    """The largest relative error among the kernel's output and its gradients, on random inputs with `length` keys."""
    context = _context(case, length)
    L = context.positions_BL.shape[1]
    rng = np.random.default_rng(0)

    def random(*shape: int) -> Array:
        return jnp.asarray(rng.standard_normal(shape, np.float32), dtype)

    inputs = {
        "q": random(ROWS, HEADS, L, HEAD_SIZE),
        "k": random(ROWS, KV_HEADS, length, HEAD_SIZE),
        "v": random(ROWS, KV_HEADS, length, HEAD_SIZE),
    }
    if case.bias:
        inputs["bias"] = random(HEADS, 2 * MAX_DISTANCE + 1).astype(jnp.float32)
    # The output of a query that sees no key means nothing, so it is left out.
    has_keys = context.visible(case.window, L, length).any(2)[:, None, :, None]
    d_out = random(ROWS, HEADS, L, HEAD_SIZE) * has_keys

    def with_kernel(inputs: dict[str, Array]) -> Array:
        with_bias = dataclasses.replace(context, bias_HR=inputs.get("bias"))
        return kernel(inputs["q"], inputs["k"], inputs["v"], with_bias, case.window, SCALE, 0.0)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def output_and_gradients(attend: Callable[..., Array], dtype: str, inputs: dict[str, Array]) -> dict[str, Array]:
        with matmul_precision(dtype):
            out, pull_back = jax.vjp(attend, inputs)
            (gradients,) = pull_back(d_out.astype(out.dtype))
            return {"out": out * has_keys, **gradients}

    actual = output_and_gradients(with_kernel, dtype, inputs)
    float32_inputs = {name: x.astype(jnp.float32) for name, x in inputs.items()}
    reference = functools.partial(_textbook_attention, context, case.window)
    expected = output_and_gradients(reference, "float32", float32_inputs)
    return max(relative_error(actual[name], expected[name]) for name in expected)


def _textbook_attention(context: AttentionContext, window: int, inputs: dict[str, Array]) -> Array:
    k = inputs["k"].repeat(HEADS // KV_HEADS, axis=1)
    v = inputs["v"].repeat(HEADS // KV_HEADS, axis=1)
    scores_BHLS = SCALE * inputs["q"] @ k.mT
    _, _, L, S = scores_BHLS.shape
    if "bias" in inputs:
        distances_LS = context.distances(L, S).clip(-MAX_DISTANCE, MAX_DISTANCE)
        scores_BHLS += inputs["bias"][:, MAX_DISTANCE + distances_LS]
    mask_BLS = context.visible(window, L, S)
    scores_BHLS = jnp.where(mask_BLS[:, None], scores_BHLS, kernels.MASKED_SCORE)
    return jax.nn.softmax(scores_BHLS) @ v


def _context(case: Case, length: int) -> AttentionContext:
    queries = length // 2 if case.cross else length
    positions_BL = jnp.zeros((ROWS, queries), jnp.int32)
    if not case.packed:
        return AttentionContext(positions_BL, None, None, case.causal)
    segments_BL = _segments(queries, PADDING)
    # In cross-attention only the queries have padding, so some of them have no key.
    key_segments_BS = _segments(length, 0 if case.cross else PADDING)
    return AttentionContext(positions_BL, segments_BL, key_segments_BS, case.causal)


def _segments(length: int, padding: int) -> Array:
    """Segment ids for two documents in each row. The boundary between them differs from row to row."""
    positions_L = np.arange(length)
    boundaries_B = length // 3 + 7 * np.arange(ROWS)
    segments_BL = np.where(positions_L < boundaries_B[:, None], 1, 2)
    return jnp.where(positions_L < length - padding, segments_BL, 0)
