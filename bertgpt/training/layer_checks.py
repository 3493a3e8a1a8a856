"""Tries a user's layers on random input before training, for the faults that would give a wrong loss in silence."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bertgpt.model import kv_cache
from bertgpt.model.arch import Filled
from bertgpt.model.block import call
from bertgpt.model.context import Memory, self_attention_context
from bertgpt.model.matmul import matmul_precision
from bertgpt.utils import console
from bertgpt.utils.errors import naming, require

_MAX_LENGTH = 256
_TOLERANCE = 1e-4  # As a share of what the layer adds. Rounding stays far below this.
_CACHE_TOLERANCE = 1e-2  # Decoding takes other kernels, and sums in another order.


@functools.lru_cache(maxsize=64)
def check(arch: Filled, seq_len: int, packs: bool) -> None:
    """`packs` is whether a row holds several documents that must not see each other."""
    for stack in arch.stacks:
        first_layers: dict[Filled, int] = {}
        for layer in range(arch.depth(stack)):
            first_layers.setdefault(arch.at_layer(layer), layer)
        for layer_arch, layer in first_layers.items():
            for role, part in layer_arch.own_parts.items():
                with naming(f"model.{role}.name={Path(part.name).name}"), matmul_precision("float32"):
                    _check_layer(_Probe(layer_arch, stack, layer, role, min(seq_len, _MAX_LENGTH)), packs)


def _check_layer(probe: "_Probe", packs: bool) -> None:
    causal = probe.arch.is_causal(probe.stack)
    if probe.role == "block":
        _check_block(probe)
    if causal:
        advice = "use bertgpt.attend, bertgpt.look_back or context.mask"
        require(not probe.reads_later_tokens(), f"a later token changes an earlier one's output: {advice}")

    leak = None
    if probe.reads_other_rows():
        leak = "another row of the batch changes a token's output: take no statistics over the batch"
    elif packs and probe.reads_other_documents():
        leak = (
            "another document in the row changes a token's output: use bertgpt.attend, bertgpt.look_back or "
            "context.segments, or set data.isolate=false"
        )
    require(not (leak and causal), str(leak))
    if leak:
        console.warn(f"in {type(probe.module).__name__}, {leak}")

    if causal and probe.stack == "decoder" and vars(type(probe.module)).get("has_cache"):
        require(probe.decodes_alike(), "it sets has_cache, but gives other outputs one token at a time: remove that")


def _check_block(probe: "_Probe") -> None:
    for role, part in probe.arch.own_parts.items():
        name = "self" if role == "attention" else role
        advice = f'subclass bertgpt.Block, and call self.sublayer("{name}", x, context)'
        require(part.module in probe.called, f"it never calls model.{role}.name={Path(part.name).name}: {advice}")
    if probe.memory_BSD is not None:
        advice = 'subclass bertgpt.Block, and call self.sublayer("cross", x, context) if context.memory is not None'
        require(probe.reads_encoder(), f"in the decoder it never reads the encoder: {advice}")


class _Probe:
    """One layer with random parameters, and two rows of random input. Each row holds two documents, then padding."""

    def __init__(self, arch: Filled, stack: str, layer: int, role: str, length: int) -> None:
        self.arch = arch
        self.stack = stack
        self.layer = layer
        self.role = role
        self.module = getattr(arch, role).build(None, arch, None)
        self.called: set[type] = set()
        self._random = np.random.default_rng(0)

        self.x_BLD = self._noise((2, length, arch.width))
        self.memory_BSD = None if stack == arch.stacks[0] else self._noise(self.x_BLD.shape)
        indices_BL = np.indices((2, length))[1]
        second_start = length // 3 + 1
        self.segments_BL = np.select([indices_BL < second_start, indices_BL < length - 1], [1, 2], 0)
        self.positions_BL = np.where(self.segments_BL == 2, indices_BL - second_start, indices_BL)

        with nn.intercept_methods(self._note_class):
            init = jax.jit(nn.init(self._forward, self.module))
            params = nn.unbox(init(jax.random.key(0), self.x_BLD, self.memory_BSD).get("params", {}))
        # A parameter that starts at zero would hide a leak until training moved it.
        self.params = jax.tree.map(lambda x: x if np.any(x) else 0.1 * self._noise(x.shape), jax.device_get(params))
        self._apply = jax.jit(nn.apply(self._forward, self.module))
        self.output_BLD = self._output(self.x_BLD, self.memory_BSD)
        added_BLD = self.output_BLD - self.x_BLD if role == "block" else self.output_BLD
        self._scale = np.sqrt(np.square(added_BLD).mean())

    def reads_later_tokens(self) -> bool:
        length = self.x_BLD.shape[1]
        cuts = (1, length // 6 + 1, length // 2 + 1, length - 2)
        return any(self._leaks(changed=np.s_[:, cut:], watched=np.s_[:, :cut]) for cut in cuts)

    def reads_other_rows(self) -> bool:
        return self._leaks(changed=np.s_[0], watched=np.s_[1]) or self._leaks(changed=np.s_[1], watched=np.s_[0])

    def reads_other_documents(self) -> bool:
        return any(self._leaks(self.segments_BL != segment, self.segments_BL == segment) for segment in (1, 2))

    def reads_encoder(self) -> bool:
        output_BLD = self._output(self.x_BLD, self._noise(self.x_BLD.shape))
        return self._differs(output_BLD, self.output_BLD, _TOLERANCE)

    def decodes_alike(self) -> bool:
        """Gives the layer a prompt and then two single tokens, as `generate` does."""
        apply = nn.apply(self._forward, self.module, mutable=kv_cache.COLLECTIONS)
        end = self.x_BLD.shape[1] - 1

        def decode(params: Any) -> Array:
            cache: Any = {}
            outputs = []
            for start, stop in ((0, end - 2), (end - 2, end - 1), (end - 1, end)):
                output, cache = apply({"params": params, **cache}, self.x_BLD[:, start:stop], self.memory_BSD, start)
                outputs.append(output)
            return jnp.concatenate(outputs, axis=1)

        decoded_BLD = np.asarray(jax.jit(decode)(self.params))
        return not self._differs(decoded_BLD, self.output_BLD[:, :end], _CACHE_TOLERANCE)

    def _forward(self, module: nn.Module, x_BLD: Array, memory_BSD: Array | None, offset: int = 0) -> Array:
        positions_BL = jnp.asarray(self.positions_BL[:, offset : offset + x_BLD.shape[1]])
        segments_BS = jnp.asarray(self.segments_BL)
        context = self_attention_context(positions_BL, segments_BS, self.arch.is_causal(self.stack), offset)
        if memory_BSD is not None:
            context = context.replace(memory=Memory(jnp.asarray(memory_BSD), None))  # type: ignore[attr-defined]
        return call(module, jnp.asarray(x_BLD), context.for_layer(self.layer, self.arch, module))

    def _note_class(self, method: Callable[..., Any], arguments: Any, options: Any, info: Any) -> Any:
        self.called.add(type(info.module))
        return method(*arguments, **options)

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32)

    def _output(self, x_BLD: np.ndarray, memory_BSD: np.ndarray | None) -> np.ndarray:
        return np.asarray(self._apply({"params": self.params}, x_BLD, memory_BSD))

    def _leaks(self, changed: Any, watched: Any) -> bool:
        x_BLD = self.x_BLD.copy()
        x_BLD[changed] = 1 + 2 * self._noise(x_BLD[changed].shape)  # Another mean and variance, too.
        return self._differs(self._output(x_BLD, self.memory_BSD)[watched], self.output_BLD[watched], _TOLERANCE)

    def _differs(self, found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
        rounding = 1e-6 * np.abs(expected)
        return bool((np.abs(found - expected) > tolerance * self._scale + rounding).any())
