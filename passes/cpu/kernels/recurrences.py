"""Kernels for recurrent layers."""

from typing import Any

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.lowering.cpu.kernels.dots import FLOATS, WIDENED
from onnxjit.lowering.cpu.kernels.panels import Panels
from onnxjit.lowering.cpu.kernels.recurrence import Recurrence
from onnxjit.lowering.cpu.primitives import BFLOAT16
from onnxjit.lowering.ops.cells import CELLS, Cell, LstmCell
from onnxjit.lowering.ops.recurrent import BACKWARDS, CENTRED, CHECKED_LENGTHS, QUANTIZED_LSTM

from ..integers import BYTES, is_symmetric
from .layer import Layer, chooses

# Among the inputs of a quantised LSTM.
_SCALES_AND_ZEROS = range(8, 12)


@chooses(*CELLS, QUANTIZED_LSTM, any_type=True, any_outputs=True)
def _recurrent(layer: Layer) -> Results | None:
    if (cell := _cell(layer)) is None:
        return None
    node, build, layout = layer.node, layer.build, layer.node.attrs.get("layout", 0)
    x, bias, lengths = node.input(0), node.optional(3), node.optional(4)
    steps, batch = layer.shape(0)[layout], layer.shape(0)[1 - layout]
    quantizes, sides = node.op == QUANTIZED_LSTM, layer.shape(2)[0]
    size = layer.shape(2)[1 if quantizes else 2]
    width, columns = sides * size, sides * size * cell.gates

    def swapped(value: Value) -> Value:
        """Between the layer's order of axes and one with the batch first."""
        return value if layout else build("Transpose", value, perm=[1, 0, 2])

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
    if quantizes:
        projected, matrix, scales = _quantized_products(layer, swapped(x))
        own_biases = build("Reshape", build("Concat", biases(1), scales, axis=0), [2, columns])
    else:
        w, matrix = (
            build("Transpose", build("Reshape", node.input(i), [columns, -1]), perm=[1, 0])
            for i in (1, 2)
        )
        projected, own_biases = build("MatMul", swapped(x), w), biases(1)
    # Bytes less their zero point are exact in bfloat16.
    dot = WIDENED[BFLOAT16] if quantizes else FLOATS
    panels = Panels.choose(layer.isa, size, size, sides * cell.gates, dot)
    result = layer.call(
        Recurrence,
        build("Add", projected, biases(0)),
        lengths,
        *(start(node.optional(5 + index)) for index in range(cell.states)),
        layer.packed(matrix, panels),
        own_biases,
        cell=cell,
        backwards=BACKWARDS[node.attrs.get("direction", "forward")],
        panels=panels,
        quantizes=quantizes,
    )

    def rows(first: Dim, last: Dim, *shape: Dim) -> Value:
        return build("Reshape", build("Slice", result, [first], [last], [1]), [batch, *shape, size])

    y = rows(0, steps, steps, sides)
    lasts = (swapped(rows(steps + i, steps + i + 1, sides)) for i in range(len(node.outputs) - 1))
    return [y if layout else build("Transpose", y, perm=[1, 2, 0, 3]), *lasts]


def _quantized_products(layer: Layer, x: Value) -> tuple[Value, Value, Value]:
    """The projected input, and the centred weights of the state with their scales."""
    node, build, (sides, _, columns) = layer.node, layer.build, layer.shape(2)
    w, r = (
        build("Reshape", build("Transpose", node.input(i), perm=[1, 0, 2]), [-1, sides * columns])
        for i in (1, 2)
    )
    w_scale, w_zero, r_scale, r_zero = (
        build("Reshape", build("Expand", build("Reshape", each, [sides, -1]), [1, columns]), [-1])
        for each in node.inputs[8:]
    )
    codes, scale, zero = build.several(3, "DynamicQuantizeLinear", x)
    signed, offset, sums = build.several(3, INTERNAL + "SignedWeight", w, w_zero)
    offsets = None if is_symmetric(node.input(9)) else offset
    product = build(INTERNAL + "SignedMatMul", codes, signed, sums, zero, offsets)
    floats = build("Cast", product, to=TensorProto.FLOAT)
    return build("Mul", floats, build("Mul", scale, w_scale)), build(CENTRED, r, r_zero), r_scale


def _cell(layer: Layer) -> Cell | None:
    """That of all directions, if the layer is well-formed and a kernel can run it."""
    node, kind = layer.node, CELLS.get(layer.node.op, LstmCell)
    sides = len(BACKWARDS.get(node.attrs.get("direction", "forward"), ()))
    if not sides or not _operands_fit(layer, kind, sides):
        return None
    if not all(layer.is_stored(x) for x in (*node.inputs[1:4], *node.inputs[8:]) if x):
        return None
    try:
        cell, *others = set(kind.for_each(sides, node.attrs))
    except NotImplementedError, ValueError:
        return None
    return None if others else cell


def _operands_fit(layer: Layer, kind: type[Cell], sides: int) -> bool:
    """Peepholes do not, nor does a quantised layer on more than one sequence."""
    node, layout = layer.node, layer.node.attrs.get("layout", 0)
    if layout not in (0, 1) or {node.input(0).rank, node.input(2).rank} != {3}:
        return False
    quantizes = node.op == QUANTIZED_LSTM
    batch, features = layer.shape(0)[1 - layout], layer.shape(0)[2]
    size = node.attrs.get("hidden_size", layer.shape(2)[1 if quantizes else 2])
    state, rows = (batch, sides, size) if layout else (sides, batch, size), kind.gates * size
    weights = [(sides, n, rows) if quantizes else (sides, rows, n) for n in (features, size)]
    required = layer.shape(0), *weights, (sides, 2 * rows), (batch,), *[state] * kind.states
    shapes: dict[int, Any] = {index: [shape] for index, shape in enumerate(required)}
    dtypes: dict[int, Any] = {4: [np.int32]}
    if quantizes:
        if batch != 1 or layout or not all(map(node.optional, _SCALES_AND_ZEROS)):
            return False
        shapes |= {index: [(sides,), (sides, rows)] for index in _SCALES_AND_ZEROS}
        dtypes |= dict.fromkeys((1, 2, *_SCALES_AND_ZEROS[1::2]), BYTES)
    return all(
        x.shape in shapes.get(index, []) and x.dtype in dtypes.get(index, [np.float32])
        for index, x in enumerate(node.inputs)
        if x
    )
