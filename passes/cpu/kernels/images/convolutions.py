"""Kernels for convolutions."""

import math
from dataclasses import replace

from onnx import TensorProto

from onnxjit.compiler.ir.dims import estimate
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.lowering.cpu.call import KERNEL
from onnxjit.lowering.cpu.kernels.addresses import Geometry
from onnxjit.lowering.cpu.kernels.channelwise import Depthwise, FewFilters
from onnxjit.lowering.cpu.kernels.convolution import (
    TAPS_BY_PHASE,
    Convolution,
    has_solid_rows,
)
from onnxjit.lowering.cpu.kernels.dots import FLOATS, HALVES
from onnxjit.lowering.cpu.kernels.panels import Panels
from onnxjit.lowering.cpu.kernels.tilings import Lines, Squares, tiling_of
from onnxjit.lowering.cpu.kernels.transforms import WINOGRAD_WEIGHTS, Form
from onnxjit.lowering.cpu.kernels.transpose import Interleave
from onnxjit.lowering.cpu.kernels.winograd import Winograd
from onnxjit.lowering.ops.inference import shape_of
from onnxjit.lowering.ops.windows import Window

from ....matching import made_by
from ..layer import Layer, chooses
from .phases import phases_as_filters

# With fewer channels than this, a tap is too brief to be worth an address of its own.
FEW_CHANNELS = 16
_FEWEST_VECTORS = 6
_FEWEST_WINOGRAD_CHANNELS = 16
# For each size of tile. Its weights are larger, and reading them pays only over enough tiles.
_FEWEST_WINOGRAD_TILES = {4: 36, 2: 25}
# Lines save less than squares do. These count tiles, and then what pays for the transforms.
_FEWEST_LINES, _FEWEST_IN_A_LINE = 30, 4
_FEWEST_LINE_CHANNELS, _FEWEST_LINE_TERMS = 32, 192


