"""Long sums. They go in two levels, so that the rounding error grows slowly."""

from collections.abc import Callable

from ..codegen.emit import Index, Value, floats, lanes, total
from ..codegen.flow import blocks, loop, spans
from ..codegen.memory import Pointer, Span, Variable

_TERMS = 128


def sum_along(count: Index, term: Callable[[Span], Value]) -> Value:
    """The sum of a row of terms."""
    whole = Variable(floats(0))
    for first, length in blocks(count, _TERMS * lanes()):
        part = Variable(floats(0))
        for span in spans(length):
            part.value += span.only(term(span + first), 0)
        whole.value += part.value
    return total(whole.value)


def sum_down(
    sums: Pointer, rows: Index, columns: Index, term: Callable[[Value, Span], Value]
) -> None:
    """Store the sum of each column of terms."""
    for span in spans(columns):
        sums[span] = 0
    for first, length in blocks(rows, _TERMS):
        for span in spans(columns):
            part = Variable(floats(0))
            for row in loop(first + length, first):
                part.value += term(row, span)
            sums[span] += part.value
