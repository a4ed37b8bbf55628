"""The jaxpr of an operator's own rule as vector code, one JAX primitive at a time.

Each lane computes the rule by itself. So a tensor of the jaxpr is a NumPy array of vectors, and
primitives that only move elements leave no code.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import jax
import numpy as np
from jax.extend import core

from onnxjit.compiler.ir.types import HALVES, DType, NDArray

from ..faults import FaultLog, recording
from ..rounding import ROUNDED
from ..settings import computing_now, tracing
from .codegen import elementary
from .codegen.emit import (
    BOOL,
    F32,
    I8,
    I16,
    I32,
    I64,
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
    np.dtype(np.int64): I64,
    np.dtype(np.int32): I32,
    np.dtype(np.int8): I8,
    np.dtype(np.uint8): I8,
    np.dtype(bool): I8,
}


def jaxpr_of(function: Callable[..., Any], *specs: Any, x64: bool = False) -> Any:
    """Without x64, Python's numbers are of 32 bits too."""
    with computing_now(), jax.enable_x64(x64), tracing(), recording(FaultLog()) as log:
        jaxpr = jax.make_jaxpr(function)(*specs)
    if log.messages:
        raise NotImplementedError("a kernel cannot report bad data")
    return jaxpr


def instruction_count(closed: Any, isa: Isa) -> int:
    with new_module(isa) as module:
        emit_jaxpr(closed, [np.zeros(x.shape, x.dtype) for x in closed.in_avals])
    return len(module.lines)


def is_emittable(trace: Callable[[], Any], isa: Isa) -> bool:
    """A rule that finds fault with its attributes says so later, when it runs as a node."""
    try:
        instruction_count(trace(), isa)
    except NotImplementedError, ValueError, TypeError, LookupError, ArithmeticError:
        return False
    return True


def emit_elementwise(function: Callable[..., Any], *inputs: Any) -> Any:
    """Write the code of a JAX function of float32 numbers, for these trees of vectors."""
    specs, structures = jax.tree.map(lambda _: jax.ShapeDtypeStruct((), np.float32), inputs), []

    def flat(*numbers: Any) -> list[Any]:
        leaves, structure = jax.tree.flatten(function(*numbers))
        structures.append(structure)
        return leaves

    results = emit_jaxpr(jaxpr_of(flat, *specs), [*map(np.array, jax.tree.leaves(inputs))])
    return jax.tree.unflatten(structures[0], [y.item() for y in results])


def emit_jaxpr(closed: Any, inputs: Sequence[NDArray]) -> list[NDArray]:
    return [*map(_vectors, _evaluated(closed, [*map(_vectors, inputs)]))]


def _evaluated(closed: Any, inputs: Sequence[NDArray]) -> list[NDArray]:
    """Constants stay arrays of numbers until arithmetic meets them."""
    jaxpr = closed.jaxpr
    values: dict[Any, NDArray] = dict(zip(jaxpr.invars, inputs, strict=True))
    values.update(zip(jaxpr.constvars, map(np.asarray, closed.consts), strict=True))

    def read(atom: Any) -> NDArray:
        is_literal = isinstance(atom, core.Literal)
        return np.asarray(atom.val, atom.aval.dtype) if is_literal else values[atom]

    for equation in jaxpr.eqns:
        results = _on_tensors(equation, [*map(read, equation.invars)])
        values.update(zip(equation.outvars, map(np.asarray, results), strict=True))
    return [*map(read, jaxpr.outvars)]


def _vectors(x: NDArray) -> NDArray:
    return x if x.dtype == object else _mapped(partial(_constant, dtype=x.dtype), x)


def _mapped(function: Callable[..., Value], *tensors: NDArray) -> NDArray:
    each = np.broadcast(*tensors)
    return np.array([function(*elements) for elements in each], object).reshape(each.shape)


