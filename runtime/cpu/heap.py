"""Giving back the memory that compiling took."""

from __future__ import annotations

import ctypes
import platform

# Compiling a smaller graph leaves too little to be worth a walk over the heap.
FEWEST_NODES_TO_TRIM = 100


def trim_heap() -> None:
    """glibc keeps what the compiler's threads have freed: 150 MB after a thousand nodes."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
