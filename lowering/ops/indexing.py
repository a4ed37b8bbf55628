"""Reading and writing by index."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import NDArray, Shape, is_float

from ..axes import Along, label
from ..faults import require
from ..registry import Ints, Namespace, Tensor, op
from .casts import cast_to
from .common import along, axis_index, counts, namespace_of, widened
from .contents import moved
from .elementwise import divide
from .inference import like_first_operand, numbers, shape_of


def need_no_check(indices: Tensor, size: int) -> bool:
    """Whether they are known, and in range from the front. With cold caches, a check takes long."""
    if not isinstance(indices, np.ndarray) or not indices.size:
        return False
    least, most = [indices.item()] * 2 if indices.size == 1 else (indices.min(), indices.max())
    return bool(0 <= least <= most < size)


def checked(indices: Tensor, size: int) -> Tensor:
    """The indices counted from the front. A bad one fails the call, and becomes `size`."""
    if type(size) is int and need_no_check(indices, size):
        return indices
    xp, valid = namespace_of(indices), (indices >= -size) & (indices < size)
    require(valid, f"an index is out of range for an axis of size {size}")
    positions = xp.where(indices < 0, indices + size, indices)
    return positions if xp is np else xp.where(valid, positions, size)


def read_at(x: Array, index: tuple[Any, ...]) -> Array:
    if isinstance(x, np.ndarray):
        return x[index]
    if x.size == 0:
        # JAX refuses to index an empty axis, even with no indices.
        indexed = [axis for axis, part in enumerate(index) if not isinstance(part, slice)]
        x = jnp.zeros([n or int(axis in indexed) for axis, n in enumerate(x.shape)], x.dtype)
    return x.at[index].get(mode="fill", fill_value=np.nan if is_float(x.dtype) else 0)


def gathered_shape(node: Node) -> Shape:
    data, indices = shape_of(node.input(0)), shape_of(node.input(1))
    axis = axis_index(node.attrs["axis"], len(data))
    return data[:axis] + indices + data[axis + 1 :]


def _gather_axes(node: Node) -> str | None:
    """The axes of the indices take the place of one of the data's."""
    data, _, _ = (Along()(node) or "").partition(",")
    if not data or (count := node.input(1).rank) is None:
        return None
    indices = "".join(label(len(data) + axis) for axis in range(count))
    return f"{data},{indices}->{data.replace('_', indices)}"


@op(
    "Gather",
    inspected="indices",
    shape=gathered_shape,
    contents=moved,
    axes=_gather_axes,
    looks_up=True,
    harmless=0,
)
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
    index = list(namespace_of(indices).indices(indices.shape, sparse=True))
    index[axis] = checked(indices, shape[axis])
    return tuple(index)


def _coordinate_index(indices: Array, shape: Ints) -> tuple[Array, ...]:
    return tuple(checked(indices[..., axis], shape[axis]) for axis in range(indices.shape[-1]))


@op(
    "GatherElements",
    shape=lambda node: shape_of(node.input(1)),
    axes=Along(operands=2),
    harmless=0,
    numpy=True,
)
def gather_elements(x: Array, indices: Array, *, axis: int) -> Array:
    return read_at(x, _element_index(indices, x.shape, axis))


def _gather_nd_shape(node: Node) -> Shape:
    data, indices = shape_of(node.input(0)), shape_of(node.input(1))
    (depth,) = numbers(indices[-1:])
    return indices[:-1] + data[node.attrs["batch_dims"] + depth :]


def _gather_nd_axes(node: Node) -> str | None:
    count = node.input(1).rank
    indices = "".join(map(label, range((count or 1) - 1)))
    return None if node.attrs["batch_dims"] else f",{indices}_->{indices}*"


@op("GatherND", shape=_gather_nd_shape, axes=_gather_nd_axes, harmless=0, numpy=True)
def gather_nd(x: Array, indices: Array, *, batch_dims: int) -> Array:
    if x.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ValueError("the batch dims of the data and the indices differ")
    batch = namespace_of(x).indices(indices.shape[:-1], sparse=True)[:batch_dims]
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
    written: Array = _updated(wide, index, methods[reduction], terms)
    return written.astype(x.dtype)


def _updated(x: Tensor, index: tuple[Array, ...], method: str, terms: Tensor) -> Tensor:
    if not isinstance(x, np.ndarray):
        return getattr(x.at[index], method)(terms, mode="drop")
    y = x.copy()
    if method == "set":
        y[index] = terms
    else:
        getattr(np, {"max": "maximum", "min": "minimum"}.get(method, method)).at(y, index, terms)
    return y


def _write_mean(x: Array, index: tuple[Array, ...], updates: Array) -> Array:
    """The element that is there counts as one of the terms."""
    wide = np.float64 if is_float(x.dtype) else np.uint64 if x.dtype.kind == "u" else np.int64
    xp, sums = namespace_of(x), write_at(x.astype(wide), index, updates.astype(wide), "add")
    terms = write_at(xp.ones(x.shape, wide), index, xp.ones(updates.shape, wide), "add")
    means: Array = divide(xp, sums, terms) if is_float(x.dtype) else sums // terms
    return means.astype(x.dtype)


@op("ScatterElements", shape=like_first_operand, harmless=0, numpy=True)
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int, reduction: str
) -> Array:
    return write_at(x, _element_index(indices, x.shape, axis), updates, reduction)


@op("ScatterND", shape=like_first_operand, harmless=0, numpy=True)
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str) -> Array:
    return write_at(x, _coordinate_index(indices, x.shape), updates, reduction)


@op("OneHot", static="depth", steps=True)
def one_hot(indices: Array, depth: NDArray, values: Array, *, axis: int) -> Array:
    (count,), axis = counts(depth), axis_index(axis, indices.ndim + 1)
    chosen = jnp.expand_dims(cast_to(indices, np.dtype(np.int64)), axis)
    classes = along(jnp.arange(count), axis, chosen.ndim)
    from_the_end = (chosen + count == classes) & (indices.dtype.kind != "u")
    return jnp.where((chosen == classes) | from_the_end, values[1], values[0])


@op(
    "ReverseSequence",
    axes=lambda node: "_n*,n->_n*" if node.attrs["batch_axis"] else "n*,n->n*",
    shape=like_first_operand,
)
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int, time_axis: int) -> Array:
    steps = x.shape[time_axis]
    require((lengths >= 0) & (lengths <= steps), "a sequence length is out of range")
    ends, times = along(lengths, batch_axis, x.ndim), along(jnp.arange(steps), time_axis, x.ndim)
    sources = jnp.where(times < ends, ends - 1 - times, times)
    return jnp.take_along_axis(x, sources, time_axis, mode="clip")
