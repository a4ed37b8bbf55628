"""Operators that combine the elements along axes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from onnxjit.compiler.ir.types import NDArray, is_float

from ..registry import op
from ..rounding import rounded
from . import denormals
from .common import average, axis_index, axis_indices, highest, ints, lowest, widened
from .elementwise import absolute

Axes = tuple[int, ...]
# Takes the tensor and the axes, and keeps the reduced dims.
Reducer = Callable[[Array, Axes], Array]


def reduction(name: str) -> Callable[[Reducer], Reducer]:
    def register(reducer: Reducer) -> Reducer:
        @op(name, static="axes")
        def rule(
            x: Array, axes: NDArray | None = None, *, keepdims: int, noop_with_empty_axes: int
        ) -> Array:
            chosen = reduced_axes([] if axes is None else ints(axes), x.ndim, noop_with_empty_axes)
            result = rounded(reducer(widened(x), chosen)).astype(x.dtype)
            return result if keepdims else result.squeeze(chosen)

        return reducer

    return register


def reduced_axes(axes: list[int], rank: int, noop_with_empty_axes: int) -> Axes:
    if not axes and not noop_with_empty_axes:
        return tuple(range(rank))
    return tuple(sorted({axis_index(axis, rank) for axis in axes}))


@reduction("ReduceSum")
def total(x: Array, axes: Axes) -> Array:
    return jnp.sum(x, axes, keepdims=True)


@reduction("ReduceProd")
def product(x: Array, axes: Axes) -> Array:
    return jnp.prod(x, axes, keepdims=True)


@reduction("ReduceMean")
def mean(x: Array, axes: Axes) -> Array:
    if is_float(x.dtype):
        return average(x, axes)
    # Each term is divided first, since their sum could overflow.
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    wide = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
    carried, rest = jnp.divmod(total(wide % count, axes), count)
    floor = total(wide // count, axes) + carried
    return floor + ((floor < 0) & (rest > 0))


@reduction("ReduceMax")
def maximum(x: Array, axes: Axes) -> Array:
    return _keep_nan(jnp.max(x, axes, keepdims=True, initial=lowest(x.dtype)), x, axes)


@reduction("ReduceMin")
def minimum(x: Array, axes: Axes) -> Array:
    return _keep_nan(jnp.min(x, axes, keepdims=True, initial=highest(x.dtype)), x, axes)


def _keep_nan(extreme: Array, x: Array, axes: Axes) -> Array:
    # In jax 0.10, max and min drop NaN from tensors of 4,096 elements and more.
    if not is_float(x.dtype):
        return extreme
    return jnp.where(jnp.isnan(x).any(axes, keepdims=True), np.nan, extreme)


@reduction("ReduceL1")
def l1_norm(x: Array, axes: Axes) -> Array:
    return total(absolute(jnp, x), axes)


@reduction("ReduceSumSquare")
def sum_of_squares(x: Array, axes: Axes) -> Array:
    return total(x * x, axes)


def root(sums: Array, p: float) -> Array:
    """The last step of a norm. Its gradient at 0 is 0, and not NaN."""
    positive = jnp.where(sums == 0, 1, sums)
    return jnp.where(sums == 0, 0, jnp.sqrt(positive) if p == 2 else positive ** (1 / p))


@reduction("ReduceL2")
def l2_norm(x: Array, axes: Axes) -> Array:
    return root(sum_of_squares(_as_float(x), axes), 2)


@reduction("ReduceLogSum")
def log_sum(x: Array, axes: Axes) -> Array:
    return denormals.log(total(_as_float(x), axes))


@reduction("ReduceLogSumExp")
def log_sum_exp(x: Array, axes: Axes) -> Array:
    return logsumexp(_as_float(x), axes, keepdims=True)


def _as_float(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(np.float64)


def first_extreme(x: Array, axis: int, *, largest: bool) -> Array:
    """Like argmax or argmin with keepdims; those fail under a caller's jit with x64 off."""
    size = x.shape[axis]
    if size == 0:
        raise ValueError("the axis is empty")
    best = (maximum if largest else minimum)(x, (axis,))
    positions = lax.broadcasted_iota(np.int64, x.shape, axis)
    return jnp.where((x == best) | (x != x), positions, size).min(axis, keepdims=True)


def _arg_extreme(
    x: Array, *, largest: bool, axis: int, keepdims: int, select_last_index: int
) -> Array:
    axis = axis_index(axis, x.ndim)
    if select_last_index:
        index = x.shape[axis] - 1 - first_extreme(jnp.flip(x, axis), axis, largest=largest)
    else:
        index = first_extreme(x, axis, largest=largest)
    return index if keepdims else index.squeeze(axis)


op("ArgMax")(partial(_arg_extreme, largest=True))
op("ArgMin")(partial(_arg_extreme, largest=False))


def _cumulative(
    accumulate: Callable[..., Array],
    identity: int,
    x: Array,
    axis: NDArray,
    *,
    exclusive: int,
    reverse: int,
) -> Array:
    (index,) = axis_indices(ints(axis), x.ndim)
    if exclusive and x.size:
        shift = (-1, 1, 0) if reverse else (1, -1, 0)
        padding = [shift if i == index else (0, 0, 0) for i in range(x.ndim)]
        x = lax.pad(x, x.dtype.type(identity), padding)
    return accumulate(widened(x), index, reverse=bool(reverse)).astype(x.dtype)


op("CumSum", static="axis")(partial(_cumulative, lax.cumsum, 0))
op("CumProd", static="axis")(partial(_cumulative, lax.cumprod, 1))