@chooses(INTERNAL + "Conv", INTERNAL + "ConvTranspose")
def _convolution(layer: Layer) -> Value | None:
    (x, w), build, groups = layer.node.operands, layer.build, layer.node.attrs["group"]
    (_, *sizes, channels), (*kernel, depth, filters) = layer.shape(0), layer.shape(1)
    window, taps = Window.of(layer.node.attrs, kernel), math.prod(kernel)
    if layer.node.op == INTERNAL + "Conv":
        geometry = Geometry.of(window, window.padding(sizes))
    else:
        geometry = Geometry.of(window, window.pads, transposed=True)
    if geometry.transposed and (y := phases_as_filters(layer, geometry)):
        return y
    if not geometry.is_modest:
        return None
    if 1 < groups == channels == filters and not geometry.transposed:
        w = build("Reshape", w, [taps, channels])
        return layer.call(Depthwise, x, w, geometry=geometry, channels=channels)

    if groups == 1 and _has_few_filters(layer, geometry):
        w = build("Transpose", build("Reshape", w, [taps, channels, filters]), perm=[2, 0, 1])
        return layer.call(FewFilters, x, w, geometry=geometry, channels=channels, filters=filters)
    if groups == 1:
        x, geometry = with_solid_rows(layer, x, geometry, channels)
    by_tap, dot = build("Reshape", w, [taps, depth, filters]), layer.float_dot(w)
    form = _winograd_form(layer, geometry) if dot == FLOATS and layer.is_stored(w) else None
    if geometry.transposed:
        by_tap = build(TAPS_BY_PHASE, by_tap, geometry=geometry)
    elif _gains_from_halves(layer, form):
        x, dot = build("Cast", x, to=TensorProto.BFLOAT16), HALVES
    elif form is not None:
        return _winograd(layer, x, by_tap, geometry, form)
    if groups == 1 and not geometry.transposed and layer.is_stored(w):
        panels = layer.panels(taps * depth, filters, dot)
    else:
        panels = Panels.choose(layer.isa, taps * depth, filters // groups, groups, dot)
    return layer.call(
        Convolution, x, layer.packed(by_tap, panels), panels=panels, geometry=geometry
    )


def _has_few_filters(layer: Layer, geometry: Geometry) -> bool:
    """And enough terms to pay for a sum across each vector."""
    (*kernel, channels, filters), lanes = layer.shape(1), layer.isa.lanes
    is_deep = channels >= lanes and math.prod(kernel) * channels >= _FEWEST_VECTORS * lanes
    return is_deep and filters <= lanes // 4 and not geometry.transposed and geometry.kernel[-1] > 1


def _gains_from_halves(layer: Layer, rival: Form | None) -> bool:
    """They are twice as fast, and Winograd's larger squares are faster still."""
    depth = layer.shape(1)[-2]
    fits = (
        layer.in_bfloat16 and HALVES.is_in(layer.isa) and depth >= FEW_CHANNELS and depth % 2 == 0
    )
    return fits and (rival is None or rival.tile**rival.axes < 16)


def _winograd(layer: Layer, x: Value, by_tap: Value, geometry: Geometry, form: Form) -> Value:
    (*kernel, depth, filters), groups = layer.shape(1), layer.node.attrs["group"]
    deep = tiling_of(form).pieces(geometry, form) * depth
    panels = Panels.choose(layer.isa, deep, filters // groups, groups)
    direct, transformed = (
        replace(panels, depth=n) for n in (math.prod(kernel) * depth, form.positions * deep)
    )
    spectra = layer.build(
        WINOGRAD_WEIGHTS, layer.node.input(1), form=form, axis=Lines.axis_of(geometry)
    )
    weights = layer.packed(by_tap, direct), layer.packed(spectra, transformed)
    return layer.call(Winograd, x, *weights, panels=direct, geometry=geometry, form=form)


def with_solid_rows(
    layer: Layer, x: Value, geometry: Geometry, channels: int, fill: int = 0
) -> tuple[Value, Geometry]:
    """An image of few channels gets its lines' borders, and is widened to this many channels."""
    solid, border = (
        replace(geometry, borders=(*geometry.borders[:-1], (0, 0))),
        geometry.borders[-1],
    )
    if channels >= FEW_CHANNELS or geometry.kernel[-1] == 1 or not has_solid_rows(solid):
        solid, border = geometry, (0, 0)
    call, missing = made_by(x, KERNEL), channels - shape_of(x)[-1]
    if call and isinstance(kernel := call.attrs["kernel"], Interleave) and min(border) >= 0:
        fields = {"channels": channels, "border": border, "dtype": kernel.dtype, "fill": fill}
        return layer.call(Interleave, call.input(0), **fields), solid
    pads = border[0], 0, border[1], missing
    return layer.build("Pad", x, pads, layer.build.constant_like(fill, x), [-2, -1]), solid


def _winograd_form(layer: Layer, geometry: Geometry) -> Form | None:
    """The one that wins over a direct convolution, if there is one."""
    batch, *sizes, filters = map(estimate, layer.result)
    if min(layer.shape(1)[-2], filters // layer.node.attrs["group"]) < _FEWEST_WINOGRAD_CHANNELS:
        return None
    for form in Squares.forms(geometry):
        tiles = batch * math.prod(-(-size // form.tile) for size in sizes)
        if min(sizes) > form.tile and tiles >= _FEWEST_WINOGRAD_TILES[form.tile]:
            return form
    depth, axis = layer.shape(1)[-2], Lines.axis_of(geometry)
    if (
        min(depth, filters) < _FEWEST_LINE_CHANNELS
        or depth * math.prod(geometry.kernel) < _FEWEST_LINE_TERMS
    ):
        return None
    for form in Lines.forms(geometry)[:1]:
        is_long = sizes[axis] >= _FEWEST_IN_A_LINE * form.tile * geometry.dilations[axis]
        if is_long and batch * math.prod(sizes) >= form.tile * _FEWEST_LINES:
            return form
    return None
