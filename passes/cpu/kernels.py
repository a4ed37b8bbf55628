"""Choosing a kernel for each canonical layer. What has none keeps its ordinary rule."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.dims import Dim, Expr, estimate
from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.types import bounded_shape, static_shape
from onnxjit.lowering.cpu.call import KERNEL
from onnxjit.lowering.cpu.codegen.isa import Isa, host_isa
from onnxjit.lowering.cpu.kernel import Kernel, Sizes, UnfitOperands
from onnxjit.lowering.cpu.kernels.addresses import Geometry
from onnxjit.lowering.cpu.kernels.attention import Attention
from onnxjit.lowering.cpu.kernels.channelwise import Depthwise, Pool
from onnxjit.lowering.cpu.kernels.convolution import (
    TAPS_BY_PHASE,
    Convolution,
    Dense,
    has_solid_rows,
)
from onnxjit.lowering.cpu.kernels.images import GlobalPool, GroupNorm
from onnxjit.lowering.cpu.kernels.matmul import MatMul
from onnxjit.lowering.cpu.kernels.panels import PACK, Panels
from onnxjit.lowering.cpu.kernels.rows import Lookup, Norm, Softmax
from onnxjit.lowering.cpu.kernels.tile import BYTES, FLOATS, HALVES, WIDENED, Dot
from onnxjit.lowering.cpu.kernels.transforms import WINOGRAD_WEIGHTS
from onnxjit.lowering.cpu.kernels.transpose import Interleave, Transpose
from onnxjit.lowering.cpu.kernels.winograd import Winograd, suits_winograd
from onnxjit.lowering.ops.pooling import window_counts
from onnxjit.lowering.ops.windows import Window

from ..canonical.layout import CHANNELS_FIRST, last_behind
from ..driver import Rewrite, Rewriter, rewrite
from ..matching import made_by
from ..patterns.attention import before_heads
from ..prologue import is_stored
from ..simplify.no_ops import permutation
from .halves import stays_narrow

# With fewer channels than this, a tap is too brief to be worth an address of its own.
_FEW_CHANNELS = 16
_FEWEST_WINOGRAD_CHANNELS = 16
# For each size of tile. Its weights are larger, and reading them pays only over enough tiles.
_FEWEST_WINOGRAD_TILES = {4: 36, 2: 25}
# Smaller than this, XLA's fused loops are as fast.
_FEWEST_TRANSPOSED, _LEAST_PRODUCT = 2**13, 2**9
_MOST_INTERLEAVED = 4
# A packed product sums its terms one after another, and more than this would lose digits.
_DEEPEST = 2**15
_LONG_COLUMN = 2**20


@dataclass(frozen=True)
class Layer:
    """A node of bounded shapes, and the means to replace it."""

    node: Node
    build: Rewriter
    isa: Isa
    threads: int | None

    def shape(self, index: int) -> Sizes:
        return bounded_shape(self.node.input(index).type) or ()

    @property
    def result(self) -> Sizes:
        return bounded_shape(self.node.output.type) or ()

    def is_stored(self, value: Value) -> bool:
        return self.build.is_fixed(value) and is_stored(value)

    def call(self, kind: Callable[..., Kernel], *operands: Value | None, **fields: Any) -> Value:
        kernel = kind(isa=self.isa, **fields)
        kernel.result([x.type for x in operands if x])
        return self.build(KERNEL, *operands, kernel=kernel, threads=self.threads)

    def packed(self, weight: Value, panels: Panels) -> Value:
        return self.build(PACK, weight, panels=panels)


_HALF_PRODUCT, _BYTE_PRODUCT = INTERNAL + "MatMul", INTERNAL + "SignedMatMul"
_Chooser = Callable[[Layer], Value | None]
_CHOOSERS: dict[str, _Chooser] = {}


def _chooses(*ops: str) -> Callable[[_Chooser], _Chooser]:
    def register(chooser: _Chooser) -> _Chooser:
        _CHOOSERS.update(dict.fromkeys(ops, chooser))
        return chooser

    return register


def select_kernels(threads: int | None) -> Rewrite:
    """A rewrite that puts kernels in place of layers. `threads` is the most that each may use."""

    @rewrite(*_CHOOSERS)
    def select(node: Node, build: Rewriter) -> Value | None:
        shapes = [bounded_shape(value.type) for value in (*node.operands, *node.results)]
        if len(node.outputs) > 1 or any(shape is None or 0 in shape for shape in shapes):
            return None
        is_single = all(value.dtype == np.float32 for value in node.operands)
        runs_once = all(map(build.is_fixed, node.operands))
        if runs_once or not (is_single or node.op in (_HALF_PRODUCT, _BYTE_PRODUCT, "Gather")):
            return None
        isa = host_isa()
        try:
            return None if isa is None else _CHOOSERS[node.op](Layer(node, build, isa, threads))
        except UnfitOperands:
            # Inference does not compare symbolic dims. The node's own rule will.
            return None

    return select


@_chooses("MatMul")
def _product(layer: Layer) -> Value | None:
    (a, b), build = layer.node.operands, layer.build
    *batch, rows, columns = (1, 1, *layer.result)
    depth = layer.shape(0)[-1]
    # One column would use one lane of each vector.
    if columns == 1 and estimate(math.prod(layer.shape(0))) >= _LONG_COLUMN:
        return None
    if layer.is_stored(b) and b.rank == 2 and layer.shape(1)[0] == depth and depth <= _DEEPEST:
        return _dense(layer, a, _float_dot(b))
    # XLA dequantises a weight as it multiplies.
    if (build.is_fixed(b) and not layer.is_stored(b)) or 1 in (a.rank, b.rank):
        return None
    swapped = _with_last_axes_swapped(b)
    if b.rank == 2:
        return layer.call(MatMul, a, swapped or b, transposed=bool(swapped), is_batched=False)
    if not _may_reach(rows * columns * depth, min(_LEAST_PRODUCT, estimate(math.prod(batch)))):
        return None
    operands = (_with_rank(x, len(layer.result), build) for x in (a, swapped or b))
    return layer.call(MatMul, *operands, transposed=bool(swapped))


def _may_reach(count: Dim, least: int) -> bool:
    return isinstance(count, Expr) or count >= least


def _with_rank(x: Value, rank: int, build: Rewriter) -> Value:
    return x if x.rank == rank else build("Unsqueeze", x, list(range(rank - (x.rank or 0))))


def _float_dot(weight: Value) -> Dot:
    return WIDENED if stays_narrow(weight) else FLOATS


def _dense(layer: Layer, x: Value, dot: Dot) -> Value | None:
    """The product of this and the layer's weight."""
    weight, shape = layer.node.input(1), layer.shape(1)
    fits = (
        x.dtype == dot.left
        and (weight.dtype == dot.right or dot == WIDENED)
        and x.rank != 1
        and len(shape) == 2
    )
    if not (fits and dot.is_in(layer.isa) and layer.is_stored(weight)) or shape[0] % dot.terms:
        return None
    panels = Panels.choose(layer.isa, shape[0], shape[1], dot=dot)
    return layer.call(Dense, x, layer.packed(weight, panels), panels=panels)


