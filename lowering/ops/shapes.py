"""Operators that read shapes, or rearrange elements without computing on them."""

from __future__ import annotations

import itertools
import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim

from onnxjit.compiler.ir.graph import INTERNAL
from onnxjit.compiler.ir.protos import read_dtype
from onnxjit.compiler.ir.types import NDArray, is_float

from ..registry import Ints, Namespace, Tensor, op
from .common import axis_index, axis_indices, counts, ints, widened
from .elementwise import materialize


@op("Identity")
def identity(xp: Namespace, x: Tensor) -> Tensor:
    return x


@op("Shape", shape_only=True)
def shape_of(xp: Namespace, x: Tensor, *, start: int, end: int | None = None) -> Tensor:
    return xp.asarray(x.shape[start:end], np.int64)


@op("Size", shape_only=True)
def size_of(xp: Namespace, x: Tensor) -> Tensor:
    return xp.asarray(x.size, np.int64)


@op("Reshape", static="shape")
def reshape(xp: Namespace, x: Tensor, shape: NDArray, *, allowzero: int) -> Tensor:
    sizes = ints(shape)
    if any(size < -1 for size in sizes) or sizes.count(-1) > 1:
        raise ValueError(f"{sizes} is not a shape")
    copied = set() if allowzero else {axis for axis, size in enumerate(sizes) if size == 0}
    if max(copied, default=-1) >= x.ndim:
        raise ValueError(f"a 0 in {sizes} stands for an axis that the input lacks")
    if copied and -1 in sizes:
        # Leaving the copied axes out of the division lets an empty batch through.
        rest = math.prod(size for axis, size in enumerate(x.shape) if axis not in copied)
        sizes[sizes.index(-1)] = rest // -math.prod(filter(None, sizes))
    sizes = [x.shape[axis] if axis in copied else size for axis, size in enumerate(sizes)]
    try:
        return x.reshape(sizes)
    except (TypeError, ValueError, ZeroDivisionError):
        raise ValueError(f"{x.size} elements do not fit the shape {ints(shape)}") from None


@op("Flatten")
def flatten(xp: Namespace, x: Tensor, *, axis: int) -> Tensor:
    if abs(axis) > x.ndim:
        raise ValueError(f"axis {axis} is out of range")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@op("Squeeze", static="axes")
def squeeze(xp: Namespace, x: Tensor, axes: NDArray | None = None) -> Tensor:
    if axes is None or axes.size == 0:
        return xp.squeeze(x)
    chosen = tuple({axis_index(axis, x.ndim) for axis in ints(axes)})
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError("only an axis of size 1 can be squeezed")
    return xp.squeeze(x, chosen)


@op("Unsqueeze", static="axes")
def unsqueeze(xp: Namespace, x: Tensor, axes: NDArray) -> Tensor:
    return xp.expand_dims(x, axis_indices(ints(axes), x.ndim + axes.size))


@op("Transpose")
def transpose(xp: Namespace, x: Tensor, *, perm: Ints | None = None) -> Tensor:
    return xp.transpose(x, perm)


@op("Concat")
def concat(xp: Namespace, *operands: Tensor, axis: int) -> Tensor:
    return xp.concatenate(operands, axis)


