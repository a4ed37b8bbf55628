"""Operators that combine the elements along axes."""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import logsumexp

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import NDArray, Shape, is_float

from ..axes import Along, every_axis
from ..registry import Tensor, op
from ..rounding import rounded
from . import denormals
from .common import (
    average,
    axis_index,
    axis_indices,
    highest,
    ints,
    lowest,
    namespace_of,
    widened,
    with_borders,
)
from .elementwise import absolute
from .inference import (
    contents_of,
    expect,
    fresh_shape,
    length_of,
    like_first_operand,
    numbers_in,
    shape_of,
)

# By whether vectors can run along a later axis.
_MOST_UNROLLED = {False: 4, True: 32}

Axes = tuple[int, ...]
# Takes the tensor and the axes, and keeps the reduced dims.
Reducer = Callable[[Array, Axes], Array]


def _reduced(shape: Shape, axes: tuple[int, ...], keepdims: int) -> Shape:
    return tuple(
        1 if i in axes else dim for i, dim in enumerate(shape) if keepdims or i not in axes
    )


def _reduced_shape(node: Node) -> Shape:
    x, given, keepdims = node.input(0), node.optional(1), node.attrs["keepdims"]
    noop = node.attrs["noop_with_empty_axes"]
    if given is not None and given.type.contents is None and keepdims:
        return fresh_shape(len(shape_of(x)))
    axes = numbers_in(given) if given is not None and length_of(given) else []
    if not (axes or noop or keepdims):
        return ()
    return _reduced(shape_of(x), reduced_axes(axes, len(shape_of(x)), noop), keepdims)


def _unnamed_axes(node: Node) -> Iterable[int]:
    return () if node.attrs["noop_with_empty_axes"] else every_axis(node)


def reduction(
    name: str, identity: Any = 0, *, numpy: bool = True, **traits: Any
) -> Callable[[Reducer], Reducer]:
    def register(reducer: Reducer) -> Reducer:
        @op(
            name,
            static="axes",
            shape=_reduced_shape,
            axes=Along(1, _unnamed_axes),
            identity=identity,
            numpy=numpy,
            **traits,
        )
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
    return x.sum(axes, keepdims=True)


def _product_of_sizes(node: Node) -> Dim:
    expect(dims.product(_reduced_shape(node)) == 1)
    return dims.product(contents_of(node.input(0)))


@reduction("ReduceProd", 1, contents=_product_of_sizes)
def product(x: Array, axes: Axes) -> Array:
    return x.prod(axes, keepdims=True)


