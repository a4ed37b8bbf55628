"""Kernels for Resize."""

import math

import numpy as np

from onnxjit.compiler.ir.dims import estimate
from onnxjit.compiler.ir.graph import Value
from onnxjit.lowering.cpu.kernels.resample import AxisResample, Resample
from onnxjit.lowering.ops.inference import replaced, shape_of
from onnxjit.lowering.ops.resize import TAPS, Stretch, only_stretches, stretched_axes

from ..layer import FEWEST_CHANNELS, FEWEST_ELEMENTS, Layer, around, chooses, may_reach

# The code is unrolled over them.
_MOST_TAPS = 32


@chooses("Resize", any_type=True)
def _resize(layer: Layer) -> Value | None:
    """A channels-last image in one step, and anything else an axis at a time."""
    node, x, old, new = layer.node, layer.node.input(0), layer.shape(0), layer.result
    if x.dtype != np.float32 or not only_stretches(node):
        return None
    axes = stretched_axes(node)
    has_pixels = len(old) == 4 and isinstance(old[-1], int) and old[-1] >= FEWEST_CHANNELS
    if has_pixels and {*axes} <= {1, 2} and not node.attrs["antialias"]:
        if not (count := _count_taps(layer, 1)):
            return None
        tables = *_taps(layer, 1, count), *_taps(layer, 2, count)
        return layer.call(Resample, x, *tables, taps=count)
    # One copy can repeat the elements along all the axes.
    if node.attrs["mode"] == "nearest" and not any(
        estimate(new[i]) % estimate(old[i]) for i in axes
    ):
        return None
    counts = {axis: _count_taps(layer, axis) for axis in axes}
    if not (counts and all(counts.values()) and may_reach(math.prod(new), FEWEST_ELEMENTS)):
        return None
    # The last axis is the slowest to resize, so it is taken where the tensor is smallest.
    for axis in sorted(axes, reverse=estimate(math.prod(new)) > estimate(math.prod(old))):
        lines, tables = around(x, axis, layer.build), _taps(layer, axis, counts[axis])
        y = layer.call(AxisResample, lines, *tables, taps=counts[axis])
        x = layer.build("Reshape", y, replaced(shape_of(x), axis, new[axis]))
    return x


def _count_taps(layer: Layer, axis: int) -> int:
    """0 if they are too many, or if the rule has to refuse the node."""
    sizes = estimate(layer.shape(0)[axis]), estimate(layer.result[axis])
    try:
        count: int = Stretch.of(layer.node, axis).taps(*sizes)[0].shape[1]
    except ValueError, KeyError:
        return 0
    return count if count <= _MOST_TAPS else 0


def _taps(layer: Layer, axis: int, count: int) -> tuple[Value, ...]:
    sizes, stretch = [layer.shape(0)[axis], layer.result[axis]], Stretch.of(layer.node, axis)
    return tuple(layer.build.several(2, TAPS, sizes, stretch=stretch, count=count))
