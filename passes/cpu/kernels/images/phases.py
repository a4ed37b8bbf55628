"""A transposed convolution as a plain one that makes all the phases of a pixel at once."""

import math
import operator
from dataclasses import replace
from itertools import chain

from onnxjit.compiler.ir.graph import Value
from onnxjit.lowering.cpu.kernels.addresses import Geometry
from onnxjit.lowering.cpu.kernels.channelwise import Depthwise
from onnxjit.lowering.cpu.kernels.convolution import Convolution
from onnxjit.lowering.cpu.kernels.dots import FLOATS
from onnxjit.lowering.ops.inference import numbers, shape_of

from ..layer import Layer

_END = 2**63 - 1


def phases_as_filters(layer: Layer, geometry: Geometry) -> Value | None:
    """For a layer that would leave its vectors half empty, or whose phases are too many."""
    (batch, *sizes, _), filters, build = layer.shape(0), layer.result[-1], layer.build
    steps, rank = geometry.strides, len(sizes)
    taps = tuple(-(-k // step) for k, step in zip(geometry.kernel, steps, strict=True))
    window = Geometry(taps, (1,) * rank, (1,) * rank, tuple((n - 1, n - 1) for n in taps))
    if not (_suits(layer, geometry) and window.is_modest):
        return None
    # The number of phases that have a tap fewer, as some may in one dimension.
    short = -geometry.kernel[0] % steps[0]
    w = build("Pad", layer.node.input(1), [0, short], None, [0]) if short else layer.node.input(1)
    w = build("Reshape", w, [*chain(*zip(taps, steps, strict=True)), -1, filters])
    evens, odds = range(0, 2 * rank, 2), range(1, 2 * rank, 2)
    w = build("Slice", w, [-1] * rank, [-n - 1 for n in taps], [*evens], [-1] * rank)
    w = build("Transpose", w, perm=[*evens, 2 * rank, *odds, 2 * rank + 1])
    w = build("Reshape", w, [math.prod(taps), -1, math.prod(steps) * filters])
    if short:
        # A weight of 0 for the missing tap would make NaN of an infinity.
        full, rest = build.several(
            2, "Split", w, [(steps[0] - short) * filters, short * filters], axis=2
        )
        rest = build("Slice", rest, [1], [_END], [0])
        narrow = replace(window, kernel=(taps[0] - 1,), borders=((taps[0] - 2, taps[0] - 1),))
        y = build("Concat", _plain(layer, full, window), _plain(layer, rest, narrow), axis=-1)
    else:
        y = _plain(layer, w, window)
    grid = [size + n - 1 for size, n in zip(sizes, taps, strict=True)]
    y = build("Reshape", y, [batch, *grid, *steps, filters])
    order = chain(*((1 + axis, 1 + rank + axis) for axis in range(rank)))
    y = build("Transpose", y, perm=[0, *order, 2 * rank + 1])
    y = build("Reshape", y, [batch, *map(operator.mul, grid, steps, strict=True), filters])
    starts, crops = zip(*geometry.borders, strict=True)
    return build("Slice", y, starts, [-n - short or _END for n in crops], [*range(1, rank + 1)])


def _suits(layer: Layer, geometry: Geometry) -> bool:
    groups, filters = layer.node.attrs["group"], layer.result[-1]
    is_plain = max(geometry.dilations) == 1 < max(geometry.strides)
    only_crops = min(chain(*geometry.borders)) >= 0
    if not (is_plain and only_crops and layer.is_stored(layer.node.input(1))):
        return False
    axes = list(zip(geometry.kernel, geometry.strides, strict=True))
    if not all(k % step == 0 or (len(axes) == 1 and k > step) for k, step in axes):
        return False
    if groups > 1:
        return {filters, layer.shape(0)[-1]} == {groups}
    return filters <= layer.isa.lanes // 2 or not geometry.is_modest


def _plain(layer: Layer, w: Value, window: Geometry) -> Value:
    """The weight goes by tap, by channel, and then by phase and filter."""
    x, groups = layer.node.input(0), layer.node.attrs["group"]
    taps, depth, columns = numbers(shape_of(w))
    if groups == 1:
        panels = layer.panels(taps * depth, columns, FLOATS)
        return layer.call(Convolution, x, layer.packed(w, panels), panels=panels, geometry=window)
    copies = layer.build("Tile", x, [*[1] * (len(layer.result) - 1), columns // groups])
    w = layer.build("Reshape", w, [taps, columns])
    return layer.call(Depthwise, copies, w, geometry=window, channels=columns)