def equal_parts(size: int, count: int) -> list[int]:
    """The sizes that Split gives when it is told only how many: the last may be smaller."""
    part = -(-size // count)
    return [min(part, max(size - index * part, 0)) for index in range(count)]


@op("Split", static="sizes")
def split(
    xp: Namespace,
    x: Tensor,
    sizes: NDArray | None = None,
    *,
    axis: int,
    outputs: int,
    num_outputs: int = 0,
) -> tuple[Tensor, ...]:
    size = x.shape[axis]
    if sizes is not None and sizes.size > 0:
        parts = ints(sizes)
    elif num_outputs in (0, outputs):
        parts = equal_parts(size, outputs)
    else:
        raise ValueError(f"num_outputs is {num_outputs}, but it has {outputs} outputs")
    if sum(parts) != size or min(parts) < 0 or len(parts) != outputs:
        raise ValueError(f"cannot split an axis of {size} into {outputs} parts of sizes {parts}")
    return tuple(xp.split(x, list(itertools.accumulate(parts[:-1])), axis))


@op("Expand", static="shape")
def expand(xp: Namespace, x: Tensor, shape: NDArray) -> Tensor:
    sizes = counts(shape)
    if any(a != b and 1 not in (a, b) for a, b in zip(x.shape[::-1], sizes[::-1], strict=False)):
        raise ValueError(f"the input does not broadcast to {sizes}")
    return xp.broadcast_to(x, jnp.broadcast_shapes(x.shape, tuple(sizes)))


@op("Tile", static="repeats")
def tile(xp: Namespace, x: Tensor, repeats: NDArray) -> Tensor:
    if repeats.size != x.ndim:
        raise ValueError("it needs one count for each axis")
    return xp.tile(x, counts(repeats))


@op("ConstantOfShape", static="shape")
def constant_of_shape(xp: Namespace, shape: NDArray, *, value: NDArray | None = None) -> Tensor:
    fill = np.zeros((), np.float32) if value is None else value.reshape(())
    return xp.full(counts(shape), fill, fill.dtype)


def range_length(start: NDArray, limit: NDArray, delta: NDArray) -> int:
    if delta.item() == 0:
        raise ValueError("the step is 0")
    if is_float(delta.dtype):
        span = float((widened(limit) - widened(start)).item())
        if not math.isfinite(steps := span / float(delta.item())):
            raise ValueError("the range has no end")
        return max(math.ceil(steps), 0)
    length: int = max_dim(-((start.item() - limit.item()) // delta.item()), 0)
    return length


@op("Range", static="start limit delta")
def arange(
    xp: Namespace, start: NDArray, limit: NDArray, delta: NDArray, *, stash_type: int
) -> Tensor:
    wide = np.float64 if is_float(delta.dtype) else np.int64
    steps = xp.arange(range_length(start, limit, delta), dtype=wide)
    return (start.item() + steps * delta.item()).astype(delta.dtype)


@op("DepthToSpace", axes="n*->n*")
def depth_to_space(x: Array, *, blocksize: int, mode: str) -> Array:
    n, c, h, w = x.shape
    depth = c // blocksize**2
    blocks, order = {
        "DCR": ((blocksize, blocksize, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, blocksize, blocksize), (0, 1, 4, 2, 5, 3)),
    }[mode]
    return (
        x.reshape(n, *blocks, h, w).transpose(order).reshape(n, depth, h * blocksize, w * blocksize)
    )


@op("SpaceToDepth", axes="n*->n*")
def space_to_depth(x: Array, *, blocksize: int, mode: str) -> Array:
    n, c, h, w = x.shape
    rows, columns = h // blocksize, w // blocksize
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[mode]
    blocks = x.reshape(n, c, rows, blocksize, columns, blocksize)
    return blocks.transpose(order).reshape(n, c * blocksize**2, rows, columns)


@op("Trilu")
def triangle(x: Array, k: Array | None = None, *, upper: int) -> Array:
    rows, columns = x.shape[-2:]
    diagonal = jnp.arange(columns) - jnp.arange(rows)[:, None]
    offset = 0 if k is None else k.reshape(())
    return jnp.where(diagonal >= offset if upper else diagonal <= offset, x, x.dtype.type(0))


@op("EyeLike")
def eye_like(x: Array, *, k: int, dtype: int = 0) -> Array:
    rows, columns = x.shape
    return jnp.eye(rows, columns, k, read_dtype(dtype) if dtype else x.dtype)


@op(INTERNAL + "ChannelsFirst")
def channels_first(xp: Namespace, x: Tensor) -> Tensor:
    # Fused with the transposition, the loop before it would not be vectorised.
    return xp.moveaxis(x if xp is np else materialize(x), -1, 1)
