"""Moving elements by strides that are known only as it runs.

In a bucket, this one kernel slices, joins, pads, repeats and permutes, and never touches padding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL
from onnxjit.compiler.ir.types import DType, NDArray, Shape

from ...ops.inference import replaced
from ...registry import op
from ..codegen.emit import Value, ceil_div, maximum, minimum
from ..codegen.flow import Routine, loop, spans, when
from ..codegen.memory import Pointer, Variable
from ..kernel import WORK_PER_ELEMENT, Buffer, Job, Kernel, Numbers, Output

_TASK_ELEMENTS = 2**13


@dataclass(frozen=True)
class View:
    """Where the elements of a box lie in a buffer."""

    strides: Shape
    start: Dim = 0

    @staticmethod
    def of(shape: Sequence[Dim]) -> View:
        """That of a whole tensor, in row-major order."""
        return View(tuple(dims.product(shape[axis + 1 :]) for axis in range(len(shape))))

    def sliced(self, axis: int, first: Dim, step: int = 1) -> View:
        strides = replaced(self.strides, axis, self.strides[axis] * step)
        return View(strides, self.start + first * self.strides[axis])


@dataclass(frozen=True)
class Move:
    """A box of elements that goes from an operand to the result."""

    shape: Shape
    source: View
    target: View

    @property
    def numbers(self) -> list[Dim]:
        """As the kernel reads them, with the innermost axis first and adjoining axes merged."""
        axes: list[tuple[Dim, ...]] = []
        given = zip(self.shape, self.source.strides, self.target.strides, strict=True)
        for size, *steps in reversed([axis for axis in given if axis[0] != 1]):
            if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
                axes[-1] = axes[-1][0] * size, *axes[-1][1:]
            else:
                axes.append((size, *steps))
        header = len(axes) or 1, dims.product(self.shape), self.source.start, self.target.start
        return [*header, *itertools.chain(*axes or [(1, 1, 1)])]


# Where those lie: in the header, and for each axis.
_RANK, _COUNT, _SOURCE_START, _TARGET_START, _HEADER = range(5)
_SIZE, _SOURCE_STEP, _TARGET_STEP, _AXIS = range(4)


@dataclass(frozen=True, kw_only=True)
class Copy(Kernel):
    """Makes one move from each operand. Its numbers are the elements in all, and then the moves."""

    kind = "copy"
    takes_epilogue = False
    dtype: DType
    count: int

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return (self.dtype,) * self.count

    def emit(self, job: Job, y: Output, *sources: Buffer) -> None:
        assert job.numbers is not None
        shares = ceil_div(job.numbers[0], _TASK_ELEMENTS)
        for (share,) in job.tasks(shares):
            move = job.numbers + 1
            for source in sources:
                Routine(_copy_share)(y.buffer.data, source.data, move, share, shares)
                move += move[_RANK] * _AXIS + _HEADER


def _copy_share(
    target: Pointer, source: Pointer, move: Numbers, share: Value, shares: Value
) -> None:
    line_axis, each = move + _HEADER, ceil_div(move[_COUNT], shares)
    first, width = share * each, maximum(line_axis[_SIZE], 1)
    stop = minimum(first + each, move[_COUNT])
    read_step, write_step = line_axis[_SOURCE_STEP], line_axis[_TARGET_STEP]
    is_solid = read_step.equals(1) & write_step.equals(1)
    for line in loop(ceil_div(stop, width), first // width):
        skipped = maximum(first - line * width, 0)
        count, (read, write) = minimum(stop - line * width, width) - skipped, _offsets(move, line)
        old, new = source + (read + skipped * read_step), target + (write + skipped * write_step)
        with when(is_solid & (count > 0)):
            for span in spans(count):
                new[span] = old[span]
        with when(~is_solid):
            for index in loop(count):
                new[index * write_step] = old[index * read_step]


def _offsets(move: Numbers, line: Value) -> tuple[Value, Value]:
    """Where a line starts in the source and in the target."""
    read, write, rest = Variable(move[_SOURCE_START]), Variable(move[_TARGET_START]), Variable(line)
    for number in loop(move[_RANK], 1):
        axis = move + (number * _AXIS + _HEADER)
        outer = rest.value // axis[_SIZE]
        position, rest.value = rest.value - outer * axis[_SIZE], outer
        read.value += position * axis[_SOURCE_STEP]
        write.value += position * axis[_TARGET_STEP]
    return read.value, write.value


COPY = INTERNAL + "Copy"


@op(COPY, shape=lambda node: node.attrs["shape"])
def copy(*sources: NDArray, moves: Sequence[Any], shape: Any, work: Dim) -> NDArray:
    """What the kernel does. In a graph, the node stands only until its bucket is padded."""
    result = np.zeros(math.prod(shape), sources[0].dtype)
    for source, move in zip(sources, moves, strict=True):
        box = np.indices(move.shape)
        read, write = (
            v.start + np.tensordot(v.strides, box, 1) for v in (move.source, move.target)
        )
        result[write] = source.ravel()[read]
    return result.reshape(shape)


def copying_work(shape: Shape) -> Dim:
    return 2 * WORK_PER_ELEMENT * dims.product(shape)
