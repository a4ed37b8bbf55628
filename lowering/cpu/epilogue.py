"""The elementwise nodes that a kernel applies to its results before it stores them.

Their code comes from the jaxpr of the operators' own rules, one JAX primitive at a time.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from onnxjit.compiler.ir.schemas import unqualify
from onnxjit.compiler.ir.types import HALVES, DType, NDArray

from ..faults import FaultLog, recording
from ..interpreter import literal
from ..registry import RULES
from ..rounding import ROUNDED
from ..settings import computing_now, tracing
from .codegen import elementary
from .codegen.emit import (
    BOOL,
    F32,
    I8,
    I16,
    I32,
    Type,
    Value,
    constant,
    from_bfloat16,
    from_float16,
    intrinsic,
    lanes,
    maximum,
    minimum,
    select,
    to_float16,
)
from .codegen.isa import Isa
from .codegen.module import new_module

_TO_EVEN = jax.lax.RoundingMethod.TO_NEAREST_EVEN

FLOAT16, BFLOAT16 = HALVES
TYPES: dict[DType, Type] = {
    FLOAT16: I16,
    BFLOAT16: I16,
    np.dtype(np.float32): F32,
    np.dtype(np.int32): I32,
    np.dtype(np.int8): I8,
    np.dtype(np.uint8): I8,
    np.dtype(bool): I8,
}


@dataclass(frozen=True, repr=False)
class Number:
    """A constant that is compiled in. It compares by its bits, as NaN and -0.0 need."""

    dtype: DType
    bits: bytes

    @property
    def data(self) -> NDArray:
        return np.frombuffer(self.bits, self.dtype).reshape(())


@dataclass(frozen=True)
class Operand:
    """The next of the kernel's further operands. Each broadcasts to the shape of the result."""

    dtype: DType


@dataclass(frozen=True)
class Apply:
    op: str
    # Earlier steps by their number, from 1. The kernel's own result is 0.
    inputs: tuple[int | None, ...]
    attrs: tuple[tuple[str, Any], ...] = ()


Step: TypeAlias = Number | Operand | Apply


@dataclass(frozen=True, repr=False)
class Epilogue:
    steps: tuple[Step, ...] = ()

    def __call__(self, result: jax.Array, *operands: jax.Array) -> jax.Array:
        """Apply the operators' rules."""
        values: list[Any] = [result]
        unread = iter(operands)
        for step in self.steps:
            match step:
                case Number():
                    values.append(step.data)
                case Operand():
                    values.append(next(unread))
                case Apply():
                    values.append(_applied(step, values))
        last: jax.Array = values[-1]
        return last

    @property
    def operands(self) -> list[Operand]:
        return [step for step in self.steps if isinstance(step, Operand)]

    def result_dtype(self, own: DType) -> DType:
        dtype: DType = _traced(self, own).out_avals[0].dtype
        return dtype

    def emit(self, own: DType, result: Value, *operands: Value) -> Value:
        """Write the code for one vector of the kernel's result, whose type is `own`."""
        dtypes = own, *(operand.dtype for operand in self.operands)
        # In memory, a boolean is a byte.
        inputs = zip((result, *operands), dtypes, strict=True)
        (y,) = _emitted(
            _traced(self, own), [x.differs(0) if t == np.bool_ else x for x, t in inputs]
        )
        return y.cast("zext", I8[lanes()]) if y.type.scalar == BOOL.scalar else y

    def can_be_emitted(self, own: DType, isa: Isa) -> bool:
        return _can_be_emitted(self, own, isa)

    def __repr__(self) -> str:
        ops = (unqualify(step.op)[1] for step in self.steps if isinstance(step, Apply))
        return f"[{','.join(ops)}]"


def _applied(step: Apply, values: Sequence[Any]) -> Any:
    rule = RULES[step.op]
    inputs = [None if number is None else values[number] for number in step.inputs]
    for index, x in enumerate(inputs):
        if isinstance(x, np.ndarray) and index not in rule.inspected:
            inputs[index] = literal(x)
    return rule.function(*[jnp][: rule.takes_xp], *inputs, **dict(step.attrs))


@lru_cache(maxsize=1024)
def _traced(epilogue: Epilogue, own: DType) -> Any:
    """The jaxpr for one element."""
    return _jaxpr(epilogue, own, *(operand.dtype for operand in epilogue.operands))


def emit_elementwise(function: Callable[..., Any], *inputs: Value) -> list[Value]:
    """Write the code of a JAX function of float32 numbers, for these vectors."""
    return _emitted(_jaxpr(function, *[np.dtype(np.float32)] * len(inputs)), inputs)


def _jaxpr(function: Callable[..., Any], *dtypes: DType) -> Any:
    # Without x64, Python's numbers are of 32 bits too.
    with computing_now(), jax.enable_x64(False), tracing(), recording(FaultLog()) as log:
        jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct((), dtype) for dtype in dtypes))
    if log.messages:
        raise NotImplementedError("a kernel cannot report bad data")
    return jaxpr


@lru_cache(maxsize=1024)
def _can_be_emitted(epilogue: Epilogue, own: DType, isa: Isa) -> bool:
    """A rule that finds fault with its attributes says so later, when it runs as a node."""
    try:
        with new_module(isa):
            inputs = [_constant(0, aval.dtype) for aval in _traced(epilogue, own).in_avals]
            epilogue.emit(own, *inputs)
    except (NotImplementedError, ValueError, TypeError, LookupError, ArithmeticError):
        return False
    return True


