"""Handing results to the caller, where a copy would take as long as much of the call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxjit.compiler.ir.storage import address_of, aligned_bytes
from onnxjit.compiler.ir.types import NDArray

from ..devices import to_host

_FEWEST_BYTES, _LARGE = 2**17, 2**24


class _Result:
    """Keeps the buffer of a result alive, which nothing else refers to, and lets NumPy write it."""

    def __init__(self, view: NDArray) -> None:
        self.view, self.address, self.is_taken = view, address_of(view), False
        self.__array_interface__ = {**view.__array_interface__, "data": (self.address, False)}


def fresh_view(result: Any) -> NDArray:
    """Of an array that an executable has just made."""
    view = np.asarray(result)
    if view.nbytes < _FEWEST_BYTES or view.dtype.kind not in "biufc" or view.dtype.isbuiltin != 1:
        return view
    return np.asarray(_Result(view))


def fresh_result(shape: Any, dtype: Any) -> NDArray:
    """For a kernel to write to."""
    if (count := math.prod(shape) * dtype.itemsize) < _FEWEST_BYTES:
        return np.empty(shape, dtype)
    return fresh_view(aligned_bytes(count).view(dtype).reshape(shape))


def _result_behind(view: NDArray) -> _Result | None:
    """The buffer that the view is the start of."""
    owner: Any = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    is_start = (
        isinstance(owner, _Result) and view.flags.c_contiguous and address_of(view) == owner.address
    )
    return owner if is_start else None


def own_copy(array: Any) -> NDArray:
    """A writable array that shares no memory with any other."""
    view = to_host(array)
    if view.nbytes < _FEWEST_BYTES:
        return view.copy()
    result = _result_behind(view)
    # A small part of a bucket's buffer would keep all of that.
    if result is None or result.is_taken or view.nbytes < min(result.view.nbytes // 2, _LARGE):
        return view.copy()
    result.is_taken = True
    return view


def with_room(array: NDArray, shape: Sequence[int]) -> NDArray | None:
    """A result that comes back, as a decoder's cache does, in a larger part of its own buffer."""
    result, count = _result_behind(array), math.prod(shape)
    if result is None or result.view.dtype != array.dtype or result.view.size < count:
        return None
    return result.view.reshape(-1)[:count].reshape(shape)
