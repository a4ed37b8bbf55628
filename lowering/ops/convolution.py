"""Convolutions: ONNX's channels-first forms, and the channels-last ones of the CPU path."""

import math
from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import Shape, TensorType, Type

from ..registry import op
from ..settings import varying
from .common import along, widened
from .elementwise import materialize
from .inference import expect, may_equal, numbers, shape_of
from .linalg import matmul
from .windows import Padding, Window, image_dims, image_shape

# Each tap is an operation to compile.
MOST_UNROLLED_TAPS, _TAPS_PER_STEP = 49, 16
_MOST_PATCH_TAPS = 9


def _check_bias(node: Node, filters: Dim) -> None:
    if (bias := node.optional(2)) is not None and bias.shape is not None:
        expect(len(bias.shape) == 1 and may_equal(bias.shape[0], filters))


def _conv_shape(node: Node) -> Shape:
    (batch, channels, spatial), group = image_dims(node), node.attrs["group"]
    if node.op == "Conv":
        filters, depth, *kernel = shape_of(node.input(1))
    else:
        *kernel, depth, filters = shape_of(node.input(1))
    expect(may_equal(channels, depth * group) and may_equal(filters // group * group, filters))
    _check_bias(node, filters)
    return image_shape(
        node, batch, filters, Window.of(node.attrs, numbers(kernel)).output_shape(spatial)
    )


def conv_work(x: Shape, weight: Shape, result: Shape) -> Shape:
    return *result, *weight[1:]


@op("Conv", axes="n*->n*", shape=_conv_shape, work=conv_work, parameters="w bias", sums=True)
def conv(x: Array, w: Array, bias: Array | None = None, *, group: int, **attrs: Any) -> Array:
    window = Window.of(attrs, w.shape[2:])
    window.output_shape(x.shape[2:])
    y = lax.conv_general_dilated(
        *_operands(x, w, bias),
        window.strides,
        window.padding(x.shape[2:]),
        rhs_dilation=window.dilations,
        feature_group_count=group,
    )
    return _add_bias(y, bias)


def _transposed_shape(node: Node) -> Shape:
    (batch, channels, spatial), group = image_dims(node), node.attrs["group"]
    depth, filters, *kernel = shape_of(node.input(1))
    expect(may_equal(channels, depth) and may_equal(depth // group * group, depth))
    _check_bias(node, filters * group)
    window = Window.of(node.attrs, numbers(kernel))
    return batch, filters * group, *window.transposed_shape(spatial, node.attrs)


@op(
    "ConvTranspose",
    axes="n*->n*",
    shape=_transposed_shape,
    work=lambda x, weight, result: (*x, *weight[1:]),
    parameters="w bias",
    sums=True,
)
def conv_transpose(
    x: Array, w: Array, bias: Array | None = None, *, group: int, **attrs: Any
) -> Array:
    window = Window.of(attrs, w.shape[2:])
    # (in, out / group, ...) becomes (out, in / group, ...).
    grouped = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
    kernel = grouped.reshape(-1, *grouped.shape[2:])
    y = _transposed(*_operands(x, kernel, bias), window, window.cropping(x.shape[2:], attrs), group)
    return _add_bias(y, bias)


def _transposed(x: Array, w: Array, window: Window, cropping: Padding, group: int) -> Array:
    """A convolution of the input, spread out by the strides, with the mirrored kernel."""
    axes = zip(x.shape[2:], window.strides, window.extents, cropping, strict=True)
    # ONNX's formula takes an empty axis to be spread over 1 - stride pixels, and XLA over none.
    padding = [
        (extent - 1 - before, extent - 1 - after - (size == 0) * (stride - 1))
        for size, stride, extent, (before, after) in axes
    ]
    return lax.conv_general_dilated(
        x,
        jnp.flip(w, tuple(range(2, w.ndim))),
        (1,) * len(cropping),
        padding,
        lhs_dilation=window.strides,
        rhs_dilation=window.dilations,
        feature_group_count=group,
    )


def _operands(x: Array, w: Array, bias: Array | None) -> tuple[Array, Array]:
    """In 16 bits, the sums could overflow where the bias brings them back."""
    return (x, w) if bias is None else (widened(x), widened(w))


def _add_bias(y: Array, bias: Array | None) -> Array:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ValueError(f"the bias must have {y.shape[1]} elements")
    return y if bias is None else (y + along(bias, 1, y.ndim)).astype(bias.dtype)


def _channels_last_work(x: Shape, weight: Shape, result: Shape) -> Shape:
    return *result, *weight[:-1]


@op(INTERNAL + "Conv", axes="n*->n*", shape=_conv_shape, work=_channels_last_work)
def conv_channels_last(x: Array, w: Array, *, group: int, **attrs: Any) -> Array:
    """`x` is (batch, *spatial, in) and `w` is (*kernel, in / group, out)."""
    window, last = Window.of(attrs, w.shape[:-2]), x.ndim - 1
    if 1 < group == x.shape[-1] == w.shape[-1]:
        return _depthwise(x, w, window)
    if group > 1 and math.prod(window.kernel) <= _MOST_PATCH_TAPS:
        return _grouped(x, w, window, group)
    padding, image = window.padding(x.shape[1:-1]), (0, last, *range(1, last))
    is_column = x.ndim == 4 and x.shape[2] == w.shape[1] == 1 != x.shape[1] and not any(padding[1])
    if x.ndim == 3 or is_column:
        # XLA's fast kernel is for images, and wants their rows long.
        row = {"strides": (1, window.strides[0]), "dilations": (1, window.dilations[0])}
        pads = 0, padding[0][0], 0, padding[0][1]
        x, w = (x[:, :, 0], w[:, 0]) if is_column else (x, w)
        y = conv_channels_last(x[:, None], w[None], group=group, pads=pads, **row)[:, 0]
        return y[:, :, None] if is_column else y
    return lax.conv_general_dilated(
        x,
        w,
        window.strides,
        padding,
        rhs_dilation=window.dilations,
        dimension_numbers=lax.ConvDimensionNumbers(
            image, (last, last - 1, *range(last - 1)), image
        ),
        feature_group_count=group,
    )


def _transposed_last_shape(node: Node) -> Shape:
    (batch, _, spatial), (*kernel, _, filters) = image_dims(node), shape_of(node.input(1))
    return batch, *Window.of(node.attrs, numbers(kernel)).transposed_shape(spatial, {}), filters


@op(
    INTERNAL + "ConvTranspose",
    axes="n*->n*",
    shape=_transposed_last_shape,
    work=_channels_last_work,
)
def conv_transpose_channels_last(x: Array, w: Array, *, group: int, **attrs: Any) -> Array:
    """With operands as for `conv_channels_last`. The pads are cropped, and may be negative."""
    window = Window.of(attrs, w.shape[:-2])
    kernel = jnp.moveaxis(w, (-1, -2), (0, 1))
    return jnp.moveaxis(
        _transposed(jnp.moveaxis(x, -1, 1), kernel, window, window.pads, group), 1, -1
    )


def _grouped(x: Array, w: Array, window: Window, group: int) -> Array:
    """A batch of matrix products over patches, which XLA runs faster than its convolution."""
    x = jnp.moveaxis(x.reshape(*x.shape[:-1], group, x.shape[-1] // group), -2, 0)
    rows = jnp.concatenate(list(window.taps(materialize(x), 2, 0)), -1)
    matrices = w.reshape(rows.shape[-1], group, -1).swapaxes(0, 1)
    y = matmul(rows.reshape(group, -1, rows.shape[-1]), matrices)
    return y.swapaxes(0, 1).reshape(*rows.shape[1:-1], w.shape[-1])


def _depthwise(x: Array, w: Array, window: Window) -> Array:
    """A weighted sum of shifted slices, which XLA runs many times faster than its convolution."""
    image, weights = widened(x), widened(w).reshape(-1, w.shape[-1])
    if len(weights) > MOST_UNROLLED_TAPS:
        return _looped_depthwise(image, weights, window).astype(x.dtype)
    taps = window.taps(image, first=1, fill=0)
    return reduce(jnp.add, (tap * weights[i] for i, tap in enumerate(taps))).astype(x.dtype)


def _looped_depthwise(x: Array, weights: Array, window: Window) -> Array:
    (batch, *sizes, channels), counts = x.shape, window.counts(x.shape[1:-1])
    padded = jnp.pad(x, [(0, 0), *window.padding(sizes), (0, 0)])
    spans = [(count - 1) * step + 1 for count, step in zip(counts, window.strides, strict=True)]
    offsets = np.multiply(list(np.ndindex(*window.kernel)), window.dilations, dtype=np.int32)

    def add_tap(sums: Array, tap: Any) -> tuple[Array, None]:
        (offset, weight), zero = tap, np.int32(0)
        seen = lax.dynamic_slice(padded, (zero, *offset, zero), (batch, *spans, channels))
        strided = lax.slice(seen, (0,) * x.ndim, seen.shape, (1, *window.strides, 1))
        return sums + strided * weight, None

    sums = varying(jnp.zeros((batch, *counts, channels), x.dtype))
    return lax.scan(add_tap, sums, (offsets, weights), unroll=_TAPS_PER_STEP)[0]


def _depthwise_types(node: Node) -> list[Type]:
    batch, channels, spatial = image_dims(node)
    window = Window.of(node.attrs, numbers(shape_of(node.input(1))[:-2]))
    return [TensorType(np.dtype(np.int32), (batch, *window.output_shape(spatial), channels))]


@op(INTERNAL + "IntegerDepthwiseConv", axes="n*->n*", types=_depthwise_types)
def integer_depthwise_conv(x: Array, w: Array, zero: Array, *, group: int, **attrs: Any) -> Array:
    """Depthwise on bytes with this zero point, which stay bytes until they are multiplied."""
    taps, weights = Window.of(attrs, w.shape[:-2]).taps(x, 1, zero), w.reshape(-1, group)
    sums = reduce(jnp.add, (tap * weights[i] for i, tap in enumerate(taps)))
    return jnp.subtract(sums, zero * reduce(jnp.add, weights))


def _patches_shape(node: Node) -> Shape:
    (batch, channels, spatial), window = image_dims(node), Window.of(node.attrs)
    return batch, *window.output_shape(spatial), channels * dims.product(window.kernel)


@op(INTERNAL + "Patches", axes="n*->n*", shape=_patches_shape)
def patches(x: Array, fill: Array, **attrs: Any) -> Array:
    """Each window laid out in a row, which makes a convolution one matrix product."""
    return jnp.concatenate(list(Window.of(attrs).taps(x, 1, fill)), -1)