@_chooses(_HALF_PRODUCT)
def _half_product(layer: Layer) -> Value | None:
    return _dense(layer, layer.build("Cast", layer.node.input(0), to=TensorProto.BFLOAT16), HALVES)


@_chooses(_BYTE_PRODUCT)
def _byte_product(layer: Layer) -> Value | None:
    """What the zero points take off the sums is left to the epilogue."""
    build, zero = layer.build, layer.node.optional(3)
    if layer.node.optional(4) or (zero is not None and zero.shape not in ((), (1,))):
        return None
    y = _dense(layer, layer.node.input(0), BYTES)
    if y is None or zero is None:
        return y
    return build(
        "Sub", y, build("Mul", build("Cast", zero, to=TensorProto.INT32), layer.node.input(2))
    )


def _with_last_axes_swapped(value: Value) -> Value | None:
    """The tensor that this is a transposed copy of."""
    transpose, rank = made_by(value, "Transpose"), value.rank or 0
    if rank == 3 and (last := last_behind(value)):
        return last
    swaps = transpose and permutation(transpose) == [*range(rank - 2), rank - 1, rank - 2]
    return transpose.input(0) if transpose and swaps else None


@_chooses(INTERNAL + "Conv", INTERNAL + "ConvTranspose")
def _convolution(layer: Layer) -> Value | None:
    (x, w), build, groups = layer.node.operands, layer.build, layer.node.attrs["group"]
    (_, *sizes, channels), (*kernel, depth, filters) = layer.shape(0), layer.shape(1)
    window, taps = Window.of(layer.node.attrs, kernel), math.prod(kernel)
    if layer.node.op == INTERNAL + "Conv":
        geometry = Geometry.of(window, window.padding(sizes))
    else:
        geometry = Geometry.of(window, window.pads, transposed=True)
    if not geometry.is_modest:
        return None
    if 1 < groups == channels == filters and not geometry.transposed:
        w = build("Reshape", w, [taps, channels])
        return layer.call(Depthwise, x, w, geometry=geometry, channels=channels)

    solid = replace(geometry, borders=(*geometry.borders[:-1], (0, 0)))
    if channels < _FEW_CHANNELS and groups == 1 and kernel[-1] > 1 and has_solid_rows(solid):
        x, geometry = _with_border(layer, x, geometry.borders[-1]), solid
    panels = Panels.choose(layer.isa, taps * depth, filters // groups, groups, _float_dot(w))
    by_tap = build("Reshape", w, [taps, depth, filters])
    if geometry.transposed:
        by_tap = build(TAPS_BY_PHASE, by_tap, geometry=geometry)
    if (
        groups == 1
        and panels.dot == FLOATS
        and layer.is_stored(w)
        and (tile := _winograd_tile(layer, geometry))
    ):
        panels = Panels.choose(layer.isa, depth, filters)
        direct, transformed = (replace(panels, depth=n * depth) for n in (taps, (tile + 2) ** 2))
        weights = (
            layer.packed(by_tap, direct),
            layer.packed(build(WINOGRAD_WEIGHTS, w, tile=tile), transformed),
        )
        return layer.call(Winograd, x, *weights, panels=direct, geometry=geometry, tile=tile)
    return layer.call(
        Convolution, x, layer.packed(by_tap, panels), panels=panels, geometry=geometry
    )


def _with_border(layer: Layer, x: Value, border: tuple[int, int]) -> Value:
    """The image with zeros before and after each line."""
    call = made_by(x, KERNEL)
    if call and isinstance(kernel := call.attrs["kernel"], Interleave) and min(border) >= 0:
        return layer.call(Interleave, call.input(0), channels=kernel.channels, border=border)
    return layer.build("Pad", x, border, None, [-2])


def _winograd_tile(layer: Layer, geometry: Geometry) -> int | None:
    """The size of tile at which Winograd's form wins, if there is one."""
    batch, *sizes, filters = map(estimate, layer.result)
    if not suits_winograd(geometry) or min(layer.shape(0)[-1], filters) < _FEWEST_WINOGRAD_CHANNELS:
        return None
    for tile, fewest in _FEWEST_WINOGRAD_TILES.items():
        if min(sizes) > tile and batch * math.prod(-(-size // tile) for size in sizes) >= fewest:
            return tile
    return None


@_chooses(INTERNAL + "MaxPool", INTERNAL + "AveragePool")
def _pool(layer: Layer) -> Value | None:
    (_, *sizes, channels), attrs = layer.shape(0), layer.node.attrs
    window, largest = Window.of(attrs), layer.node.op == INTERNAL + "MaxPool"
    if not (geometry := Geometry.of(window, window.covering(sizes))).is_modest:
        return None
    y = layer.call(Pool, layer.node.input(0), geometry=geometry, channels=channels, largest=largest)
    if largest:
        return y
    # Where a size varies, all the windows have the same count.
    sizes = list(map(estimate, sizes))
    counts = reduce(np.multiply.outer, window_counts(window, sizes, attrs["count_include_pad"]))
    divisors = counts.flat[0] if (counts == counts.flat[0]).all() else counts[..., None]
    return layer.build("Div", y, np.float32(divisors))


@_chooses(INTERNAL + "GlobalAveragePool", INTERNAL + "GlobalMaxPool")
def _global_pool(layer: Layer) -> Value:
    return layer.call(GlobalPool, layer.node.input(0), largest="Max" in layer.node.op)


@_chooses(INTERNAL + "Norm", "Softmax")
def _rowwise(layer: Layer) -> Value | None:
    x, attrs, rank = layer.node.input(0), layer.node.attrs, len(layer.result)
    if not rank or attrs.get("axis", -1) not in (-1, rank - 1):
        return None
    rows = _with_rank(x, max(rank, 2), layer.build)
    y = layer.call(Softmax, rows) if layer.node.op == "Softmax" else layer.call(Norm, rows, **attrs)
    return layer.build("Reshape", y, layer.result)


@_chooses(INTERNAL + "GroupNormalization")
def _group_norm(layer: Layer) -> Value:
    attrs = layer.node.attrs
    size = layer.result[-1] // attrs["num_groups"]
    return layer.call(GroupNorm, layer.node.input(0), group_size=size, epsilon=attrs["epsilon"])


@_chooses(INTERNAL + "Attention")
def _attention(layer: Layer) -> Value:
    """The kernel reads heads that lie side by side where they are, and can write them so."""
    node, build, attrs = layer.node, layer.build, layer.node.attrs
    q, k, v = (before_heads(x) or x for x in node.operands[:3])
    key_size, value_size = (
        shape[-1] // attrs["shared_heads"] if len(shape) == 3 else shape[-1]
        for shape in map(layer.shape, (1, 2))
    )
    y = layer.call(
        Attention,
        *(q, k, v, *node.operands[3:]),
        key_size=key_size,
        value_size=value_size,
        has_bias=len(node.operands) > 3,
        bias_per_query=len(node.operands) > 3 and layer.shape(3)[2] != 1,
        **attrs,
    )
    if y.rank == node.output.rank:
        return y
    return build("Transpose", build("Reshape", y, [0, 0, attrs["heads"], -1]), perm=[0, 2, 1, 3])


@_chooses("Gather")
def _lookup(layer: Layer) -> Value | None:
    """Of embeddings in a bucket, where XLA would look the padding up too."""
    (table, indices), build = layer.node.operands, layer.build
    match static_shape(table.type), static_shape(indices.type), table.dtype:
        case (rows, _), None, np.float32 if layer.node.attrs["axis"] in (0, -2) and rows < 2**31:
            checked = build(INTERNAL + "CheckedIndex", indices, rows)
            return layer.call(Lookup, build("Cast", checked, to=TensorProto.INT32), table)
    return None


@_chooses("Transpose", CHANNELS_FIRST)
def _transpose(layer: Layer) -> Value | None:
    x, shape, rank = layer.node.input(0), layer.shape(0), len(layer.result)
    channels_first = [0, rank - 1, *range(1, rank - 1)]
    perm = permutation(layer.node) if layer.node.op == "Transpose" else channels_first
    moved = [axis for axis in perm or () if shape[axis] != 1]
    if perm and moved == sorted(moved):
        return layer.build("Reshape", x, layer.result)
    if perm is None or not _may_reach(math.prod(shape), _FEWEST_TRANSPOSED):
        return None
    if (runs := _swapped_runs(perm)) is None:
        return _transposed_twice(layer, perm)
    rows, columns = math.prod(shape[runs[0] : runs[1]]), math.prod(shape[runs[1] :])
    has_few_planes = runs == (1, 2) and rows in range(2, _MOST_INTERLEAVED + 1)
    if has_few_planes and _may_reach(shape[-1], layer.isa.lanes):
        return layer.call(Interleave, x, channels=rows)
    if not all(_may_reach(side, _MOST_INTERLEAVED) for side in (rows, columns)):
        return None
    matrices = layer.build("Reshape", x, [-1, rows, columns])
    return layer.build("Reshape", layer.call(Transpose, matrices), layer.result)


def _transposed_twice(layer: Layer, perm: list[int]) -> Value | None:
    """A kernel puts the right axis last, and XLA then moves whole rows."""
    last, shape = perm[-1], layer.shape(0)
    if not all(_may_reach(n, layer.isa.lanes) for n in (shape[last], math.prod(shape[last + 1 :]))):
        return None
    order = [*(axis for axis in range(len(perm)) if axis != last), last]
    x = layer.build("Transpose", layer.node.input(0), perm=order)
    return layer.build("Transpose", x, perm=[order.index(axis) for axis in perm])


def _swapped_runs(perm: list[int]) -> tuple[int, int] | None:
    """Where the last two runs of axes start, if the permutation only swaps those."""
    for first, second in enumerate(perm):
        if first != second:
            swaps = perm[first:] == [*range(second, len(perm)), *range(first, second)]
            return (first, second) if swaps else None
    return None
