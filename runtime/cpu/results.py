"""Handing XLA's buffers to the caller, where a copy would take as long as much of the call."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxjit.compiler.ir.types import NDArray

from ..devices import to_host

_FEWEST_BYTES = 2**17


class _Result:
    """Keeps the buffer of a result alive, which nothing else refers to, and lets NumPy write it."""

    def __init__(self, view: NDArray) -> None:
        self.view, self.is_taken = view, False
        self.__array_interface__ = {**view.__array_interface__, "data": (view.ctypes.data, False)}


def fresh_view(result: Any) -> NDArray:
    """Of an array that an executable has just made."""
    view = np.asarray(result)
    is_large = (
        view.nbytes >= _FEWEST_BYTES and view.dtype.kind in "biufc" and view.dtype.isbuiltin == 1
    )
    return np.asarray(_Result(view)) if is_large else view


def own_copy(array: Any) -> NDArray:
    """A writable array that shares no memory with any other."""
    view = to_host(array)
    owner: Any = view
    while isinstance(owner, np.ndarray):
        owner = owner.base
    # Not a small part of a bucket's buffer, which would keep all of that.
    if (
        isinstance(owner, _Result)
        and not owner.is_taken
        and view.flags.c_contiguous
        and 2 * view.nbytes >= owner.view.nbytes
    ):
        owner.is_taken = True
        return view
    return view.copy()
