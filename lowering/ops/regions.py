"""Pooling regions of interest to a fixed size."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import TensorType, Type

from ..registry import Ints, op
from ..rounding import quotient, rounded
from ..settings import tracing, varying
from .casts import cast_to
from .common import along, widened
from .indexing import checked
from .inference import shape_of
from .sampling import Taps, taps_around, weighted_pixels

REGION_TAPS = INTERNAL + "RegionTaps"

# With more, float32 could not number the samples of a bin.
_FINEST_SAMPLING = 2**12

# The samples of an adaptive grid are over half a pixel apart, so no more than these read one pixel.
_SAMPLES_PER_PIXEL = 6


@dataclass(frozen=True)
class _Grid:
    """The samples of one region. The arrays have an entry for the rows and one for the columns."""

    start: Array
    # The size of a bin, and the samples along each of its sides.
    step: Array
    samples: Array
    bins: tuple[int, int]

    @staticmethod
    def of(corners: Array, bins: tuple[int, int], sampling_ratio: int) -> _Grid:
        start, extent = corners
        step = quotient(extent, bins)
        samples = jnp.full_like(step, sampling_ratio) if sampling_ratio else jnp.ceil(step)
        return _Grid(start, step, jnp.maximum(samples, 0), bins)

    @property
    def count(self) -> Array:
        return self.samples.prod().astype(np.int32)

    def edges(self, axis: int) -> Array:
        numbers = jnp.arange(self.bins[axis], dtype=self.step.dtype)
        return self.start[axis] + rounded(numbers * self.step[axis])

    def offset(self, axis: int, cell: Array) -> Array:
        return quotient((cell + 0.5) * self.step[axis], jnp.maximum(self.samples[axis], 1))

    def terms(self, images: Array, index: Array, number: Array) -> list[Array]:
        """The weighted pixels of one sample in each bin. Each channel may have its own `number`."""
        one, columns = jnp.ones((), images.dtype), jnp.maximum(self.samples[1], 1)
        axes: list[Taps] = [[(index, one)]]
        for axis, cell in enumerate(jnp.divmod(number.astype(images.dtype), columns)):
            at = along(self.edges(axis), axis, max(number.ndim, 2)) + self.offset(axis, cell)
            axes.append(_clamped_taps(at, images.shape[1 + axis]))
        if not number.ndim:
            return list(weighted_pixels(images, axes))
        axes.append([(jnp.arange(images.shape[-1]), one)])
        return [term[..., 0] for term in weighted_pixels(images[..., None], axes)]

    def weights(self, axis: int, size: int) -> Array:
        """For each bin and pixel along one axis, the sum of the pixel's weights in the bin."""
        pixels, edges = jnp.arange(size, dtype=self.step.dtype), self.edges(axis)[:, None]
        spacing = jnp.where(self.samples[axis] > 0, 2 * self.offset(axis, jnp.zeros_like(edges)), 1)
        first = jnp.maximum(jnp.floor((pixels - 1 - edges) / spacing - 0.5), 0)
        cells = first + jnp.arange(_SAMPLES_PER_PIXEL, dtype=first.dtype)[:, None, None]
        taps = _clamped_taps(edges + self.offset(axis, cells), size)
        weights = reduce(jnp.add, (weight * (pixel == pixels) for pixel, weight in taps))
        return jnp.where(cells < self.samples[axis], weights, 0).sum(0)


def _clamped_taps(at: Array, size: int) -> Taps:
    """Up to a pixel outside the image, RoiAlign reads its edge. Further out it reads 0."""
    near, inside = (at >= -1) & (at <= size), jnp.clip(at, 0, size - 1)
    taps = taps_around(inside, "linear")
    return [(jnp.minimum(pixel, size - 1), weight * near) for pixel, weight in taps]


def _regions(rois: Array, coordinate_transformation_mode: str, spatial_scale: float) -> Array:
    """The start and the extent of each, in pixels."""
    shift = {"half_pixel": 0.5, "output_half_pixel": 0.0}[coordinate_transformation_mode]
    corners = rounded(widened(rois).reshape(-1, 2, 2)[..., ::-1] * spatial_scale) - shift
    starts, extents = corners[:, 0], corners[:, 1] - corners[:, 0]
    return jnp.stack([starts, extents if shift else jnp.maximum(extents, 1)], 1)


def _tap_types(node: Node) -> list[Type]:
    count, taps = shape_of(node.input(0))[0], 2 * node.attrs["sampling_ratio"]
    return [
        TensorType(np.dtype(dtype), (count, bins, taps))
        for bins in node.attrs["bins"]
        for dtype in (np.int32, np.float32)
    ]


@op(REGION_TAPS, axes="r_->r__,r__,r__,r__", types=_tap_types)
def region_taps(
    rois: Array, *, sizes: Ints, bins: tuple[int, int], sampling_ratio: int, **placing: Any
) -> tuple[Array, ...]:
    """For each region: the rows that each bin averages, their weights, and the same for columns."""

    def tables(region: Array) -> Iterator[Array]:
        grid = _Grid.of(region, bins, sampling_ratio)
        for axis, size in enumerate(sizes):
            offsets = grid.offset(axis, jnp.arange(sampling_ratio, dtype=region.dtype))
            pixels, weights = zip(
                *_clamped_taps(grid.edges(axis)[:, None] + offsets, size), strict=True
            )
            yield jnp.hstack(pixels).astype(np.int32)
            # A region that is not a number is nowhere.
            yield jnp.nan_to_num(jnp.hstack(weights)) / sampling_ratio

    return jax.vmap(lambda region: tuple(tables(region)))(_regions(rois, **placing))


