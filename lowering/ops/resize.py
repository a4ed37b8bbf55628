"""Resize. Which samples each output reads is worked out in NumPy, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.export import is_symbolic_dim

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import NDArray, Shape, is_float

from ..axes import Along
from ..registry import Ints, op
from .common import along, axis_indices, ints, widened
from .inference import fresh_shape, numbers, numbers_in, shape_of, sizes_in

# Interpolation places its samples in float32, as other runtimes do.
_F32 = np.float32

# The whole number that each mode makes of n / d.
_ROUNDINGS: dict[str, Callable[[NDArray, int], NDArray]] = {
    "round_prefer_floor": lambda n, d: -((d - 2 * n) // (2 * d)),
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
    "floor": lambda n, d: n // d,
    "ceil": lambda n, d: -(-n // d),
}


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    # These are all float32, or all fractions.
    scale: Any
    start: Any
    end: Any

    def coordinates(self, x: NDArray, transformation: str) -> NDArray:
        """Where these output samples lie in the input."""
        half, last, steps = type(self.scale)(0.5), self.old - 1, max(self.new - 1, 1)
        centred = (x + half) / self.scale - half
        match transformation:
            case "half_pixel":
                at = centred
            case "half_pixel_symmetric":
                at = centred + self.old * half * (1 - self.new / (self.scale * self.old))
            case "pytorch_half_pixel":
                at = centred if self.new > 1 else x * 0
            case "tf_half_pixel_for_nn":
                at = (x + half) / self.scale
            case "align_corners":
                at = x * last / steps
            case "asymmetric":
                at = x / self.scale
            case "tf_crop_and_resize" if self.new > 1:
                at = self.start * last + x * (self.end - self.start) * last / steps
            case "tf_crop_and_resize":
                at = x * 0 + half * (self.start + self.end) * last
            case _:
                raise ValueError(f"coordinate_transformation_mode cannot be {transformation!r}")
        return np.asarray(at)

    def nearest(self, transformation: str, rounding: str, *, by_size: bool) -> NDArray:
        """The input sample of each output, in exact arithmetic: a rounding would decide a tie."""
        if not self.new:
            return np.zeros(0, np.int64)
        scale = Fraction(self.new, self.old) if by_size else _meant(self.scale)
        exact = _Axis(self.old, self.new, scale, _meant(self.start), _meant(self.end))
        first, second = exact.coordinates(np.array([Fraction(0), Fraction(1)]), transformation)
        divisor = math.lcm(first.denominator, second.denominator)
        steps = np.arange(self.new, dtype=object) * int((second - first) * divisor)
        return _ROUNDINGS[rounding](int(first * divisor) + steps, divisor)


def _meant(number: np.float32) -> Fraction:
    """The simple fraction that a float stands for, such as 3/5 or 1/3."""
    exact = Fraction(float(number))
    simple = (exact.limit_denominator(2**bits) for bits in range(16))
    return next((each for each in simple if _F32(float(each)) == number), exact)


def resized_sizes(
    old: Ints, scales: NDArray | None, sizes: Ints | None, policy: str
) -> tuple[list[int], NDArray]:
    """The new size and the scale of each resized axis."""
    if (scales is None) == (sizes is None):
        raise ValueError("it needs either scales or sizes")
    before = np.array(old, _F32)
    if len(old) != (len(sizes or ()) if scales is None else scales.size):
        raise ValueError(f"it needs a scale or a size for each of {len(old)} axes")
    if min(sizes or (), default=0) < 0 or (scales is not None and not (scales > 0).all()):
        raise ValueError("a size cannot be negative, and a scale must be positive")
    if scales is not None:
        return ints(np.floor(before * scales.astype(_F32))), scales.astype(_F32)
    ratios = np.array(sizes, _F32) / np.maximum(before, 1)
    if policy == "stretch":
        return list(sizes or ()), ratios
    scale = {"not_larger": ratios.min(), "not_smaller": ratios.max()}[policy]
    return ints(np.floor(before * scale + _F32(0.5))), np.full_like(ratios, scale)


def _resized_shape(node: Node) -> Shape:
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


def _unscaled(node: Node) -> Iterable[bool]:
    scales, crops = node.optional(2), node.attrs["coordinate_transformation_mode"].startswith("tf")
    return (
        () if crops or scales is None or scales.constant is None else scales.constant.ravel() == 1
    )


@op(
    "Resize",
    static="roi scales sizes",
    shape=_resized_shape,
    axes=Along("axes", idle=_unscaled),
    steps=lambda node: node.operands[1:],
)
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
    by_size = scales is None and keep_aspect_ratio_policy == "stretch"
    inside: Any = True
    for axis, plan in zip(chosen, map(_Axis, old, new, factors, starts, ends), strict=True):
        if plan.new == plan.old and plan.scale == plan.end == 1 and plan.start == 0:
            continue
        at = plan.coordinates(np.arange(plan.new, dtype=_F32), coordinate_transformation_mode)
        if mode == "nearest":
            picks = plan.nearest(coordinate_transformation_mode, nearest_mode, by_size=by_size)
            y = _pick(y, picks, axis)
        else:
            y = _interpolate(y, axis, *_filter_taps(at, plan, mode, filter_attrs))
        if crops:
            inside = inside & along((at >= 0) & (at <= plan.old - 1), axis, x.ndim)
    if crops:
        y = jnp.where(inside, y, np.array(extrapolation_value).astype(y.dtype))
    if x.dtype.kind in "iu" and mode != "nearest":
        y = jnp.clip(jnp.rint(y), float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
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
