"""Following the elements of small tensors of whole numbers, so that computed shapes resolve."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim, Expr
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import (
    CONTENT_DTYPES,
    MOST_CONTENTS,
    DType,
    NDArray,
    TensorType,
    Type,
    is_float,
    static_shape,
)
from onnxjit.lowering.faults import Fault
from onnxjit.lowering.registry import RULES

from .rules import NOT_INFERABLE, contents_of, expect, numbers, shape_of

# Floats are followed only as far as a shape environment vouches that they hold a size exactly.
_FLOATS = frozenset(map(np.dtype, ("float32", "float64")))
_LARGEST_EXACT_FLOAT = 2**24
# Their numeric rules work on arrays of dims as they are.
_MOVES = {
    "Concat",
    "Expand",
    "Flatten",
    "Gather",
    "Reshape",
    "Slice",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
}


def with_contents(node: Node, type: Type) -> Type:
    """The type of the node's one result, with its contents if they can be followed."""
    if not isinstance(type, TensorType) or not _may_be_followed(node, type.dtype):
        return type
    shape = static_shape(type)
    if shape is None or math.prod(shape) > MOST_CONTENTS:
        return type
    try:
        contents = tuple(np.broadcast_to(np.asarray(_compute(node, shape), object), shape).flat)
    except (*NOT_INFERABLE, Fault):
        return type
    return (
        TensorType(type.dtype, shape, contents)
        if all(_fits(x, type.dtype) for x in contents)
        else type
    )


def _may_be_followed(node: Node, dtype: DType) -> bool:
    if dtype not in _FLOATS:
        return dtype in CONTENT_DTYPES
    items = (item for value in node.operands for item in value.type.contents or ())
    return node.op not in ("Div", "Mod") and any(isinstance(x, Expr) and x.shape_env for x in items)


def _fits(item: Dim, dtype: DType) -> bool:
    """Whether the dtype holds the item without wrapping round. Sizes are taken to fit int32."""
    if dtype.kind == "b":
        return item in (0, 1)
    if is_float(dtype):
        return dims.is_nonnegative(item) and dims.is_nonnegative(_LARGEST_EXACT_FLOAT - item)
    if isinstance(item, int):
        return -(bound := 1 << 8 * dtype.itemsize - 1) <= item < bound
    return all(abs(coefficient) < 2**30 for _, coefficient in item.terms)


def whole_numbers(value: Value) -> tuple[Dim, ...]:
    """The contents, for a float constant too."""
    data = value.constant
    if data is None or data.dtype not in _FLOATS:
        return contents_of(value)
    expect(data.size <= MOST_CONTENTS and all(item.is_integer() for item in data.flat))
    return tuple(map(int, data.flat))


def _array(value: Value) -> NDArray:
    return np.array(whole_numbers(value), object).reshape(numbers(shape_of(value)))


def _compute(node: Node, shape: tuple[int, ...]) -> object:
    if node.op in _ELEMENTWISE:
        operands = list(map(_array, node.operands))
        return np.frompyfunc(_ELEMENTWISE[node.op], len(operands), 1)(*operands)
    if node.op in _MOVES:
        rule = RULES[node.op]

        def operand(index: int, value: Value) -> NDArray:
            return (
                _array(value).astype(np.int64)
                if index in rule.static | rule.inspected
                else _array(value)
            )

        return rule.call(node, np, [x and operand(i, x) for i, x in enumerate(node.inputs)])[0]
    match node.op:
        case "Shape":
            return shape_of(node.input(0))[node.attrs["start"] : node.attrs.get("end")]
        case "Size":
            return dims.product(shape_of(node.input(0)))
        case "ConstantOfShape":
            return int(node.attrs["value"].item())
        case "ReduceProd" if math.prod(shape) == 1:
            return dims.product(contents_of(node.input(0)))
    raise LookupError(node.op)


def _quotient(a: Dim, b: Dim) -> Dim:
    # Div truncates, which is the floor only for operands that are not negative.
    expect(b != 0 and dims.is_nonnegative(a) and dims.is_nonnegative(b))
    return a // b


def _equal(a: Dim, b: Dim) -> int:
    same = dims.is_equal(a, b)
    expect(same or dims.is_nonnegative(a - b - 1) or dims.is_nonnegative(b - a - 1))
    return int(same)


def _less(a: Dim, b: Dim) -> int:
    less = dims.is_nonnegative(b - a - 1)
    expect(less or dims.is_nonnegative(a - b))
    return int(less)


_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    **dict.fromkeys(("Cast", "Ceil", "Floor", "Round"), lambda item: item),
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Div": _quotient,
    "Mod": lambda a, b: a - _quotient(a, b) * b,
    "Abs": lambda a: dims.maximum(a, -a),
    "Min": lambda *items: reduce(dims.minimum, items),
    "Max": lambda *items: reduce(dims.maximum, items),
    "Equal": _equal,
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: 1 - _less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - _less(a, b),
    "Not": lambda a: 1 - a,
    "And": min,
    "Or": max,
    "Where": lambda condition, a, b: a if condition else b,
}
