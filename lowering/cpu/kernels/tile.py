"""The inner loop of every product: a tile of sums that stays in the registers.

Each step takes a few vectors from a row of the right operand, and multiplies them by one element
from each of a few rows of the left one. Those rows are found through a table of addresses, so they
may be a matrix's, or the pixels under a window.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from jax.tree_util import register_dataclass

from ..codegen.emit import (
    BOOL,
    I64,
    Index,
    Value,
    as_value,
    ceil_div,
    constant,
    lanes,
    maximum,
    minimum,
    select,
    vector,
)
from ..codegen.flow import Routine, blocks, cases, loop, unrolled, when
from ..codegen.isa import Isa
from ..codegen.memory import CACHE_LINE, Pointer, Span, Variable, on_stack
from ..codegen.module import current
from .dots import COLUMNS_PER_BIT, FLOATS, Dot

TALLEST = 8
# The cache lines that a step may prefetch, and the words of one.
_PREFETCHES, LINE_WORDS = 2, CACHE_LINE // 4
_SOON, _NEAR = 512, 1024
# Rounding errors grow with the root of a sum's length, so a long one is added up in runs.
LONGEST_RUN = 384
_EVEN_BYTES = 0x00FF00FF


@register_dataclass
@dataclass(frozen=True)
class Matrix:
    """Rows that lie `stride` elements apart."""

    data: Pointer
    stride: Index

    def __getitem__(self, row: Index) -> Pointer:
        return self.data + row * self.stride

    def read(self, row: Index, span: Span) -> Value:
        return self[row][span]

    def at(self, row: Index, column: Index = 0) -> Matrix:
        return Matrix(self[row] + column, self.stride)


@register_dataclass
@dataclass(frozen=True)
class Left:
    """The rows of a left operand. Each is made of one piece for each tap."""

    # A row of addresses for each tap.
    addresses: Matrix
    taps: Index = 1
    # The first element of each piece, and the distance to the next unless they adjoin.
    offset: Index = 0
    step: Index | None = None

    def distance(self, elements: Index) -> Index:
        return elements if self.step is None else elements * self.step

    @staticmethod
    def of(matrix: Matrix, step: Index | None = None, rows: Value | None = None) -> Left:
        """If the matrix has only so many `rows`, the last is repeated."""
        addresses, numbers = on_stack(I64, TALLEST), vector(range(TALLEST), I64)
        numbers = numbers if rows is None else minimum(numbers, rows - 1)
        addresses[0] = numbers * (matrix.stride * matrix.data.element.bytes) + matrix.data.number
        return Left(Matrix(addresses, 0), step=step)


@register_dataclass
@dataclass(frozen=True)
class Ahead:
    """Memory to prefetch meanwhile: this many words for each row of the right operand."""

    data: Pointer
    step: Index

    def after(self, rows: Index) -> Ahead:
        return Ahead(self.data + rows * self.step, self.step)

    def fetch(self, index: Index) -> None:
        for line in range(_PREFETCHES):
            (self.data + (index * self.step + line * LINE_WORDS)).prefetch()

    @staticmethod
    def share(right: Matrix, distance: Index, depth: Index, turn: Value, turns: Index) -> Ahead:
        """One tile's part of the weights that come next, `distance` rows on from its own.

        A tile that is the only one to read its weights waits for memory, and looks just ahead.
        """
        step = minimum(ceil_div(right.stride, turns), _PREFETCHES * LINE_WORDS)
        offset, is_alone = distance * right.stride + turn * step * depth, as_value(turns).equals(1)
        return Ahead(
            right.data + select(is_alone, _NEAR, offset), select(is_alone, right.stride, step)
        )


@register_dataclass
@dataclass(frozen=True)
class Terms:
    """What the sums of a tile are made of."""

    left: Left
    # Whole vectors are read from its rows, whatever the tile's width.
    right: Matrix
    # The words of each piece of a left row.
    depth: Index
    ahead: Ahead | None = None
    dot: Dot = field(default=FLOATS, metadata={"static": True})
    # For each row on the right, a byte whose bits say which columns may overflow.
    are_large: Pointer | None = None
    longest_run: Index = LONGEST_RUN

    def runs(self) -> Iterator[tuple[Terms, Value | bool]]:
        return (
            self.parts(self.longest_run) if self.dot.left == np.float32 else iter([(self, False)])
        )

    def parts(self, longest: Index) -> Iterator[tuple[Terms, Value | bool]]:
        """One at least, each with whether it follows another: some taps, or a part of one."""
        left, all_taps, all_words = self.left, maximum(self.left.taps, 1), maximum(self.depth, 1)
        taps, words = Variable(all_taps), Variable(all_words)
        with when(all_taps * all_words > longest):
            taps.value = maximum(longest // all_words, 1)
            words.value = ceil_div(all_words, ceil_div(all_words, longest))
        for tap in loop(all_taps, step=taps.value):
            for k in loop(all_words, step=words.value):
                done, count = tap * self.depth + k, minimum(left.taps - tap, taps.value)
                run = replace(
                    self,
                    left=Left(
                        left.addresses.at(tap), count, left.offset + left.distance(k), left.step
                    ),
                    right=self.right.at(done),
                    depth=minimum(self.depth - k, words.value),
                    ahead=self.ahead and self.ahead.after(done),
                )
                yield run, done > 0


def widest(isa: Isa) -> int:
    """The columns of the widest tile."""
    return len(isa.tile_heights) * isa.lanes


def height_for(isa: Isa, width: int, dot: Dot = FLOATS) -> int:
    """The rows of a tile with this many columns. A second step needs the registers of one."""
    return isa.tile_heights[ceil_div(width, isa.lanes) - 1] - dot.takes_two_steps(isa)


def tile_of(
    terms: Terms, height: int, width: int, panels: Sequence[int] = (0,), *, unroll: int = 1
) -> list[list[Variable]]:
    """The sums, row by row and vector by vector. `panels` are offsets into the right operand."""
    left, ahead, dot = terms.left, terms.ahead, terms.dot
    columns = [Span(panel + start) for panel in panels for start in range(0, width, lanes())]
    tile = [[Variable(constant(0, dot.word[lanes()])) for _ in columns] for _ in range(height)]
    for tap in loop(left.taps):
        addresses = (left.addresses[tap][row] for row in range(height))
        pieces = [Pointer.at(address, dot.word) + left.offset for address in addresses]
        for k, copy in unrolled(terms.depth, unroll):
            index = tap * terms.depth + k
            factors = [dot.loaded(terms.right[index][span]) for span in columns]
            if ahead is not None and not copy:
                ahead.fetch(index)
            if ahead is not None and unroll > 1:
                for start in range(0, width, CACHE_LINE // dot.stored_word.bytes):
                    (terms.right[index] + (start + _SOON)).prefetch(level=1)
            elements = [piece + left.distance(k) for piece in pieces]
            if terms.are_large is not None:
                factors = _in_part(tile, dot, elements, factors, terms.are_large[index])
            _accumulate(tile, dot, elements, factors)
    return tile


def _in_part(
    tile: list[list[Variable]], dot: Dot, elements: list[Pointer], factors: list[Value], bits: Value
) -> list[Value]:
    """Add every other term of the large vectors, since one product fits. Returns the rest."""
    rest, each = [*map(Variable, factors)], lanes() // COLUMNS_PER_BIT
    for column, x in enumerate(rest):
        with when((bits & 2**each - 1 << column * each).differs(0)):
            _accumulate([[row[column]] for row in tile], dot, elements, [x.value & _EVEN_BYTES])
            x.value &= ~_EVEN_BYTES
    return [x.value for x in rest]


def _accumulate(
    tile: list[list[Variable]], dot: Dot, elements: list[Pointer], factors: list[Value]
) -> None:
    for pointer, sums in zip(elements, tile, strict=True):
        element = pointer[0]
        for factor, sum in zip(factors, sums, strict=True):
            sum.value = dot.added(sum.value, element, factor)


def multiply(
    sums: Matrix,
    terms: Terms,
    height: Index,
    width: int,
    *,
    add: Value | bool = False,
    rows: Index | None = None,
) -> None:
    """Store a tile in `sums`, or add it to them, with code that all kernels share.

    There is less code to compile if the tile is part of a known number of `rows`.
    """
    tallest = height_for(current().isa, width, terms.dot)
    heights = set(range(1, tallest + 1))
    if isinstance(rows, int) and rows:
        heights = {min(rows, tallest), rows % tallest} - {0}
    width, stride = ceil_div(width, lanes()) * lanes(), terms.right.stride
    is_usual = isinstance(stride, int) and width in (stride, widest(current().isa))
    is_usual &= terms.are_large is None
    options = width, tuple(sorted(heights)), stride if is_usual else None
    Routine(_multiply, options)(sums, terms, height, as_value(add, BOOL))


def _multiply(
    width: int,
    heights: Sequence[int],
    stride: int | None,
    sums: Matrix,
    terms: Terms,
    height: Value,
    add: Value,
) -> None:
    """Cores start few instructions in a cycle, so whole tiles of a known `stride` are unrolled."""
    copies = {}
    if stride is not None:
        terms = replace(terms, right=Matrix(terms.right.data, stride))
        copies[height_for(current().isa, width, terms.dot)] = min(32 // lanes(), 4)
    for run, follows in terms.runs():
        for rows in cases(height, heights):
            store_tile(sums, tile_of(run, rows, width, unroll=copies.get(rows, 1)), add | follows)


def store_tile(sums: Matrix, tile: list[list[Variable]], add: Value | bool) -> None:
    cells = [(r, Span(c * lanes()), x) for r, row in enumerate(tile) for c, x in enumerate(row)]
    with when(add):
        for row, span, sum in cells:
            sum.value += sums[row][span]
    for row, span, sum in cells:
        sums[row][span] = sum.value


def multiply_matrices(
    sums: Matrix,
    left: Matrix,
    right: Matrix,
    *,
    rows: Index,
    width: Index,
    depth: Index,
    step: Index | None = None,
    add: Value | bool = False,
    ahead: Ahead | None = None,
    in_whole_tiles: bool = False,
) -> None:
    """The same for any number of rows, and a width that is not known until the kernel runs.

    Whole tiles need less code, and room for that many rows of sums.
    """
    heights = current().isa.tile_heights
    for first, columns in blocks(width, widest(current().isa)):
        for vectors in cases(ceil_div(columns, lanes()), range(1, len(heights) + 1)):
            tallest = heights[vectors - 1]
            for top, height in blocks(rows, tallest):
                own = Left.of(left.at(top), step, height if in_whole_tiles else None)
                multiply(
                    sums.at(top, first),
                    Terms(own, right.at(0, first), depth, ahead),
                    tallest if in_whole_tiles else height,
                    vectors * lanes(),
                    add=add,
                    rows=tallest if in_whole_tiles else rows,
                )
