"""Kernels that move whole pixels of a channels-last image, where XLA would use one thread."""

import itertools
from typing import Any

import numpy as np

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.compiler.ir.types import static_shape
from onnxjit.lowering.cpu.call import KERNEL
from onnxjit.lowering.cpu.kernels.grid_sample import GridSample
from onnxjit.lowering.cpu.kernels.resample import RegionResample, Resample
from onnxjit.lowering.cpu.kernels.rows import Join
from onnxjit.lowering.ops.common import ints
from onnxjit.lowering.ops.inference import axes_operand
from onnxjit.lowering.ops.padding import pads_by_axis
from onnxjit.lowering.ops.regions import REGION_TAPS

from ....canonical.layout import last_behind, to_first, to_last
from ....matching import made_by
from ...epilogues import is_worth_a_kernel
from ..layer import FEWEST_CHANNELS, Layer, chooses
from ..lookups import checked_positions

_MOST_PARTS = 8
# Along each side of a bin. The code is unrolled over them.
_MOST_SAMPLES = 3


@chooses(INTERNAL + "GridSample")
def _grid_sample(layer: Layer) -> Value:
    node = layer.node
    return layer.call(GridSample, *node.operands, channels=layer.result[-1], **node.attrs)


@chooses("RoiAlign", any_type=True)
def _regions(layer: Layer) -> Value | None:
    (x, rois, images), build, attrs = layer.node.operands, layer.build, dict(layer.node.attrs)
    shape, bins = static_shape(x.type), (attrs.pop("output_height"), attrs.pop("output_width"))
    if attrs.pop("mode") != "avg" or not 0 < attrs["sampling_ratio"] <= _MOST_SAMPLES:
        return None
    if not (shape and len(shape) == 4 and x.dtype == rois.dtype == np.float32):
        return None
    if images.rank != 1 or layer.shape(1) != (*layer.shape(2), 4):
        return None
    tables = build.several(4, REGION_TAPS, rois, sizes=shape[2:], bins=bins, **attrs)
    images = checked_positions(layer, images, shape[0])
    pixels, taps = last_behind(x) or to_last(x, 4, build), 2 * attrs["sampling_ratio"]
    return to_first(layer.call(RegionResample, images, *tables, pixels, taps=taps), build)


@chooses("Pad", any_type=True)
def _mirrored_border(layer: Layer) -> Value | None:
    """Each pixel is a copy of one, as in a Resize to the nearest."""
    node, x, shape, mode = layer.node, layer.node.input(0), layer.shape(0), layer.node.attrs["mode"]
    if mode not in ("edge", "reflect", "wrap") or x.dtype != np.float32 or len(shape) != 4:
        return None
    is_fixed = all(isinstance(size, int) for size in shape[1:]) and shape[-1] >= FEWEST_CHANNELS
    pads, axes = node.input(1).constant, axes_operand(node, 3, range(4), 4)
    if not is_fixed or pads is None or axes is None or pads.size != 2 * len(axes):
        return None
    batch, *borders, channels = pads_by_axis(ints(pads), axes, 4)
    if any((*batch, *channels)) or min(itertools.chain(*borders)) < 0:
        return None
    positions = (
        np.pad(np.arange(n, dtype=np.int32), border, mode)[:, None]
        for n, border in zip(shape[1:3], borders, strict=True)
    )
    tables = [
        layer.build.constant(t) for at in positions for t in (at, np.ones(at.shape, np.float32))
    ]
    return layer.call(Resample, x, *tables, taps=1)


@chooses("Concat")
def _concat(layer: Layer) -> Value | None:
    parts = layer.node.operands
    if not _has_long_rows(layer) or layer.node.attrs["axis"] not in (-1, len(layer.result) - 1):
        return None
    if len(parts) > _MOST_PARTS or not any(map(is_worth_a_kernel, parts)):
        return None
    sources, columns = zip(*map(unsliced, parts), strict=True)
    return layer.call(Join, *sources, parts=columns)


def unsliced(part: Value) -> tuple[Value, tuple[int, int] | None]:
    call = made_by(part, KERNEL)
    match call and call.attrs["kernel"]:
        case Join(parts=(columns,)) as kernel if call and not kernel.epilogue.steps:
            return call.input(0), columns
    return part, None


@chooses("Split", "Slice", any_type=True, any_outputs=True)
def _columns(layer: Layer) -> Results | None:
    node, x, shape = layer.node, layer.node.input(0), layer.shape(0)
    if x.dtype != np.float32 or not _has_long_rows(layer) or not is_worth_a_kernel(x):
        return None
    shapes: list[Any] = [part and part.shape for part in node.outputs]
    if not all(own and own[:-1] == shape[:-1] and own[-1] < shape[-1] for own in shapes):
        return None
    first = 0
    if node.op == "Slice":
        starts, steps = node.input(1).constant, node.optional(4)
        if starts is None or starts.size != 1 or (steps and steps.type.contents != (1,)):
            return None
        first = range(shape[-1])[starts.item() :].start
    ends = itertools.accumulate((own[-1] for own in shapes), initial=first)
    return [layer.call(Join, x, parts=(columns,)) for columns in itertools.pairwise(ends)]


def _has_long_rows(layer: Layer) -> bool:
    """At fixed sizes. A bucket has one kernel for every kind of copy."""
    shapes = [static_shape(value.type) for value in layer.node.results]
    return all(shape and len(shape) > 1 and shape[-1] >= FEWEST_CHANNELS for shape in shapes)
