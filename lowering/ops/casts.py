"""Conversions between element types."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.protos import read_dtype
from onnxjit.compiler.ir.types import (
    HALVES,
    STRING,
    DType,
    NDArray,
    TensorType,
    Type,
    is_float,
    is_integer,
)

from ..faults import Fault
from ..registry import Namespace, Tensor, op
from ..rounding import rounded
from .common import widened
from .contents import unchanged
from .inference import like_first_operand

# It has an exponent and nothing else: the byte b is 2 ** (b - 127), and 255 is NaN.
_E8M0 = np.dtype("float8_e8m0fnu")


def _truncated_operands(node: Node) -> Sequence[Value]:
    return () if node.output.dtype is not None and is_float(node.output.dtype) else node.operands


@op("Cast", elementwise="unary", contents=unchanged, steps=_truncated_operands)
def cast(xp: Namespace, x: Tensor, *, to: int, **attrs: Any) -> Tensor:
    return convert(xp, x, read_dtype(to), **attrs)


@op("CastLike", shape=like_first_operand, steps=_truncated_operands)
def cast_like(xp: Namespace, x: Tensor, like: Tensor, **attrs: Any) -> Tensor:
    return convert(xp, x, like.dtype, **attrs)


def convert(
    xp: Namespace, x: Tensor, dtype: DType, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    if x.dtype == STRING:
        x = x if dtype == STRING else _parsed(x, dtype)
    elif dtype == STRING:
        return np.array([_spelt(item) for item in x.ravel().tolist()], STRING).reshape(x.shape)
    if x.dtype.itemsize == 1 and x.dtype.name not in ("bool", "int8", "uint8"):
        x = x.astype(np.float32 if is_float(x.dtype) else np.int8)
    if dtype == _E8M0:
        return _power_of_two(xp, x, saturate, round_mode)
    if is_float(dtype) and dtype.itemsize == 1:
        return _small_float(xp, x, dtype, saturate)
    if is_integer(dtype) and dtype.kind not in "iu":
        # ONNX leaves floats out of range open. They become 0, as with NumPy's int4 and int2.
        whole, limits = convert(xp, x, np.dtype(np.int64)), jnp.iinfo(dtype)
        x = xp.where(is_float(x.dtype) & ((whole < limits.min) | (whole > limits.max)), 0, whole)
    elif is_integer(dtype) and is_float(x.dtype):
        x = _truncated(xp, widened(x), dtype)
    elif dtype in HALVES and x.dtype.itemsize >= 4 and x.dtype != np.float32:
        # Each of NumPy and XLA goes through float32 for some types and not for others.
        x = rounded(x.astype(np.float32))
    return x.astype(dtype)


def cast_to(x: Array, dtype: DType) -> Array:
    """What Cast makes of a traced tensor."""
    result: Array = convert(jnp, x, dtype)
    return result


def _truncated(xp: Namespace, x: Tensor, dtype: DType) -> Tensor:
    """Signed integers with the low bits of the result.

    ONNX leaves NaN and floats out of range open, and NumPy and XLA differ. These are the results of
    onnxruntime on x86: the least integer of 32 or 64 bits, which a narrower type then wraps round.
    """
    signed = np.dtype(np.int64 if dtype.itemsize == 8 else np.int32)
    bound = 2.0 ** (8 * signed.itemsize - 1)
    if dtype.kind == "u" and dtype.itemsize == signed.itemsize:
        x = xp.where(x >= 2 * bound, 0, xp.where(x >= bound, x - 2 * bound, x))
    return xp.where(xp.abs(x) < bound, x, -bound).astype(signed)


def _small_float(xp: Namespace, x: Tensor, dtype: DType, saturate: int) -> Tensor:
    x = x if x.dtype == np.float64 else x.astype(np.float32)
    # The types of fewer than 8 bits have no infinity or NaN to overflow to.
    if saturate or jnp.finfo(dtype).bits < 8:
        largest = float(jnp.finfo(dtype).max)
        x = xp.clip(x, -largest, largest)
    return x.astype(dtype)


def _power_of_two(xp: Namespace, x: Tensor, saturate: int, round_mode: str) -> Tensor:
    x = xp.abs(x if x.dtype == np.float64 else x.astype(np.float32))
    # The least of them, 2 ** -127, is a denormal, which not every frexp takes.
    fraction, exponent = xp.frexp(xp.where(x < 1, x * 2, x))
    rounds_up = {"up": fraction > 0.5, "nearest": fraction >= 0.75, "down": False}[round_mode]
    biased = exponent - (x < 1) + rounds_up + 126
    too_small, too_large = x * 2 < 2.0**-126, (biased > 254) | xp.isinf(x)
    biased = xp.where(too_small, 0, xp.where(too_large, 254, biased))
    is_nan = xp.isnan(x) if saturate else xp.isnan(x) | too_small | too_large
    return _reinterpreted(xp, xp.where(is_nan, 255, biased).astype(np.uint8), _E8M0)


def _parsed(texts: NDArray, dtype: DType) -> NDArray:
    def number(text: str) -> int | float:
        try:
            whole = is_integer(dtype) and text.strip().lstrip("+-").isdecimal()
            return int(text) if whole else float(text)
        except ValueError:
            raise Fault(f"{text!r} is not a number") from None

    numbers = np.vectorize(number, otypes=[object])(texts)
    wide = np.uint64 if dtype == np.uint64 else np.int64 if is_integer(dtype) else np.float64
    return np.asarray(numbers.astype(wide))


def _spelt(number: float) -> str:
    """The standard leaves the format open. This is onnxruntime's."""
    if isinstance(number, int):
        return str(int(number))
    special = {"nan": "NaN", "inf": "INF", "-inf": "-INF"}
    return special.get(str(number), f"{number:.8g}")


@op("BitCast", elementwise="unary")
def bit_cast(xp: Namespace, x: Tensor, *, to: int) -> Tensor:
    return _reinterpreted(xp, x, read_dtype(to))


def _reinterpreted(xp: Namespace, x: Tensor, dtype: DType) -> Tensor:
    if x.dtype.itemsize != dtype.itemsize:
        raise ValueError("the two types must have the same width")
    if xp is np or "b" in (x.dtype.kind, dtype.kind) or "c" in (x.dtype.kind, dtype.kind):
        return x.reshape(*x.shape, 1).view(dtype).reshape(x.shape)
    return lax.bitcast_convert_type(x, dtype)


def _widened_type(node: Node) -> list[Type]:
    return [TensorType(np.dtype(np.float32), node.input(0).shape)]


@op(INTERNAL + "Widen", types=_widened_type)
def widen(xp: Namespace, weight: Tensor) -> Tensor:
    """A Cast to float32 that the prologue runs. In a large model, kernels keep the 16 bits."""
    return weight.astype(np.float32)


@op(INTERNAL + "RoundTo", elementwise="unary")
def round_to(xp: Namespace, x: Tensor, *, to: int) -> Tensor:
    """To the numbers that a narrower type has, in the operand's own type."""
    return convert(xp, convert(xp, x, read_dtype(to)), x.dtype)
