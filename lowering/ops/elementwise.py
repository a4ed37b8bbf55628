"""Arithmetic, comparison and logic, with NumPy's broadcasting."""

from __future__ import annotations

from functools import reduce

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir import INTERNAL
from onnxjit.compiler.types import NDArray, is_float

from ..faults import require
from ..registry import Namespace, Tensor, op
from .common import widened

# Operators that are the function of this name in NumPy and in jax.numpy.
UNARY = {
    "Abs": "abs", "Neg": "negative", "Sign": "sign", "Reciprocal": "reciprocal",
    "Ceil": "ceil", "Floor": "floor", "Round": "rint", "Sqrt": "sqrt",
    "Exp": "exp", "Expm1": "expm1", "Log": "log", "Log1p": "log1p",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan",
    "Sinh": "sinh", "Cosh": "cosh", "Tanh": "tanh",
    "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh",
    "Not": "logical_not", "BitwiseNot": "invert", "IsNaN": "isnan",
}  # fmt: skip
# Likewise, folded over the operands from the left.
FOLDED = {
    "Add": "add", "Sub": "subtract", "Mul": "multiply",
    "Sum": "add", "Max": "maximum", "Min": "minimum",
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal",
    "Greater": "greater", "GreaterOrEqual": "greater_equal",
    "And": "logical_and", "Or": "logical_or", "Xor": "logical_xor",
    "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or", "BitwiseXor": "bitwise_xor",
}  # fmt: skip

_LARGEST_UNROLLED_POWER = 4


def _register_unary(name: str, function: str) -> None:
    op(name)(lambda xp, x: getattr(xp, function)(x))


def _register_folded(name: str, function: str) -> None:
    op(name)(lambda xp, *operands: reduce(getattr(xp, function), operands))


for _name, _function in UNARY.items():
    _register_unary(_name, _function)
for _name, _function in FOLDED.items():
    _register_folded(_name, _function)


@op("Mean")
def mean(*operands: Array) -> Array:
    return (reduce(jnp.add, map(widened, operands)) / len(operands)).astype(operands[0].dtype)


@op("Div")
def divide(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    if is_float(a.dtype):
        return a / b
    divisor = _nonzero(xp, b)
    return xp.where(b == 0, 0, (a - xp.fmod(a, divisor)) // divisor)


@op(INTERNAL + "ExactDiv")
def exact_divide(a: Array, b: Array) -> Array:
    """Correctly rounded. XLA multiplies by the reciprocal of a divisor that it sees broadcast."""
    # Either choice is b, but the divisor now looks different for each element.
    return jnp.divide(a, jnp.where(a == a, b, lax.optimization_barrier(b)))


@op(INTERNAL + "Materialize")
def materialize(x: Array) -> Array:
    """The operand, which XLA must hold in memory and not fuse into its users."""
    held: Array = lax.optimization_barrier(x)
    return held


@op("Mod")
def modulo(xp: Namespace, a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if not is_float(a.dtype):
        b = _nonzero(xp, b)
    if fmod:
        return xp.fmod(a, b)
    return xp.copysign(xp.mod(a, b), b) if is_float(a.dtype) else xp.mod(a, b)


def _nonzero(xp: Namespace, divisor: Tensor) -> Tensor:
    require(divisor != 0, "integer division by zero")
    return xp.where(divisor == 0, 1, divisor)


@op("Pow", inspects="exponent")
def power(base: Array, exponent: Array | NDArray) -> Array:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= base.ndim:
        count = exponent.item()
        if count in range(1, _LARGEST_UNROLLED_POWER + 1):
            return lax.integer_pow(widened(base), int(count)).astype(base.dtype)
    if is_float(base.dtype):
        wide = widened(base)
        return jnp.power(wide, exponent.astype(wide.dtype)).astype(base.dtype)
    if is_float(exponent.dtype):
        return jnp.power(base.astype(np.float64), exponent.astype(np.float64)).astype(base.dtype)
    whole = jnp.power(base, jnp.abs(exponent).astype(base.dtype))
    return jnp.where((exponent < 0) & (jnp.abs(base) != 1), 0, whole)


@op("BitShift")
def bit_shift(x: Array, amount: Array, *, direction: str) -> Array:
    return {"LEFT": jnp.left_shift, "RIGHT": jnp.right_shift}[direction](x, amount)


@op("Erf")
def erf(x: Array) -> Array:
    return lax.erf(x if is_float(x.dtype) else x.astype(np.float64)).astype(x.dtype)


@op("IsInf")
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return jnp.isinf(x) & jnp.where(x < 0, bool(detect_negative), bool(detect_positive))


@op("Where")
def where(xp: Namespace, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return xp.where(condition, x, y)


@op("Clip", inspects="low high")
def clip(xp: Namespace, x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    if low is not None:
        x = xp.maximum(x, low.reshape(()))
    return x if high is None else xp.minimum(x, high.reshape(()))
