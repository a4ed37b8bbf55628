"""Kernels for products and convolutions of bytes.

They multiply codes as they are. What the zero points take off the sums is left to the epilogue.
"""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.builder import Operand, Results
from onnxjit.compiler.ir.dims import estimate
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.compiler.ir.protos import write_dtype
from onnxjit.lowering.cpu.kernels.addresses import Border, Geometry
from onnxjit.lowering.cpu.kernels.channelwise import Depthwise
from onnxjit.lowering.cpu.kernels.convolution import Convolution
from onnxjit.lowering.cpu.kernels.dots import byte_dot
from onnxjit.lowering.cpu.kernels.panels import Panels
from onnxjit.lowering.cpu.kernels.reductions import Extremes
from onnxjit.lowering.cpu.kernels.rows import Elementwise
from onnxjit.lowering.ops.inference import shape_of
from onnxjit.lowering.ops.windows import Window

from ..integers import BYTES, is_symmetric, spans
from .images.convolutions import FEW_CHANNELS, with_solid_rows
from .layer import Layer, chooses
from .products import dense


def _whole(layer: Layer, x: Value) -> Value:
    return layer.build("Cast", x, to=TensorProto.INT32)


def _recoded(layer: Layer, x: Value, zero: Value | None) -> tuple[Value, Value]:
    """The same numbers in the type of byte that the instruction takes, and their zero point."""
    build, wanted = layer.build, byte_dot(layer.isa).left
    zero = (
        build.constant(0, np.int32) if zero is None else build("Reshape", _whole(layer, zero), [])
    )
    if x.dtype == wanted:
        return x, zero
    shift = np.int32(128 if wanted == np.uint8 else -128)
    return build("Cast", build("Add", _whole(layer, x), shift), to=write_dtype(wanted)), build(
        "Add", zero, shift
    )


def _corrected(
    layer: Layer,
    multiply: Callable[[Value], Value | None],
    matrix: Value,
    sums: Value,
    zero: Value,
    offset: Value | None,
) -> Value | None:
    """`offset` is the zero point of the matrix, and `sums` are those of its columns without it."""
    build = layer.build
    if (y := multiply(matrix)) is None:
        return None
    if offset is not None:
        # Each group has sums of its own.
        width = 1 if layer.node.attrs.get("group", 1) == 1 else shape_of(matrix)[1]
        ones = build.constant(np.ones((shape_of(matrix)[0], width), np.int8))
        y = build("Sub", y, build("Mul", multiply(ones), offset))
    return build("Sub", y, build("Mul", zero, build("Reshape", sums, [-1])))


@chooses(INTERNAL + "SignedMatMul", any_type=True)
def _product(layer: Layer) -> Value | None:
    (x, matrix, sums), zero, offset = (
        layer.node.operands[:3],
        layer.node.optional(3),
        layer.node.optional(4),
    )
    if x.dtype not in BYTES or not (spans(zero) and spans(offset, layer.result[-1])):
        return None
    codes, zero = _recoded(layer, x, zero)
    return _corrected(
        layer, lambda w: dense(layer, codes, w, byte_dot(layer.isa)), matrix, sums, zero, offset
    )


@chooses(INTERNAL + "ConvInteger", any_type=True)
def _convolution(layer: Layer) -> Value | None:
    (x, w, zero, w_zero), build, groups = (
        layer.node.operands,
        layer.build,
        layer.node.attrs["group"],
    )
    (_, *sizes, channels), (*kernel, depth, filters) = layer.shape(0), layer.shape(1)
    window, taps, dot = Window.of(layer.node.attrs, kernel), math.prod(kernel), byte_dot(layer.isa)
    if not (geometry := Geometry.of(window, window.padding(sizes))).is_modest:
        return None
    is_depthwise = groups == channels == filters
    x, zero = (x, _whole(layer, zero)) if is_depthwise else _recoded(layer, x, zero)
    border, code = Border(0 if zero.constant is None else zero.constant.item()), None
    if zero.constant is None and (is_depthwise or channels >= FEW_CHANNELS):
        border, code = Border(None), build("Reshape", zero, [])
    elif zero.constant is None:
        x = build(
            "Pad",
            x,
            geometry.attrs["pads"],
            build("CastLike", zero, x),
            [*range(1, len(sizes) + 1)],
        )
        geometry = Geometry.of(window, [(0, 0)] * len(sizes))
    if is_depthwise:
        by_tap = build("Reshape", w, [taps, channels])
        weights = build("Sub", *(build(INTERNAL + "Widen", each) for each in (by_tap, w_zero)))
        y = layer.call(
            Depthwise,
            x,
            weights,
            code,
            geometry=geometry,
            channels=channels,
            dtype=x.dtype,
            border=border,
        )
        *_, sums = build.several(3, INTERNAL + "SignedWeight", by_tap, w_zero)
        return build("Sub", y, build("Mul", zero, build("Reshape", sums, [-1])))

    padded = depth + -depth % dot.terms
    if groups == 1:
        x, geometry = with_solid_rows(layer, x, geometry, padded, border.code or 0)

    def multiply(matrix: Value) -> Value:
        columns = shape_of(matrix)[1]
        by_tap = build("Reshape", matrix, [taps, depth, columns])
        if padded > depth:
            zeros = np.zeros((taps, padded - depth, estimate(columns)), np.int8)
            by_tap = build("Concat", by_tap, zeros, axis=1)
        panels = Panels.choose(layer.isa, taps * padded, estimate(columns) // groups, groups, dot)
        return layer.call(
            Convolution,
            x,
            layer.packed(by_tap, panels),
            code,
            panels=panels,
            geometry=geometry,
            border=border,
        )

    matrix = build("Reshape", w, [-1, filters])
    signed, offset, sums = build.several(3, INTERNAL + "SignedWeight", matrix, w_zero)
    return _corrected(layer, multiply, signed, sums, zero, None if is_symmetric(w_zero) else offset)


@chooses("DynamicQuantizeLinear", any_outputs=True)
def _dynamic_quantization(layer: Layer) -> Results | None:
    """Past the extremes, it is arithmetic that epilogues can take."""
    x, build = layer.node.input(0), layer.build
    if len(layer.shape(0)) < 2:
        return None

    def codes(numbers: Value, zero: Operand) -> Value:
        return build(INTERNAL + "Requantize", build("Div", numbers, scale), np.float32(1), zero)

    both = build("Reshape", layer.call(Extremes, x), [2])
    low, high = (build("Gather", both, side) for side in range(2))
    scale = build(INTERNAL + "RangeScale", low, high)
    zero = codes(build("Neg", low), np.uint8(0))
    return [codes(layer.call(Elementwise, x), zero), scale, zero][: len(layer.node.outputs)]