@reduction("ReduceMean", None)
def mean(x: Array, axes: Axes) -> Array:
    if is_float(x.dtype):
        return average(x, axes)
    # Each term is divided first, since their sum could overflow.
    count = max(math.prod(x.shape[axis] for axis in axes), 1)
    wide = x.astype(np.uint64 if x.dtype.kind == "u" else np.int64)
    carried, rest = divmod(total(wide % count, axes), count)
    floor = total(wide // count, axes) + carried
    return floor + ((floor < 0) & (rest > 0))


@reduction("ReduceMax", lowest)
def maximum(x: Array, axes: Axes) -> Array:
    return x.max(axes, keepdims=True, initial=lowest(x.dtype))


@reduction("ReduceMin", highest)
def minimum(x: Array, axes: Axes) -> Array:
    return x.min(axes, keepdims=True, initial=highest(x.dtype))


@reduction("ReduceL1")
def l1_norm(x: Array, axes: Axes) -> Array:
    return total(absolute(namespace_of(x), x), axes)


@reduction("ReduceSumSquare")
def sum_of_squares(x: Array, axes: Axes) -> Array:
    return total(x * x, axes)


def root(sums: Array, p: float) -> Array:
    """The last step of a norm. Its gradient at 0 is 0, and not NaN."""
    xp = namespace_of(sums)
    positive = xp.where(sums == 0, 1, sums)
    y: Array = xp.where(sums == 0, 0, xp.sqrt(positive) if p == 2 else positive ** (1 / p))
    return y


@reduction("ReduceL2")
def l2_norm(x: Array, axes: Axes) -> Array:
    y = root(sum_of_squares(_as_float(x), axes), 2)
    if is_float(x.dtype):
        return y
    # NumPy's cast would not saturate.
    most = highest(x.dtype)
    whole: Array = namespace_of(x).where(y >= float(most), most, y.astype(x.dtype))
    return whole


@reduction("ReduceLogSum", numpy=False)
def log_sum(x: Array, axes: Axes) -> Array:
    return denormals.log(total(_as_float(x), axes))


@reduction("ReduceLogSumExp", lowest, numpy=False)
def log_sum_exp(x: Array, axes: Axes) -> Array:
    return logsumexp(_as_float(x), axes, keepdims=True)


def _as_float(x: Array) -> Array:
    return x if is_float(x.dtype) else x.astype(np.float64)


def first_extreme(x: Array, axis: int, *, largest: bool) -> Array:
    """Like argmax or argmin with keepdims; those fail under a caller's jit with x64 off."""
    size = x.shape[axis]
    if size == 0:
        raise ValueError("the axis is empty")
    if isinstance(size, int) and size <= _MOST_UNROLLED[math.prod(x.shape[axis + 1 :]) != 1]:
        return _first_extreme_of_few(jnp.split(x, size, axis), jnp.greater if largest else jnp.less)
    best = (maximum if largest else minimum)(x, (axis,))
    positions = lax.broadcasted_iota(np.int64, x.shape, axis)
    return jnp.where((x == best) | (x != x), positions, size).min(axis, keepdims=True)


def _first_extreme_of_few(parts: Sequence[Array], beats: Callable[..., Array]) -> Array:
    """In one fused loop, where the reductions would take four."""
    best, index = parts[0], jnp.zeros(parts[0].shape, np.int64)
    for position, part in enumerate(parts[1:], start=1):
        wins = beats(part, best) | ((part != part) & (best == best))
        best, index = jnp.where(wins, part, best), jnp.where(wins, position, index)
    return index


def _index_shape(node: Node) -> Shape:
    shape = shape_of(node.input(0))
    return _reduced(shape, (axis_index(node.attrs["axis"], len(shape)),), node.attrs["keepdims"])


def _arg_extreme(
    x: Array, *, largest: bool, axis: int, keepdims: int, select_last_index: int
) -> Array:
    axis = axis_index(axis, x.ndim)
    if select_last_index:
        index = x.shape[axis] - 1 - first_extreme(jnp.flip(x, axis), axis, largest=largest)
    else:
        index = first_extreme(x, axis, largest=largest)
    return index if keepdims else index.squeeze(axis)


_arg_op = partial(op, shape=_index_shape, axes=Along(), steps=True)
_arg_op("ArgMax", identity=lowest)(partial(_arg_extreme, largest=True))
_arg_op("ArgMin", identity=highest)(partial(_arg_extreme, largest=False))


def _cumulative(
    name: str, identity: int, x: Tensor, axis: NDArray, *, exclusive: int, reverse: int
) -> Tensor:
    (index,) = axis_indices(ints(axis), x.ndim)
    if exclusive and x.size:
        shift = (-1, 1) if reverse else (1, -1)
        borders = [shift if i == index else (0, 0) for i in range(x.ndim)]
        x = with_borders(x, x.dtype.type(identity), borders)
    xp, backwards = namespace_of(x), (index,) * bool(reverse)
    accumulated = getattr(xp, name)(xp.flip(widened(x), backwards), index)
    return xp.flip(accumulated, backwards).astype(x.dtype)


_cumulative_op = partial(op, static="axis", shape=like_first_operand, axes=Along(1), numpy=True)
_cumulative_op("CumSum", identity=0)(partial(_cumulative, "cumsum", 0))
_cumulative_op("CumProd", identity=1)(partial(_cumulative, "cumprod", 1))
