"""Kernels for matrix products."""

import math

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.dims import estimate
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.lowering.cpu.kernel import Sizes
from onnxjit.lowering.cpu.kernels.block_panels import PACK_BLOCKS, BlockPanels, Record
from onnxjit.lowering.cpu.kernels.block_product import BlockDense, panel_width
from onnxjit.lowering.cpu.kernels.convolution import ONE_TAP, Convolution, Dense
from onnxjit.lowering.cpu.kernels.dots import FLOATS, HALVES, Dot, byte_dot
from onnxjit.lowering.cpu.kernels.matmul import MatMul
from onnxjit.lowering.cpu.kernels.panels import Panels
from onnxjit.lowering.cpu.kernels.reductions import RowProduct
from onnxjit.lowering.ops.block_products import BLOCK_SIZES, N_BITS
from onnxjit.lowering.ops.inference import shape_of

from ...canonical.layout import last_behind
from ...matching import made_by
from ...simplify.no_ops import permutation
from ..halves import narrowest
from .layer import Layer, chooses, may_reach, with_rank

# A packed product sums its terms one after another, and more than this would lose digits.
_DEEPEST = 2**15
_DEEP, _NARROW, _LEAST_PART, _MOST_PARTS = 2**12, 64, 2**15, 16
_LONG_COLUMN = 2**20
# Smaller than this, XLA's fused loops are as fast.
_LEAST_PRODUCT = 2**9
_INT8_LEVEL = 4


@chooses("MatMul")
def _product(layer: Layer) -> Value | None:
    (a, b), build = layer.node.operands, layer.build
    *batch, rows, columns = (1, 1, *layer.result)
    depth, is_batched = layer.shape(0)[-1], () != layer.shape(0)[:-2] == layer.shape(1)[:-2]
    if columns == 1 and is_batched and estimate(depth) >= layer.isa.lanes:
        return layer.call(RowProduct, a, b, is_batched=True)
    if columns == 1 and estimate(math.prod(layer.shape(0))) >= _LONG_COLUMN:
        return layer.call(RowProduct, a, b) if b.rank == 2 and a.rank != 1 else None
    if layer.is_stored(b) and b.rank == 2 and layer.shape(1)[0] == depth:
        parts = 1 if a.rank == 1 else _parts_of_depth(layer)
        if depth <= parts * _DEEPEST:
            return _in_parts(layer, parts) if parts > 1 else dense(layer, a, b, layer.float_dot(b))
    # XLA dequantises a weight as it multiplies.
    if layer.is_remade(b) or 1 in (a.rank, b.rank):
        return None
    swapped = _with_last_axes_swapped(b)
    if b.rank == 2:
        return layer.call(MatMul, a, swapped or b, transposed=bool(swapped), is_batched=False)
    if not may_reach(rows * columns * depth, min(_LEAST_PRODUCT, estimate(math.prod(batch)))):
        return None
    operands = (with_rank(x, len(layer.result), build) for x in (a, swapped or b))
    return layer.call(MatMul, *operands, transposed=bool(swapped))


def _parts_of_depth(layer: Layer) -> int:
    """A deep and narrow matrix, as after a Flatten, is one panel. One row would get one thread."""
    depth, columns = layer.shape(1)
    wanted = min(depth * max(columns, layer.isa.lanes) // _LEAST_PART, _MOST_PARTS)
    if columns > _NARROW or depth < _DEEP:
        return 1
    return max((n for n in range(2, wanted + 1, 2) if depth % n == 0), default=1)


def _in_parts(layer: Layer, parts: int) -> Value:
    """The sum of the groups of a convolution with one tap."""
    (x, w), build, (depth, columns) = layer.node.operands, layer.build, layer.shape(1)
    panels = Panels.choose(layer.isa, depth // parts, columns, parts, in_slabs=True)
    side_by_side = build("Transpose", build("Reshape", w, [parts, -1, columns]), perm=[1, 0, 2])
    packed = layer.packed(build("Reshape", side_by_side, [-1, parts * columns]), panels)
    rows = math.prod(layer.shape(0)[:-1])
    line = build("Reshape", x, [rows, 1, depth], allowzero=1)
    y = layer.call(Convolution, line, packed, panels=panels, geometry=ONE_TAP)
    y = build("Reshape", y, [*layer.result[:-1], parts, columns], allowzero=1)
    return build("ReduceSum", y, [-2], keepdims=0)


def dense(layer: Layer, x: Value, weight: Value, dot: Dot) -> Value | None:
    shape: Sizes = shape_of(weight)
    fits = (
        x.dtype == dot.left
        and (weight.dtype == dot.right or dot.widens)
        and x.rank != 1
        and len(shape) == 2
    )
    if not (fits and dot.is_in(layer.isa) and layer.is_stored(weight)) or shape[0] % dot.terms:
        return None
    panels = layer.panels(shape[0], shape[1], dot)
    return layer.call(Dense, x, layer.packed(weight, panels), panels=panels)


@chooses(INTERNAL + "MatMul", any_type=True)
def _half_product(layer: Layer) -> Value | None:
    x, weight = layer.node.operands
    return dense(layer, layer.build("Cast", x, to=TensorProto.BFLOAT16), weight, HALVES)


@chooses(N_BITS, any_type=True)
def _block_product(layer: Layer) -> Value | None:
    node, attrs, zeros = layer.node, layer.node.attrs, layer.node.optional(3)
    (x, codes, scales), bias = node.operands[:3], node.optional(5)
    bits, size, depth, columns = attrs.get("bits", 4), attrs["block_size"], attrs["K"], attrs["N"]
    is_usual = bits in (2, 4, 8) and size in BLOCK_SIZES and not attrs.get("weight_prepacked")
    if not is_usual or node.optional(4) or codes.dtype != np.uint8 or not x.rank:
        return None
    if not all(layer.is_stored(weight) for weight in (codes, scales, zeros) if weight):
        return None
    has_whole_zeros = zeros is None or zeros.dtype == np.uint8
    narrow = narrowest(scales) if has_whole_zeros else None
    dtype = np.dtype(np.float32) if narrow is None else narrow
    record = Record(bits, size, panel_width(layer.isa, columns), dtype, zeros is not None)
    panels, dot = BlockPanels(depth, columns, record), byte_dot(layer.isa, is_small=bits < 8)
    # Less its zero point, a code has to fit a byte.
    is_coarse = attrs.get("accuracy_level") == _INT8_LEVEL and (
        zeros is None or (has_whole_zeros and bits < 8)
    )
    packed = layer.build(PACK_BLOCKS, codes, scales, zeros, panels=panels)
    rows = with_rank(x, max(x.rank, 2), layer.build)
    y = layer.call(
        BlockDense,
        rows,
        packed,
        panels=panels,
        dot=dot if is_coarse and dot.is_in(layer.isa) and not dot.may_overflow else FLOATS,
    )
    y = layer.build("Reshape", y, layer.result)
    return y if bias is None else layer.build("Add", y, bias)


def _with_last_axes_swapped(value: Value) -> Value | None:
    """The tensor that this is a transposed copy of."""
    transpose, rank = made_by(value, "Transpose"), value.rank or 0
    if rank == 3 and (last := last_behind(value)):
        return last
    swaps = transpose and permutation(transpose) == [*range(rank - 2), rank - 1, rank - 2]
    return transpose.input(0) if transpose and swaps else None
