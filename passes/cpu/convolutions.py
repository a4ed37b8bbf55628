"""Choosing the form of each convolution that XLA runs fastest on a CPU."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from onnxjit.compiler.ir import INTERNAL, Node, Value
from onnxjit.lowering.ops.convolution import MOST_UNROLLED_TAPS
from onnxjit.lowering.windows import Window

from ..driver import Rewriter, rewrite
from .layout import to_first, to_last
from .shapes import Shapes, static_shapes

_MOST_UNROLLED_TERMS, _MOST_UNROLLED_FILTERS = 27, 32
_MOST_PATCH_TAPS = 9
MOST_GROUPS = 8
_FEWEST_GROUP_CHANNELS = 16
_FEWEST_WINOGRAD_WEIGHTS = 64 * 64
_FEWEST_WINOGRAD_TILES = 36
# By channels. On a larger image the transforms leave the cache, and cost more than they save.
_WINOGRAD_PIXELS = {32: 64 * 64, 64: 128 * 128, 128: math.inf}


@rewrite("Conv")
def separate_groups(node: Node, build: Rewriter) -> Value | None:
    """XLA's grouped convolution is slower than one of the other forms for each group."""
    shapes, count = static_shapes(node), node.attrs["group"]
    if shapes is None or not 1 < count <= MOST_GROUPS or shapes[1][1] < _FEWEST_GROUP_CHANNELS:
        return None
    split = partial(build.several, count, "Split", num_outputs=count)
    pairs = zip(split(node.input(0), axis=1), split(node.input(1)), strict=True)
    parts = [build("Conv", x, w, **{**node.attrs, "group": 1}) for x, w in pairs]
    return _biased(to_last(build("Concat", *parts, axis=1), len(shapes[0]), build), node, build)


@rewrite("Conv")
def stack_depth(node: Node, build: Rewriter) -> Value | None:
    """XLA is fast on images alone. A volume is a batch of those, with neighbours as channels."""
    shapes = static_shapes(node)
    if shapes is None or len(shapes[0]) != 5 or node.attrs["group"] != 1:
        return None
    (_, channels, *sizes), (filters, _, *kernel), *_, (_, _, *wanted) = shapes
    window = Window.of(node.attrs, kernel)
    starts, ends = zip(*window.padding(sizes), strict=True)
    x = build(
        INTERNAL + "Patches",
        to_last(node.input(0), 5, build),
        kernel_shape=[kernel[0], 1, 1],
        strides=[window.strides[0], 1, 1],
        dilations=[window.dilations[0], 1, 1],
        pads=[starts[0], 0, 0, ends[0], 0, 0],
    )
    x = to_first(build("Reshape", x, [-1, *sizes[1:], kernel[0] * channels]), build)
    w = build("Transpose", node.input(1), perm=[0, 2, 1, 3, 4])
    y = build(
        "Conv",
        x,
        build("Reshape", w, [filters, -1, *kernel[1:]]),
        strides=window.strides[1:],
        dilations=window.dilations[1:],
        pads=[*starts[1:], *ends[1:]],
    )
    return _biased(build("Reshape", to_last(y, 4, build), [-1, *wanted, filters]), node, build)


def _biased(y: Value, node: Node, build: Rewriter) -> Value:
    """The node's result, from its channels-last sums."""
    bias = node.optional(2)
    return to_first(y if bias is None else build("Add", y, bias), build)


