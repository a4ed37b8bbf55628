"""Shapes of convolution, pooling, normalisation and resizing."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import Shape, TensorType, Type
from onnxjit.lowering.ops.common import axis_index, axis_indices
from onnxjit.lowering.ops.resize import resized_sizes
from onnxjit.lowering.ops.windows import Window

from .rules import (
    expect,
    fresh_shape,
    may_equal,
    numbers,
    numbers_in,
    shape_of,
    shape_rule,
    sizes_in,
    type_rule,
)

_POOLS = ("AveragePool", "LpPool", "MaxPool")
_GLOBAL_POOLS = ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")


def _image(node: Node) -> tuple[Dim, Dim, Shape]:
    """The batch size, channels and spatial dims of the first operand, in either layout."""
    shape = shape_of(node.input(0))
    expect(len(shape) >= 2)
    if node.op.startswith(INTERNAL):
        return shape[0], shape[-1], shape[1:-1]
    return shape[0], shape[1], shape[2:]


def _as_image(node: Node, batch: Dim, channels: Dim, spatial: Sequence[Dim]) -> Shape:
    return (
        (batch, *spatial, channels) if node.op.startswith(INTERNAL) else (batch, channels, *spatial)
    )


def _check_bias(node: Node, filters: Dim) -> None:
    if (bias := node.optional(2)) is not None and bias.shape is not None:
        expect(len(bias.shape) == 1 and may_equal(bias.shape[0], filters))


@shape_rule("Conv", INTERNAL + "Conv")
def conv(node: Node) -> Shape:
    (batch, channels, spatial), group = _image(node), node.attrs["group"]
    if node.op == "Conv":
        filters, depth, *kernel = shape_of(node.input(1))
    else:
        *kernel, depth, filters = shape_of(node.input(1))
    expect(may_equal(channels, depth * group) and may_equal(filters // group * group, filters))
    _check_bias(node, filters)
    return _as_image(
        node, batch, filters, Window.of(node.attrs, numbers(kernel)).output_shape(spatial)
    )


@type_rule(INTERNAL + "IntegerDepthwiseConv")
def integer_depthwise_conv(node: Node) -> list[Type]:
    batch, channels, spatial = _image(node)
    window = Window.of(node.attrs, numbers(shape_of(node.input(1))[:-2]))
    return [TensorType(np.dtype(np.int32), (batch, *window.output_shape(spatial), channels))]


@shape_rule(INTERNAL + "Patches")
def patches(node: Node) -> Shape:
    (batch, channels, spatial), window = _image(node), Window.of(node.attrs)
    return batch, *window.output_shape(spatial), channels * dims.product(window.kernel)


@shape_rule(INTERNAL + "ConvTranspose")
def conv_transpose_channels_last(node: Node) -> Shape:
    (batch, _, spatial), (*kernel, _, filters) = _image(node), shape_of(node.input(1))
    return batch, *Window.of(node.attrs, numbers(kernel)).transposed_shape(spatial, {}), filters


@shape_rule("ConvTranspose")
def conv_transpose(node: Node) -> Shape:
    (batch, channels, spatial), group = _image(node), node.attrs["group"]
    depth, filters, *kernel = shape_of(node.input(1))
    expect(may_equal(channels, depth) and may_equal(depth // group * group, depth))
    _check_bias(node, filters * group)
    window = Window.of(node.attrs, numbers(kernel))
    return batch, filters * group, *window.transposed_shape(spatial, node.attrs)


@shape_rule(*_POOLS, *(INTERNAL + op for op in _POOLS))
def pool(node: Node) -> Shape:
    batch, channels, spatial = _image(node)
    return _as_image(node, batch, channels, Window.of(node.attrs).output_shape(spatial))


@shape_rule(*_GLOBAL_POOLS, *(INTERNAL + op for op in _GLOBAL_POOLS))
def global_pool(node: Node) -> Shape:
    batch, channels, spatial = _image(node)
    return _as_image(node, batch, channels, [1] * len(spatial))


@shape_rule("BatchNormalization")
def batch_norm(node: Node) -> list[Shape]:
    shape = shape_of(node.input(0))
    return [shape, *[shape[1:2] if len(shape) > 1 else (1,)] * 4]


@shape_rule("LayerNormalization")
def layer_norm(node: Node) -> list[Shape]:
    shape = shape_of(node.input(0))
    axis = axis_index(node.attrs["axis"], len(shape))
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistics, statistics]


@shape_rule("Resize")
def resize(node: Node) -> Shape:
    shape = shape_of(node.input(0))
    axes = axis_indices(node.attrs.get("axes", range(len(shape))), len(shape))
    new = dict(zip(axes, _resized(node, tuple(shape[axis] for axis in axes)), strict=True))
    return tuple(new.get(axis, dim) for axis, dim in enumerate(shape))


def _resized(node: Node, old: Shape) -> Sequence[Dim]:
    scales, sizes, policy = (
        node.optional(2),
        node.optional(3),
        node.attrs["keep_aspect_ratio_policy"],
    )
    if sizes is not None and sizes.shape != (0,):
        if policy == "stretch":
            return sizes_in(sizes)
        if sizes.constant is not None and all(isinstance(dim, int) for dim in old):
            return resized_sizes(numbers(old), None, numbers_in(sizes), policy)[0]
    elif scales is not None and scales.constant is not None:
        pairs = zip(old, scales.constant.reshape(-1, 1), strict=True)
        return [
            resized_sizes([dim], scale, None, policy)[0][0]
            if isinstance(dim, int)
            else _scaled(dim, scale.item())
            for dim, scale in pairs
        ]
    return fresh_shape(len(old))


def _scaled(dim: Dim, scale: float) -> Dim:
    """Only scales that float32 applies without rounding have a formula."""
    numerator, denominator = scale.as_integer_ratio()
    return dim * numerator // denominator if 1 in (numerator, denominator) else dims.fresh()


@shape_rule("STFT")
def stft(node: Node) -> Shape:
    (batch, samples, *_), (step,) = shape_of(node.input(0)), sizes_in(node.input(1))
    window, given = node.optional(2), node.optional(3)
    (size,) = sizes_in(given) if given else shape_of(window) if window else (samples,)
    return batch, (samples - size) // step + 1, size // 2 + 1 if node.attrs["onesided"] else size, 2
