"""Shapes of the operators that select elements or add padding."""

from __future__ import annotations

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import Shape, TensorType, Type
from onnxjit.lowering.ops.common import axis_index, axis_indices
from onnxjit.lowering.ops.indexing import slice_range
from onnxjit.lowering.registry import PADDED

from .rules import (
    expect,
    fresh_shape,
    length_of,
    numbers,
    numbers_in,
    replaced,
    shape_of,
    shape_rule,
    sizes_in,
    type_rule,
)

# No axis is this long, so a bound beyond it means "to the end".
_ENDLESS = 2**62


def _axes_operand(node: Node, index: int, default: range, rank: int) -> tuple[int, ...] | None:
    given = node.optional(index)
    if given is not None and given.type.contents is None:
        return None
    return axis_indices(default if given is None else numbers_in(given), rank)


@shape_rule("Slice")
def take_slice(node: Node) -> Shape:
    old, count, given_steps = shape_of(node.input(0)), length_of(node.input(1)), node.optional(4)
    axes = _axes_operand(node, 3, range(count), len(old))
    if axes is None:
        return fresh_shape(len(old))
    starts, ends = node.input(1).type.contents, node.input(2).type.contents
    steps = (1,) * count if given_steps is None else given_steps.type.contents
    new = list(old)
    for i, axis in enumerate(axes):
        if starts is None or ends is None or steps is None:
            new[axis] = dims.fresh()
        else:
            new[axis] = _slice_length(old[axis], starts[i], ends[i], steps[i])
    return tuple(new)


def _slice_length(size: Dim, start: Dim, end: Dim, step: Dim) -> Dim:
    bounds = slice_bounds(size, start, end, step) if isinstance(step, int) else None
    return dims.fresh() if bounds is None else bounds[1]


def slice_bounds(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim] | None:
    """The first index that Slice takes from an axis, and how many."""
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        taken = slice_range(size, start, end, step)
        return taken.start, len(taken)
    if step > 0:
        first, last = _clamped(start, size), _clamped(end, size)
        if first is None or last is None:
            return None
        span = last if first == 0 else dims.maximum(last - first, 0)
        return first, (span + step - 1) // step
    if start == -1 and isinstance(end, int) and end <= -_ENDLESS:
        return size - 1, (size - step - 1) // -step
    return None


def _clamped(bound: Dim, size: Dim) -> Dim | None:
    if isinstance(bound, int) and abs(bound) >= _ENDLESS:
        return size if bound > 0 else 0
    if bound in (0, size):
        return bound
    if dims.is_nonnegative(bound):
        return dims.minimum(bound, size)
    return dims.maximum(size + bound, 0) if dims.is_nonnegative(-bound - 1) else None


@shape_rule("Pad")
def pad(node: Node) -> Shape:
    old, pads = shape_of(node.input(0)), node.input(1).type.contents
    axes = _axes_operand(node, 3, range(len(old)), len(old))
    if axes is None or pads is None:
        return fresh_shape(len(old))
    expect(len(pads) == 2 * len(axes))
    added = {axis: pads[i] + pads[i + len(axes)] for i, axis in enumerate(axes)}
    new = tuple(dim + added.get(axis, 0) for axis, dim in enumerate(old))
    expect(all(dim >= 0 for dim in new if isinstance(dim, int)))
    return new


@shape_rule("Gather", INTERNAL + "Take")
def gather(node: Node) -> Shape:
    data, indices = shape_of(node.input(0)), shape_of(node.input(1))
    axis = axis_index(node.attrs["axis"], len(data))
    return data[:axis] + indices + data[axis + 1 :]


@shape_rule("GatherElements")
def gather_elements(node: Node) -> Shape:
    return shape_of(node.input(1))


@shape_rule("GatherND")
def gather_nd(node: Node) -> Shape:
    data, indices = shape_of(node.input(0)), shape_of(node.input(1))
    (depth,) = numbers(indices[-1:])
    return indices[:-1] + data[node.attrs["batch_dims"] + depth :]


@shape_rule("TopK")
def top_k(node: Node) -> Shape:
    shape, (count,) = shape_of(node.input(0)), sizes_in(node.input(1))
    return replaced(shape, axis_index(node.attrs["axis"], len(shape)), count)


@type_rule(PADDED + "NonZero")
def padded_nonzero(node: Node) -> list[Type]:
    x, int64 = node.input(0).shape, np.dtype(np.int64)
    shape = fresh_shape(2) if x is None else (len(x), dims.product(x))
    return [TensorType(int64, (1,)), TensorType(int64, shape)]
