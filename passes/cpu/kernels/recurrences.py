"""Kernels for recurrent layers."""

from __future__ import annotations

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Value
from onnxjit.lowering.cpu.kernels.panels import Panels
from onnxjit.lowering.cpu.kernels.recurrence import Recurrence
from onnxjit.lowering.ops.cells import CELLS, Cell
from onnxjit.lowering.ops.recurrent import BACKWARDS, CHECKED_LENGTHS

from .layer import Layer, chooses


@chooses(*CELLS, any_type=True, any_outputs=True)
def _recurrent(layer: Layer) -> Results | None:
    if (cell := _cell(layer)) is None:
        return None
    node, build, layout = layer.node, layer.build, layer.node.attrs["layout"]
    (x, w, r), bias, lengths = node.operands[:3], node.optional(3), node.optional(4)
    steps, batch = layer.shape(0)[layout], layer.shape(0)[1 - layout]
    sides, _, size = layer.shape(2)
    width, columns = sides * size, sides * size * cell.gates

    def swapped(value: Value) -> Value:
        """Between the layer's order of axes and one with the batch first."""
        return value if layout else build("Transpose", value, perm=[1, 0, 2])

    def matrix(weights: Value) -> Value:
        return build("Transpose", build("Reshape", weights, [columns, -1]), perm=[1, 0])

    def biases(half: int) -> Value:
        if bias is None:
            return build.constant(np.zeros(columns, np.float32))
        return build(
            "Reshape", build("Gather", build("Reshape", bias, [sides, 2, -1]), half, axis=1), [-1]
        )

    def start(state: Value | None) -> Value:
        if state is None:
            return build("Expand", np.float32(0), [batch, width])
        return build("Reshape", swapped(state), [batch, width])

    if lengths is None:
        lengths = build(
            "Expand", build("Cast", build.constant([steps]), to=TensorProto.INT32), [batch]
        )
    else:
        lengths = build(CHECKED_LENGTHS, lengths, build("Reshape", [steps], []))
    panels = Panels.choose(layer.isa, size, size, sides * cell.gates)
    result = layer.call(
        Recurrence,
        build("Add", build("MatMul", swapped(x), matrix(w)), biases(0)),
        lengths,
        *(start(node.optional(5 + index)) for index in range(cell.states)),
        layer.packed(matrix(r), panels),
        biases(1),
        cell=cell,
        backwards=BACKWARDS[node.attrs["direction"]],
        panels=panels,
    )

    def rows(first: Dim, last: Dim, *shape: Dim) -> Value:
        return build("Reshape", build("Slice", result, [first], [last], [1]), [batch, *shape, size])

    y = rows(0, steps, steps, sides)
    lasts = (swapped(rows(steps + i, steps + i + 1, sides)) for i in range(len(node.outputs) - 1))
    return [y if layout else build("Transpose", y, perm=[1, 2, 0, 3]), *lasts]


def _cell(layer: Layer) -> Cell | None:
    """That of all directions, if the layer is well-formed and a kernel can run it."""
    node, kind, layout = layer.node, CELLS[layer.node.op], layer.node.attrs["layout"]
    sides = len(BACKWARDS.get(node.attrs["direction"], ()))
    if layout not in (0, 1) or {node.input(0).rank, node.input(2).rank} != {3} or not sides:
        return None
    batch, features = layer.shape(0)[1 - layout], layer.shape(0)[2]
    size = node.attrs.get("hidden_size", layer.shape(2)[2])
    state, rows = (batch, sides, size) if layout else (sides, batch, size), kind.gates * size
    weights = (sides, rows, features), (sides, rows, size), (sides, 2 * rows)
    # Peepholes have no place among these.
    shapes = layer.shape(0), *weights, (batch,), *[state] * kind.states
    for index, value in enumerate(node.inputs):
        dtype = np.int32 if index == 4 else np.float32
        if value and ((value.shape,) != shapes[index : index + 1] or value.dtype != dtype):
            return None
    if not all(layer.is_stored(weight) for weight in node.inputs[1:4] if weight):
        return None
    try:
        cell, *others = set(kind.for_each(sides, node.attrs))
    except (NotImplementedError, ValueError):
        return None
    return cell if cell.has_one_product and not others else None
