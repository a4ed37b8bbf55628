"""Resizing a channels-last image, by tables of the rows and the columns that each pixel mixes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

import jax
import numpy as np
from jax import Array

from onnxjit.compiler.ir.types import DType

from ...ops.resize import resample
from ..codegen.emit import Value, ceil_div, constant
from ..codegen.flow import loop, spans
from ..kernel import FLOAT32, Buffer, Job, Kernel, Output, Sizes, require
from .rows import nearest_index

_TASK_ELEMENTS = 2**13


@dataclass(frozen=True, kw_only=True)
class Resample(Kernel):
    """Takes the positions and the weights of the taps down, and then those across."""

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
                    pixels = [[x.row(start + column) for start in starts] for column in columns]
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


def _mixed(terms: Sequence[Value], weights: Sequence[Value]) -> Value:
    return (
        terms[0]
        if len(terms) == 1
        else reduce(operator.add, map(operator.mul, terms, weights, strict=True))
    )
