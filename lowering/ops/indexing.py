"""Reading and writing by index."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim

from onnxjit.compiler.ir.types import NDArray, is_float

from ..faults import require
from ..registry import Ints, Namespace, Tensor, op
from ..rounding import quotient
from .casts import cast_to
from .common import along, axis_index, axis_indices, counts, ints, widened
from .windows import strided


def slice_range(size: int, start: int, end: int, step: int) -> range:
    """The indices that Slice takes from one axis. It clamps unlike Python for a negative step."""
    if step == 0:
        raise ValueError("a step cannot be 0")
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


@op("Slice", static="starts ends axes steps")
def take_slice(
    xp: Namespace,
    x: Tensor,
    starts: NDArray,
    ends: NDArray,
    axes: NDArray | None = None,
    steps: NDArray | None = None,
) -> Tensor:
    chosen = axis_indices(range(starts.size) if axes is None else ints(axes), x.ndim)
    strides = [1] * starts.size if steps is None else ints(steps)
    index, backwards = [slice(None)] * x.ndim, []
    for axis, start, end, step in zip(chosen, ints(starts), ints(ends), strides, strict=True):
        if step > 0 and any(map(is_symbolic_dim, (x.shape[axis], start, end))):
            endless = isinstance(end, int) and end >= np.iinfo(np.int32).max
            x = x[(*[slice(None)] * axis, slice(start, None if endless else end, step))]
            continue
        taken = slice_range(x.shape[axis], start, end, step)
        if step < 0:
            taken = taken[::-1]
            backwards.append(axis)
        stride = taken.step if len(taken) > 1 else 1
        index[axis] = slice(taken[0], taken[-1] + 1, stride) if taken else slice(0)
    part = x[tuple(index)] if xp is np else strided(x, index)
    return xp.flip(part, tuple(backwards)) if backwards else part


def checked(indices: Tensor, size: int) -> Tensor:
    """The indices counted from the front. A bad one fails the call, and becomes `size`."""
    xp = np if isinstance(indices, np.ndarray | np.generic) else jnp
    valid = (indices >= -size) & (indices < size)
    require(valid, f"an index is out of range for an axis of size {size}")
    return xp.where(valid, xp.where(indices < 0, indices + size, indices), size)


def read_at(x: Array, index: tuple[Any, ...]) -> Array:
    if x.size == 0:
        # JAX refuses to index an empty axis, even with no indices.
        indexed = [axis for axis, part in enumerate(index) if not isinstance(part, slice)]
        x = jnp.zeros([n or int(axis in indexed) for axis, n in enumerate(x.shape)], x.dtype)
    return x.at[index].get(mode="fill", fill_value=np.nan if is_float(x.dtype) else 0)


@op("Gather", inspects="indices")
def gather(xp: Namespace, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    axis = axis_index(axis, x.ndim)
    positions = checked(indices, x.shape[axis])
    if xp is np:
        return np.take(x, positions, axis)
    if isinstance(positions, np.ndarray) and positions.ndim == 0:
        return lax.index_in_dim(x, int(positions), axis, keepdims=False)
    return read_at(x, (*[slice(None)] * axis, positions))


def _element_index(indices: Array, shape: Ints, axis: int) -> tuple[Array, ...]:
    axis = axis_index(axis, len(shape))
    if any(
        n > size for i, (n, size) in enumerate(zip(indices.shape, shape, strict=True)) if i != axis
    ):
        raise ValueError("the indices are larger than the data")
    index = list(jnp.indices(indices.shape, sparse=True))
    index[axis] = checked(indices, shape[axis])
    return tuple(index)


def _coordinate_index(indices: Array, shape: Ints) -> tuple[Array, ...]:
    return tuple(checked(indices[..., axis], shape[axis]) for axis in range(indices.shape[-1]))


@op("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    return read_at(x, _element_index(indices, x.shape, axis))


@op("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int) -> Array:
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError("the batch dims of the data and the indices differ")
    batch = jnp.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return read_at(x, (*batch, *_coordinate_index(indices, x.shape[batch_dims:])))


def write_at(x: Array, index: tuple[Array, ...], updates: Array, reduction: str) -> Array:
    methods = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min"}
    if x.size == 0:
        return x
    if reduction == "mean":
        return _write_mean(x, index, updates)
    if x.dtype == bool:
        methods |= {"add": "max", "mul": "min"}
    wide, terms = (x, updates) if reduction == "none" else (widened(x), widened(updates))
    written: Array = getattr(wide.at[index], methods[reduction])(terms, mode="drop")
    return written.astype(x.dtype)


def _write_mean(x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    """The element that is there counts as one of the terms."""
    wide = np.float64 if is_float(x.dtype) else np.uint64 if x.dtype.kind == "u" else np.int64
    sums = write_at(x.astype(wide), index, updates.astype(wide), "add")
    terms = write_at(jnp.ones(x.shape, wide), index, jnp.ones(updates.shape, wide), "add")
    return (quotient(sums, terms) if is_float(x.dtype) else sums // terms).astype(x.dtype)


@op("ScatterElements")
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int, reduction: str
) -> Array:
    return write_at(x, _element_index(indices, x.shape, axis), updates, reduction)


@op("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    return write_at(x, _coordinate_index(indices, x.shape), updates, reduction)


@op("OneHot", static="depth")
def one_hot(indices: Array, depth: NDArray, values: Array, *, axis: int) -> Array:
    (count,), axis = counts(depth), axis_index(axis, indices.ndim + 1)
    chosen = jnp.expand_dims(cast_to(indices, np.dtype(np.int64)), axis)
    classes = along(jnp.arange(count), axis, chosen.ndim)
    from_the_end = (chosen + count == classes) & (indices.dtype.kind != "u")
    return jnp.where((chosen == classes) | from_the_end, values[1], values[0])


@op("ReverseSequence", axes=lambda node: "_n*,n->_n*" if node.attrs["batch_axis"] else "n*,n->n*")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    steps = x.shape[time_axis]
    require((lengths >= 0) & (lengths <= steps), "a sequence length is out of range")
    ends, times = along(lengths, batch_axis, x.ndim), along(jnp.arange(steps), time_axis, x.ndim)
    sources = jnp.where(times < ends, ends - 1 - times, times)
    return jnp.take_along_axis(x, sources, time_axis, mode="clip")
