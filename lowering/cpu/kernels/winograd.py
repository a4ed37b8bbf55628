"""Winograd's 3x3 convolution, channels-last, which needs fewer multiplications.

Between the transforms it is one matrix product for each position in a tile. The transforms mix the
pixels of a tile. So a tile is convolved directly if a result is not finite, or if one of its inputs
is so large that its rounding error would drown the others.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from jax import Array

from onnxjit.compiler.ir.types import DType

from ..codegen.emit import (
    F32,
    I64,
    Value,
    at_least,
    ceil_div,
    constant,
    floats,
    lanes,
    largest,
    minimum,
    product,
    select,
    unravel,
)
from ..codegen.flow import blocks, loop, spans, unrolled_spans, when
from ..codegen.memory import Span, Variable, on_stack
from ..kernel import FLOAT32, Buffer, Job, Output, Sizes, require
from .addresses import Addresses, Geometry
from .convolution import Convolution
from .dots import FLOATS
from .panels import Panels
from .tile import LINE_WORDS, Ahead, Left, Matrix, Terms, height_for, multiply
from .transforms import transform_input, transform_output

# How many times larger than every input of some window an input of its tile may be.
_WIDEST_RANGE = 256
# The tiles of a block: few while the weights stay in the cache beside them, or else enough to
# outweigh reading those again.
_FEW_TILES, _MANY_TILES, _MOST_CACHED = 24, 54, 2**18


@dataclass(frozen=True, kw_only=True)
class Winograd(Convolution):
    """Takes the weights twice: as a convolution does, and transformed."""

    kind = "winograd"
    tile: int

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return FLOAT32, FLOAT32, FLOAT32

    @property
    def positions(self) -> int:
        return (self.tile + 2) ** 2

    @property
    def transformed_panels(self) -> Panels:
        return Panels(self.positions * self.channels, self.panels.columns, self.panels.width)

    def rule(self, x: Array, weights: Array, *_: Array) -> Array:
        return super().rule(x, weights)

    def shape(self, x: Sizes, weights: Sizes, *transformed: Sizes) -> Sizes:
        require(transformed == (self.transformed_panels.shape,))
        require(
            self.panels.dot == FLOATS and self.panels.groups == 1 and suits_winograd(self.geometry)
        )
        return super().shape(x, weights)

    def emit(self, job: Job, y: Output, x: Buffer, weights: Buffer, *transformed: Buffer) -> None:
        """A task is a block of tiles times one panel. A thread keeps its last block's spectra."""
        panels, block = self.panels, _TileBlock(self, job, y, x)
        block_count = ceil_div(block.tiles, block.most)
        by_tiles = block.tiles * 2 > panels.columns
        block_count = select(by_tiles, ceil_div(block_count, job.size) * job.size, block_count)
        size, held = ceil_div(block.tiles, block_count), Variable(-1)
        size = minimum(ceil_div(size, block.height) * block.height, block.most)
        for number, panel in job.tasks(ceil_div(block.tiles, size), panels.count):
            first = number * size
            count = minimum(block.tiles - first, size)
            with when(number.differs(held.value)):
                block.transform(first, count)
                held.value = number
            direct = Matrix(weights.data + panel * panels.size, panels.width)
            own = transformed[0].data + panel * self.transformed_panels.size
            for width in panels.widths(panel):
                block.multiply(Matrix(own, panels.width), count, width)
                for index in loop(count):
                    block.finish(first, index, direct, panels.first_column(panel), width)


def suits_winograd(geometry: Geometry) -> bool:
    plain = {*geometry.strides, *geometry.dilations} == {1} and not geometry.transposed
    narrow = all(0 <= border <= 1 for pair in geometry.borders for border in pair)
    return geometry.kernel == (3, 3) and plain and narrow


