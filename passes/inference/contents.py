"""Following the elements of small integer tensors, so that computed shapes resolve."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable
from functools import reduce
from typing import TypeAlias

import numpy as np

from onnxjit.compiler import dims
from onnxjit.compiler.dims import Dim
from onnxjit.compiler.ir import Node
from onnxjit.compiler.types import (
    CONTENT_DTYPES,
    MOST_CONTENTS,
    DType,
    TensorType,
    Type,
    static_shape,
)
from onnxjit.lowering.ops.indexing import slice_range

from .rules import NOT_INFERABLE, contents_of, expect, numbers_in, shape_of

# Takes the node and the number of elements in its result.
ContentsRule: TypeAlias = Callable[[Node, int], Iterable[Dim]]


def with_contents(node: Node, type: Type) -> Type:
    """The type of the node's one result, with its contents if they can be followed."""
    if (
        node.op not in _RULES
        or not isinstance(type, TensorType)
        or type.dtype not in CONTENT_DTYPES
    ):
        return type
    shape = static_shape(type)
    if shape is None or len(shape) > 1 or (count := math.prod(shape)) > MOST_CONTENTS:
        return type
    try:
        contents = tuple(_RULES[node.op](node, count))
    except NOT_INFERABLE:
        return type
    if len(contents) != count or not all(_fits(item, type.dtype) for item in contents):
        return type
    return TensorType(type.dtype, shape, contents)


def _fits(item: Dim, dtype: DType) -> bool:
    """Whether the dtype holds the item without wrapping round. Sizes are taken to fit int32."""
    if dtype.kind == "b":
        return item in (0, 1)
    if isinstance(item, int):
        return np.iinfo(dtype).min <= item <= np.iinfo(dtype).max
    return all(abs(coefficient) < 2**30 for _, coefficient in item.terms)


def _elementwise(function: Callable[..., Dim]) -> ContentsRule:
    def rule(node: Node, count: int) -> Iterable[Dim]:
        operands = map(contents_of, node.operands)
        return map(function, *(items * count if len(items) == 1 else items for items in operands))

    return rule


def _quotient(a: Dim, b: Dim) -> Dim:
    # Div truncates, which is the floor only for operands that are not negative.
    expect(b != 0 and dims.is_nonnegative(a) and dims.is_nonnegative(b))
    return a // b


def _equal(a: Dim, b: Dim) -> Dim:
    expect(a == b or dims.is_nonnegative(a - b - 1) or dims.is_nonnegative(b - a - 1))
    return int(a == b)


def _unchanged(node: Node, count: int) -> Iterable[Dim]:
    return contents_of(node.input(0))


def _slice(node: Node, count: int) -> Iterable[Dim]:
    items, steps = contents_of(node.input(0)), node.optional(4)
    (start,), (end,) = numbers_in(node.input(1)), numbers_in(node.input(2))
    (step,) = [1] if steps is None else numbers_in(steps)
    return (items[index] for index in slice_range(len(items), start, end, step))


def _expand(node: Node, count: int) -> Iterable[Dim]:
    items = contents_of(node.input(0))
    return items * count if len(items) == 1 else items


def _product(node: Node, count: int) -> Iterable[Dim]:
    return [dims.product(contents_of(node.input(0)))]


_RULES: dict[str, ContentsRule] = {
    "Shape": lambda node, _: shape_of(node.input(0))[node.attrs["start"] : node.attrs.get("end")],
    "Size": lambda node, _: [dims.product(shape_of(node.input(0)))],
    "Gather": lambda node, _: (contents_of(node.input(0))[i] for i in numbers_in(node.input(1))),
    "Concat": lambda node, _: (item for value in node.operands for item in contents_of(value)),
    "ConstantOfShape": lambda node, count: [int(node.attrs["value"].item())] * count,
    "Slice": _slice,
    "Expand": _expand,
    "ReduceProd": _product,
    **dict.fromkeys(("Cast", "Reshape", "Squeeze", "Unsqueeze"), _unchanged),
    "Add": _elementwise(operator.add),
    "Sub": _elementwise(operator.sub),
    "Mul": _elementwise(operator.mul),
    "Neg": _elementwise(operator.neg),
    "Div": _elementwise(_quotient),
    "Min": _elementwise(lambda *items: reduce(dims.minimum, items)),
    "Max": _elementwise(lambda *items: reduce(dims.maximum, items)),
    "Equal": _elementwise(_equal),
    "Where": _elementwise(lambda condition, a, b: a if condition else b),
}
