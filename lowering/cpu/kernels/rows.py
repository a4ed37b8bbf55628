"""Kernels that take a tensor row by row: normalisation, softmax, lookups, and a bare epilogue."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array

from onnxjit.compiler.ir.types import DType

from ...ops.activations import softmax
from ...ops.normalization import norm
from ..codegen.elementary import exp_of_nonpositive, sqrt, square
from ..codegen.emit import F32, I64, Value, at_least, ceil_div, floats, largest, maximum, minimum
from ..codegen.flow import loop, spans
from ..codegen.memory import Pointer, Span, Variable
from ..kernel import (
    FLOAT32,
    WORK_PER_ELEMENT,
    Buffer,
    Job,
    Kernel,
    Output,
    OutputRow,
    Sizes,
    require,
)
from .sums import sum_along

_TASK_ELEMENTS = 2**12


@dataclass(frozen=True, kw_only=True)
class _Rowwise(Kernel):
    def shape(self, x: Sizes) -> Sizes:
        return x


def own_rows(job: Job, x: Buffer) -> Iterator[Value]:
    for first, count in job.pieces(x.rows, ceil_div(_TASK_ELEMENTS, x.columns)):
        yield from loop(first + count, first)


@dataclass(frozen=True, kw_only=True)
class Norm(_Rowwise):
    """Each row over its root mean square, with its mean taken off first if `centred`."""

    kind = "norm"
    centred: bool
    epsilon: float

    def rule(self, x: Array) -> Array:
        return norm(x, centred=self.centred, epsilon=self.epsilon)

    def work(self, *shapes: Sizes) -> int:
        return WORK_PER_ELEMENT

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        for index in own_rows(job, x):
            self._emit_row(y.row(index), x.row(index), x.columns)

    def _emit_row(self, target: OutputRow, row: Pointer, columns: Value) -> None:
        count = columns.cast("sitofp", F32)
        mean = sum_along(columns, lambda span: row[span]) / count if self.centred else 0
        variance = sum_along(columns, lambda span: square(row[span] - mean)) / count
        factor = 1 / sqrt(variance + self.epsilon)
        for span in spans(columns):
            target[span] = (row[span] - mean) * factor


@dataclass(frozen=True, kw_only=True)
class Softmax(_Rowwise):
    kind = "softmax"
    # The result holds the exponentials until their sum is known.
    takes_epilogue = False

    def rule(self, x: Array) -> Array:
        return softmax(x, axis=-1)

    def work(self, *shapes: Sizes) -> int:
        return 2 * WORK_PER_ELEMENT

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        for index in own_rows(job, x):
            self._emit_row(y.buffer.row(index), x.row(index), x.columns)

    def _emit_row(self, target: Pointer, row: Pointer, columns: Value) -> None:
        peaks = Variable(floats(-math.inf))
        for span in spans(columns):
            peaks.value = at_least(peaks.value, span.only(row[span], -math.inf))
        peak = largest(peaks.value)

        def exponential(span: Span) -> Value:
            target[span] = term = exp_of_nonpositive(row[span] - peak)
            return term

        whole = sum_along(columns, exponential)
        for span in spans(columns):
            target[span] /= whole


@dataclass(frozen=True, kw_only=True)
class Elementwise(_Rowwise):
    """Nothing but the epilogue."""

    kind = "elementwise"
    dtype: DType = FLOAT32

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return (self.dtype,)

    @property
    def own_dtype(self) -> DType:
        return self.dtype

    def rule(self, x: Array) -> Array:
        return x

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        for index in own_rows(job, x):
            row, target = x.row(index), y.row(index)
            for span in spans(x.columns):
                target[span] = row[span]


@dataclass(frozen=True, kw_only=True)
class Lookup(Kernel):
    """Rows of a table. An index that is out of range gets the nearest."""

    kind = "lookup"

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return np.dtype(np.int32), FLOAT32

    def rule(self, indices: Array, table: Array) -> Array:
        return table[indices.clip(0, len(table) - 1)]

    def shape(self, indices: Sizes, table: Sizes) -> Sizes:
        require(len(table) == 2 and table[0] > 0)
        return *indices, table[1]

    def total_work(self, operands: Sequence[Any]) -> Any:
        return 2 * WORK_PER_ELEMENT * math.prod(self.result(operands)[0])

    def emit(self, job: Job, y: Output, indices: Buffer, table: Buffer) -> None:
        for index in own_rows(job, y.buffer):
            number = minimum(maximum(indices.data[index].cast("sext", I64), 0), table.rows - 1)
            row, target = table.row(number), y.row(index)
            for span in spans(table.columns):
                target[span] = row[span]
