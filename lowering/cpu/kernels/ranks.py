"""Floats as integers that order as they do, and the search for the highest."""

import math

from ..codegen.emit import (
    F32,
    I32,
    I64,
    Value,
    constant,
    floats,
    lanes,
    largest,
    maximum,
    select,
    smallest,
    vector,
)
from ..codegen.memory import Variable

# No float has the first of these. NaN is given one of the others.
UNRANKED, LOWEST, HIGHEST = -(2**31), -(2**31) + 1, 2**31 - 1


def rank(x: Value, nan: int) -> Value:
    """The two zeros tie."""
    return select(x.equals(x), _reordered(select(x.equals(0), 0, x.view(I32))), nan)


def _reordered(bits: Value) -> Value:
    """From the bits of a float to its rank, and back."""
    return bits ^ (bits >> 31 & HIGHEST)


class Peaks:
    """The largest float so far in each lane, or NaN. As integers, a step takes one cycle."""

    def __init__(self) -> None:
        self._ranks = Variable(_reordered(floats(-math.inf).view(I32)))

    def take(self, x: Value) -> None:
        ranks = select(x.equals(x), _reordered(x.view(I32)), HIGHEST)
        self._ranks.value = maximum(self._ranks.value, ranks)

    @property
    def each(self) -> Value:
        return _reordered(self._ranks.value).view(F32)

    @property
    def largest(self) -> Value:
        return _reordered(largest(self._ranks.value)).view(F32)


class Best:
    """In each lane, the highest rank so far and where it first came."""

    def __init__(self) -> None:
        self._ranks, self.firsts = (Variable(constant(UNRANKED, I32[lanes()])) for _ in range(2))

    def clear(self) -> None:
        self._ranks.value = UNRANKED

    def take(self, ranks: Value, first: Value) -> None:
        beats = ranks > self._ranks.value
        self.firsts.value = select(beats, first.cast("trunc", I32), self.firsts.value)
        self._ranks.value = maximum(ranks, self._ranks.value)

    @property
    def rank(self) -> Value:
        return largest(self._ranks.value)

    @property
    def position(self) -> Value:
        """If the lanes were neighbours in one row."""
        positions = self.firsts.value + vector(range(lanes()), I32)
        is_best = self._ranks.value.equals(self.rank)
        return smallest(select(is_best, positions, HIGHEST)).cast("sext", I64)
