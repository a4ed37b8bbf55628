"""Kernels that go row by row: normalisation, joins, and a bare epilogue."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
from jax import Array

from onnxjit.compiler.ir.types import DType

from ...ops.normalization import local_response_norm, norm
from ..codegen.elementary import sqrt, square
from ..codegen.emit import (
    F32,
    Value,
    ceil_div,
    constant,
    minimum,
    product,
)
from ..codegen.flow import loop, spans
from ..codegen.memory import Span
from ..codegen.parameters import parameter
from ..kernel import (
    FLOAT32,
    WORK_PER_ELEMENT,
    Buffer,
    Job,
    Kernel,
    Output,
    Sizes,
    require,
)
from .sums import sum_along

_TASK_ELEMENTS = 2**12


@dataclass(frozen=True, kw_only=True)
class Rowwise(Kernel):
    def shape(self, x: Sizes) -> Sizes:
        return x


def own_row_blocks(job: Job, x: Buffer) -> Iterator[tuple[Value, Value]]:
    return job.pieces(x.rows, ceil_div(_TASK_ELEMENTS, x.columns))


def own_rows(job: Job, x: Buffer) -> Iterator[Value]:
    for first, count in own_row_blocks(job, x):
        yield from loop(first + count, first)


@dataclass(frozen=True, kw_only=True)
class Norm(Rowwise):
    """Each row over its root mean square, with its mean taken off first if `centred`."""

    kind = "norm"
    centred: bool
    epsilon: float

    def rule(self, x: Array) -> Array:
        return norm(x, centred=self.centred, epsilon=self.epsilon)

    def work(self, *shapes: Sizes) -> int:
        return WORK_PER_ELEMENT

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        """Each step takes all the rows of a task, since a short one would wait for its own sums."""
        means, factors = (job.scratch(F32, _TASK_ELEMENTS) for _ in range(2))
        size = x.columns.cast("sitofp", F32)

        def centred(index: Value) -> Callable[[Span], Value]:
            row, mean = x.row(first + index), means[index] if self.centred else 0
            return lambda span: row[span] - mean

        def sum_of_squares(term: Callable[[Span], Value]) -> Value:
            return sum_along(x.columns, lambda span: square(term(span)))

        for first, count in own_row_blocks(job, x):
            for index in loop(count) if self.centred else ():
                means[index] = sum_along(x.columns, x.row(first + index).__getitem__) / size
            for index in loop(count):
                factors[index] = sum_of_squares(centred(index))
            for span in spans(count):
                factors[span] = 1 / sqrt(factors[span] / size + self.epsilon)
            for index in loop(count):
                target, row, factor = y.row(first + index), centred(index), factors[index]
                for span in spans(x.columns):
                    target[span] = row(span) * factor


@dataclass(frozen=True, kw_only=True)
class ResponseNorm(Rowwise):
    """LRN along each row, with the exponent 3/4 that networks use."""

    kind = "norm"
    channels: int
    size: int
    alpha: float
    bias: float

    def rule(self, x: Array) -> Array:
        options = {"alpha": self.alpha, "beta": 0.75, "bias": self.bias}
        return local_response_norm(x, channels=-1, size=self.size, **options)

    def shape(self, x: Sizes) -> Sizes:
        require(x[-1:] == (self.channels,) and self.size > 0)
        return x

    def work(self, *shapes: Sizes) -> int:
        return 2 * WORK_PER_ELEMENT

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        # A load that straddles two fresh stores is slow, so a task squares all its rows first.
        pitch, most = self.channels + self.size, ceil_div(_TASK_ELEMENTS, self.channels)
        squares = job.scratch(F32, most * pitch, fill=0)
        for first, count in job.pieces(x.rows, most):
            for index in loop(count):
                row, own = x.row(first + index), squares + (index * pitch + (self.size - 1) // 2)
                for span in spans(self.channels):
                    own[span] = square(row[span])
            for index in loop(count):
                row, target, own = (
                    x.row(first + index),
                    y.row(first + index),
                    squares + index * pitch,
                )
                for span in spans(self.channels):
                    sums = reduce(operator.add, (own[span + tap] for tap in range(self.size)))
                    root = sqrt(sums * (self.alpha / self.size) + self.bias)
                    target[span] = row[span] / (root * sqrt(root))


@dataclass(frozen=True, kw_only=True)
class Join(Kernel):
    """Some columns of each operand side by side: Concat, Slice and Split along the last axis."""

    kind = "copy"
    # The first column and the end, or None for all.
    parts: tuple[tuple[int, int] | None, ...]

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return (FLOAT32,) * len(self.parts)

    @property
    def data_operands(self) -> int:
        return len(self.parts)

    def rule(self, *operands: Array) -> Array:
        pairs = zip(operands, self.parts, strict=True)
        return jnp.concatenate([x[..., slice(*part)] if part else x for x, part in pairs], -1)

    def shape(self, *shapes: Sizes) -> Sizes:
        pairs = [(part or (0, x[-1]), x[-1]) for x, part in zip(shapes, self.parts, strict=True)]
        require(len({x[:-1] for x in shapes}) == 1)
        require(all(0 <= first <= end <= width for (first, end), width in pairs))
        return *shapes[0][:-1], sum(end - first for (first, end), _ in pairs)

    def emit(self, job: Job, y: Output, *operands: Buffer) -> None:
        for index in own_rows(job, y.buffer):
            target, start = y.row(index), constant(0)
            for x, part in zip(operands, self.parts, strict=True):
                first, end = map(parameter, part) if part else (0, x.columns)
                row = x.row(index) + first
                for span in spans(end - first):
                    target[span + start] = row[span]
                start += end - first


@dataclass(frozen=True, kw_only=True)
class Elementwise(Rowwise):
    """Nothing but the epilogue."""

    kind = "elementwise"
    least_rank = 0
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
        rows, columns = (1, product(x.shape)) if y.is_flat else (x.rows, x.columns)
        height = ceil_div(_TASK_ELEMENTS, columns)
        for down, across in job.tasks(ceil_div(rows, height), ceil_div(columns, _TASK_ELEMENTS)):
            first = across * _TASK_ELEMENTS
            for index in loop(minimum((down + 1) * height, rows), down * height):
                row, target = x.row(index), y.row(index)
                for span in spans(minimum(columns - first, _TASK_ELEMENTS)):
                    target[span + first] = row[span + first]
