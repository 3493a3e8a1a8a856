"""The multiply-adds of one layer, counted from the matmuls and convolutions in its traced forward pass."""

import collections
import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.extend import core

from bertgpt.model.arch import Compute, Filled
from bertgpt.model.block import Block, call
from bertgpt.model.context import AttentionContext, Memory
from bertgpt.utils.errors import UserError

FLOPS_PER_MULTIPLY_ADD = 6  # Two in the forward pass, and four in the backward pass.
_STATED = "bertgpt_stated_flops"  # The scope of a module that states its own count.
_OPAQUE = ("while", "pallas_call", "ffi_call")


@dataclass(frozen=True)
class Count:
    """For one row."""

    multiply_adds: float
    masked_multiply_adds: float
    """Those between every query and every key, of which a mask lets a kernel skip some."""
    idle_parameters: float
    """Those of the experts that a token does not go to."""
    grouped_multiply_adds: float
    """Those of `multiply_adds` that experts do."""


class _Source(enum.IntEnum):
    """What an array is computed from. The latest of these wins."""

    WEIGHTS = 0
    ENCODER = 1
    INPUT = 2


@functools.lru_cache(maxsize=256)
def of_layer(arch: Filled, causal: bool, length: int, encoder_length: int = 0) -> Count:
    """`arch` has the layer's own parts. `encoder_length` is 0 if there is no encoder to read."""
    count = _trace(arch, causal, length, encoder_length)
    if not (arch.own_parts and count.masked_multiply_adds and length > 1):
        return count
    # A side that is as long as the sequence by chance, such as a head's size, is not so at another length.
    shorter = _trace(arch, causal, length - 1, encoder_length)
    masked = min(count.masked_multiply_adds, shorter.masked_multiply_adds / (length - 1) ** 2 * length**2)
    unmasked = count.multiply_adds + count.masked_multiply_adds - masked
    return dataclasses.replace(count, multiply_adds=unmasked, masked_multiply_adds=masked)


def _trace(arch: Filled, causal: bool, length: int, encoder_length: int) -> Count:
    block = arch.block.build(Block, arch, None)
    totals = collections.Counter[str]()

    def forward(block: nn.Module, x_BLD: jax.Array, memory_BSD: jax.Array) -> jax.Array:
        positions_BL = jnp.arange(length)[None]
        segments_BL = jnp.ones_like(positions_BL)
        memory = Memory(memory_BSD, None) if encoder_length else None
        compute = Compute(kernel="textbook", cross_kernel="textbook")
        context = AttentionContext(positions_BL, segments_BL, segments_BL, causal, memory=memory, compute=compute)
        return call(block, x_BLD, context.for_layer(0, arch, block))

    def take_stated_count(run: Callable[..., Any], arguments: Any, options: Any, method: Any) -> Any:
        if method.method_name != "__call__" or not hasattr(method.module, "flops_per_token"):
            return run(*arguments, **options)
        stated_before = totals["multiply_adds"]  # What it states covers the modules inside it.
        with jax.named_scope(_STATED):
            output = run(*arguments, **options)
        stated = method.module.flops_per_token(length) * length / FLOPS_PER_MULTIPLY_ADD
        totals["multiply_adds"] = stated_before + stated
        return output

    x_BLD = jax.ShapeDtypeStruct((1, length, arch.width), jnp.float32)
    memory_BSD = jax.ShapeDtypeStruct((1, encoder_length, arch.width), jnp.float32)
    variables = jax.eval_shape(lambda *inputs: nn.init(forward, block)(jax.random.key(0), *inputs), x_BLD, memory_BSD)
    params = {"params": nn.unbox(variables.get("params", {}))}
    with nn.intercept_methods(take_stated_count):
        program = jax.make_jaxpr(nn.apply(forward, block))(params, x_BLD, memory_BSD).jaxpr

    sources = [_Source.WEIGHTS] * len(jax.tree.leaves(params)) + [_Source.INPUT, _Source.ENCODER]
    totals.update(_count(program, sources, length))
    return Count(*(totals[name] for name in Count.__dataclass_fields__))


def _count(program: Any, inputs: Sequence[_Source], length: int) -> collections.Counter[str]:
    """The fields of `Count` for a jaxpr."""
    totals = collections.Counter[str]()
    sources = dict(zip(program.invars, inputs, strict=True))

    def source_of(variable: Any) -> _Source:
        return _Source.WEIGHTS if isinstance(variable, core.Literal) else sources.get(variable, _Source.WEIGHTS)

    for equation in program.eqns:
        operands = [source_of(variable) for variable in equation.invars]
        source = max(operands, default=_Source.WEIGHTS)
        sources.update(dict.fromkeys(equation.outvars, source))
        # Work on the weights alone is done once a step, however many tokens there are.
        if source == _Source.WEIGHTS or _STATED in str(equation.source_info.name_stack):
            continue
        if equation.primitive.name in _OPAQUE:
            advice = "give the layer a method flops_per_token(self, length)"
            raise UserError(f"the FLOPs in a layer's {equation.primitive.name} cannot be counted: {advice}")
        totals.update(_count_product(equation, operands, length))
        totals.update(max(_count_inside(equation, operands, length), key=_size, default={}))
    return totals


def _count_inside(equation: Any, operands: list[_Source], length: int) -> Iterator[dict[str, float]]:
    """A count for the body of a jit, a remat or a scan, or for each branch of a conditional."""
    inputs = operands
    repeats = 1
    if equation.primitive.name == "cond":
        inputs = operands[1:]  # The first chooses the branch.
    if equation.primitive.name == "scan":
        inputs = _with_carried_sources(equation, operands)
        repeats = equation.params["length"]
    for body in core.jaxprs_in_params(equation.params):
        if len(body.invars) == len(inputs):  # Otherwise it only combines scalars, as in a scatter.
            yield {name: repeats * total for name, total in _count(body, inputs, length).items()}


def _with_carried_sources(scan: Any, operands: list[_Source]) -> list[_Source]:
    """A scan's state may start as zeros, and comes to depend on the other operands."""
    first = scan.params["num_consts"]
    carried = range(first, first + scan.params["num_carry"])
    return [max(operands) if index in carried else source for index, source in enumerate(operands)]


def _size(count: dict[str, float]) -> float:
    return count.get("multiply_adds", 0) + count.get("masked_multiply_adds", 0)


def _count_product(equation: Any, operands: list[_Source], length: int) -> dict[str, float]:
    name = equation.primitive.name
    if name not in ("dot_general", "conv_general_dilated", "ragged_dot_general"):
        return {}
    left, right = (variable.aval for variable in equation.invars[:2])
    output = equation.outvars[0].aval

    if name == "conv_general_dilated":
        output_features = right.shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return {"multiply_adds": output.size * right.size / output_features}

    if name == "ragged_dot_general":
        multiply_adds = left.size * output.shape[-1]
        idle_parameters = max(0, right.size - multiply_adds / length)
        return {
            "multiply_adds": multiply_adds,
            "grouped_multiply_adds": multiply_adds,
            "idle_parameters": idle_parameters,
        }

    (summed_axes, _), (batch_axes, _) = equation.params["dimension_numbers"]
    summed = math.prod(left.shape[axis] for axis in summed_axes)
    batch = math.prod(left.shape[axis] for axis in batch_axes)
    sides = (summed, left.size // (summed * batch), right.size // (summed * batch))
    # Attention multiplies two activations, and the sequence runs along two of the product's three sides.
    is_attention = min(operands) == _Source.INPUT and sum(side % length == 0 for side in sides) >= 2
    return {"masked_multiply_adds" if is_attention else "multiply_adds": output.size * summed}
