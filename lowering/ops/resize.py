"""Resize. Which samples each output reads is worked out in NumPy, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim

from onnxjit.compiler.types import NDArray, is_float

from ..registry import Ints, op
from .common import along, axis_indices, ints, widened

# Coordinates are float32, as in other runtimes: on a tie, the precision picks the sample.
_F32 = np.float32

_ROUNDINGS: dict[str, Callable[[NDArray], NDArray]] = {
    "round_prefer_floor": lambda x: np.ceil(x - _F32(0.5)),
    "round_prefer_ceil": lambda x: np.floor(x + _F32(0.5)),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: np.float32
    start: np.float32
    end: np.float32

    def coordinates(self, transformation: str) -> NDArray:
        """Where each output sample lies in the input."""
        x, half = np.arange(self.new, dtype=_F32), _F32(0.5)
        last, steps = self.old - 1, max(self.new - 1, 1)
        centred = (x + half) / self.scale - half
        match transformation:
            case "half_pixel":
                return centred
            case "half_pixel_symmetric":
                return centred + self.old * half * (1 - self.new / (self.scale * self.old))
            case "pytorch_half_pixel":
                return centred if self.new > 1 else np.zeros_like(x)
            case "tf_half_pixel_for_nn":
                return (x + half) / self.scale
            case "align_corners":
                return x * last / steps
            case "asymmetric":
                return x / self.scale
            case "tf_crop_and_resize" if self.new > 1:
                return self.start * last + x * (self.end - self.start) * last / steps
            case "tf_crop_and_resize":
                return np.full_like(x, half * (self.start + self.end) * last)
        raise ValueError(f"coordinate_transformation_mode cannot be {transformation!r}")


def resized_sizes(
    old: Ints, scales: NDArray | None, sizes: Ints | None, policy: str
) -> tuple[list[int], NDArray]:
    """The new size and the scale of each resized axis."""
    if (scales is None) == (sizes is None):
        raise ValueError("it needs either scales or sizes")
    before = np.array(old, _F32)
    if len(old) != (len(sizes or ()) if scales is None else scales.size):
        raise ValueError(f"it needs a scale or a size for each of {len(old)} axes")
    if scales is not None:
        return ints(np.floor(before * scales.astype(_F32))), scales.astype(_F32)
    ratios = np.array(sizes, _F32) / np.maximum(before, 1)
    if policy == "stretch":
        return list(sizes or ()), ratios
    scale = {"not_larger": ratios.min(), "not_smaller": ratios.max()}[policy]
    return ints(np.floor(before * scale + _F32(0.5))), np.full_like(ratios, scale)


@op("Resize", static="roi scales sizes")
def resize(
    x: Array,
    roi: NDArray | None = None,
    scales: NDArray | None = None,
    sizes: NDArray | None = None,
    *,
    axes: Ints | None = None,
    mode: str,
    coordinate_transformation_mode: str,
    keep_aspect_ratio_policy: str,
    nearest_mode: str,
    extrapolation_value: float,
    **filter_attrs: Any,
) -> Array:
    roi, scales, sizes = (None if v is None or v.size == 0 else v for v in (roi, scales, sizes))
    chosen = axis_indices(range(x.ndim) if axes is None else axes, x.ndim)
    old = [x.shape[axis] for axis in chosen]
    wanted = None if sizes is None else ints(sizes)
    # The symbolic batch of an export counts as 1, so long as it stays as it is.
    if chosen[:1] == (0,) and is_symbolic_dim(old[0]):
        if (wanted[0] != old[0]) if wanted else (scales is None or scales[0] != 1):
            raise NotImplementedError("a symbolic size cannot be resized")
        old[0], wanted = 1, wanted and [1, *wanted[1:]]
    new, factors = resized_sizes(old, scales, wanted, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    box = roi.reshape(2, -1) if crops and roi is not None else [[0] * len(old), [1] * len(old)]
    starts, ends = np.array(box, _F32)

    y = x if mode == "nearest" else widened(x if is_float(x.dtype) else x.astype(np.float64))
    inside: Any = True
    for axis, plan in zip(chosen, map(_Axis, old, new, factors, starts, ends), strict=True):
        if plan.new == plan.old and plan.scale == plan.end == 1 and plan.start == 0:
            continue
        at = plan.coordinates(coordinate_transformation_mode)
        if mode == "nearest":
            y = _pick(y, _ROUNDINGS[nearest_mode](at), axis)
        else:
            y = _interpolate(y, axis, *_filter_taps(at, plan, mode, filter_attrs))
        if crops:
            inside = inside & along((at >= 0) & (at <= plan.old - 1), axis, x.ndim)
    if crops:
        y = jnp.where(inside, y, np.array(extrapolation_value).astype(y.dtype))
    if x.dtype.kind in "iu" and mode != "nearest":
        y = jnp.clip(jnp.rint(y), np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return y.astype(x.dtype)


def _pick(x: Array, positions: NDArray, axis: int) -> Array:
    size = x.shape[axis]
    indices = np.clip(positions, 0, size - 1).astype(np.int32)
    repeats = len(indices) // max(size, 1)
    if np.array_equal(indices, np.arange(size).repeat(repeats)):
        return jnp.repeat(x, repeats, axis)
    return jnp.take(x, indices, axis, mode="clip")


def _interpolate(x: Array, axis: int, positions: NDArray, weights: NDArray) -> Array:
    terms = [
        _pick(x, column, axis) * along(weight.astype(x.dtype), axis, x.ndim)
        for column, weight in zip(positions.T, weights.T, strict=True)
    ]
    return sum(terms[1:], terms[0])


def _filter_taps(
    at: NDArray, axis: _Axis, mode: str, attrs: Mapping[str, Any]
) -> tuple[NDArray, NDArray]:
    """The input positions and their weights, one row for each output sample."""
    stretch = max(1 / float(axis.scale), 1) if attrs["antialias"] else 1
    radius = math.ceil({"linear": 1, "cubic": 2}[mode] * stretch)
    positions = np.floor(at)[:, None] + np.arange(1 - radius, radius + 1)
    distance = np.abs(positions - at[:, None]) / stretch
    if mode == "linear":
        weights = np.maximum(1 - distance, 0)
    else:
        a = attrs["cubic_coeff_a"]
        near = np.polyval([a + 2, -(a + 3), 0, 1], distance)
        far = np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if attrs["exclude_outside"]:
        weights = weights * ((positions >= 0) & (positions < axis.old))
    sums = weights.sum(1, keepdims=True)
    return positions, weights / np.where(sums == 0, 1, sums)
