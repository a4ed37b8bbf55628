"""Elementary functions of float32 vectors, to a few units in the last place. NaN stays NaN."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .emit import F32, I32, Value, at_least, at_most, fma, intrinsic, select

_BIAS, _FRACTION_BITS = 127, 23
# Adding this rounds a float to a whole number, which then shows in the lowest bits.
_ROUNDER = 1.5 * 2**_FRACTION_BITS
# So few bits that its product with any exponent is exact.
_LN2_HEAD = 355 / 512
_LN2_TAIL = math.log(2) - _LN2_HEAD

# Below this, exp rounds to 0.
_LEAST_EXPONENT = -104

# exp(r) within half of log(2) from 0.
_EXP_FITTED = 1.0, 0.9999997, 0.4999915, 0.16667636, 0.04189793, 0.008290314
# erf(x) / x as a ratio of polynomials in x * x, fitted up to where erf rounds to 1.
_ERF_SATURATES = 3.92
_ERF_ABOVE = 1.1283791, 0.19040672, 0.05274876, 0.003765629, 0.0002848832, 2.0500875e-06
_ERF_BELOW = 1.0, 0.5020763, 0.11410922, 0.01496924, 0.0011625389, 3.809174e-05


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    *lower, next_highest, highest = coefficients
    result = fma(x, highest, next_highest)
    for coefficient in reversed(lower):
        result = fma(result, x, coefficient)
    return result


def _clamped(x: Value, low: float, high: float) -> Value:
    return at_most(at_least(x, low), high)


def _reduced(x: Value) -> tuple[Value, Value]:
    """The integer n and the small r in x = n * log(2) + r. Only the low bits of n are right."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    whole = shifted - _ROUNDER
    return shifted.view(I32), fma(whole, -_LN2_TAIL, fma(whole, -_LN2_HEAD, x))


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + _BIAS) << _FRACTION_BITS).view(F32)


def _exp_series(r: Value, first: int, last: int) -> Value:
    return _polynomial(r, [1 / math.factorial(k) for k in range(first, last + 1)])


def exp(x: Value) -> Value:
    n, r = _reduced(_clamped(x, _LEAST_EXPONENT, 89))
    # The exponent goes in two steps, since 2 ** n alone may be out of range.
    exponent = (n << 16) >> 16
    half = exponent >> 1
    return _exp_series(r, 0, 7) * _power_of_two(half) * _power_of_two(exponent - half)


def exp_of_nonpositive(x: Value, *, flushes: bool = False) -> Value:
    """Shorter than `exp`, and shorter still if what would be a denormal may be 0."""
    # The power of two is this much too large and the polynomial too small, so both are normal.
    lift = 0 if flushes else 64
    bounded = at_least(x, -88 if flushes else _LEAST_EXPONENT)
    shifted = fma(bounded, 1 / math.log(2), _ROUNDER + _BIAS + lift)
    # The rounding of log(2) shows only in results that are tiny.
    r = fma(shifted - (_ROUNDER + _BIAS + lift), -math.log(2), bounded)
    power = (shifted.view(I32) << _FRACTION_BITS).view(F32)
    series = _polynomial(r, [term / 2**lift for term in _EXP_FITTED])
    # Some CPUs are slow to underflow, which masked scores would do all the time.
    return series * (power if flushes else select(x < _LEAST_EXPONENT, 0, power))


def expm1(x: Value) -> Value:
    n, r = _reduced(_clamped(x, -20, 89))
    half_scale = _power_of_two(n - 1)
    result = fma(r * _exp_series(r, 1, 7), half_scale, half_scale - 0.5) * 2
    return select(abs(x) < 2**-24, x, result)


def logistic(x: Value) -> Value:
    small = exp_of_nonpositive(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def tanh(x: Value) -> Value:
    grown = expm1(at_most(abs(x), 10) * 2)
    return intrinsic("copysign", grown / (grown + 2), x)


def erf(x: Value) -> Value:
    x = _clamped(x, -_ERF_SATURATES, _ERF_SATURATES)
    z = square(x)
    return _clamped(x * _polynomial(z, _ERF_ABOVE) / _polynomial(z, _ERF_BELOW), -1, 1)


def log1p(x: Value) -> Value:
    # 1 + x is 2 ** n * m, with m between the square roots of a half and of 2.
    u = x + 1
    n = ((u * math.sqrt(2)).view(I32) >> _FRACTION_BITS) - _BIAS
    n = at_most(n, _BIAS + 1)
    m = (u.view(I32) - (n << _FRACTION_BITS)).view(F32)
    # Where n is 0, x itself has the digits that the sum has lost.
    excess = select(n.equals(0), x, m - 1)
    s = excess / (excess + 2)
    log_m = s * _polynomial(s * s, [2 / k for k in (1, 3, 5, 7, 9)])
    result = fma(n.cast("sitofp", x.type), math.log(2), log_m)
    special = select(u.equals(0), x * math.inf, select(u < 0, math.nan, x))
    return select((u > 0) & (u < math.inf) & (abs(x) > 2**-24), result, special)


def sqrt(x: Value) -> Value:
    return intrinsic("sqrt", x)


def square(x: Value) -> Value:
    return x * x
