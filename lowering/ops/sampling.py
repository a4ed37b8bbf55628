"""Reading images at computed coordinates."""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import NDArray, Shape, is_float

from ..registry import op
from ..rounding import rounded
from .casts import cast_to
from .common import along, counts, widened
from .elementwise import materialize
from .inference import shape_of
from .windows import Window

# Along one axis: the pixels that a sample reads, each with its weight.
Taps = Sequence[tuple[Array, Array]]

_CUBIC = -0.75


class Corner(NamedTuple):
    """One of the pixels that a sample reads."""

    position: tuple[Array, ...]
    weight: Array
    is_inside: Array


def taps_around(at: Array, mode: str) -> Taps:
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


def corners(sizes: Sequence[Any], axes: Sequence[Taps]) -> Iterator[Corner]:
    for taps in itertools.product(*axes):
        pairs = zip(taps, sizes, strict=False)
        yield Corner(
            tuple(at.astype(np.int32) for at, _ in taps),
            reduce(jnp.multiply, (weight for _, weight in taps)),
            reduce(jnp.logical_and, ((at >= 0) & (at < size) for (at, _), size in pairs)),
        )


def weighted_pixels(image: Array, axes: Sequence[Taps]) -> Iterator[Array]:
    """The weighted pixels of a channels-last image. Those outside it are 0."""
    for corner in corners(image.shape, axes):
        # Fused, XLA would work out each position and weight anew for every channel.
        index, weight, inside = jax.tree.map(materialize, corner)
        term = image.at[index].get(mode="clip") * weight[..., None].astype(image.dtype)
        yield jnp.where(inside[..., None], term, image.dtype.type(0))


def _interpolated(image: Array, axes: Sequence[Taps]) -> Array:
    return materialize(reduce(jnp.add, weighted_pixels(materialize(image), axes)))


def _mirrored(pixel: Array, size: int, align_corners: int) -> Array:
    period = max(2 * (size - align_corners), 1)
    folded = pixel % period
    return jnp.minimum(folded, period - folded - (not align_corners))


@op("AffineGrid", static="size")
def affine_grid(theta: Array, size: NDArray, *, align_corners: int) -> Array:
    def centres(count: int) -> NDArray:
        edge = 1 if align_corners else 1 - 1 / max(count, 1)
        return np.linspace(-edge, edge, count, dtype=widened(theta).dtype)

    planes = jnp.meshgrid(*map(centres, counts(size)[2:]), indexing="ij")
    points = jnp.stack([*planes[::-1], jnp.ones_like(planes[0])], -1)
    grid = jnp.einsum("nij,...j->n...i", widened(theta), points)
    return grid.astype(theta.dtype)


def grid_taps(unit: Array, size: Any, *, mode: str, padding_mode: str, align_corners: int) -> Taps:
    """Along one axis, for a coordinate that is -1 and 1 at its ends."""
    at = (unit + 1) / 2 * (size - 1) if align_corners else (rounded((unit + 1) * size) - 1) / 2
    taps = taps_around(at, mode)
    match padding_mode:
        case "zeros":
            return taps
        case "border":
            return [(jnp.clip(pixel, 0, size - 1), weight) for pixel, weight in taps]
        case "reflection":
            return [(_mirrored(pixel, size, align_corners), weight) for pixel, weight in taps]
    raise ValueError(f"padding_mode cannot be {padding_mode!r}")


def _sampled_shape(node: Node) -> Shape:
    return *shape_of(node.input(1))[:-1], shape_of(node.input(0))[-1]


@op(INTERNAL + "GridSample", axes="n*,n*->n*", shape=_sampled_shape, steps=True)
def grid_sample_channels_last(x: Array, grid: Array, **attrs: Any) -> Array:
    sizes = x.shape[1:-1]
    if (grid.ndim, len(grid), grid.shape[-1]) != (x.ndim, len(x), len(sizes)):
        raise ValueError("the grid does not fit the input")

    def sample(image: Array, points: Array) -> Array:
        # The grid lists the coordinates from the last axis to the first.
        axes = [grid_taps(points[..., -1 - axis], n, **attrs) for axis, n in enumerate(sizes)]
        return _interpolated(image, axes)

    is_exact = is_float(x.dtype) or attrs["mode"] == "nearest"
    y = jax.vmap(sample)(widened(x) if is_exact else x.astype(np.float64), widened(grid))
    return cast_to(y, x.dtype)


@op("GridSample", axes="n*,n*->n*", steps=True)
def grid_sample(x: Array, grid: Array, **attrs: Any) -> Array:
    return jnp.moveaxis(grid_sample_channels_last(jnp.moveaxis(x, 1, -1), grid, **attrs), -1, 1)


@op("DeformConv", axes="n*,,n*,,n*->n*")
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
    windows, taps, rank = window.counts(sizes), math.prod(window.kernel), len(sizes)
    positions = np.indices(window.kernel).reshape(rank, taps)

    def sample(image: Array, shifts: Array) -> Array:
        axes = []
        for axis, (before, _) in enumerate(window.pads):
            starts = along(np.arange(windows[axis]) * window.strides[axis], axis + 1, rank + 1)
            regular = starts - before + along(positions[axis] * window.dilations[axis], 0, rank + 1)
            axes.append(taps_around(regular.astype(shifts.dtype) + shifts[:, axis], "linear"))
        return _interpolated(jnp.moveaxis(image, 0, -1), axes)

    images = widened(x).reshape(batch * offset_group, channels // offset_group, *sizes)
    columns = jax.vmap(sample)(images, widened(offsets).reshape(len(images), taps, rank, *windows))
    if mask is not None:
        columns = columns * mask.reshape(*columns.shape[:-1], 1)
    patches = jnp.moveaxis(columns, -1, 1).reshape(batch, group, w.shape[1] * taps, *windows)
    filters = widened(w).reshape(group, len(w) // group, -1)
    y = jnp.einsum("ngk...,gfk->ngf...", patches, filters)
    y = y.reshape(batch, len(w), *windows)
    return (y if bias is None else y + along(bias, 1, y.ndim)).astype(x.dtype)
