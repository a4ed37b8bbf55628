"""Convolutions: ONNX's channels-first forms, and the channels-last ones of the CPU path."""

from __future__ import annotations

from functools import reduce
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir import INTERNAL

from ..registry import op
from ..settings import varying
from ..windows import Window
from .common import along, widened
from .elementwise import materialize
from .linalg import matmul

# Each tap is an operation to compile.
MOST_UNROLLED_TAPS, _TAPS_PER_STEP = 49, 16


@op("Conv")
def conv(x: Array, w: Array, bias: Array | None = None, *, group: int, **attrs: Any) -> Array:
    window = Window.of(attrs, w.shape[2:])
    window.output_shape(x.shape[2:])
    y = lax.conv_general_dilated(
        x,
        w,
        window.strides,
        window.padding(x.shape[2:]),
        rhs_dilation=window.dilations,
        feature_group_count=group,
    )
    return _add_bias(y, bias)


@op("ConvTranspose")
def conv_transpose(
    x: Array, w: Array, bias: Array | None = None, *, group: int, **attrs: Any
) -> Array:
    window, sizes = Window.of(attrs, w.shape[2:]), x.shape[2:]
    explicit = window.auto_pad in ("NOTSET", "VALID") and not attrs.get("output_shape")
    full, wanted = window.uncropped_shape(sizes, attrs), window.transposed_shape(sizes, attrs)
    padding = []
    for axis, extent in enumerate(window.extents):
        excess: Any = full[axis] - wanted[axis]
        # An output larger than the windows reach grows at the end.
        crop = window.pads[axis][0] if explicit else window.split(max(excess, 0))[0]
        dilated = (sizes[axis] - 1) * window.strides[axis] + 1
        padding.append((extent - 1 - crop, wanted[axis] + crop - dilated))

    # (in, out / group, ...) becomes (out, in / group, ...), and the kernel is mirrored.
    grouped = w.reshape(group, -1, *w.shape[1:]).swapaxes(1, 2)
    kernel = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), tuple(range(2, w.ndim)))
    y = lax.conv_general_dilated(
        x,
        kernel,
        (1,) * len(sizes),
        padding,  # type: ignore[arg-type]
        lhs_dilation=window.strides,
        rhs_dilation=window.dilations,
        feature_group_count=group,
    )
    return _add_bias(y, bias)


def _add_bias(y: Array, bias: Array | None) -> Array:
    if bias is not None and bias.shape != y.shape[1:2]:
        raise ValueError(f"the bias must have {y.shape[1]} elements")
    return y if bias is None else y + along(bias, 1, y.ndim)


@op(INTERNAL + "Conv")
def conv_channels_last(x: Array, w: Array, *, group: int, **attrs: Any) -> Array:
    """`x` is (batch, *spatial, in) and `w` is (*kernel, in / group, out)."""
    window, last = Window.of(attrs, w.shape[:-2]), x.ndim - 1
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


@op(INTERNAL + "DepthwiseConv")
def depthwise_conv(x: Array, w: Array, *, group: int, **attrs: Any) -> Array:
    """The same with one channel in each group, as a weighted sum of shifted slices."""
    window, weights = Window.of(attrs, w.shape[:-2]), widened(w).reshape(-1, w.shape[-1])
    image = widened(x)
    if (copies := w.shape[-1] // group) > 1:
        image = materialize(jnp.repeat(materialize(image), copies, -1))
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


@op(INTERNAL + "UnrolledConv")
def unrolled_conv(x: Array, w: Array, *, group: int, **attrs: Any) -> Array:
    """The same without groups, for so few taps and channels that one loop can do them all."""
    taps = Window.of(attrs, w.shape[:-2]).taps(widened(x), first=1, fill=0)
    planes = (tap[..., channel, None] for tap in taps for channel in range(x.shape[-1]))
    weights = widened(w).reshape(-1, w.shape[-1])
    return reduce(jnp.add, (plane * weights[i] for i, plane in enumerate(planes))).astype(x.dtype)


@op(INTERNAL + "IntegerDepthwiseConv")
def integer_depthwise_conv(x: Array, w: Array, zero: Array, *, group: int, **attrs: Any) -> Array:
    """Depthwise on bytes with this zero point, which stay bytes until they are multiplied."""
    taps, weights = Window.of(attrs, w.shape[:-2]).taps(x, 1, zero), w.reshape(-1, group)
    sums = reduce(jnp.add, (tap * weights[i] for i, tap in enumerate(taps)))
    return jnp.subtract(sums, zero * reduce(jnp.add, weights))


@op(INTERNAL + "Patches")
def patches(x: Array, fill: Array | int = 0, **attrs: Any) -> Array:
    """Each window laid out in a row, which makes a convolution one matrix product."""
    window = Window.of(attrs)
    if x.ndim > 3 or (count := window.counts(x.shape[1:2])[0]) >= window.kernel[0]:
        return jnp.concatenate(list(window.taps(x, 1, fill)), -1)
    # A short signal has fewer windows than its kernel has taps.
    (stride,), (extent,) = window.strides, window.extents
    x = jnp.pad(x, [(0, 0), *window.padding(x.shape[1:2]), (0, 0)], constant_values=fill)
    starts = range(0, count * stride, stride)
    windows = [lax.slice_in_dim(x, at, at + extent, window.dilations[0], 1) for at in starts]
    return jnp.stack(windows, 1).reshape(x.shape[0], count, -1)


@op(INTERNAL + "GroupedConv")
def grouped_conv(x: Array, w: Array, *, group: int, **attrs: Any) -> Array:
    """Many small groups, as a batch of matrix products over patches."""
    x = jnp.moveaxis(x.reshape(*x.shape[:-1], group, -1), -2, 0)
    taps = Window.of(attrs, w.shape[:-2]).taps(materialize(x), 2, 0)
    rows = jnp.concatenate(list(taps), -1)
    matrices = w.reshape(rows.shape[-1], group, -1).swapaxes(0, 1)
    y = matmul(rows.reshape(group, -1, rows.shape[-1]), matrices)
    return y.swapaxes(0, 1).reshape(*rows.shape[1:-1], w.shape[-1])
