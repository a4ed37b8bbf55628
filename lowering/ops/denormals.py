"""Elementary functions for the smallest numbers. XLA's own give no denormal, and take none."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from .common import namespace_of, widened

# The logarithm of a factor that lifts every denormal among the normal numbers.
_LIFT = 48


def _named_in_traces(formula: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """A kernel knows it by that name, and has code of its own for it."""
    jitted = jax.jit(formula)
    return lambda x: formula(x) if namespace_of(x) is np else jitted(x)


@_named_in_traces
def exp(x: Array) -> Array:
    xp, wide = namespace_of(x), widened(x)
    is_tiny = wide < math.log(jnp.finfo(wide.dtype).tiny) + 1
    y = xp.exp(xp.where(is_tiny, wide + _LIFT, wide))
    result: Array = xp.where(is_tiny, y * math.exp(-_LIFT), y).astype(x.dtype)
    return result


@_named_in_traces
def logistic(x: Array) -> Array:
    small = exp(-abs(x))
    result: Array = namespace_of(x).where(x < 0, small, 1) / (1 + small)
    return result


def log(x: Array) -> Array:
    wide = widened(x)
    is_tiny = jnp.abs(wide) < jnp.finfo(wide.dtype).tiny
    y = jnp.log(jnp.where(is_tiny, wide * math.exp(_LIFT), wide))
    return jnp.where(is_tiny, y - _LIFT, y).astype(x.dtype)
