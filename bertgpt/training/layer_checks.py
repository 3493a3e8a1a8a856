"""Tries a user's layers on random input before training, for the faults that would give a wrong loss in silence."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict
from jax import Array

from bertgpt.model import kv_cache, sown
from bertgpt.model.arch import Filled
from bertgpt.model.block import call
from bertgpt.model.context import Memory, self_attention_context
from bertgpt.model.matmul import matmul_precision
from bertgpt.utils import console
from bertgpt.utils.errors import UserError, naming, require

_MAX_LENGTH = 256
_LEFT_PADDING = 3
_TOLERANCE = 1e-4  # As a share of what the layer adds. Rounding stays far below this.
_CACHE_TOLERANCE = 1e-2  # Decoding takes other kernels, and sums in another order.


@functools.lru_cache(maxsize=64)
def check(arch: Filled, seq_len: int, packs: bool) -> None:
    """`packs` is whether a row holds several documents that must not see each other."""
    for stack in arch.stacks:
        layers_by_kind = collections.defaultdict(list)
        for layer in range(arch.depth(stack)):
            layers_by_kind[arch.at_layer(layer)].append(layer)
        for layer_arch, layers in layers_by_kind.items():
            for role, part in layer_arch.own_parts.items():
                with naming(f"model.{role}.name={Path(part.name).name}"), matmul_precision("float32"):
                    _check_layer(_Probe(layer_arch, stack, role, min(seq_len, _MAX_LENGTH)), layers, packs)


def _check_layer(probe: "_Probe", layers: list[int], packs: bool) -> None:
    """A layer may act otherwise at another depth or in training, so each case that gives a new output is tried."""
    seen = set()
    for layer, training in itertools.product(layers, (False, True)):
        probe.choose(layer, training)
        if probe.output_BLD.tobytes() not in seen:
            seen.add(probe.output_BLD.tobytes())
            _check_leaks(probe, packs)

    probe.choose(layers[-1], training=False)
    if probe.role == "block":
        _check_block(probe)
    if probe.stack == "decoder" and probe.causal and vars(type(probe.module)).get("has_cache"):
        advice = "keep padding, whose segment is 0, out of its state, or remove has_cache"
        require(
            probe.decodes_alike(), f"it sets has_cache, but decodes a left-padded prompt to other outputs: {advice}"
        )


def _check_leaks(probe: "_Probe", packs: bool) -> None:
    if probe.causal and probe.reads_later_tokens():
        leak = "a later token changes an earlier one's output: use bertgpt.attend, bertgpt.look_back or context.mask"
    elif probe.reads_other_rows():
        leak = "another row of the batch changes a token's output: take no statistics over the batch"
    elif packs and probe.reads_other_documents():
        leak = (
            "another document in the row changes a token's output: use bertgpt.attend, bertgpt.look_back or "
            "context.segments, or set data.isolate=false"
        )
    else:
        return
    if probe.causal:
        raise UserError(leak)
    console.say_once(f"warning: in {type(probe.module).__name__}, {leak}")


def _check_block(probe: "_Probe") -> None:
    for role, part in probe.arch.own_parts.items():
        name = "self" if role == "attention" else role
        advice = f'subclass bertgpt.Block, and call self.sublayer("{name}", x, context)'
        require(part.module in probe.called, f"it never calls model.{role}.name={Path(part.name).name}: {advice}")
    if probe.inputs.memory_BSD is not None:
        advice = 'subclass bertgpt.Block, and call self.sublayer("cross", x, context) if context.memory is not None'
        require(probe.reads_encoder(), f"in the decoder it never reads the encoder: {advice}")


class _Inputs(NamedTuple):
    x_BLD: Any
    positions_BL: Any
    segments_BS: Any
    memory_BSD: Any
    layer: int = 0
    keys_B: Array | None = None


def _dropout_keys() -> Array:
    return jax.random.split(jax.random.key(0, impl="threefry2x32"), 2)


class _Probe:
    """One layer with random parameters, and two rows of random input. Each row holds two documents, then padding."""

    def __init__(self, arch: Filled, stack: str, role: str, length: int) -> None:
        self.arch = arch
        self.stack = stack
        self.role = role
        self.causal = arch.is_causal(stack)
        self.module = getattr(arch, role).build(None, arch, None)
        self.called: set[type] = set()
        self._random = np.random.default_rng(0)
        self._apply = jax.jit(nn.apply(self._forward, self.module))

        indices_BL = np.indices((2, length))[1]
        second_start = length // 3 + 1
        segments_BL = np.select([indices_BL < second_start, indices_BL < length - 1], [1, 2], 0)
        positions_BL = np.where(segments_BL == 2, indices_BL - second_start, indices_BL)
        shape = (2, length, arch.width)
        memory_BSD = None if stack == arch.stacks[0] else self._noise(shape)
        self.inputs = _Inputs(self._noise(shape), positions_BL, segments_BL, memory_BSD)
        self.params = self._random_params()

    def choose(self, layer: int, training: bool) -> None:
        """Sets the case that the other methods try."""
        self.inputs = self.inputs._replace(layer=layer, keys_B=_dropout_keys() if training else None)
        self.output_BLD = self._output(self.inputs)
        added_BLD = self.output_BLD - self.inputs.x_BLD if self.role == "block" else self.output_BLD
        self._scale = np.sqrt(np.square(added_BLD).mean())

    def reads_later_tokens(self) -> bool:
        length = self.output_BLD.shape[1]
        cuts = (1, length // 6 + 1, length // 2 + 1, length - 2)
        return any(self._leaks(changed=np.s_[:, cut:], watched=np.s_[:, :cut]) for cut in cuts)

    def reads_other_rows(self) -> bool:
        return self._leaks(changed=np.s_[0], watched=np.s_[1]) or self._leaks(changed=np.s_[1], watched=np.s_[0])

    def reads_other_documents(self) -> bool:
        segments_BL = self.inputs.segments_BS
        return any(self._leaks(segments_BL != segment, segments_BL == segment) for segment in (1, 2))

    def reads_encoder(self) -> bool:
        other_inputs = self.inputs._replace(memory_BSD=self._noise(self.output_BLD.shape))
        return self._differs(self._output(other_inputs), self.output_BLD, _TOLERANCE)

    def decodes_alike(self) -> bool:
        """Gives the layer a left-padded prompt and then two single tokens, as `generate` does."""
        x_BLD = self.inputs.x_BLD
        L = x_BLD.shape[1]
        indices_BL = np.indices((2, L))[1]
        unpadded = self.inputs._replace(positions_BL=indices_BL, segments_BS=np.ones_like(indices_BL))
        padded = self.inputs._replace(
            x_BLD=np.roll(x_BLD, _LEFT_PADDING, axis=1),
            positions_BL=np.maximum(indices_BL - _LEFT_PADDING, 0),
            segments_BS=(indices_BL >= _LEFT_PADDING).astype(int),
        )
        apply = nn.apply(self._forward, self.module, mutable=kv_cache.COLLECTIONS)

        def decode(params: Any, inputs: _Inputs) -> Array:
            cache: Any = {}
            outputs = []
            for start, stop in ((0, L - 2), (L - 2, L - 1), (L - 1, L)):
                new = inputs._replace(
                    x_BLD=inputs.x_BLD[:, start:stop], positions_BL=inputs.positions_BL[:, start:stop]
                )
                output, cache = apply({"params": params, **cache}, new, start)
                outputs.append(output)
            return jnp.concatenate(outputs, axis=1)

        decoded_BLD = np.asarray(jax.jit(decode)(self.params, padded))[:, _LEFT_PADDING:]
        return not self._differs(decoded_BLD, self._output(unpadded)[:, :-_LEFT_PADDING], _CACHE_TOLERANCE)

    def _forward(self, module: nn.Module, inputs: _Inputs, offset: int = 0) -> Array:
        context = self_attention_context(inputs.positions_BL, inputs.segments_BS, self.causal, offset)
        memory = None if inputs.memory_BSD is None else Memory(inputs.memory_BSD, None)
        context = dataclasses.replace(context, memory=memory, dropout_keys_B=inputs.keys_B)
        return call(module, inputs.x_BLD, context.for_layer(inputs.layer, self.arch, module))

    def _random_params(self) -> Any:
        init = nn.init(self._forward, self.module)
        with nn.intercept_methods(self._note_class):
            variables = jax.jit(init)(jax.random.key(0), self.inputs)
        in_training = jax.eval_shape(init, jax.random.key(0), self.inputs._replace(keys_B=_dropout_keys()))
        sown.check_collections(in_training)
        params = nn.unbox(variables.get("params", {}))
        has_same_params = flatten_dict(params).keys() == flatten_dict(in_training.get("params", {})).keys()
        require(has_same_params, "it has other parameters when context.training is true: create them all in both cases")
        # A parameter that starts at zero would hide a leak until training moved it.
        return jax.tree.map(lambda x: x if np.any(x) else jnp.asarray(0.1 * self._noise(x.shape)), params)

    def _note_class(self, method: Callable[..., Any], arguments: Any, options: Any, info: Any) -> Any:
        self.called.add(type(info.module))
        return method(*arguments, **options)

    def _noise(self, shape: tuple[int, ...]) -> np.ndarray:
        return self._random.standard_normal(shape, np.float32)

    def _output(self, inputs: _Inputs) -> np.ndarray:
        return np.asarray(self._apply({"params": self.params}, inputs))

    def _leaks(self, changed: Any, watched: Any) -> bool:
        x_BLD = self.inputs.x_BLD.copy()
        x_BLD[changed] = 1 + 2 * self._noise(x_BLD[changed].shape)  # Another mean and variance, too.
        output_BLD = self._output(self.inputs._replace(x_BLD=x_BLD))
        return self._differs(output_BLD[watched], self.output_BLD[watched], _TOLERANCE)

    def _differs(self, found: np.ndarray, expected: np.ndarray, tolerance: float) -> bool:
        rounding = 1e-6 * np.abs(expected)
        return bool((np.abs(found - expected) > tolerance * self._scale + rounding).any())
