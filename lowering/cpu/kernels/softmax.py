"""Softmax along rows and along columns."""

import math
from dataclasses import dataclass

from jax import Array

from ...ops.activations import log_softmax, softmax
from ..codegen.elementary import exp_of_nonpositive, log1p
from ..codegen.emit import (
    F32,
    Value,
    at_least,
    broadcast,
    ceil_div,
    floats,
    lanes,
    largest,
    minimum,
    select,
)
from ..codegen.flow import loop, spans
from ..codegen.memory import Pointer, Span, Variable
from ..kernel import WORK_PER_ELEMENT, Buffer, Job, Kernel, Output, OutputRow, Sizes, require
from .reductions import maxima_down
from .rows import Rowwise, own_rows
from .sums import sum_along, sum_down
from .tile import Matrix

_TASK_COLUMNS = 256


@dataclass(frozen=True, kw_only=True)
class Softmax(Rowwise):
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
        peak = _peak(row, columns)

        def exponential(span: Span) -> Value:
            target[span] = term = exp_of_nonpositive(row[span] - peak)
            return term

        whole = sum_along(columns, exponential)
        for span in spans(columns):
            target[span] /= whole


@dataclass(frozen=True, kw_only=True)
class LogSoftmax(Rowwise):
    kind = "softmax"

    def rule(self, x: Array) -> Array:
        return log_softmax(x, axis=-1)

    def work(self, *shapes: Sizes) -> int:
        return 2 * WORK_PER_ELEMENT

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        for index in own_rows(job, x):
            self._emit_row(y.row(index), x.row(index), x.columns)

    def _emit_row(self, target: OutputRow, row: Pointer, columns: Value) -> None:
        """As in the rule, the terms that are exactly 1 are counted apart."""
        peak = _peak(row, columns)

        def is_peak(span: Span) -> Value:
            return select(row[span].equals(peak), floats(1), 0)

        ties = sum_along(columns, is_peak) - 1
        rest = sum_along(columns, lambda at: exp_of_nonpositive(row[at] - peak) - is_peak(at))
        logarithm = log1p(broadcast(rest + ties, lanes()))
        for span in spans(columns):
            target[span] = row[span] - peak - logarithm


def _peak(row: Pointer, columns: Value) -> Value:
    peaks = Variable(floats(-math.inf))
    for span in spans(columns):
        peaks.value = at_least(peaks.value, span.only(row[span], -math.inf))
    return largest(peaks.value)


@dataclass(frozen=True, kw_only=True)
class ColumnSoftmax(Kernel):
    """Along the second of three axes."""

    kind = "softmax"
    takes_epilogue = False

    def rule(self, x: Array) -> Array:
        return softmax(x, axis=1)

    def shape(self, x: Sizes) -> Sizes:
        require(len(x) == 3)
        return x

    def work(self, *shapes: Sizes) -> int:
        return 2 * WORK_PER_ELEMENT

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        count, rows, columns = x.shape
        peaks, sums = (job.scratch(F32, _TASK_COLUMNS) for _ in range(2))
        for matrix, piece in job.tasks(count, ceil_div(columns, _TASK_COLUMNS)):
            first = piece * _TASK_COLUMNS
            target, source = (
                Matrix(each.data, columns).at(matrix * rows, first) for each in (y.buffer, x)
            )
            width = minimum(columns - first, _TASK_COLUMNS)
            maxima_down(peaks, rows, width, source.read)
            self._emit_columns(target, source, rows, width, peaks, sums)

    def _emit_columns(
        self, y: Matrix, x: Matrix, rows: Value, width: Value, peaks: Pointer, sums: Pointer
    ) -> None:
        def exponential(row: Value, span: Span) -> Value:
            y[row][span] = term = exp_of_nonpositive(x[row][span] - peaks[span])
            return term

        sum_down(sums, rows, width, exponential)
        for row in loop(rows):
            for span in spans(width):
                y[row][span] /= sums[span]