@op("RoiAlign", axes=",r_,r->r*")
def roi_align(
    x: Array,
    rois: Array,
    image_indices: Array,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    **placing: Any,
) -> Array:
    if not 0 <= sampling_ratio <= _FINEST_SAMPLING:
        raise ValueError(f"sampling_ratio must be from 0 to {_FINEST_SAMPLING}")
    average = _averages if sampling_ratio else _adaptive_averages
    pooled = {"avg": average, "max": _maxima}[mode](
        (output_height, output_width),
        sampling_ratio,
        jnp.moveaxis(widened(x), 1, -1),
        _regions(rois, **placing),
        checked(image_indices, len(x)),
    )
    return jnp.moveaxis(pooled, -1, 1).astype(x.dtype)


def _averages(
    bins: tuple[int, int], ratio: int, images: Array, regions: Array, indices: Array
) -> Array:
    def pool(region: Array, index: Array) -> Array:
        grid = _Grid.of(region, bins, ratio)

        def add_sample(number: Array, total: Array) -> Array:
            return total + reduce(jnp.add, grid.terms(images, index, number))

        blank = varying(jnp.zeros((*bins, images.shape[-1]), images.dtype))
        total = lax.fori_loop(0, ratio**2 or grid.count, add_sample, blank)
        return quotient(total, jnp.maximum(grid.count, 1))

    return jax.vmap(pool)(regions, indices)


_adaptive_averages = jax.custom_jvp(_averages, nondiff_argnums=(0, 1))


@_adaptive_averages.defjvp
def _adaptive_slopes(bins: tuple[int, int], ratio: int, primals: Any, tangents: Any) -> Any:
    """A loop whose count is data cannot be reversed. Two products give the same sums without it."""
    images, regions, indices = primals

    def pool(images: Array, item: tuple[Array, Array]) -> Array:
        grid, image = _Grid.of(item[0], bins, ratio), images[item[1]]
        down, across = (grid.weights(axis, image.shape[axis]) for axis in range(2))
        total = jnp.einsum("hwc,ih,jw->ijc", image, down, across, precision="highest")
        return total / jnp.maximum(grid.samples.prod(), 1)

    def by_products(images: Array, regions: Array) -> Any:
        return lax.map(partial(jax.checkpoint(pool), images), (regions, indices))

    # This is traced later than the model, under the caller's settings.
    with jax.enable_x64(True), tracing(primals):
        _, slopes = jax.jvp(by_products, (images, regions), tangents[:2])
        return _adaptive_averages(bins, ratio, *primals), slopes


def _maxima(
    bins: tuple[int, int], ratio: int, images: Array, regions: Array, indices: Array
) -> Array:
    """The loop only finds the best sample. That is read again after it, and so has a gradient."""

    def pool(region: Array, index: Array) -> Array:
        grid, fixed = (_Grid.of(x, bins, ratio) for x in (region, lax.stop_gradient(region)))

        def compare(number: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            value = reduce(jnp.maximum, fixed.terms(lax.stop_gradient(images), index, number))
            wins = (value > best[0]) | (value != value)
            return jnp.where(wins, value, best[0]), jnp.where(wins, number, best[1])

        lowest = jnp.full((*bins, images.shape[-1]), -np.inf, images.dtype)
        start = varying((lowest, jnp.zeros(lowest.shape, np.int32)))
        _, numbers = lax.fori_loop(np.int32(0), fixed.count, compare, start)
        return jnp.where(grid.count > 0, reduce(jnp.maximum, grid.terms(images, index, numbers)), 0)

    return jax.vmap(pool)(regions, indices)


@op("MaxRoiPool", axes=",r_->r*")
def max_roi_pool(x: Array, rois: Array, *, pooled_shape: Ints, spatial_scale: float) -> Array:
    def pool(arguments: tuple[Array, Array]) -> Array:
        index, roi = arguments
        start, end = lax.round(roi.reshape(2, 2)[:, ::-1] * spatial_scale)
        step = quotient(jnp.maximum(end - start + 1, 1), pooled_shape)
        y, filled = x[index], jnp.array(True)
        for axis, count in enumerate(pooled_shape):
            edges = jnp.arange(count + 1, dtype=roi.dtype)[:, None] * step[axis]
            pixels = jnp.arange(y.shape[1], dtype=roi.dtype) - start[axis]
            inside = (pixels >= jnp.floor(edges[:-1])) & (pixels < jnp.ceil(edges[1:]))
            # Each round pools axis 1 and puts its bins last.
            y = jnp.where(inside, jnp.moveaxis(y, 1, -1)[..., None, :], -np.inf).max(-1)
            filled &= along(inside.any(1), axis, 2)
        return jnp.where(filled, y, 0)

    indices = checked(cast_to(rois[:, 0], np.dtype(np.int64)), len(x))
    pooled: Array = lax.map(pool, (indices, widened(rois[:, 1:])))
    return pooled
