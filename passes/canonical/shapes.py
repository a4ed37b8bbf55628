"""The static shapes that canonical forms are chosen by."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.ir.dims import Expr
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import TensorType, static_shape

Shapes = list[tuple[int, ...]]


def static_shapes(node: Node) -> Shapes | None:
    """The shapes of the operands and the one result, if all are static and not empty.

    A node that inference has found fault with stays, so that its error is about the original.
    """
    shapes = [sizes_of(value) for value in (*node.operands, *node.results)]
    known = [shape for shape in shapes if shape is not None and 0 not in shape]
    alike = len({value.dtype for value in node.operands}) == 1
    return known if alike and len(known) == len(shapes) and len(node.outputs) == 1 else None


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(own in (1, size) for own, size in pairs)


def sizes_of(value: Value) -> tuple[int, ...] | None:
    """The batch of an export is symbolic, and counts as 1."""
    shape = value.shape
    if value.dtype is not None and shape and isinstance(shape[0], Expr) and shape[0].shape_env:
        return static_shape(TensorType(value.dtype, (1, *shape[1:])))
    return static_shape(value.type)