def _emitted(closed: Any, inputs: Sequence[Value]) -> list[Value]:
    jaxpr = closed.jaxpr
    values: dict[Any, Value | NDArray] = dict(zip(jaxpr.invars, inputs, strict=True))
    values.update(zip(jaxpr.constvars, map(np.asarray, closed.consts), strict=True))

    def read(atom: Any) -> Value:
        x = atom.val if isinstance(atom, core.Literal) else values[atom]
        return x if isinstance(x, Value) else _constant(x, atom.aval.dtype)

    for equation in jaxpr.eqns:
        results = _primitive(equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, results, strict=True))
    return [*map(read, jaxpr.outvars)]


def _constant(number: Any, dtype: DType) -> Value:
    if dtype == BFLOAT16:
        raise NotImplementedError("a kernel only rounds to bfloat16")
    if dtype == FLOAT16:
        number = np.asarray(number, dtype).view(np.int16)
    return constant(np.asarray(number).item(), _type(dtype)[lanes()])


def _type(dtype: DType) -> Type:
    type = BOOL if dtype.kind == "b" else TYPES.get(dtype)
    if type is None:
        raise NotImplementedError(f"a kernel has no {dtype}")
    return type


def _primitive(equation: Any, inputs: list[Value]) -> list[Value]:
    name, parameters = equation.primitive.name, equation.params
    source, target = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    match name:
        # A rule's own function of such a name only makes up for what XLA's lacks.
        case "jit" if source == np.float32 and parameters["name"] in _IN_PLACE_OF_XLA:
            return [_IN_PLACE_OF_XLA[parameters["name"]](*inputs)]
        case "jit":
            return _emitted(parameters["jaxpr"], inputs)
        case "custom_jvp_call":
            return _emitted(parameters["call_jaxpr"], inputs)
        case "optimization_barrier" | "stop_gradient" | "copy" | ROUNDED.name:
            return inputs
        case "broadcast_in_dim" | "reshape" | "squeeze" if equation.outvars[0].aval.size == 1:
            return inputs
        case "convert_element_type":
            return [_converted(inputs[0], source, target)]
        case "bitcast_convert_type" if source.itemsize == target.itemsize:
            return [inputs[0].view(_type(target))]
        case "select_n" if source.kind == "b":
            return [select(inputs[0], inputs[2], inputs[1])]
        case "integer_pow" if parameters["y"] and source == np.float32:
            power = reduce(operator.mul, inputs * abs(parameters["y"]))
            return [power if parameters["y"] > 0 else 1 / power]
        case "round" if parameters["rounding_method"] == _TO_EVEN and source == np.float32:
            return [intrinsic("roundeven", *inputs)]
    if source == FLOAT16 and name in _ARITHMETIC | _ROUNDED_ONCE:
        result = _PRIMITIVES[np.dtype(np.float32)][name](*map(from_float16, inputs))
        return [to_float16(result) if target == FLOAT16 else result]
    if (function := _PRIMITIVES.get(source, {}).get(name)) is None:
        raise NotImplementedError(f"a kernel has no {name} of {source}")
    return [function(*inputs)]


def as_float32(x: Value, dtype: DType) -> Value:
    """A vector that was loaded from a tensor of this type."""
    return _converted(x, dtype, np.dtype(np.float32))


def _converted(x: Value, source: DType, target: DType) -> Value:
    type, signed = _type(target)[lanes()], source.kind == "i"
    if source in HALVES and source != target:
        widen = from_float16 if source == FLOAT16 else from_bfloat16
        return _converted(widen(x), np.dtype(np.float32), target)
    if target == FLOAT16 != source:
        return to_float16(_converted(x, source, np.dtype(np.float32)))
    if x.type == type:
        return x
    if source == np.float32 and target == BFLOAT16:
        bits = x.view(I32)
        nearest = bits + 0x7FFF + ((bits >> 16) & 1)
        return (select(x.equals(x), nearest, bits | 0x400000) >> 16).cast("trunc", type)
    if BFLOAT16 in (source, target):
        raise NotImplementedError("a kernel only rounds to bfloat16")
    if target.kind == "b":
        return x.differs(0)
    if source.kind == "f":
        raise NotImplementedError("what a float out of range becomes is up to XLA")
    if target.kind == "f":
        return x.cast("sitofp" if signed else "uitofp", type)
    if x.type.scalar == I32.scalar:
        return x.cast("trunc", type)
    return x.cast("sext" if signed else "zext", type)


_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "eq": Value.equals,
    "ne": Value.differs,
    "max": maximum,
    "min": minimum,
}
_ROUNDED_ONCE: dict[str, Callable[..., Value]] = {
    "div": operator.truediv,
    "floor": lambda x: intrinsic("floor", x),
    "ceil": lambda x: intrinsic("ceil", x),
}
_FLOAT_FUNCTIONS: dict[str, Callable[..., Value]] = {
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log1p", "logistic")},
    **{name: getattr(elementary, name) for name in ("tanh", "erf", "sqrt", "log", "sin", "cos")},
    **_ROUNDED_ONCE,
}
_IN_PLACE_OF_XLA: dict[str, Callable[..., Value]] = {
    "exp": elementary.exp,
    "logistic": elementary.logistic,
    "divide": operator.truediv,
}
_PRIMITIVES: dict[DType, dict[str, Callable[..., Value]]] = {
    np.dtype(np.float32): _ARITHMETIC | _FLOAT_FUNCTIONS,
    np.dtype(np.int32): _ARITHMETIC,
    np.dtype(bool): {
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "not": operator.invert,
    },
}
