"""Choosing the form of each convolution, pool and Gemm that XLA runs fastest on a CPU."""

from __future__ import annotations

import math

from onnxjit.compiler.ir import INTERNAL, Node, Value
from onnxjit.compiler.types import static_shape
from onnxjit.lowering.windows import Window

from ..driver import Rewriter, rewrite
from .layout import to_first, to_last

_MOST_DEPTHWISE_TAPS = 49


def _static_shapes(node: Node) -> list[tuple[int, ...]] | None:
    """The shapes of the operands, if they and the one result are static and not empty.

    A node that inference has found fault with stays, so that its error is about the original.
    """
    shapes = [static_shape(value.type) for value in (*node.operands, *node.results)]
    known = [shape for shape in shapes if shape is not None and 0 not in shape]
    alike = len({value.dtype for value in node.operands}) == 1
    return known[:-1] if alike and len(known) == len(shapes) and len(node.outputs) == 1 else None


@rewrite("Conv")
def convolution(node: Node, build: Rewriter) -> Value | None:
    if (shapes := _static_shapes(node)) is None:
        return None
    (_, channels, *sizes), (filters, _, *kernel) = shapes[:2]
    rank, group, window = len(sizes) + 2, node.attrs["group"], Window.of(node.attrs, kernel)
    x = to_last(node.input(0), rank, build)
    w = build("Transpose", node.input(1), perm=[*range(2, rank), 1, 0])

    if group == 1 and math.prod(kernel) == 1 and not any(map(any, window.padding(sizes))):
        x = build("Slice", x, [0] * len(sizes), sizes, list(range(1, rank - 1)), window.strides)
        y = build("MatMul", x, build("Reshape", w, [channels, filters]))
    elif group == channels == filters and math.prod(kernel) <= _MOST_DEPTHWISE_TAPS:
        y = build(INTERNAL + "DepthwiseConv", x, w, **node.attrs)
    else:
        y = build(INTERNAL + "Conv", x, w, **node.attrs)
    bias = node.optional(2)
    return to_first(y if bias is None else build("Add", y, bias), build)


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
