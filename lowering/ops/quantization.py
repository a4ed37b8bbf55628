"""Linear quantisation."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array, lax

from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.protos import read_dtype
from onnxjit.compiler.ir.types import DType, is_float

from ..axes import Along
from ..registry import Namespace, Tensor, op
from ..rounding import quotient, rounded
from .casts import convert
from .common import along, axis_index, namespace_of, widened
from .elementwise import materialize
from .inference import shape_of

# Floats near this one are 1 apart, so a whole number added to it shows in the lowest bits.
_UNIT_STEPS = np.float32(1.5 * 2**23)


def broadcastable(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or zero point for the whole tensor, an axis or blocks, ready to broadcast."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_index(axis, x.ndim)
    if block_size:
        return parameter.repeat(block_size, axis)[(*[slice(None)] * axis, slice(x.shape[axis]))]
    if parameter.shape != (x.shape[axis],):
        raise ValueError(f"it needs one scale and zero point, or {x.shape[axis]}")
    return along(parameter, axis, x.ndim)


def as_number(x: Array) -> Array:
    """Wide enough to take a difference."""
    return x.astype(np.float32 if is_float(x.dtype) else np.int32)


def clamped(x: Array, zero: Array | None, dtype: DType) -> Array:
    """To what an integer type holds, less its zero point. NaN gets the least, as in onnxruntime."""
    offset = 0 if zero is None else zero.astype(x.dtype)
    low, high = jnp.iinfo(dtype).min - offset, jnp.iinfo(dtype).max - offset
    xp = namespace_of(x)
    x = xp.where(x > low, x, low)
    below: Array = xp.where(x < high, x, high)
    return below


def saturated(scaled: Array, zero: Array | None, dtype: DType, saturate: int = 1) -> Array:
    xp, scaled = namespace_of(scaled), widened(scaled)
    if dtype in (np.int8, np.uint8) and scaled.dtype == np.float32:
        # XLA's CPU code converts floats to integers one at a time.
        codes = (clamped(scaled, zero, dtype) + _UNIT_STEPS).view(np.int32)
        return (codes if zero is None else codes + zero.astype(np.int32)).astype(dtype)
    scaled = scaled if is_float(dtype) else xp.rint(scaled)
    if zero is not None:
        scaled = scaled + zero.astype(scaled.dtype)
    if not is_float(dtype):
        scaled = clamped(scaled, None, dtype)
    converted: Array = convert(xp, scaled, dtype, saturate=saturate)
    return converted


def _scaled_axes(node: Node) -> str | None:
    if all(value.shape in ((), (1,)) for value in node.operands[1:]):
        return "...->..."
    return Along(operands=None if node.attrs["block_size"] else 1)(node)


@op(
    "QuantizeLinear",
    axes=_scaled_axes,
    statistics="scale zero",
    steps=True,
    numpy=True,
)
def quantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
    precision: int,
    saturate: int,
) -> Array:
    own = scale.dtype if is_float(scale.dtype) and scale.dtype.itemsize > 1 else np.float32
    working = read_dtype(precision) if precision else own
    divisor = broadcastable(scale.astype(working), x, axis, block_size)
    scaled = quotient(x.astype(working), divisor)
    if zero is None:
        return saturated(scaled, None, read_dtype(output_dtype or onnx.TensorProto.UINT8), saturate)
    return saturated(
        scaled, broadcastable(as_number(zero), x, axis, block_size), zero.dtype, saturate
    )


@op("DequantizeLinear", axes=_scaled_axes, statistics="x scale zero")
def dequantize(
    xp: Namespace,
    x: Tensor,
    scale: Tensor,
    zero: Tensor = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
) -> Tensor:
    shape, spread = x.shape, partial(broadcastable, x=x, axis=axis, block_size=block_size)
    has_blocks = xp is jnp and block_size and scale.size > 1
    if has_blocks and not shape[axis := axis_index(axis, x.ndim)] % block_size:
        # XLA does not vectorise a loop that has to divide its index by the block size.
        x = materialize(x).reshape(
            *shape[:axis], shape[axis] // block_size, block_size, *shape[axis + 1 :]
        )
        spread = partial(jnp.expand_dims, axis=axis + 1)
    centred = as_number(x) if zero is None else as_number(x) - spread(as_number(zero))
    y = rounded(centred.astype(np.float32) * spread(widened(scale)))
    y = y if y.shape == shape else materialize(y).reshape(shape)
    return y.astype(read_dtype(output_dtype) if output_dtype else scale.dtype)


@jax.custom_jvp
def extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest of the elements and 0, in one pass that XLA vectorises.

    As signed bits the largest positive float is greatest, and as unsigned the largest negative.
    """
    x = materialize(x).ravel()
    zeros, bits = (np.uint32(2**31), np.int32(0)), (x.view(np.uint32), x.view(np.int32))
    peaks = lax.reduce(bits, zeros, lambda a, b: tuple(map(lax.max, a, b, strict=True)), (0,))
    # Over one element, XLA leaves the initial values out.
    low, high = map(lax.max, peaks, zeros, strict=True)
    return low.view(np.float32), high.view(np.float32)


extremes.defjvp(partial(jax.jvp, lambda x: (x.min(initial=0), x.max(initial=0))))


@op("DynamicQuantizeLinear", shape=lambda node: [shape_of(node.input(0)), (), ()], steps=True)
def quantize_dynamically(x: Array) -> tuple[Array, Array, Array]:
    return quantized_between(x, *extremes(x))


@op(INTERNAL + "RangeScale", elementwise="broadcasting", types=lambda node: [node.input(0).type])
def range_scale(low: Array, high: Array) -> Array:
    """The scale at which bytes span these extremes."""
    return jnp.where(low == high, 1, quotient(high - low, jnp.float32(255)))


def quantized_between(x: Array, low: Array, high: Array) -> tuple[Array, Array, Array]:
    """The codes, their scale and their zero point."""
    scale, byte = range_scale(low, high), np.dtype(np.uint8)
    zero = saturated(quotient(-low, scale), None, byte)
    return saturated(quotient(x, scale), zero, byte), scale, zero
