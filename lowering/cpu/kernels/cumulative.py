"""Cumulative sums. They are carried in float64, so the error does not grow with the length."""

from dataclasses import dataclass

from jax import Array

from ..codegen.emit import F32, F64, Value, constant, lanes, shuffle
from ..codegen.flow import loop, spans
from ..codegen.memory import Span, Variable
from ..kernel import WORK_PER_ELEMENT, Buffer, Job, Kernel, Output, Sizes, require
from .lanes import MOST_LINES, line_blocks
from .rows import own_rows


@dataclass(frozen=True, kw_only=True)
class CumSum(Kernel):
    """Along the second of two or three axes."""

    kind = "reduce"

    def rule(self, x: Array) -> Array:
        return x.cumsum(1)

    def shape(self, x: Sizes) -> Sizes:
        require(len(x) in (2, 3))
        return x

    def work(self, *shapes: Sizes) -> int:
        return WORK_PER_ELEMENT

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        (_along_rows if len(x.shape) == 2 else _down_columns)(job, y, x)


def _along_rows(job: Job, y: Output, x: Buffer) -> None:
    count, nothing = lanes(), constant(-0.0, F64[lanes()])
    for index in own_rows(job, x):
        row, target, carried = x.row(index), y.row(index), Variable(nothing)
        for span in spans(x.columns):
            sums = _wide(row[span])
            for shift in (2**step for step in range(count.bit_length() - 1)):
                sums += shuffle(nothing, sums, range(count - shift, 2 * count - shift))
            target[span] = (carried.value + sums).cast("fptrunc", F32[count])
            carried.value += shuffle(sums, sums, [count - 1] * count)


def _down_columns(job: Job, y: Output, x: Buffer) -> None:
    carried = job.scratch(F64, MOST_LINES)
    for outer, first, count in line_blocks(job, x):
        for start in loop(count, step=lanes()):
            carried[Span(start)] = -0.0
        for index in loop((outer + 1) * x.shape[1], outer * x.shape[1]):
            row, target = x.row(index) + first, y.row(index)
            for span in spans(count):
                carried[Span(span.start)] = sums = carried[Span(span.start)] + _wide(row[span])
                target[span + first] = sums.cast("fptrunc", F32[lanes()])


def _wide(x: Value) -> Value:
    return x.cast("fpext", F64[lanes()])
