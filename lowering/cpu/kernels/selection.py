"""Kernels that find the positions of the largest or the smallest elements."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from onnxjit.compiler.ir.dims import is_nonnegative
from onnxjit.compiler.ir.types import DType

from ...ops.reductions import first_extreme
from ...ops.selection import top_k
from ..codegen.emit import I32, I64, Value, as_value, lanes, minimum
from ..codegen.flow import Routine, leave, loop, set_lanes, spans, when, while_
from ..codegen.memory import Pointer, Span, Variable
from ..codegen.parameters import parameter
from ..kernel import WORK_PER_ELEMENT, Buffer, Job, Kernel, Output, Sizes, require
from .lanes import lines
from .ranks import HIGHEST, LOWEST, UNRANKED, Best, rank
from .rows import own_rows

# What each level of a heap adds to putting an element in, in multiply-adds.
_WORK_PER_LEVEL = 400


@dataclass(frozen=True, kw_only=True)
class _Selection(Kernel):
    kind = "select"
    takes_epilogue = False
    largest: bool

    @property
    def own_dtype(self) -> DType:
        return np.dtype(np.int32)

    def _rank(self, x: Value, nan: int) -> Value:
        return rank(x if self.largest else -x, nan)


@dataclass(frozen=True, kw_only=True)
class FirstExtreme(_Selection):
    """ArgMax or ArgMin along the second of two or three axes. The first NaN wins."""

    # Whether a vector runs along that axis, which is then the last.
    has_long_rows: bool

    def rule(self, x: Array) -> Array:
        return first_extreme(x, 1, largest=self.largest).astype(np.int32)

    def shape(self, x: Sizes) -> Sizes:
        require(2 <= len(x) <= 3 - self.has_long_rows and x[1] != 0)
        return x[0], 1, *x[2:]

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        if self.has_long_rows:
            for index in own_rows(job, x):
                best, row = Best(), x.row(index)
                for span in spans(x.columns):
                    best.take(
                        span.only(self._rank(row[span], HIGHEST), UNRANKED), as_value(span.start)
                    )
                y.buffer.data[index] = best.position.cast("trunc", I32)
            return
        for span, read in lines(job, x):
            best = Best()
            for index in loop(x.shape[1]):
                best.take(self._rank(read(index), HIGHEST), index)
            y.buffer.data[span] = best.firsts.value


@dataclass(frozen=True, kw_only=True)
class TopK(_Selection):
    """The best of each row so far are in a heap. Few vectors have one that beats its root.

    The upper half of a key is the rank, and the lower one falls with the position.
    """

    count: int

    def rule(self, x: Array) -> Array:
        _, indices = top_k(x, np.array(self.count), axis=-1, largest=self.largest, sorted=1)
        return indices.astype(np.int32)

    def shape(self, x: Sizes) -> Sizes:
        require(len(x) == 2 and self.count > 0 and is_nonnegative(x[1] - self.count))
        return x[0], self.count

    def total_work(self, operands: Sequence[Any]) -> Any:
        (rows, length), levels = operands[0].shape, math.ceil(math.log2(self.count + 1))
        return rows * (length * WORK_PER_ELEMENT + self.count * levels * _WORK_PER_LEVEL)

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        heap, count = job.scratch(I64, self.count), parameter(self.count)
        nan = HIGHEST if self.largest else LOWEST
        for index in own_rows(job, x):
            row = x.row(index)
            for start in loop(count, step=lanes()):
                heap[Span(start)] = UNRANKED << 32
            for span in spans(x.columns):
                ranks = span.only(self._rank(row[span], nan), UNRANKED)
                for lane in set_lanes(ranks > (heap[0] >> 32).cast("trunc", I32)):
                    at = lane + span.start
                    key = self._rank(row[at], nan).cast("sext", I64) << 32 | HIGHEST - at
                    with when(key > heap[0]):
                        Routine(_replace_root)(heap, count, key)
            for done in loop(count):
                left = count - done - 1
                y.buffer.row(index)[left] = HIGHEST - heap[0].cast("trunc", I32)
                Routine(_replace_root)(heap, left, heap[left])


def _replace_root(heap: Pointer, size: Value, key: Value) -> None:
    """The least key is at the root."""
    hole = Variable(0)
    with while_(lambda: hole.value * 2 + 1 < size):
        left = hole.value * 2 + 1
        right = minimum(left + 1, size - 1)
        # LLVM would make a branch of a select, and no CPU can predict this one.
        child = left + (heap[right] < heap[left]).cast("zext", I64)
        with when(heap[child] >= key):
            heap[hole.value] = key
            leave()
        heap[hole.value], hole.value = heap[child], child
    heap[hole.value] = key
