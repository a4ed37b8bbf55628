"""Huge pages for a kernel's result.

XLA's large buffers are often new, and mapping them in small pages takes as long as filling them.
"""

import ctypes
import mmap

from onnxjit.compiler.ir.storage import HUGE_PAGE

from .codegen.emit import I32, Value, call_at, constant, own_address
from .codegen.flow import Routine, when
from .codegen.memory import Pointer
from .codegen.native import address_of_function


def ask_for_huge_pages(data: Pointer, count: Value) -> None:
    """Write the code that advises Linux to use them for this many elements, if those are many."""
    if hasattr(mmap, "MADV_HUGEPAGE"):
        Routine(_advise)(data.number, count * data.element.bytes)


def _advise(start: Value, size: Value) -> None:
    advise = own_address(address_of_function(ctypes.CDLL(None).madvise))
    with when(size >= 2 * HUGE_PAGE):
        call_at(advise, I32, start & -mmap.PAGESIZE, size, constant(mmap.MADV_HUGEPAGE, I32))
