"""The loops around the tile, for a product whose weights are packed: its tasks and its blocking."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ..codegen.emit import (
    F32,
    I8,
    I64,
    Index,
    Operand,
    Value,
    as_value,
    ceil_div,
    constant,
    lanes,
    maximum,
    minimum,
    select,
)
from ..codegen.flow import blocks, cases, loop, unrolled_spans, when
from ..codegen.memory import Span, Variable, on_stack
from ..codegen.module import current
from ..codegen.parameters import parameter
from ..kernel import Buffer, Job, Output
from .addresses import Addresses, Geometry, Phase
from .dots import FLOATS
from .panels import Panels
from .tile import TALLEST, Ahead, Left, Matrix, Terms, height_for, multiply, tile_of

# Weights of this many words stay in the cache, so a tile of rows goes through all of them.
_MOST_CACHED = 2**15
# Larger ones are taken a panel at a time, and a block of this many rows goes through each.
_BLOCK_ROWS = 288
# With so few terms, a call and the way through memory would take a good part of the time.
_MOST_INLINED = 64
# Unless the epilogue is longer than this, of which a tile would need a copy for each vector.
_LONGEST_INLINED = 20
# A task has about this many multiply-adds, within these numbers of rows.
_TASK_WORK, _FEWEST_ROWS, _MOST_ROWS = 2**19, 24, 384
_TASKS_PER_THREAD = 4
_FEWEST_WIDENED_TILES = 8
# A deeper panel would push itself out of the second-level cache, with its rows and the next panel.
_DEEP_PANEL, _SLAB = 2**16, 3 * 2**14


class Product:
    """Each row is what one window sees. A task is a piece of a block of rows, times some panels."""

    def __init__(self, panels: Panels, geometry: Geometry, y: Output, weights: Buffer) -> None:
        self._panels, self._geometry, self._y = panels, geometry, y
        self._weights = Matrix(weights.data.to(panels.dot.stored_word), panels.width)
        self._height = height_for(current().isa, panels.width, panels.dot)
        self._tap_words = parameter(panels.words // len(geometry.reaches))
        self._is_cached = panels.count * panels.size <= _MOST_CACHED
        task_panels = panels.count if self._is_cached else 1
        rows = min(max(_TASK_WORK // (task_panels * panels.size), _FEWEST_ROWS), _MOST_ROWS)
        self._is_deep = (
            panels.size > _DEEP_PANEL and panels.dot.left == np.float32 and not geometry.transposed
        )
        self._task_tiles = (_BLOCK_ROWS if self._is_deep else rows) // self._height
        # The panels of a task, and the tasks that it takes to go through them all.
        count, one = parameter(panels.count), constant(1)
        self._task_panels, self._across = (count, one) if self._is_cached else (one, count)
        self._widened: _Widened | None = None

    def emit(
        self, job: Job, x: Buffer, output: Sequence[Index], run: int = 1, fill: Operand = 0
    ) -> None:
        """`output` is the result's shape without its columns. A tap reads `run` pixels on end."""
        panels, geometry, height = self._panels, self._geometry, self._height
        channels = panels.depth // len(geometry.reaches) // run * panels.groups
        addresses = Addresses(
            job,
            x,
            channels,
            geometry.reaches,
            geometry.input_steps,
            most=_MOST_ROWS,
            run=run,
            fill=fill,
        )
        block_count, pieces, piece_tiles = self._split(job, Phase(geometry, output).pixels)
        grid = block_count, len(geometry.phases), self._across, pieces
        if panels.dot.widens and not (self._is_cached or geometry.transposed):
            size, tiles = (
                (_SLAB, piece_tiles) if self._is_deep else (panels.size, pieces * piece_tiles)
            )
            self._widened = _Widened(job, panels, size, tiles)

        sums = job.scratch(F32, _BLOCK_ROWS * panels.width) if self._is_deep else None

        for block, number, first_panel, piece in job.tasks(*grid):
            phase = Phase(geometry, output, number)
            first = (block * pieces + piece) * piece_tiles * height
            count = minimum(phase.pixels - first, piece_tiles * height)
            addresses.find(phase.shape, first, count, phase.taps)
            if sums is not None:
                terms = self._terms(addresses, phase, 0, first_panel)
                self._by_slabs(Matrix(sums, panels.width), terms, first_panel, first, count)
                continue
            if self._widened:
                rows = parameter(panels.rows)
                self._widened.take(self._weights.at(first_panel * rows), rows)
            for top, tall in blocks(count, height):
                turn = piece * piece_tiles + top // height
                for panel in loop(first_panel + self._task_panels, first_panel):
                    terms = self._terms(addresses, phase, top, panel)
                    if not self._is_cached:
                        terms = _fetching(terms, parameter(panels.rows), turn, pieces * piece_tiles)
                    column = panels.first_column(panel)
                    if not (self._is_cached or geometry.transposed):
                        self._y.prefetch(first + top, tall, column, panels.width)
                    for row, line in self._rows(terms, panel, tall):
                        target = self._y.row(phase.row_of(first + top + row))
                        for span, sum in line:
                            target[span + column] = sum

    def _by_slabs(
        self, sums: Matrix, terms: Terms, panel: Value, first: Value, count: Value
    ) -> None:
        """All the rows of a task go through one part of the panel after another."""
        panels, column = self._panels, self._panels.first_column(panel)
        for slab, follows in terms.parts(_SLAB // panels.width):
            words = slab.left.taps * slab.depth
            if self._widened:
                self._widened.take(slab.right, words)
            for top, tall in blocks(count, self._height):
                left = replace(slab.left, addresses=slab.left.addresses.at(0, top))
                turns = top // self._height, ceil_div(count, self._height)
                tile = _fetching(replace(slab, left=left), words, *turns)
                for width in panels.widths(panel):
                    self._multiply(sums.at(top), tile, tall, width, add=follows)
        for width in panels.widths(panel):
            for row in loop(count):
                target = self._y.row(first + row)
                for span in unrolled_spans(width):
                    target[span + column] = sums[row][Span(span.start)]

    def _split(self, job: Job, rows: Value) -> tuple[Index, Index, Index]:
        """The number of blocks, of pieces in each, and of tiles in a piece."""
        panels, block_count = self._panels, job.size
        if not self._is_cached:
            # Threads that split the rows each read all the weights. Those that split the panels
            # pass their operands and results between their caches.
            passed = rows * (self._tap_words + parameter(panels.columns)) * parameter(panels.groups)
            fewest, by_rows = (
                ceil_div(rows, _BLOCK_ROWS),
                passed > parameter(panels.count * panels.size),
            )
            block_count = select(by_rows, ceil_div(fewest, job.size) * job.size, fewest)
        tiles = ceil_div(ceil_div(rows, self._height), block_count)
        others = block_count * self._across
        enough = minimum(ceil_div(_TASKS_PER_THREAD * job.size, others), tiles)
        piece_tiles = ceil_div(tiles, maximum(ceil_div(tiles, parameter(self._task_tiles)), enough))
        return block_count, ceil_div(tiles, piece_tiles), piece_tiles

    def _terms(self, addresses: Addresses, phase: Phase, top: Index, panel: Value) -> Terms:
        """Those of one tile."""
        panels, (first_tap, last_tap) = self._panels, phase.taps
        taps, channel = last_tap - first_tap, panels.group_of(panel) * self._tap_words
        left = Left(addresses.table.at(first_tap, top), taps, channel)
        own, first = self._weights.at(panel * parameter(panels.rows)), first_tap * self._tap_words
        are_large = own[parameter(panels.words)].to(I8) + first if panels.dot.may_overflow else None
        return Terms(left, own.at(first), self._tap_words, None, panels.dot, are_large)

    def _multiply(
        self, sums: Matrix, terms: Terms, height: Value, width: int, add: Value | bool = False
    ) -> None:
        for form in self._widened.forms(terms) if self._widened else [terms]:
            multiply(sums, form, height, width, add=add)

    def _rows(
        self, terms: Terms, panel: Value, height: Value
    ) -> Iterator[tuple[Index, list[tuple[Span, Value]]]]:
        """Make a tile, and give the vectors of each of its rows."""
        panels = self._panels
        sums = Matrix(on_stack(panels.dot.word, TALLEST * panels.width), panels.width)
        is_whole = height.equals(self._height).cast("zext", I64)
        is_brief = panels.words <= _MOST_INLINED and self._y.epilogue_length <= _LONGEST_INLINED
        for width in panels.widths(panel):
            columns = unrolled_spans(width)
            for inlines in cases(is_whole if is_brief else 0, (0, 1)):
                if inlines:
                    for number, line in enumerate(tile_of(terms, self._height, width)):
                        yield number, [(s, x.value) for s, x in zip(columns, line, strict=True)]
                else:
                    self._multiply(sums, terms, height, width)
                    for row in loop(height):
                        yield row, [(span, sums[row][Span(span.start)]) for span in columns]


def _fetching(terms: Terms, distance: Index, turn: Value, turns: Index) -> Terms:
    """The tile takes its turn at prefetching the weights that lie so many rows on."""
    depth = terms.left.taps * terms.depth
    return replace(terms, ahead=Ahead.share(terms.right, distance, depth, turn, turns))


class _Widened:
    """A thread's last panel or slab of 16-bit weights as float32, if enough tiles read it."""

    def __init__(self, job: Job, panels: Panels, size: int, tiles: Index) -> None:
        self._panels, self._pays = panels, as_value(tiles) >= _FEWEST_WIDENED_TILES
        self._data, self._held = job.scratch(F32, size), Variable(0)

    def take(self, weights: Matrix, rows: Index) -> None:
        with when(self._pays & weights.data.number.differs(self._held.value)):
            for span in map(Span, loop(rows * self._panels.width, step=lanes())):
                self._data[span] = self._panels.dot.loaded(weights.data[span])
            self._held.value = weights.data.number

    def forms(self, terms: Terms) -> Iterator[Terms]:
        with when(self._pays):
            yield replace(terms, right=Matrix(self._data, self._panels.width), dot=FLOATS)
        with when(~self._pays):
            yield terms
