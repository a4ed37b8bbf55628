"""Reading images at computed coordinates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.types import NDArray

from ..registry import Ints, op
from ..settings import varying
from ..windows import Window
from .common import along, ints, widened
from .elementwise import materialize
from .indexing import checked

# Along one axis: the pixels that a sample reads, each with its weight.
Taps = Sequence[tuple[Array, Array]]
# With more, float32 could not number the samples of a RoiAlign bin.
_FINEST_SAMPLING = 2**12

_CUBIC = -0.75


def _taps(at: Array, mode: str) -> Taps:
    if mode == "nearest":
        return [(jnp.rint(at), jnp.ones_like(at))]
    low = jnp.floor(at)
    if mode == "linear":
        return [(low, 1 - (at - low)), (low + 1, at - low)]
    if mode != "cubic":
        raise ValueError(f"mode cannot be {mode!r}")
    near, far = np.array([_CUBIC + 2, -_CUBIC - 3, 0, 1]), _CUBIC * np.array([1, -5, 8, -4])
    return [
        (low + step, jnp.polyval(polynomial.astype(at.dtype), jnp.abs(at - low - step)))
        for step, polynomial in zip(range(-1, 3), (far, near, near, far), strict=True)
    ]


def _terms(image: Array, axes: Sequence[Taps]) -> Iterator[Array]:
    """The weighted pixels of a channels-last image. Those outside it are 0."""
    for corner in itertools.product(*axes):
        pairs = zip(corner, image.shape, strict=False)
        inside = reduce(jnp.logical_and, ((at >= 0) & (at < size) for (at, _), size in pairs))
        # Fused, XLA would work out each position and weight anew for every channel.
        index = tuple(materialize(at.astype(np.int32)) for at, _ in corner)
        weight = materialize(reduce(jnp.multiply, (weight for _, weight in corner)))
        inside, pixels = materialize(inside), image.at[index].get(mode="clip")
        yield jnp.where(inside[..., None], pixels * weight[..., None], 0)


def _interpolated(image: Array, axes: Sequence[Taps]) -> Array:
    return materialize(reduce(jnp.add, _terms(materialize(image), axes)))


def _mirrored(pixel: Array, size: int, align_corners: int) -> Array:
    period = max(2 * (size - align_corners), 1)
    folded = pixel % period
    return jnp.minimum(folded, period - folded - (not align_corners))


@op("AffineGrid", static="size")
def affine_grid(theta: Array, size: NDArray, *, align_corners: int) -> Array:
    def centres(count: int) -> NDArray:
        edge = 1 if align_corners else 1 - 1 / max(count, 1)
        return np.linspace(-edge, edge, count, dtype=widened(theta).dtype)

    planes = jnp.meshgrid(*map(centres, ints(size)[2:]), indexing="ij")
    points = jnp.stack([*planes[::-1], jnp.ones_like(planes[0])], -1)
    grid = jnp.einsum("nij,...j->n...i", widened(theta), points)
    return grid.astype(theta.dtype)


@op("GridSample")
def grid_sample(
    x: Array, grid: Array, *, mode: str, padding_mode: str, align_corners: int
) -> Array:
    sizes = x.shape[2:]
    if (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), len(sizes)):
        raise ValueError("the grid does not fit the input")

    def along_axis(unit: Array, size: int) -> Taps:
        at = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        match padding_mode:
            case "zeros":
                return _taps(at, mode)
            case "border":
                return [(jnp.clip(pixel, 0, size - 1), w) for pixel, w in _taps(at, mode)]
            case "reflection":
                return [(_mirrored(pixel, size, align_corners), w) for pixel, w in _taps(at, mode)]
        raise ValueError(f"padding_mode cannot be {padding_mode!r}")

    def sample(image: Array, points: Array) -> Array:
        # The grid lists the coordinates from the last axis to the first.
        axes = [along_axis(points[..., -1 - axis], size) for axis, size in enumerate(sizes)]
        return _interpolated(image, axes)

    y = jax.vmap(sample)(jnp.moveaxis(widened(x), 1, -1), widened(grid))
    return jnp.moveaxis(y, -1, 1).astype(x.dtype)


@op("DeformConv")
def deform_conv(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    group: int,
    offset_group: int,
    **attrs: Any,
) -> Array:
    window, (batch, channels, *sizes) = Window.of(attrs, w.shape[2:]), x.shape
    counts, taps, rank = window.counts(sizes), math.prod(window.kernel), len(sizes)
    positions = np.indices(window.kernel).reshape(rank, taps)

    def sample(image: Array, shifts: Array) -> Array:
        axes = []
        for axis, (before, _) in enumerate(window.pads):
            starts = along(np.arange(counts[axis]) * window.strides[axis], axis + 1, rank + 1)
            regular = starts - before + along(positions[axis] * window.dilations[axis], 0, rank + 1)
            axes.append(_taps(regular.astype(shifts.dtype) + shifts[:, axis], "linear"))
        return _interpolated(jnp.moveaxis(image, 0, -1), axes)

    images = widened(x).reshape(batch * offset_group, channels // offset_group, *sizes)
    columns = jax.vmap(sample)(images, widened(offsets).reshape(len(images), taps, rank, *counts))
    if mask is not None:
        columns = columns * mask.reshape(*columns.shape[:-1], 1)
    patches = jnp.moveaxis(columns, -1, 1).reshape(batch, group, w.shape[1] * taps, *counts)
    filters = widened(w).reshape(group, len(w) // group, -1)
    y = jnp.einsum("ngk...,gfk->ngf...", patches, filters)
    y = y.reshape(batch, len(w), *counts)
    return (y if bias is None else y + along(bias, 1, y.ndim)).astype(x.dtype)


@op("RoiAlign")
def roi_align(
    x: Array,
    rois: Array,
    image_indices: Array,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Array:
    if not 0 <= sampling_ratio <= _FINEST_SAMPLING:
        raise ValueError(f"sampling_ratio must be from 0 to {_FINEST_SAMPLING}")
    images, bins = jnp.moveaxis(widened(x), 1, -1), np.array([output_height, output_width])
    shift = {"half_pixel": 0.5, "output_half_pixel": 0.0}[coordinate_transformation_mode]
    combine = {"avg": jnp.add, "max": jnp.maximum}[mode]

    def pool(roi: Array, index: Array) -> Array:
        start, end = roi.reshape(2, 2)[:, ::-1] * spatial_scale - shift
        extent = end - start if shift else jnp.maximum(end - start, 1)
        step = extent / lax.optimization_barrier(jnp.asarray(bins, roi.dtype))
        grid = jnp.full(2, sampling_ratio, roi.dtype) if sampling_ratio else jnp.ceil(step)
        count = sampling_ratio**2 or jnp.maximum(grid, 0).prod().astype(np.int32)

        def add_sample(number: Array, total: Array) -> Array:
            axes: list[Taps] = [[(index, jnp.ones((), roi.dtype))]]
            for axis, cell in enumerate(jnp.divmod(number.astype(roi.dtype), grid[1])):
                edges = start[axis] + jnp.arange(bins[axis], dtype=roi.dtype) * step[axis]
                at = along(edges + (cell + 0.5) * step[axis] / grid[axis], axis, 2)
                axes.append(_clamped_taps(at, x.shape[2 + axis]))
            value = reduce(combine, _terms(images, axes))
            return jnp.where(number == 0, value, combine(total, value))

        blank = varying(jnp.zeros((*bins, x.shape[1]), roi.dtype))
        total: Array = lax.fori_loop(0, count, add_sample, blank)
        return total / jnp.maximum(count, 1) if mode == "avg" else total

    pooled = jax.vmap(pool)(widened(rois), checked(image_indices, len(x)))
    return jnp.moveaxis(pooled, -1, 1).astype(x.dtype)


def _clamped_taps(at: Array, size: int) -> Taps:
    """Up to a pixel outside the image, RoiAlign reads its edge. Further out it reads 0."""
    near = (at >= -1) & (at <= size)
    return [(pixel, weight * near) for pixel, weight in _taps(jnp.clip(at, 0, size - 1), "linear")]


@op("MaxRoiPool")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float) -> Array:
    def pool(arguments: tuple[Array, Array]) -> Array:
        index, roi = arguments
        start, end = lax.round(roi.reshape(2, 2)[:, ::-1] * spatial_scale)
        extent = jnp.maximum(end - start + 1, 1)
        step = extent / lax.optimization_barrier(jnp.asarray(pooled_shape, roi.dtype))
        y, filled = x[index], jnp.array(True)
        for axis, count in enumerate(pooled_shape):
            edges = jnp.arange(count + 1, dtype=roi.dtype)[:, None] * step[axis]
            pixels = jnp.arange(y.shape[1], dtype=roi.dtype) - start[axis]
            inside = (pixels >= jnp.floor(edges[:-1])) & (pixels < jnp.ceil(edges[1:]))
            # Each round pools axis 1 and puts its bins last.
            y = jnp.where(inside, jnp.moveaxis(y, 1, -1)[..., None, :], -np.inf).max(-1)
            filled &= along(inside.any(1), axis, 2)
        return jnp.where(filled, y, 0)

    indices = checked(rois[:, 0].astype(np.int64), len(x))
    pooled: Array = lax.map(pool, (indices, widened(rois[:, 1:])))
    return pooled
