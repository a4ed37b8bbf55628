"""Kernels that combine the elements of each row, of each channel, or of a whole tensor."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from onnxjit.compiler.ir.types import DType

from ...ops import reductions
from ...ops.pooling import global_max_pool
from ...ops.quantization import extremes
from ..codegen.elementary import sqrt, square
from ..codegen.emit import (
    F32,
    I32,
    Index,
    Value,
    ceil_div,
    constant,
    floats,
    lanes,
    largest,
    maximum,
    minimum,
    product,
)
from ..codegen.flow import loop, spans, when
from ..codegen.memory import Pointer, Span, Variable, on_stack
from ..kernel import FLOAT32, Buffer, Job, Kernel, Output, Sizes, require
from ..pool import MOST_THREADS, equal_share
from .lanes import lines
from .ranks import Peaks
from .rows import own_rows
from .sums import sum_along, sum_down
from .tile import Matrix

# The channels of a task.
_WIDTH = 32

# The two maxima differ in their gradients.
REDUCERS: dict[str, Callable[[Array, tuple[int, ...]], Array]] = {
    "ReduceSum": reductions.total,
    "ReduceMean": reductions.mean,
    "ReduceL1": reductions.l1_norm,
    "ReduceL2": reductions.l2_norm,
    "ReduceSumSquare": reductions.sum_of_squares,
    "ReduceMax": reductions.maximum,
    "ReduceMin": reductions.minimum,
    "GlobalMaxPool": lambda x, axes: global_max_pool(x, first=axes[0]),
}
# These take the largest term, and the others the sum.
_EXTREMES = "ReduceMax", "ReduceMin", "GlobalMaxPool"
_TERMS: dict[str, Callable[[Value], Value]] = {
    **dict.fromkeys(("ReduceSum", "ReduceMean", "ReduceMax", "GlobalMaxPool"), lambda x: x),
    **dict.fromkeys(("ReduceL2", "ReduceSumSquare"), square),
    "ReduceL1": abs,
    "ReduceMin": operator.neg,
}


@dataclass(frozen=True, kw_only=True)
class _Reduction(Kernel):
    op: str

    def _terms(self, read: Callable[..., Value]) -> Callable[..., Value]:
        return lambda *place: _TERMS[self.op](read(*place))

    @property
    def _sums(self) -> bool:
        return self.op not in _EXTREMES

    def _finished(self, result: Value, count: Value) -> Value:
        if self.op == "ReduceMean":
            return result / count.cast("sitofp", F32)
        if self.op == "ReduceMin":
            return -result
        return sqrt(result) if self.op == "ReduceL2" else result


@dataclass(frozen=True, kw_only=True)
class RowReduction(_Reduction):
    kind = "reduce"
    # Its results do not lie in vectors.
    takes_epilogue = False

    def rule(self, x: Array) -> Array:
        return REDUCERS[self.op](x, (x.ndim - 1,))

    def shape(self, x: Sizes) -> Sizes:
        return *x[:-1], 1

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        for index in own_rows(job, x):
            terms = self._terms(x.row(index).__getitem__)
            result = (sum_along if self._sums else _maximum)(x.columns, terms)
            y.buffer.data[index] = self._finished(result, x.columns)


@dataclass(frozen=True, kw_only=True)
class ShortRowReduction(RowReduction):
    """With a row in each lane."""

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        for span, read in lines(job, x):
            sums, peaks = Variable(floats(0)), Peaks()
            for term in map(self._terms(read), loop(x.columns)):
                if self._sums:
                    sums.value += term
                else:
                    peaks.take(term)
            result = sums.value if self._sums else peaks.each
            y.buffer.data[span] = self._finished(result, x.columns)

    def shape(self, x: Sizes) -> Sizes:
        require(len(x) == 2)
        return super().shape(x)


def _maximum(count: Index, term: Callable[[Span], Value]) -> Value:
    peaks = Peaks()
    for span in spans(count):
        peaks.take(span.only(term(span), -math.inf))
    return peaks.largest


@dataclass(frozen=True, kw_only=True)
class RowProduct(Kernel):
    """A product with one column, which would fill one lane of each vector in a dense layer."""

    kind = "dense"
    takes_epilogue = False
    # Whether each matrix has a column of its own.
    is_batched: bool = False

    @property
    def data_operands(self) -> int:
        return 1 + self.is_batched

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return FLOAT32, FLOAT32

    def rule(self, x: Array, column: Array) -> Array:
        return x @ column

    def shape(self, x: Sizes, column: Sizes) -> Sizes:
        require(len(x) > 1 + self.is_batched and column == (*x[:-2] * self.is_batched, x[-1], 1))
        return *x[:-1], 1

    def emit(self, job: Job, y: Output, x: Buffer, column: Buffer) -> None:
        for index in own_rows(job, x):
            own = column.data + (index // x.shape[-2] * x.columns if self.is_batched else 0)
            y.buffer.data[index] = _dot(x.row(index), own, x.columns)


def _dot(a: Pointer, b: Pointer, count: Value) -> Value:
    return sum_along(count, lambda span: a[span] * b[span])


@dataclass(frozen=True, kw_only=True)
class GlobalPool(_Reduction):
    """Over all the axes between the first and the last."""

    kind = "pool"

    def rule(self, x: Array) -> Array:
        return REDUCERS[self.op](x, tuple(range(1, x.ndim - 1)))

    def shape(self, x: Sizes) -> Sizes:
        require(len(x) > 2)
        return x[0], *[1] * (len(x) - 2), x[-1]

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        pixels, results = product(x.shape[1:-1]), job.scratch(F32, _WIDTH)
        for image, piece in job.tasks(x.shape[0], ceil_div(x.columns, _WIDTH)):
            first = piece * _WIDTH
            width = minimum(x.columns - first, _WIDTH)
            own = Matrix(x.data, x.columns).at(image * pixels, first)
            (sum_down if self._sums else maxima_down)(results, pixels, width, self._terms(own.read))
            for span in spans(width):
                y.row(image)[span + first] = self._finished(results[span], pixels)


def maxima_down(
    results: Pointer, rows: Index, columns: Index, term: Callable[[Value, Span], Value]
) -> None:
    for span in spans(columns):
        peaks = Peaks()
        for row in loop(rows):
            peaks.take(term(row, span))
        results[span] = peaks.each


@dataclass(frozen=True, kw_only=True)
class Extremes(Kernel):
    """The least and the greatest of all the elements and 0, found as `extremes` does."""

    kind = "extremes"
    takes_epilogue = False

    @property
    def data_operands(self) -> int:
        return 0

    def rule(self, x: Array) -> Array:
        return jnp.stack(extremes(x))[None]

    def shape(self, x: Sizes) -> Sizes:
        require(len(x) > 1)
        return 1, 2

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        pair = job.scratch(F32, 2)
        for (share,) in job.tasks(job.size):
            first, count = equal_share(product(x.shape), share, job.size)
            own = job.of_seat(share, pair)
            own[0], own[1] = extremes_of(x.data + first, count)
            with when(job.is_last(job.size)):
                self._join(job, pair, y.buffer.data)

    def _join(self, job: Job, pair: Pointer, target: Pointer) -> None:
        pairs = on_stack(F32, 2 * MOST_THREADS)
        for seat in loop(job.size):
            for side in range(2):
                pairs[seat * 2 + side] = job.of_seat(seat, pair)[side]
        target[0], target[1] = extremes_of(pairs, job.size * 2)


def extremes_of(row: Pointer, count: Index) -> tuple[Value, Value]:
    sign, bits = -(2**31), row.to(I32)
    low, high = (Variable(constant(0, I32[lanes()])) for _ in range(2))
    for span in spans(count):
        low.value, high.value = (
            maximum(low.value, bits[span] ^ sign),
            maximum(high.value, bits[span]),
        )
    return (largest(low.value) ^ sign).view(F32), largest(high.value).view(F32)
