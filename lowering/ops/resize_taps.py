"""Which samples each output of a Resize reads. That is worked out in NumPy, one axis at a time."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np

from onnxjit.compiler.ir.types import NDArray

from ..registry import Ints
from .common import ints

# Interpolation places its samples in float32, as other runtimes do.
_F32 = np.float32


# The whole number that each mode makes of n / d.
_ROUNDINGS: dict[str, Callable[[NDArray, int], NDArray]] = {
    "round_prefer_floor": lambda n, d: -((d - 2 * n) // (2 * d)),
    "round_prefer_ceil": lambda n, d: (2 * n + d) // (2 * d),
    "floor": lambda n, d: n // d,
    "ceil": lambda n, d: -(-n // d),
}


# The input positions and their weights, with a row for each output sample.
type Taps = tuple[NDArray, NDArray]


@dataclass(frozen=True)
class ResizedAxis:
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

    def taps(self, attrs: Mapping[str, Any], *, by_size: bool) -> Taps:
        transformation = attrs["coordinate_transformation_mode"]
        if attrs["mode"] == "nearest":
            positions = self._nearest(transformation, attrs["nearest_mode"], by_size=by_size)
            positions, weights = positions[:, None], np.ones((self.new, 1))
        else:
            at = self.coordinates(np.arange(self.new, dtype=_F32), transformation)
            positions, weights = _filter_taps(at, self, attrs["mode"], attrs)
        if self.is_unchanged:
            positions = np.broadcast_to(np.arange(self.new)[:, None], positions.shape)
            weights = np.full_like(weights, 1 / weights.shape[1])
        return np.clip(positions, 0, self.old - 1).astype(np.int32), weights

    @property
    def is_unchanged(self) -> bool:
        return bool(self.new == self.old and self.scale == self.end == 1 and self.start == 0)

    def _nearest(self, transformation: str, rounding: str, *, by_size: bool) -> NDArray:
        """The input sample of each output, in exact arithmetic: a rounding would decide a tie."""
        if not self.new:
            return np.zeros(0, np.int64)
        scale = Fraction(self.new, self.old) if by_size else _meant(self.scale)
        exact = ResizedAxis(self.old, self.new, scale, _meant(self.start), _meant(self.end))
        first, second = exact.coordinates(np.array([Fraction(0), Fraction(1)]), transformation)
        divisor = math.lcm(first.denominator, second.denominator)
        steps = np.arange(self.new, dtype=object) * int((second - first) * divisor)
        return _ROUNDINGS[rounding](int(first * divisor) + steps, divisor)


def _meant(number: np.float32) -> Fraction:
    """The simple fraction that a float stands for, such as 3/5 or 1/3."""
    exact = Fraction(float(number))
    simple = (exact.limit_denominator(2**bits) for bits in range(16))
    return next((each for each in simple if _F32(float(each)) == number), exact)


@cache
def exact_ratio(scale: float) -> tuple[int, int, int]:
    """The fraction that the scale stands for, and up to which size float32 rounds down alike."""
    numerator, denominator = _meant(_F32(scale)).as_integer_ratio()
    sizes = np.arange(2**22)
    agrees = np.floor(sizes.astype(_F32) * _F32(scale)) == sizes * numerator // denominator
    return numerator, denominator, int(np.append(agrees, False).argmin()) - 1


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


def _filter_taps(at: NDArray, axis: ResizedAxis, mode: str, attrs: Mapping[str, Any]) -> Taps:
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
