"""What the rules of several families share."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from onnxjit.compiler.ir.types import DType, NDArray, is_float

from ..registry import Ints, Namespace, Tensor
from ..rounding import quotient


def axis_index(axis: int, rank: int) -> int:
    """The axis counted from the front. One out of range is an error."""
    return normalize_axis_index(axis, rank)


def axis_indices(axes: Ints, rank: int) -> tuple[int, ...]:
    return normalize_axis_tuple(list(axes), rank)


def namespace_of(x: Tensor) -> Namespace:
    return np if isinstance(x, np.ndarray | np.generic) else jnp


def ints(operand: NDArray) -> list[int]:
    # In an export, sizes that are symbolic come as objects.
    items: list[Any] = operand.ravel().tolist()
    return items if operand.dtype.kind in "iuO" else list(map(int, items))


def counts(operand: NDArray) -> list[int]:
    """The numbers of an operand that holds sizes or counts."""
    numbers = ints(operand)
    if any(isinstance(number, int) and number < 0 for number in numbers):
        raise ValueError("a size or count cannot be negative")
    return numbers


def widened[T: (Array, NDArray)](x: T) -> T:
    """Floats of fewer than 32 bits as float32, for sums and other chains of arithmetic."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize < 4 else x


def average(x: Array, axes: Ints) -> Array:
    """The mean of floats, with the axes kept. That of equal whole numbers is exact."""
    return quotient(x.sum(axes, keepdims=True), math.prod(x.shape[axis] for axis in axes))


def with_borders(x: Tensor, fill: Tensor, borders: Sequence[tuple[int, int]]) -> Tensor:
    """Before and after along each axis. One that is negative cuts elements off."""
    if not isinstance(x, np.ndarray):
        return lax.pad(x, fill, [(before, after, 0) for before, after in borders])
    axes = list(zip(x.shape, borders, strict=True))
    y = np.full([before + size + after for size, (before, after) in axes], fill, x.dtype)
    kept = x[tuple(slice(max(-b, 0), max(size + min(a, 0), 0)) for size, (b, a) in axes)]
    starts = (max(before, 0) for before, _ in borders)
    y[tuple(slice(at, at + n) for at, n in zip(starts, kept.shape, strict=True))] = kept
    return y


def lowest(dtype: DType) -> Any:
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).min)
    return dtype.type(dtype.kind != "b" and -np.inf)


def highest(dtype: DType) -> Any:
    return dtype.type(np.iinfo(dtype).max if dtype.kind in "iu" else np.inf)


def along(vector: Any, axis: int, rank: int) -> Array:
    """A vector shaped to broadcast along one axis of a tensor of that rank."""
    shaped: Array = vector.reshape([-1 if index == axis else 1 for index in range(rank)])
    return shaped


def refuse(**features: Any) -> None:
    """Raise for the first of these operands and attributes that is set."""
    for name, setting in features.items():
        if setting is not None and not (isinstance(setting, int) and setting == 0):
            raise NotImplementedError(f"{name} is not supported")
