"""Choosing the form of each convolution, pool and Gemm that XLA runs fastest on a CPU."""

from __future__ import annotations

import math

import numpy as np

from onnxjit.compiler.ir import INTERNAL, Node, Value
from onnxjit.compiler.types import static_shape
from onnxjit.lowering.windows import Window

from ..driver import Rewriter, rewrite
from .layout import to_first, to_last

Shapes = list[tuple[int, ...]]

# Each tap is an operation to compile.
_MOST_DEPTHWISE_TAPS = 49
_MOST_PATCH_TAPS = 9
_FEWEST_WINOGRAD_CHANNELS = 64
_FEWEST_WINOGRAD_TILES = 36


def _static_shapes(node: Node) -> Shapes | None:
    """The shapes of the operands and the one result, if all are static and not empty.

    A node that inference has found fault with stays, so that its error is about the original.
    """
    shapes = [static_shape(value.type) for value in (*node.operands, *node.results)]
    known = [shape for shape in shapes if shape is not None and 0 not in shape]
    alike = len({value.dtype for value in node.operands}) == 1
    return known if alike and len(known) == len(shapes) and len(node.outputs) == 1 else None


@rewrite("Conv")
def convolution(node: Node, build: Rewriter) -> Value | None:
    if (shapes := _static_shapes(node)) is None:
        return None
    (_, channels, *sizes), (filters, _, *kernel), *_, result = shapes
    rank, group, window = len(result), node.attrs["group"], Window.of(node.attrs, kernel)
    taps, pixels = math.prod(kernel), math.prod(result) // filters
    x = to_last(node.input(0), rank, build)
    w = build("Transpose", node.input(1), perm=[*range(2, rank), 1, 0])

    if group == 1 and taps == 1 and not any(map(any, window.padding(sizes))):
        x = build("Slice", x, [0] * len(sizes), sizes, list(range(1, rank - 1)), window.strides)
        y = build("MatMul", x, build("Reshape", w, [channels, filters]))
    elif group == channels == filters and taps <= _MOST_DEPTHWISE_TAPS:
        y = build(INTERNAL + "DepthwiseConv", x, w, **node.attrs)
    elif build.is_fixed(w) and (tile := _winograd_tile(node, window, shapes)):
        w = build(INTERNAL + "WinogradKernel", w, tile=tile)
        y = build(INTERNAL + "WinogradConv", x, w, tile=tile, **node.attrs)
    elif group == 1 and taps <= _MOST_PATCH_TAPS and pixels <= filters:
        # With more weights than patches, XLA's matmul streams them faster than its convolution.
        y = build(INTERNAL + "PatchConv", x, w, **node.attrs)
    else:
        y = build(INTERNAL + "Conv", x, w, **node.attrs)
    bias = node.optional(2)
    return to_first(y if bias is None else build("Add", y, bias), build)


def _winograd_tile(node: Node, window: Window, shapes: Shapes) -> int | None:
    """The tile size at which Winograd's form wins, if there is one."""
    (filters, channels, *_), (batch, _, *sizes) = shapes[1], shapes[-1]
    plain = node.attrs["group"] == 1 and {*window.strides, *window.dilations} == {1}
    if not plain or window.kernel != (3, 3) or node.output.dtype != np.dtype(np.float32):
        return None
    if min(channels, filters) < _FEWEST_WINOGRAD_CHANNELS:
        return None
    # The transformed weights are larger, and reading them pays only over enough tiles.
    for tile in (4, 2):
        tiles = batch * math.prod(-(-size // tile) for size in sizes)
        if tiles >= _FEWEST_WINOGRAD_TILES and min(sizes) > tile:
            return tile
    return None


@rewrite("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "LRN")
def pooling(node: Node, build: Rewriter) -> Value | None:
    shapes = _static_shapes(node)
    if shapes is None or len(shapes[0]) < 3:
        return None
    x = to_last(node.input(0), len(shapes[0]), build)
    return to_first(build(INTERNAL + node.op, x, **node.attrs), build)


@rewrite("Gemm")
def transposed_weight(node: Node, build: Rewriter) -> Value | None:
    """Transposed in the prologue, not in every call."""
    if not node.attrs["transB"] or not build.is_fixed(node.input(1)) or not _static_shapes(node):
        return None
    weight = build("Transpose", node.input(1), perm=[1, 0])
    return build("Gemm", node.input(0), weight, node.optional(2), **{**node.attrs, "transB": 0})


KERNELS = (convolution, pooling, transposed_weight)
