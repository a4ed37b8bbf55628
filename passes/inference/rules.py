"""Shape rules, and how they ask about operands. Asking for what is not known ends the rule."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import Shape, Type

# One shape for all the outputs, or a list with one for each.
ShapeRule: TypeAlias = Callable[[Node], Shape | list[Shape]]

# For operators whose schema does not fix their outputs' dtypes, or whose outputs are no tensors.
TypeRule: TypeAlias = Callable[[Node], Sequence[Type]]

SHAPE_RULES: dict[str, ShapeRule] = {}
TYPE_RULES: dict[str, TypeRule] = {}

_HIGHEST_RANK = 64


class Undetermined(Exception):
    """A rule needs a fact that is not known, or has found that the node cannot succeed."""


# Rules share helpers with lowering, which raise the usual errors for a malformed node.
NOT_INFERABLE = (Undetermined, ValueError, LookupError, ArithmeticError, TypeError)


def shape_rule(*ops: str) -> Callable[[ShapeRule], ShapeRule]:
    def register(rule: ShapeRule) -> ShapeRule:
        SHAPE_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def type_rule(*ops: str) -> Callable[[TypeRule], TypeRule]:
    def register(rule: TypeRule) -> TypeRule:
        TYPE_RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def expect(condition: bool) -> None:
    if not condition:
        raise Undetermined


def may_equal(a: Dim, b: Dim) -> bool:
    difference = a - b
    return not isinstance(difference, int) or difference == 0


def shape_of(value: Value) -> Shape:
    if value.shape is None:
        raise Undetermined
    return value.shape


def contents_of(value: Value) -> tuple[Dim, ...]:
    if value.type.contents is None:
        raise Undetermined
    return value.type.contents


def numbers(items: Iterable[Dim]) -> list[int]:
    result = []
    for item in items:
        if not isinstance(item, int):
            raise Undetermined
        result.append(item)
    return result


def numbers_in(value: Value) -> list[int]:
    return numbers(contents_of(value))


def length_of(value: Value) -> int:
    """The number of elements of a vector of sizes or axes."""
    (length,) = numbers([dims.product(shape_of(value))])
    expect(length <= _HIGHEST_RANK)
    return length


def sizes_in(value: Value) -> Shape:
    """The contents of a vector of sizes, or fresh dims if only its length is known."""
    contents = value.type.contents
    return fresh_shape(length_of(value)) if contents is None else contents


def fresh_shape(rank: int) -> Shape:
    return tuple(dims.fresh() for _ in range(rank))


def replaced(shape: Shape, axis: int, dim: Dim) -> Shape:
    result = list(shape)
    result[axis] = dim
    return tuple(result)
