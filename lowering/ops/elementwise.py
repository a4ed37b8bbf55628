"""Arithmetic, comparison and logic, with NumPy's broadcasting."""

import operator
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.types import is_float

from ..faults import require
from ..registry import Namespace, Tensor, op
from ..rounding import quotient, rounded
from . import denormals
from .casts import convert
from .common import widened
from .contents import each, size_equals, size_is_less, size_quotient, unchanged
from .inference import like_first_operand

_LARGEST_UNROLLED_POWER = 4


def _unary(name: str, function: str = "", **traits: Any) -> None:
    """An operator that is the function of this name, or of its own, in NumPy and jax.numpy."""
    rule = op(name, elementwise="unary", **traits)
    rule(lambda xp, x: rounded(getattr(xp, function or name.lower())(x)))


def _binary(name: str, function: str = "", **traits: Any) -> None:
    rule = op(name, elementwise="broadcasting", **traits)
    rule(lambda xp, a, b: getattr(xp, function or name.lower())(a, b))


for _name in ("Expm1", "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "IsNaN"):
    _unary(_name)
for _name in ("Reciprocal", "Sqrt", "Log1p", "Acos", "Acosh", "Atanh", "Sign"):
    _unary(_name, steps=True)
for _name in ("Ceil", "Floor"):
    _unary(_name, steps=True, contents=unchanged)
_unary("Round", "rint", steps=True, contents=unchanged)
_unary("Neg", "negative", contents=each(operator.neg))
_unary("Not", "logical_not", contents=each(lambda a: 1 - a))
_unary("BitwiseNot", "invert")

_binary("Add", commutes=True, contents=each(operator.add))
_binary("Sub", "subtract", contents=each(operator.sub))
_binary("Equal", commutes=True, steps=True, contents=each(size_equals))
_binary("Less", steps=True, contents=each(size_is_less))
_binary("Greater", steps=True, contents=each(lambda a, b: size_is_less(b, a)))
_binary("LessOrEqual", "less_equal", steps=True, contents=each(lambda a, b: 1 - size_is_less(b, a)))
_binary(
    "GreaterOrEqual",
    "greater_equal",
    steps=True,
    contents=each(lambda a, b: 1 - size_is_less(a, b)),
)
_binary("And", "logical_and", commutes=True, contents=each(min))
_binary("Or", "logical_or", commutes=True, contents=each(max))
_binary("Xor", "logical_xor")
for _name in ("And", "Or", "Xor"):
    _binary(f"Bitwise{_name}", f"bitwise_{_name.lower()}")


@op("Abs", elementwise="unary", contents=each(lambda a: dims.maximum(a, -a)))
def absolute(xp: Namespace, x: Tensor) -> Tensor:
    """Its slope at 0 is 0."""
    return xp.where(x == 0, 0, xp.abs(x))


@op("Asin", elementwise="unary", steps=True)
def asin(xp: Namespace, x: Tensor) -> Tensor:
    """XLA's gives 0 for a denormal."""
    return xp.where(xp.abs(x) < jnp.finfo(x.dtype).tiny, x, rounded(xp.asin(x)))


@op("Exp", elementwise="unary")
def exp(xp: Namespace, x: Tensor) -> Tensor:
    return np.exp(x) if xp is np else rounded(denormals.exp(x))


@op("Log", elementwise="unary", steps=True)
def log(xp: Namespace, x: Tensor) -> Tensor:
    return np.log(x) if xp is np else rounded(denormals.log(x))


@op("Mul", elementwise="broadcasting", commutes=True, contents=each(operator.mul))
def multiply(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    return rounded(xp.multiply(a, b))


@op("Max", elementwise="broadcasting", contents=each(lambda *sizes: reduce(dims.maximum, sizes)))
def maximum(xp: Namespace, *operands: Tensor) -> Tensor:
    return reduce(partial(_extreme, xp, xp.greater, xp.maximum), operands)


@op("Min", elementwise="broadcasting", contents=each(lambda *sizes: reduce(dims.minimum, sizes)))
def minimum(xp: Namespace, *operands: Tensor) -> Tensor:
    return reduce(partial(_extreme, xp, xp.less, xp.minimum), operands)


def _extreme(xp: Namespace, beats: Any, best: Any, a: Tensor, b: Tensor) -> Tensor:
    """A tie shares the gradient. The loser gets none, not even 0 times an infinite one."""
    if not is_float(a.dtype):
        return best(a, b)
    return xp.where(beats(a, b), a, xp.where(beats(b, a), b, best(a, b)))


@op("Sum", elementwise="broadcasting")
def total(xp: Namespace, *operands: Tensor) -> Tensor:
    return reduce(xp.add, map(widened, operands)).astype(operands[0].dtype)


@op("Mean", elementwise="broadcasting")
def mean(*operands: Array) -> Array:
    return quotient(reduce(jnp.add, map(widened, operands)), len(operands)).astype(
        operands[0].dtype
    )


@op(
    "Div",
    elementwise="broadcasting",
    contents=each(size_quotient),
    harmless=1,
    steps=lambda node: node.operands[1:],
)
def divide(xp: Namespace, a: Tensor, b: Tensor) -> Tensor:
    if is_float(a.dtype):
        return a / b if xp is np else quotient(a, b)
    divisor = _nonzero(xp, b)
    return xp.where(b == 0, 0, (a - xp.fmod(a, divisor)) // divisor)


@op(INTERNAL + "Materialize", shape=like_first_operand, axes="...->...")
def materialize(x: Array) -> Array:
    """The operand, which XLA must hold in memory and not fuse into its users."""
    held: Array = lax.optimization_barrier(x)
    return held


@op(
    "Mod",
    elementwise="broadcasting",
    contents=each(lambda a, b: a - size_quotient(a, b) * b),
    harmless=1,
    steps=True,
)
def modulo(xp: Namespace, a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    if not is_float(a.dtype):
        b = _nonzero(xp, b)
    if fmod:
        return xp.fmod(a, b)
    return xp.copysign(xp.mod(a, b), b) if is_float(a.dtype) else xp.mod(a, b)


def _nonzero(xp: Namespace, divisor: Tensor) -> Tensor:
    require(divisor != 0, "integer division by zero")
    return xp.where(divisor == 0, 1, divisor)


def _inexact_power(node: Node) -> Sequence[Value]:
    exponent = node.input(1).constant
    is_polynomial = exponent is not None and ((exponent >= 0) & (exponent % 1 == 0)).all()
    return () if is_polynomial else node.operands


@op("Pow", inspected="exponent", elementwise="broadcasting", steps=_inexact_power)
def power(xp: Namespace, base: Tensor, exponent: Tensor) -> Tensor:
    if isinstance(exponent, np.ndarray) and exponent.size == 1 and exponent.ndim <= base.ndim:
        count = exponent.item()
        if count in range(1, _LARGEST_UNROLLED_POWER + 1):
            return rounded(widened(base) ** int(count)).astype(base.dtype)
    if is_float(base.dtype):
        wide = widened(base)
        return rounded(xp.power(wide, exponent.astype(wide.dtype))).astype(base.dtype)
    if is_float(exponent.dtype):
        real = xp.power(base.astype(np.float64), exponent.astype(np.float64))
        return convert(xp, real, base.dtype)
    return xp.where((exponent < 0) & (xp.abs(base) != 1), 0, _whole_power(xp, base, exponent))


def _whole_power(xp: Namespace, base: Tensor, exponent: Tensor) -> Tensor:
    """By squaring. JAX's own reads only six bits of the exponent, so that 0 ** 64 would be 1."""
    count, result = xp.abs(exponent).astype(np.uint64), xp.ones_like(base)
    # Squared so often, every odd number has wrapped round to 1 and every even one to 0.
    for bit in range(8 * base.dtype.itemsize):
        result, base = xp.where(count >> bit & 1, result * base, result), base * base
    return xp.where(count >> bit >> 1, result * base, result)


@op("BitShift", elementwise="broadcasting")
def bit_shift(xp: Namespace, x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    return {"LEFT": xp.left_shift, "RIGHT": xp.right_shift}[direction](x, amount)


@op("Erfc", elementwise="unary", types=lambda node: [node.input(0).type])
def erfc(x: Array) -> Array:
    """No operator of ONNX, but tf2onnx writes it for the GELU of Keras."""
    return rounded(lax.erfc(x))


@op("Erf", elementwise="unary")
def erf(x: Array) -> Array:
    return rounded(lax.erf(x if is_float(x.dtype) else x.astype(np.float64))).astype(x.dtype)


@op("IsInf", elementwise="unary")
def is_inf(x: Array, *, detect_negative: int, detect_positive: int) -> Array:
    return jnp.isinf(x) & jnp.where(x < 0, bool(detect_negative), bool(detect_positive))


@op("Where", elementwise="broadcasting", contents=each(lambda test, a, b: a if test else b))
def where(xp: Namespace, condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    return xp.where(condition, x, y)


@op("Clip", inspected="low high", elementwise="unary")
def clip(xp: Namespace, x: Tensor, low: Tensor = None, high: Tensor = None) -> Tensor:
    """At a bound, the gradient goes to `x`."""
    if any(bound is not None and bound.size != 1 for bound in (low, high)):
        raise ValueError("min and max must be scalars")
    if low is not None:
        x = xp.where(x < (low := low.reshape(())), low, x)
    if high is not None:
        x = xp.where(x > (high := high.reshape(())), high, x)
    return x
