"""Kernels for pools."""

import math
from functools import reduce

import numpy as np

from onnxjit.compiler.ir.dims import estimate
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.lowering.cpu.kernels.addresses import Geometry
from onnxjit.lowering.cpu.kernels.channelwise import Pool
from onnxjit.lowering.cpu.kernels.reductions import GlobalPool
from onnxjit.lowering.cpu.kernels.sliding import SlidingMax
from onnxjit.lowering.ops.pooling import window_counts
from onnxjit.lowering.ops.windows import Window

from ...copies import filled
from ..layer import FEWEST_CHANNELS, Layer, chooses

# A larger window is sooner done an axis at a time.
_MOST_TAPS = 16


@chooses(INTERNAL + "MaxPool", INTERNAL + "AveragePool", any_type=True)
def _pool(layer: Layer) -> Value | None:
    (_, *sizes, channels), attrs = layer.shape(0), layer.node.attrs
    window, largest = Window.of(attrs), layer.node.op == INTERNAL + "MaxPool"
    if not (geometry := Geometry.of(window, window.covering(sizes))).is_modest:
        return None
    if (dtype := layer.node.output.dtype) not in (np.float32, np.int8, np.uint8):
        return None
    is_slow = channels < FEWEST_CHANNELS or math.prod(geometry.kernel) > _MOST_TAPS
    if largest and is_slow and dtype == np.float32 and {*geometry.strides} == {1}:
        return _sliding_maxima(layer, geometry)
    fields = {"geometry": geometry, "channels": channels, "largest": largest, "dtype": dtype}
    y = layer.call(Pool, layer.node.input(0), **fields)
    if largest:
        return y
    overhangs = any(map(any, window.covering(sizes))) and not attrs["count_include_pad"]
    if overhangs and not all(isinstance(size, int) for size in sizes):
        ones = filled(layer.build, layer.build.constant(np.float32(1)), (1, *sizes, 1))
        return layer.build("Div", y, layer.call(Pool, ones, **fields | {"channels": 1}))
    # Where a size still varies, all the windows have the same count.
    sizes = list(map(estimate, sizes))
    counts = reduce(np.multiply.outer, window_counts(window, sizes, attrs["count_include_pad"]))
    divisors = counts.flat[0] if (counts == counts.flat[0]).all() else counts[..., None]
    return layer.build("Div", y, np.float32(divisors))


def _sliding_maxima(layer: Layer, geometry: Geometry) -> Value:
    """From the last axis on, so that the first of equal elements gets the gradient."""
    x, old, new = layer.node.input(0), layer.shape(0), layer.result
    windows = zip(geometry.kernel, geometry.dilations, geometry.borders, strict=True)
    for axis, (taps, dilation, border) in reversed([*enumerate(windows, start=1)]):
        if taps > 1 or any(border):
            shape = math.prod(old[:axis]), old[axis], math.prod(new[axis + 1 :])
            lines = layer.build("Reshape", x, shape)
            x = layer.call(SlidingMax, lines, taps=taps, dilation=dilation, border=border)
    return layer.build("Reshape", x, new)


@chooses(INTERNAL + "GlobalAveragePool", INTERNAL + "GlobalMaxPool")
def _global_pool(layer: Layer) -> Value:
    op = "GlobalMaxPool" if layer.node.op == INTERNAL + "GlobalMaxPool" else "ReduceMean"
    return layer.call(GlobalPool, layer.node.input(0), op=op)
