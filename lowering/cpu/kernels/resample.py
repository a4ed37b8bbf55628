"""Resizing, by tables of the positions that each new sample mixes and of their weights."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import jax
import numpy as np
from jax import Array

from onnxjit.compiler.ir.types import DType

from ...ops.resize import resample
from ..codegen.emit import Value, ceil_div, constant, unravel
from ..codegen.flow import loop, spans
from ..kernel import FLOAT32, WORK_PER_ELEMENT, Buffer, Job, Kernel, Output, Sizes, require
from .lanes import column
from .lookups import nearest_index, nearest_indices
from .rows import own_rows

_TASK_ELEMENTS = 2**13
# So many rows share one reading of the tables.
_ROWS = 16


@dataclass(frozen=True, kw_only=True)
class Resample(Kernel):
    """A channels-last image. It takes the tables of the taps down, and then those across."""

    kind = "resize"
    taps: int

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return FLOAT32, *(np.dtype(np.int32), FLOAT32) * 2

    def rule(self, x: Array, *tables: Array) -> Array:
        return resample(x, *tables, axes=(1, 2))

    def shape(self, x: Sizes, *tables: Sizes) -> Sizes:
        require(len(x) == 4 and tables[::2] == tables[1::2])
        require(all(table[1:] == (self.taps,) for table in tables))
        return x[0], tables[0][0], tables[2][0], x[3]

    def work(self, *shapes: Sizes) -> int:
        return 2 * self.taps**2

    def emit(self, job: Job, y: Output, x: Buffer, *tables: Buffer) -> None:
        self.emit_lines(job, y, x, tables, lambda number: (number, constant(0)))

    def emit_lines(
        self,
        job: Job,
        y: Output,
        x: Buffer,
        tables: Sequence[Buffer],
        source: Callable[[Value], tuple[Value, Value]],
    ) -> None:
        """For each image of the result, `source` gives the one to read and which of the tables."""
        batch, height, width, channels = y.buffer.shape

        def taps(axis: int, index: Value) -> tuple[list[Value], list[Value]]:
            positions, weights = (table.row(index) for table in tables[2 * axis :][:2])
            inside = [nearest_index(positions[tap], x.shape[axis + 1]) for tap in range(self.taps)]
            return inside, [weights[tap] for tap in range(self.taps)]

        for first, count in job.pieces(batch * height, ceil_div(_TASK_ELEMENTS, width * channels)):
            for line in loop(first + count, first):
                image, table = source(line // height)
                rows, down = taps(0, table * height + line % height)
                starts = [(image * x.shape[1] + row) * x.shape[2] for row in rows]
                for place in loop(width):
                    columns, across = taps(1, table * width + place)
                    pixels = [[x.row(start + at) for start in starts] for at in columns]
                    target = y.row(line * width + place)
                    for span in spans(channels):
                        halfway = [_mixed([p[span] for p in each], down) for each in pixels]
                        target[span] = _mixed(halfway, across)


@dataclass(frozen=True, kw_only=True)
class RegionResample(Resample):
    """RoiAlign's averages. It takes the image and the tables of each region, then the images."""

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return np.dtype(np.int32), *super().dtypes[1:], FLOAT32

    @property
    def data_operands(self) -> int:
        return 5

    def rule(self, *operands: Array) -> Array:
        images, *tables, x = operands

        def region(image: Array, *own: Array) -> Array:
            return resample(x[image.clip(0, len(x) - 1)], *own, axes=(0, 1))

        return jax.vmap(region)(images, *tables)

    def shape(self, *shapes: Sizes) -> Sizes:
        images, *tables, x = shapes
        require(len(images) == 1 and all(table[:1] == images for table in tables) and 0 not in x)
        return *images, *super().shape(x, *(table[1:] for table in tables))[1:]

    def emit(self, job: Job, y: Output, *operands: Buffer) -> None:
        images, *tables, x = operands
        self.emit_lines(
            job, y, x, tables, lambda at: (nearest_index(images.data[at], x.shape[0]), at)
        )


@dataclass(frozen=True, kw_only=True)
class AxisResample(Kernel):
    """The second of two or three axes."""

    kind = "resize"
    taps: int

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return FLOAT32, np.dtype(np.int32), FLOAT32

    def rule(self, x: Array, positions: Array, weights: Array) -> Array:
        return resample(x, positions, weights, axes=(1,))

    def shape(self, x: Sizes, positions: Sizes, weights: Sizes) -> Sizes:
        require(len(x) in (2, 3) and positions == weights and weights[1:] == (self.taps,))
        return x[0], weights[0], *x[2:]

    def work(self, *shapes: Sizes) -> int:
        return self.taps * (WORK_PER_ELEMENT if len(shapes[0]) == 2 else 2)

    def emit(self, job: Job, y: Output, x: Buffer, positions: Buffer, weights: Buffer) -> None:
        (self._across if len(x.shape) == 2 else self._down)(job, y, x, positions, weights)

    def _down(self, job: Job, y: Output, x: Buffer, positions: Buffer, weights: Buffer) -> None:
        for line in own_rows(job, y.buffer):
            outer, new = unravel(line, y.buffer.shape[:2])
            olds = (nearest_index(positions.row(new)[tap], x.shape[1]) for tap in range(self.taps))
            rows, target = [x.row(outer * x.shape[1] + old) for old in olds], y.row(line)
            factors = [weights.row(new)[tap] for tap in range(self.taps)]
            for span in spans(x.columns):
                target[span] = _mixed([row[span] for row in rows], factors)

    def _across(self, job: Job, y: Output, x: Buffer, positions: Buffer, weights: Buffer) -> None:
        for first, count in job.pieces(x.rows, _ROWS):
            for span in spans(weights.rows):
                olds, factors = (
                    [column(t.data, t.columns, span, t.rows, tap) for tap in range(self.taps)]
                    for t in (positions, weights)
                )
                olds = [nearest_indices(old, x.columns) for old in olds]
                for line in loop(first + count, first):
                    y.row(line)[span] = _mixed([*map(x.row(line).gather, olds)], factors)


def _mixed(terms: Sequence[Value], weights: Sequence[Value]) -> Value:
    return (
        terms[0]
        if len(terms) == 1
        else reduce(operator.add, map(operator.mul, terms, weights, strict=True))
    )
