"""Kernels that read many elements by index. In a bucket, XLA would look the padding up too."""

import math

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.dims import are_equal, broadcasts_to, is_quadratic
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.compiler.ir.types import static_shape
from onnxjit.lowering.cpu.kernels.reductions import Extremes
from onnxjit.lowering.cpu.kernels.rows import Lookup, Pick
from onnxjit.lowering.ops.inference import shape_of

from ...matching import made_by
from .layer import Layer, chooses, may_reach, with_rank

_FEWEST_ELEMENTS = 2**12
# Indices below this are exact as floats.
_LONGEST_AXIS = 2**24


@chooses("Gather", any_type=True)
def _gather(layer: Layer) -> Value | None:
    (table, indices), axis = layer.node.operands, layer.node.attrs["axis"]
    if not indices.rank or not _is_worth_it(layer) or (size := _axis_size(layer)) is None:
        return None
    if table.rank == 2 and axis in (0, -2) and static_shape(table.type):
        return layer.call(Lookup, checked_positions(layer, indices, size), table)
    # A stored table's columns lie far apart, and a call takes few of them.
    if axis % len(layer.shape(0)) != len(layer.shape(0)) - 1 or layer.build.is_fixed(table):
        return None
    if not may_reach(math.prod(layer.shape(1)), layer.isa.lanes):
        return None
    positions = layer.build("Reshape", checked_positions(layer, indices, size), [-1])
    y = layer.call(Pick, table, with_rank(positions, len(layer.shape(0)), layer.build))
    return layer.build("Reshape", y, layer.result)


@chooses("GatherElements", any_type=True)
def _gather_elements(layer: Layer) -> Value | None:
    """Along the last axis."""
    (x, indices), shape = layer.node.operands, layer.result
    if layer.node.attrs["axis"] not in (-1, len(shape) - 1) or not _is_worth_it(layer):
        return None
    if (size := _axis_size(layer)) is None or not are_equal(layer.shape(0)[:-1], shape[:-1]):
        return None
    if (expand := made_by(indices, "Expand")) and (own := expand.input(0).shape):
        indices = expand.input(0) if own[-1] == shape[-1] and broadcasts_to(own, shape) else indices
    return layer.call(
        Pick, x, with_rank(checked_positions(layer, indices, size), len(shape), layer.build)
    )


def _is_worth_it(layer: Layer) -> bool:
    """XLA dequantises only the part of a weight that it takes."""
    data, is_large = layer.node.input(0), may_reach(math.prod(layer.result), _FEWEST_ELEMENTS)
    return is_large and data.dtype == np.float32 and not layer.is_remade(data)


def _axis_size(layer: Layer) -> int | None:
    """If it is fixed, and short enough."""
    shape, axis = layer.shape(0), layer.node.attrs["axis"]
    size = shape[axis] if -len(shape) <= axis < len(shape) else None
    return size if isinstance(size, int) and size < _LONGEST_AXIS else None


def checked_positions(layer: Layer, indices: Value, size: int) -> Value:
    """Checked, and counted from the front. Of very many, only the extremes are checked."""
    build = layer.build
    if not is_quadratic(math.prod(shape_of(indices))) or indices.rank == 1:
        return build("Cast", build(INTERNAL + "CheckedIndex", indices, size), to=TensorProto.INT32)
    floats = build("Cast", indices, to=TensorProto.FLOAT)
    checked = build(INTERNAL + "CheckedSize", np.float32(size), layer.call(Extremes, floats))
    wrapped = build(
        "Where", build("Less", floats, np.float32(0)), build("Add", floats, checked), floats
    )
    return build("Cast", wrapped, to=TensorProto.INT32)
