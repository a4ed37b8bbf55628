"""Kernels that read many elements by index. In a bucket, XLA would look the padding up too."""

import math

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.dims import (
    Dim,
    are_equal,
    broadcasts_to,
    estimate,
    is_nonnegative,
    is_quadratic,
)
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.compiler.ir.types import static_shape
from onnxjit.lowering.cpu.kernels.lookups import Lookup, Pick, PickRows
from onnxjit.lowering.cpu.kernels.reductions import Extremes
from onnxjit.lowering.ops.inference import replaced, shape_of

from ...matching import made_by
from .layer import FEWEST_CHANNELS, FEWEST_ELEMENTS, Layer, around, chooses, may_reach, with_rank

# Indices below this are exact as floats.
_LONGEST_AXIS = 2**24


@chooses("Gather", any_type=True)
def _gather(layer: Layer) -> Value | None:
    (table, indices), shape, axis = layer.node.operands, layer.shape(0), layer.node.attrs["axis"]
    if not indices.rank or (size := _axis_size(layer, axis)) is None:
        return None
    if table.rank == 2 and axis in (0, -2) and static_shape(table.type):
        return layer.call(Lookup, checked_positions(layer, indices, size), table)
    if axis % len(shape) < len(shape) - 1:
        return _rows(layer, indices, axis % len(shape), sets=1)
    # A stored table's columns lie far apart, and a call takes few of them.
    if layer.build.is_fixed(table) or not may_reach(math.prod(layer.shape(1)), layer.isa.lanes):
        return None
    positions = layer.build("Reshape", checked_positions(layer, indices, size), [-1])
    y = layer.call(Pick, table, with_rank(positions, len(layer.shape(0)), layer.build))
    return layer.build("Reshape", y, layer.result)


@chooses("GatherND", any_type=True)
def _gather_nd(layer: Layer) -> Value | None:
    """With one coordinate, as in PyTorch's `x[indices]`."""
    axis, (*shape, depth) = layer.node.attrs["batch_dims"], layer.shape(1) or (0,)
    if depth != 1 or axis < 0 or _axis_size(layer, axis) is None:
        return None
    if not are_equal(shape[:axis], layer.shape(0)[:axis]):
        return None
    return _rows(layer, layer.node.input(1), axis, sets=math.prod(shape[:axis]))


@chooses("GatherElements", any_type=True)
def _gather_elements(layer: Layer) -> Value | None:
    (x, indices), shape, axis = layer.node.operands, layer.result, layer.node.attrs["axis"]
    if (size := _axis_size(layer, axis)) is None or x.rank != len(shape):
        return None
    axis %= len(shape)
    if not are_equal(replaced(layer.shape(0), axis, shape[axis]), shape):
        return None
    if axis < len(shape) - 1:
        # PyTorch's way to take whole rows.
        while repeat := made_by(indices, "Expand", "Tile"):
            indices = repeat.input(0)
        takes_rows = indices.shape == (*shape[: axis + 1], *[1] * (len(shape) - axis - 1))
        return _rows(layer, indices, axis, sets=math.prod(shape[:axis])) if takes_rows else None
    if (expand := made_by(indices, "Expand")) and (own := expand.input(0).shape):
        indices = expand.input(0) if own[-1] == shape[-1] and broadcasts_to(own, shape) else indices
    return layer.call(
        Pick, x, with_rank(checked_positions(layer, indices, size), len(shape), layer.build)
    )


def _rows(layer: Layer, indices: Value, axis: int, *, sets: Dim) -> Value | None:
    """There is one set of indices, or one for each place along the axes before `axis`."""
    build, shape = layer.build, layer.shape(0)
    if estimate(math.prod(shape[axis + 1 :])) < FEWEST_CHANNELS:
        return None
    positions = build("Reshape", checked_positions(layer, indices, shape[axis]), [sets, -1])
    y = layer.call(PickRows, around(layer.node.input(0), axis, build), positions)
    return build("Reshape", y, layer.result)


def _axis_size(layer: Layer, axis: int) -> Dim | None:
    """None unless a kernel is worth it. XLA dequantises only the part of a weight that it takes."""
    data, shape = layer.node.input(0), layer.shape(0)
    if data.dtype != np.float32 or layer.is_remade(data) or not -len(shape) <= axis < len(shape):
        return None
    is_large = may_reach(math.prod(layer.result), FEWEST_ELEMENTS)
    return shape[axis] if is_large and is_nonnegative(_LONGEST_AXIS - 1 - shape[axis]) else None


def checked_positions(layer: Layer, indices: Value, size: Dim) -> Value:
    """Checked, and counted from the front. Of very many, only the extremes are checked."""
    build = layer.build
    are_many = is_quadratic(math.prod(shape_of(indices))) and indices.rank != 1
    if not (are_many and isinstance(size, int)):
        checked = build(
            INTERNAL + "CheckedIndex", indices, size if isinstance(size, int) else [size]
        )
        return build("Cast", checked, to=TensorProto.INT32)
    floats = build("Cast", indices, to=TensorProto.FLOAT)
    checked = build(INTERNAL + "CheckedSize", np.float32(size), layer.call(Extremes, floats))
    wrapped = build(
        "Where", build("Less", floats, np.float32(0)), build("Add", floats, checked), floats
    )
    return build("Cast", wrapped, to=TensorProto.INT32)
