"""Selecting elements by their values."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import NDArray, Shape, TensorType, Type, is_float

from ..axes import Along
from ..faults import require
from ..registry import Namespace, Tensor, data_sized, op
from .common import axis_index, highest, namespace_of, widened
from .inference import fresh_shape, replaced, shape_of, sizes_in


def true_positions(mask: Tensor) -> tuple[Tensor, Tensor]:
    """How many elements of a vector are true, and their positions followed by zeros."""
    if isinstance(mask, np.ndarray):
        found = np.flatnonzero(mask)
        return np.array([len(found)]), np.pad(found, (0, mask.size - len(found)))
    slots = jnp.where(mask, jnp.cumsum(mask, dtype=np.int64) - 1, mask.size)
    positions = jnp.arange(mask.size, dtype=np.int64)
    count = mask.sum(dtype=np.int64, keepdims=True)
    return count, jnp.zeros_like(positions).at[slots].set(positions, mode="drop")


def _nonzero_types(node: Node) -> list[Type]:
    x, int64 = node.input(0).shape, np.dtype(np.int64)
    shape = fresh_shape(2) if x is None else (len(x), dims.product(x))
    return [TensorType(int64, (1,)), TensorType(int64, shape)]


@data_sized("NonZero", lambda attrs: [1], types=_nonzero_types, steps=True)
def nonzero(xp: Namespace, x: Tensor) -> tuple[Array, Array]:
    count, flat = true_positions(x.ravel() != x.dtype.type(0))
    shape = [max(size, 1) for size in x.shape]
    rows = [flat // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
    return count, xp.array(rows, np.int64).reshape(x.ndim, x.size)


def _selection_types(node: Node) -> list[Type]:
    """Those of Compress, and of Unique with its three vectors."""
    x, axis, int64 = node.input(0), node.attrs.get("axis"), np.dtype(np.int64)
    assert x.dtype is not None
    shape = (dims.product(shape_of(x)),) if axis is None else shape_of(x)
    vector = TensorType(int64, (shape[axis or 0],))
    others = [vector] * (len(node.outputs) - 2)
    return [TensorType(int64, (1,)), TensorType(x.dtype, shape), *others]


@data_sized("Compress", lambda attrs: [attrs.get("axis", 0)], types=_selection_types)
def compress(
    xp: Namespace, x: Tensor, condition: Tensor, *, axis: int | None = None
) -> tuple[Array, Array]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_index(axis, x.ndim))
    # A condition that is short leaves the later entries out.
    flags = xp.pad(condition.ravel(), (0, x.shape[axis]))[: x.shape[axis]]
    count, positions = true_positions(flags)
    return count, xp.take(x, positions, axis, mode="clip") if x.shape[axis] else x


@data_sized(
    "Unique", lambda attrs: [attrs.get("axis", 0), 0, None, 0], types=_selection_types, steps=True
)
def unique(x: Array, *, sorted: int, axis: int | None = None) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, axis_index(axis, x.ndim))
    size = x.shape[axis]
    if size == 0:
        return jnp.zeros(1, np.int64), x, *[jnp.zeros(0, np.int64)] * 3
    rows = jnp.moveaxis(x, axis, 0).reshape(size, x.size // size)
    order = jnp.lexsort(rows.T[::-1]) if x.size else jnp.arange(size)
    earlier, later = rows[order[:-1]], rows[order[1:]]
    # All NaNs count as one value.
    differs = (earlier != later) & ((earlier == earlier) | (later == later))
    is_new = jnp.concatenate([jnp.ones(1, bool), differs.any(1)])
    total, starts = true_positions(is_new)
    first = order[starts].astype(np.int64)
    inverse = jnp.zeros_like(first).at[order].set(jnp.cumsum(is_new, dtype=np.int64) - 1)
    counts = jnp.zeros_like(first).at[inverse].add(1)
    if not sorted:
        order = jnp.argsort(jnp.where(counts > 0, first, size))
        first, inverse, counts = first[order], jnp.argsort(order)[inverse], counts[order]
    return total, jnp.take(x, first, axis), first, inverse.astype(np.int64), counts


# XLA reduces longer rows of integers slowly.
_BLOCK = 32


def _top_shape(node: Node) -> Shape:
    shape, (count,) = shape_of(node.input(0)), sizes_in(node.input(1))
    return replaced(shape, axis_index(node.attrs["axis"], len(shape)), count)


@op("TopK", static="k", shape=_top_shape, axes=Along(), steps=True, numpy=True, sorts=True)
def top_k(x: Array, k: NDArray, *, axis: int, largest: int, sorted: int) -> tuple[Array, Array]:
    axis = axis_index(axis, x.ndim)
    require(0 <= k.item() <= x.shape[axis], f"cannot take {k.item()} of {x.shape[axis]} elements")
    xp = namespace_of(x)
    keys = xp.moveaxis(widened(x), axis, -1)
    if is_float(x.dtype):
        # XLA orders floats by their bits. Here the zeros tie, and every NaN is the largest.
        signed = xp.where(keys == 0, 0, keys if largest else -keys)
        keys = xp.where(xp.isnan(keys), math.copysign(math.nan, largest - 0.5), signed)
    elif not largest:
        keys = ~keys
    indices = xp.moveaxis(_largest(keys, k.item()), -1, axis)
    return xp.take_along_axis(x, indices, axis), indices.astype(np.int64)


def _reordered(bits: Tensor) -> Tensor:
    """From the bits of floats to integers in the same order, and back."""
    return bits ^ (bits >> 8 * bits.itemsize - 1 & highest(bits.dtype))


def _largest(keys: Tensor, count: int) -> Tensor:
    """Their positions. Of a long row, only the blocks with the largest maxima are searched."""
    if isinstance(keys, np.ndarray):
        ranks = _reordered(keys.view(f"i{keys.itemsize}")) if is_float(keys.dtype) else keys
        return np.argsort(~ranks, stable=True)[..., :count]
    length = keys.shape[-1]
    is_long = (
        isinstance(length, int) and isinstance(count, int) and 0 < 8 * _BLOCK * count <= length
    )
    if not is_long or keys.dtype != np.float32:
        return lax.top_k(keys, count)[1]
    ranks = _reordered(lax.stop_gradient(keys).view(np.int32))
    filled = jnp.pad(
        ranks, [*[(0, 0)] * (keys.ndim - 1), (0, -length % _BLOCK)], constant_values=-(2**31)
    )
    blocks = filled.reshape(*keys.shape[:-1], -(-length // _BLOCK), _BLOCK)
    chosen = jnp.sort(lax.top_k(_reordered(blocks.max(-1)).view(np.float32), count)[1])
    rest = jnp.take_along_axis(blocks, chosen[..., None], -2).reshape(
        *chosen.shape[:-1], count * _BLOCK
    )
    found = lax.top_k(_reordered(rest).view(np.float32), count)[1]
    return jnp.take_along_axis(chosen, found // _BLOCK, -1) * _BLOCK + found % _BLOCK