def _on_tensors(equation: Any, inputs: list[NDArray]) -> Sequence[Any]:
    name, parameters, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    if name == "iota":
        return [np.indices(result.shape, result.dtype)[parameters["dimension"]]]
    x, source = inputs[0], equation.invars[0].aval.dtype
    match name:
        # A rule's own function of such a name only makes up for what XLA's lacks.
        case "jit" if source == np.float32 and parameters["name"] in _IN_PLACE_OF_XLA:
            return [_mapped(_IN_PLACE_OF_XLA[parameters["name"]], *map(_vectors, inputs))]
        case "jit":
            return _evaluated(parameters["jaxpr"], inputs)
        case "custom_jvp_call":
            return _evaluated(parameters["call_jaxpr"], inputs)
        case "optimization_barrier" | "stop_gradient" | "copy" | ROUNDED.name:
            return inputs
        case "convert_element_type" if x.dtype == np.float64 and result.dtype == np.float32:
            return [x.astype(np.float32)]
        case "reshape" | "squeeze" if name == "squeeze" or parameters["dimensions"] is None:
            return [x.reshape(result.shape)]
        case "broadcast_in_dim":
            new = set(range(result.ndim)) - set(parameters["broadcast_dimensions"])
            return [np.broadcast_to(np.expand_dims(x, tuple(new)), result.shape)]
        case "concatenate":
            return [np.concatenate([*map(_vectors, inputs)], parameters["dimension"])]
        case "split":
            return np.split(x, np.cumsum(parameters["sizes"])[:-1], parameters["axis"])
        case "rev":
            return [np.flip(x, parameters["dimensions"])]
        case "reduce_sum" | "reduce_max" | "reduce_min" | "reduce_or":
            combine = _PRIMITIVES[source][name.removeprefix("reduce_").replace("sum", "add")]
            return [reduce(partial(_fold, combine), sorted(parameters["axes"])[::-1], _vectors(x))]
    return [_mapped(partial(_on_vectors, equation), *map(_vectors, inputs))]


def _fold(combine: Callable[..., Value], x: NDArray, axis: int) -> NDArray:
    return reduce(partial(_mapped, combine), map(np.asarray, np.moveaxis(x, axis, 0)))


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


def _on_vectors(equation: Any, *inputs: Value) -> Value:
    name, parameters = equation.primitive.name, equation.params
    source, target = equation.invars[0].aval.dtype, equation.outvars[0].aval.dtype
    match name:
        case "convert_element_type":
            return _converted(inputs[0], source, target)
        case "bitcast_convert_type" if source.itemsize == target.itemsize:
            return inputs[0].view(_type(target))
        case "select_n" if source.kind == "b":
            return select(inputs[0], inputs[2], inputs[1])
        case "integer_pow" if parameters["y"] and source == np.float32:
            power: Value = reduce(operator.mul, inputs * abs(parameters["y"]))
            return power if parameters["y"] > 0 else 1 / power
        case "round" if parameters["rounding_method"] == _TO_EVEN and source == np.float32:
            return intrinsic("roundeven", *inputs)
    if source == FLOAT16 and name in _ARITHMETIC | _ROUNDED_ONCE:
        result = _PRIMITIVES[np.dtype(np.float32)][name](*map(from_float16, inputs))
        return to_float16(result) if target == FLOAT16 else result
    if (function := _PRIMITIVES.get(source, {}).get(name)) is None:
        raise NotImplementedError(f"a kernel has no {name} of {source}")
    return function(*inputs)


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
        # As XLA's, this saturates, and makes 0 of NaN.
        return intrinsic(f"fpto{'s' if target.kind == 'i' else 'u'}i.sat", x, result=type)
    if target.kind == "f":
        return x.cast("sitofp" if signed else "uitofp", type)
    if source.itemsize > target.itemsize:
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
_INTEGER_ARITHMETIC: dict[str, Callable[..., Value]] = {
    **_ARITHMETIC,
    "sign": lambda x: maximum(minimum(x, 1), -1),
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
    np.dtype(np.int32): _INTEGER_ARITHMETIC,
    np.dtype(np.int64): _INTEGER_ARITHMETIC,
    np.dtype(bool): {
        "and": operator.and_,
        "or": operator.or_,
        "xor": operator.xor,
        "not": operator.invert,
    },
}
