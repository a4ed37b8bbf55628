"""Convolutions and pools, channels-last. A convolution's weight is (*kernel, in / group, out)."""

from __future__ import annotations

import math

from onnxjit.compiler.ir import INTERNAL, Node, Value
from onnxjit.lowering.windows import Window

from ..driver import Rewriter, rewrite
from .layout import to_first, to_last
from .shapes import static_shapes


@rewrite("Conv")
def convolution(node: Node, build: Rewriter) -> Value | None:
    if (shapes := static_shapes(node)) is None:
        return None
    (_, channels, *sizes), (filters, _, *kernel), *_ = shapes
    rank, group, window = len(sizes) + 2, node.attrs["group"], Window.of(node.attrs, kernel)
    x = to_last(node.input(0), rank, build)
    w = build("Transpose", node.input(1), perm=[*range(2, rank), 1, 0])
    is_pointwise = math.prod([*kernel, *window.strides]) == 1
    if is_pointwise and group == 1 and not any(map(any, window.padding(sizes))):
        return _biased(build("MatMul", x, build("Reshape", w, [channels, filters])), node, build)
    if 1 < group == channels < filters:
        # With a copy of its channel for each filter, it is a plain depthwise convolution.
        copies = build("Tile", build("Unsqueeze", x, [rank]), [*[1] * rank, filters // group])
        x, group = build("Reshape", copies, [*[0] * (rank - 1), filters]), filters
    return _biased(build(INTERNAL + "Conv", x, w, **{**node.attrs, "group": group}), node, build)


@rewrite("ConvTranspose")
def transposed_convolution(node: Node, build: Rewriter) -> Value | None:
    if (shapes := static_shapes(node)) is None:
        return None
    (_, channels, *sizes), (_, filters, *kernel), *_ = shapes
    rank, group, window = len(sizes) + 2, node.attrs["group"], Window.of(node.attrs, kernel)
    w = build("Reshape", node.input(1), [group, channels // group, filters, *kernel])
    w = build("Transpose", w, perm=[*range(3, rank + 1), 1, 0, 2])
    before, after = zip(*window.cropping(sizes, node.attrs), strict=True)
    y = build(
        INTERNAL + "ConvTranspose",
        to_last(node.input(0), rank, build),
        build("Reshape", w, [*kernel, channels // group, group * filters]),
        group=group,
        strides=window.strides,
        dilations=window.dilations,
        pads=before + after,
    )
    return _biased(y, node, build)


def _biased(y: Value, node: Node, build: Rewriter) -> Value:
    """The node's result, from its channels-last sums."""
    bias = node.optional(2)
    return to_first(y if bias is None else build("Add", y, bias), build)


@rewrite("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "LRN")
def pooling(node: Node, build: Rewriter) -> Value | None:
    shapes = static_shapes(node)
    if shapes is None or len(shapes[0]) < 3:
        return None
    x = to_last(node.input(0), len(shapes[0]), build)
    return to_first(build(INTERNAL + node.op, x, **node.attrs), build)


WINDOWS = (convolution, transposed_convolution, pooling)
