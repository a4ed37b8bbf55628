"""What graphs on padded tensors need: offsets and bounds that are known only at run time."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir.dims import Dim, computed
from onnxjit.compiler.ir.graph import INTERNAL

from ..faults import require
from ..registry import Namespace, Tensor, op
from .indexing import gathered_shape, need_no_check
from .inference import like_first_operand


@op(INTERNAL + "Take", shape=gathered_shape, looks_up=True)
def take(xp: Namespace, x: Tensor, positions: Tensor, *, axis: int) -> Tensor:
    """Gather, for positions that are out of range only in the padding."""
    return xp.take(x, positions, axis, mode="clip")


@op(INTERNAL + "Place", shape=like_first_operand)
def place(x: Array, part: Array, offset: Array, *, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(x, part, offset, axis)


@op(INTERNAL + "CheckedIndex", shape=like_first_operand)
def checked_index(xp: Namespace, indices: Tensor, sizes: Tensor) -> Tensor:
    """Counted from the front. An index past the true size fails the call."""
    if xp is np and not sizes.ndim and need_no_check(indices, sizes.item()):
        return indices
    require((indices >= -sizes) & (indices < sizes), "an index is out of range")
    return xp.where(indices < 0, indices + sizes, indices).astype(indices.dtype)


@op(INTERNAL + "CheckedSize", shape=like_first_operand)
def checked_size(xp: Namespace, size: Tensor, extremes: Tensor) -> Tensor:
    """That of an axis. The call fails unless the least and the greatest index lie in that."""
    require((extremes >= -size) & (extremes < size), "an index is out of range")
    return size


@op(INTERNAL + "Bounded", shape=like_first_operand)
def bounded(count: Array, *, bound: int) -> Array:
    require(count <= bound, f"it has more results than its bound of {bound}")
    return jnp.minimum(count, bound)


@op(INTERNAL + "Size", shape=like_first_operand)
def size_of(*counts: Array, dim: Dim, names: tuple[str, ...]) -> Array:
    """A size that follows from the counts that these symbols stand for."""
    return jnp.asarray(computed(dim, dict(zip(names, counts, strict=True)), jnp), np.int64)