class _TileBlock:
    """Some tiles on their way through the transforms. Each matrix has a row for each position."""

    def __init__(self, kernel: Winograd, job: Job, y: Output, x: Buffer) -> None:
        self._kernel, self._y, self._x = kernel, y, x
        tile, width, transformed = kernel.tile, kernel.panels.width, kernel.transformed_panels
        self.height = height_for(kernel.isa, width)
        is_cached = transformed.count * transformed.size <= _MOST_CACHED
        self.most = _FEW_TILES if is_cached else _MANY_TILES
        batch, *sizes, _ = y.buffer.shape
        self._grid = [batch, *(ceil_div(size, tile) for size in sizes)]
        self.tiles = product(self._grid)
        sides = (range(-before, tile + 2 - before) for before, _ in kernel.geometry.borders)
        reaches = list(itertools.product(*sides))
        self._addresses = Addresses(job, x, kernel.channels, reaches, (tile, tile), most=self.most)

        def matrix(columns: int) -> Matrix:
            # An odd number of cache lines keeps the rows out of each other's sets.
            stride = (ceil_div(self.most * columns, LINE_WORDS) | 1) * LINE_WORDS
            return Matrix(job.scratch(F32, kernel.positions * stride), stride)

        self._pitch = ceil_div(kernel.channels, lanes()) * lanes()
        self._spectra, self._products = matrix(self._pitch), matrix(width)
        self._results = Matrix(job.scratch(F32, tile * tile * width), width)
        self._ranges_widely = job.scratch(I64, self.most)

    def transform(self, first: Value, count: Value) -> None:
        kernel = self._kernel
        self._addresses.find(self._grid, first, count)
        for index in loop(count):
            spectra = self._spectra.at(0, index * self._pitch)
            pixels = self._addresses.table.at(0, index)
            peak = transform_input(kernel.tile, spectra, pixels, kernel.channels)
            limit = self._least_central_peak(first + index) * _WIDEST_RANGE
            self._ranges_widely[index] = select(peak > limit, 1, 0)

    def _least_central_peak(self, number: Value) -> Value:
        """Every window holds one of the tile's four central pixels, or the nearest in the image."""
        kernel, x, (image, *corner) = self._kernel, self._x, unravel(number, self._grid)
        least = Variable(constant(math.inf, F32))
        for which in loop(4):
            row, peak = image, Variable(floats(0))
            for axis, step in enumerate(unravel(which, (2, 2))):
                start, size = (
                    corner[axis] * kernel.tile - kernel.geometry.borders[axis][0],
                    x.shape[axis + 1],
                )
                row = row * size + minimum(start + kernel.tile // 2 + step, size - 1)
            for span in spans(kernel.channels):
                peak.value = at_least(peak.value, abs(x.row(row)[span]))
            least.value = minimum(least.value, largest(peak.value))
        return least.value

    def multiply(self, weights: Matrix, count: Value, width: int) -> None:
        channels, turns = self._kernel.channels, ceil_div(count, self.height)
        for position in loop(self._kernel.positions):
            right = weights.at(position * channels)
            spectra = Matrix(self._spectra[position], self._pitch)
            products = Matrix(self._products[position], weights.stride)
            for top, height in blocks(count, self.height):
                ahead = Ahead.share(right, channels, channels, top // self.height, turns)
                terms = Terms(Left.of(spectra.at(top)), right, channels, ahead)
                multiply(products.at(top), terms, height, width)

    def finish(self, first: Value, index: Value, direct: Matrix, column: Value, width: int) -> None:
        """Store these columns of one tile."""
        tile, results = self._kernel.tile, self._results
        products = self._products.at(0, index * results.stride)
        is_finite = transform_output(tile, results, products, width)
        with when(~is_finite | self._ranges_widely[index].differs(0)):
            self._convolve_directly(index, direct, width)

        image, down, across = unravel(first + index, self._grid)
        _, rows, columns, _ = self._y.buffer.shape
        for i in loop(minimum(rows - down * tile, tile)):
            for j in loop(minimum(columns - across * tile, tile)):
                target = self._y.row((image * rows + down * tile + i) * columns + across * tile + j)
                for span in unrolled_spans(width):
                    target[span + column] = results[i * tile + j][Span(span.start)]

    def _convolve_directly(self, index: Value, weights: Matrix, width: int) -> None:
        tile = self._kernel.tile
        addresses = Matrix(on_stack(I64, 9 * tile), tile)
        for i in loop(tile):
            for tap in loop(9):
                for j in range(tile):
                    position = (i + tap // 3) * (tile + 2) + tap % 3 + j
                    addresses[tap][j] = self._addresses.table[position][index]
            terms = Terms(Left(addresses, taps=9), weights, self._kernel.channels)
            multiply(self._results.at(i * tile), terms, tile, width)
