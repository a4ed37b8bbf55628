"""Activation functions."""

import math
from typing import Any

import numpy as np

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import Node, Value

from ..driver import Rewrite, Rewriter
from ..matching import Either, Op, Pattern, replaces


def _product(a: Pattern, b: Pattern, c: Pattern) -> Either:
    return Either(*(Op("Mul", Op("Mul", x, y), z) for x, y, z in ((a, b, c), (a, c, b), (b, c, a))))


def _over(x: Pattern, divisor: float) -> Either:
    return Either(Op("Div", x, divisor), Op("Mul", x, 1 / divisor))


def _is_single(x: Value) -> bool:
    # Other runtimes have these operators for no wider type.
    return x.dtype in (np.float32, np.float16)


def _activation(op: str, pattern: Op | Either, **attrs: Any) -> Rewrite:
    @replaces(pattern)
    def replace(build: Rewriter, x: Value) -> Value | None:
        return build(op, x, **attrs) if _is_single(x) else None

    return replace


def _unless_before_a_step(inexact: Rewrite) -> Rewrite:
    """For a formula that gives round numbers exactly, where the operator may be a bit off."""

    def function(node: Node, build: Rewriter) -> Value | Results | None:
        return None if build.feeds_a_step(node) else inexact.function(node, build)

    return Rewrite(function, inexact.ops)


_CUBE = Either(Op("Pow", "x", 3), Op("Mul", Op("Mul", "x", "x"), "x"))
_CUBIC = Either(
    Op("Mul", Op("Add", "x", Op("Mul", _CUBE, 0.044715)), math.sqrt(2 / math.pi)),
    # The same with x taken out of the sum, as in "fast GELU".
    _product("x", math.sqrt(2 / math.pi), Op("Add", 1, _product("x", "x", 0.044715))),
)
_RAMP = Op("Clip", Op("Add", "x", 3), 0, 6)

gelu = _activation("Gelu", _product("x", 0.5, Op("Add", Op("Erf", _over("x", math.sqrt(2))), 1)))
_NEGATED = Either(_over(Op("Neg", "x"), math.sqrt(2)), Op("Neg", _over("x", math.sqrt(2))))
keras_gelu = _activation("Gelu", _product("x", 0.5, Op("Erfc", _NEGATED)))
tanh_gelu = _activation(
    "Gelu", _product("x", 0.5, Op("Add", Op("Tanh", _CUBIC), 1)), approximate="tanh"
)
silu = _activation("Swish", Op("Mul", "x", Op("Sigmoid", "x")))
mish = _activation("Mish", Op("Mul", "x", Op("Tanh", Op("Softplus", "x"))))
hard_sigmoid = _unless_before_a_step(
    _activation("HardSigmoid", _over(_RAMP, 6), alpha=float(np.float32(1 / 6)), beta=0.5)
)
clipped_hard_swish = _unless_before_a_step(
    _activation("HardSwish", _over(Op("Mul", "x", _RAMP), 6))
)


@_unless_before_a_step
@replaces(Op("Mul", "x", Op("HardSigmoid", "x", name="gate", beta=0.5)))
def hard_swish(build: Rewriter, x: Value, gate: Node) -> Value | None:
    sixth = math.isclose(gate.attrs["alpha"], 1 / 6, rel_tol=1e-6)
    return build("HardSwish", x) if sixth and _is_single(x) else None


ACTIVATIONS = (
    gelu,
    keras_gelu,
    tanh_gelu,
    silu,
    mish,
    hard_sigmoid,
    clipped_hard_swish,
    hard_swish,
)
