"""Work along the second axis of a tensor, with another line along that axis in each lane."""

from collections.abc import Callable, Iterator
from functools import partial

from ..codegen.emit import I32, Index, Value, ceil_div, lanes, minimum, vector
from ..codegen.flow import spans
from ..codegen.memory import Pointer, Span
from ..kernel import Buffer, Job

# The lines of a task.
MOST_LINES = 256


def line_blocks(job: Job, x: Buffer) -> Iterator[tuple[Value, Value, Value]]:
    """Of three axes: an index along the first, and the start and length of a run along the last."""
    for outer, piece in job.tasks(x.shape[0], ceil_div(x.columns, MOST_LINES)):
        yield outer, (first := piece * MOST_LINES), minimum(x.columns - first, MOST_LINES)


def lines(job: Job, x: Buffer) -> Iterator[tuple[Span, Callable[[Value], Value]]]:
    """Of two or three axes: the numbers of some lines, and a function from an index to a vector."""
    if len(x.shape) == 2:
        for first, count in job.pieces(x.rows, MOST_LINES):
            for span in spans(count):
                yield span + first, partial(column, x.row(first), x.columns, span, count)
        return
    for outer, first, count in line_blocks(job, x):
        for span in spans(count):
            own = span + first
            yield own + outer * x.columns, partial(_row, x, outer * x.shape[1], own)


def _row(x: Buffer, first: Value, span: Span, index: Value) -> Value:
    return x.row(first + index)[span]


def column(data: Pointer, pitch: Value, span: Span, rows: Value, index: Index) -> Value:
    """An element from each row of the span. Lanes past the last row repeat that."""
    down = minimum(vector(range(lanes()), I32), (rows - span.start - 1).cast("trunc", I32))
    return (data + (pitch * span.start + index)).gather(down * pitch.cast("trunc", I32))
