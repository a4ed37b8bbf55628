"""Linear quantisation, and products of quantised tensors."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array, lax

from onnxjit.compiler.ir import INTERNAL
from onnxjit.compiler.protos import read_dtype
from onnxjit.compiler.types import DType, is_float

from ..mixed_product import mixed_product
from ..registry import Namespace, Tensor, op
from .casts import convert
from .common import along, axis_index, widened
from .convolution import conv
from .elementwise import exact_divide, materialize
from .linalg import matmul

# Sums of this many products of bytes are exact in float32.
MOST_FLOAT_TERMS = 2**24 // 255**2
# Floats near this one are 1 apart, so a whole number added to it shows in the lowest bits.
_UNIT_STEPS = np.float32(1.5 * 2**23)


def _spread(parameter: Array, x: Array, axis: int, block_size: int) -> Array:
    """A scale or zero point for the whole tensor, an axis or blocks, ready to broadcast."""
    if parameter.size == 1:
        return parameter.reshape(())
    axis = axis_index(axis, x.ndim)
    if block_size:
        return jnp.repeat(parameter, block_size, axis)[
            (*[slice(None)] * axis, slice(x.shape[axis]))
        ]
    if parameter.shape != (x.shape[axis],):
        raise ValueError(f"it needs one scale and zero point, or {x.shape[axis]}")
    return along(parameter, axis, x.ndim)


def _as_number(x: Array) -> Array:
    """Wide enough to take a difference."""
    return x.astype(np.float32 if is_float(x.dtype) else np.int32)


def _saturated(scaled: Array, zero: Array | None, dtype: DType, saturate: int = 1) -> Array:
    scaled = widened(scaled) if is_float(dtype) else jnp.rint(widened(scaled))
    if zero is not None:
        scaled = scaled + zero.astype(scaled.dtype)
    if not is_float(dtype):
        scaled = jnp.clip(scaled, jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    if dtype in (np.int8, np.uint8) and scaled.dtype == np.float32:
        # XLA's CPU code converts floats to integers one at a time.
        return (scaled + _UNIT_STEPS).view(np.int32).astype(dtype)
    converted: Array = convert(jnp, scaled, dtype, saturate=saturate)
    return converted


@op("QuantizeLinear")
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
    divisor = _spread(scale.astype(working), x, axis, block_size)
    scaled = exact_divide(x.astype(working), divisor)
    if zero is None:
        return _saturated(
            scaled, None, read_dtype(output_dtype or onnx.TensorProto.UINT8), saturate
        )
    return _saturated(scaled, _spread(_as_number(zero), x, axis, block_size), zero.dtype, saturate)


@op("DequantizeLinear")
def dequantize(
    x: Array,
    scale: Array,
    zero: Array | None = None,
    *,
    axis: int,
    block_size: int,
    output_dtype: int,
) -> Array:
    shape, spread = x.shape, partial(_spread, x=x, axis=axis, block_size=block_size)
    if block_size and scale.size > 1 and not shape[axis := axis_index(axis, x.ndim)] % block_size:
        # XLA does not vectorise a loop that has to divide its index by the block size.
        x = materialize(x).reshape(
            *shape[:axis], shape[axis] // block_size, block_size, *shape[axis + 1 :]
        )
        spread = partial(jnp.expand_dims, axis=axis + 1)
    centred = _as_number(x) if zero is None else _as_number(x) - spread(_as_number(zero))
    y = centred.astype(np.float32) * spread(widened(scale))
    y = y if y.shape == shape else materialize(y).reshape(shape)
    return y.astype(read_dtype(output_dtype) if output_dtype else scale.dtype)


@jax.custom_jvp
def _extremes(x: Array) -> tuple[Array, Array]:
    """The least and the greatest of the elements and 0, in one pass that XLA vectorises.

    As signed bits the largest positive float is greatest, and as unsigned the largest negative.
    """
    x = materialize(x).ravel()
    low, high = lax.reduce(
        (x.view(np.uint32), x.view(np.int32)),
        (np.uint32(2**31), np.int32(0)),
        lambda a, b: tuple(map(lax.max, a, b)),
        (0,),
    )
    return low.view(np.float32), high.view(np.float32)


_extremes.defjvp(partial(jax.jvp, lambda x: (x.min(initial=0), x.max(initial=0))))


@op("DynamicQuantizeLinear")
def quantize_dynamically(x: Array) -> tuple[Array, Array, Array]:
    (low, high), byte = _extremes(x), np.dtype(np.uint8)
    scale = jnp.where(low == high, 1, exact_divide(high - low, jnp.float32(255)))
    zero = _saturated(-low / scale, None, byte)
    return _saturated(exact_divide(x, scale), zero, byte), scale, zero


def _per_row(parameter: Array) -> Array:
    return (
        parameter[:, None] if parameter.ndim == 1 and parameter.size > 1 else _per_column(parameter)
    )


def _per_column(parameter: Array) -> Array:
    return parameter.reshape(()) if parameter.size == 1 else parameter


def _signed(x: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """The same numbers as int8 with another zero point. XLA is fast on int8 everywhere."""
    offset = np.zeros((), np.int32) if zero is None else zero.astype(np.int32)
    if x.dtype == np.uint8:
        return (x ^ np.uint8(128)).view(np.int8), offset - 128
    return x, offset


@op("MatMulInteger")
def integer_matmul(
    a: Array, b: Array, a_zero: Array | None = None, b_zero: Array | None = None
) -> Array:
    if b.ndim == 1:
        return integer_matmul(a, b[:, None], a_zero, b_zero).squeeze(-1)
    b, b_zero, sums = signed_weight(jnp, b, b_zero)
    return signed_matmul(a, b, sums, a_zero, b_zero)


@op(INTERNAL + "SignedWeight")
def signed_weight(xp: Namespace, b: Tensor, zero: Tensor = None) -> tuple[Tensor, Tensor, Tensor]:
    """As int8, with its zero point and the sums of its columns once that is taken off."""
    b, zero = _signed(b, zero)
    zero = _per_column(zero)
    return b, zero, b.sum(-2, np.int32, keepdims=True) - np.int32(b.shape[-2]) * zero


@op(INTERNAL + "SignedMatMul")
def signed_matmul(
    a: Array,
    b: Array,
    sums: Array,
    a_zero: Array | None = None,
    b_zero: Array | None = None,
    *,
    mixed: int = 0,
) -> Array:
    """`mixed` multiplies a uint8 `a` as it is."""
    if a.ndim == 1:
        return signed_matmul(a[None], b, sums, a_zero, b_zero).squeeze(-2)
    if mixed:
        product, a_zero = mixed_product(a, b), jnp.int32(0 if a_zero is None else a_zero)
    else:
        a, a_zero = _signed(a, a_zero)
        product = jnp.matmul(a, b, preferred_element_type=np.int32)
    product -= _per_row(a_zero) * sums
    return product if b_zero is None else product - a.sum(-1, np.int32, keepdims=True) * b_zero


@op("QLinearMatMul")
def quantized_matmul(
    a: Array,
    a_scale: Array,
    a_zero: Array,
    b: Array,
    b_scale: Array,
    b_zero: Array,
    y_scale: Array,
    y_zero: Array,
) -> Array:
    if is_float(a.dtype) or is_float(b.dtype):
        left = _as_number(a) - _per_row(_as_number(a_zero))
        product = matmul(left, _as_number(b) - _per_column(_as_number(b_zero)))
    else:
        product = integer_matmul(a, b, a_zero, b_zero)
    return requantize(product, a_scale, b_scale, y_scale, y_zero)


@op(INTERNAL + "Requantize")
def requantize(product: Array, a_scale: Array, b_scale: Array, scale: Array, zero: Array) -> Array:
    scales = _per_row(widened(a_scale)) * _per_column(widened(b_scale))
    return _requantized(product, scales, scale, zero)


def _requantized(product: Array, scales: Array, y_scale: Array, y_zero: Array) -> Array:
    factor = exact_divide(scales, _per_row(widened(y_scale)))
    return _saturated(product.astype(np.float32) * factor, _per_row(y_zero), y_zero.dtype)


@op("ConvInteger")
def integer_conv(
    x: Array, w: Array, x_zero: Array | None = None, w_zero: Array | None = None, **attrs: Any
) -> Array:
    # Not every device has an integer convolution. These sums of whole numbers are exact as floats.
    exact = np.float32 if w[:1].size <= MOST_FLOAT_TERMS else np.float64

    def centred(tensor: Array, zero: Array | None, axis: int) -> Array:
        return tensor.astype(exact) - (
            0 if zero is None else _spread(zero, tensor, axis, 0).astype(exact)
        )

    return jnp.rint(conv(centred(x, x_zero, 1), centred(w, w_zero, 0), **attrs)).astype(np.int32)


@op("QLinearConv")
def quantized_conv(
    x: Array,
    x_scale: Array,
    x_zero: Array,
    w: Array,
    w_scale: Array,
    w_zero: Array,
    y_scale: Array,
    y_zero: Array,
    bias: Array | None = None,
    **attrs: Any,
) -> Array:
    sums = integer_conv(x, w, x_zero, w_zero, **attrs)
    if bias is not None:
        sums = sums + along(bias, 1, sums.ndim)
    return _requantized(sums, x_scale.reshape(()) * _spread(w_scale, sums, 1, 0), y_scale, y_zero)