@rewrite("Conv")
def convolution(node: Node, build: Rewriter) -> Value | None:
    if (shapes := static_shapes(node)) is None:
        return None
    (_, channels, *sizes), (filters, _, *kernel), *_, result = shapes
    rank, group, window = len(result), node.attrs["group"], Window.of(node.attrs, kernel)
    taps, pixels = math.prod(kernel), math.prod(result) // filters
    x = to_last(node.input(0), rank, build)
    w = build("Transpose", node.input(1), perm=[*range(2, rank), 1, 0])

    if group == 1 and taps == 1 and not any(map(any, window.padding(sizes))):
        x = build("Slice", x, [0] * len(sizes), sizes, list(range(1, rank - 1)), window.strides)
        y = build("MatMul", x, build("Reshape", w, [channels, filters]))
    elif group == channels and (group > 1 or (filters == 1 and taps <= MOST_UNROLLED_TAPS)):
        y = build(INTERNAL + "DepthwiseConv", x, w, **node.attrs)
    elif (
        group == 1 and taps * channels <= _MOST_UNROLLED_TERMS and filters <= _MOST_UNROLLED_FILTERS
    ):
        y = build(INTERNAL + "UnrolledConv", x, w, **node.attrs)
    elif 1 < group < channels and taps <= _MOST_PATCH_TAPS:
        y = build(INTERNAL + "GroupedConv", x, w, **node.attrs)
    elif build.is_fixed(w) and (tile := _winograd_tile(node, window, shapes)):
        w = build(INTERNAL + "WinogradKernel", w, tile=tile)
        y = build(INTERNAL + "WinogradConv", x, w, tile=tile, **node.attrs)
    elif group == 1 and pixels <= filters and (taps if rank > 3 else pixels) <= _MOST_PATCH_TAPS:
        # With more weights than patches, XLA's matmul streams them faster than its convolution.
        patches = build(INTERNAL + "Patches", x, **{**node.attrs, "kernel_shape": kernel})
        y = build("MatMul", patches, build("Reshape", w, [-1, filters]))
    else:
        y = build(INTERNAL + "Conv", x, w, **node.attrs)
    return _biased(y, node, build)


def _winograd_tile(node: Node, window: Window, shapes: Shapes) -> int | None:
    """The tile size at which Winograd's form wins, if there is one."""
    (filters, channels, *_), (batch, _, *sizes) = shapes[1], shapes[-1]
    plain = node.attrs["group"] == 1 and {*window.strides, *window.dilations} == {1}
    if not plain or window.kernel != (3, 3) or node.output.dtype != np.dtype(np.float32):
        return None
    fewest, pixels = min(channels, filters), math.prod(sizes)
    if channels * filters < _FEWEST_WINOGRAD_WEIGHTS or not any(
        fewest >= least and pixels <= most for least, most in _WINOGRAD_PIXELS.items()
    ):
        return None
    # The transformed weights are larger, and reading them pays only over enough tiles.
    for tile in (4, 2):
        tiles = batch * math.prod(-(-size // tile) for size in sizes)
        if tiles >= _FEWEST_WINOGRAD_TILES and min(sizes) > tile:
            return tile
    return None


@rewrite("ConvTranspose")
def transposed_convolution(node: Node, build: Rewriter) -> Value | None:
    """A plain convolution gives, as channels, every pixel of each stride x stride block."""
    if (shapes := static_shapes(node)) is None:
        return None
    (_, channels, *sizes), (_, filters, *kernel), *_, (_, _, *wanted) = shapes
    groups = node.attrs["group"]
    window, count = Window.of(node.attrs, kernel), len(kernel)
    strides, starts = list(window.strides), [before for before, _ in window.pads]
    taps = [side // stride for side, stride in zip(kernel, strides, strict=True)]
    blocks = [size + tap - 1 for size, tap in zip(sizes, taps, strict=True)]
    ends, full = np.add(starts, wanted), np.multiply(blocks, strides)
    explicit = window.auto_pad in ("NOTSET", "VALID") and not node.attrs.get("output_shape")
    if not explicit or set(window.dilations) != {1} or np.mod(kernel, strides).any():
        return None
    if min(starts) < 0 or (ends > full).any():
        return None

    # From (group, in, out, tap, phase, ...) to (groups * phases * out, in, taps reversed).
    odds, spatial = range(3, 3 + 2 * count, 2), list(range(2, 2 + count))
    w = build("Reshape", node.input(1), [groups, -1, filters, *np.ravel([taps, strides], "F")])
    w = build("Transpose", w, perm=[0, *(axis + 1 for axis in odds), 2, 1, *odds])
    w = build("Reshape", w, [-1, channels // groups, *taps])
    w = build("Slice", w, [-1] * count, [-(2**62)] * count, spatial, [-1] * count)
    y = build("Conv", node.input(0), w, pads=[tap - 1 for tap in taps] * 2, group=groups)

    y = build("Reshape", to_last(y, count + 2, build), [0, *blocks, groups, *strides, filters])
    interleaved = (axis for first in range(1, count + 1) for axis in (first, first + count + 1))
    y = build("Transpose", y, perm=[0, *interleaved, count + 1, 2 * count + 2])
    y = build("Reshape", y, [0, *full, groups * filters])
    return _biased(build("Slice", y, starts, ends, list(range(1, count + 1))), node, build)


CONVOLUTIONS = (separate_groups, stack_depth, convolution, transposed_convolution)
