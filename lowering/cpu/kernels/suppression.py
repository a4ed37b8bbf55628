"""Non-maximum suppression. A task is one class of one image.

The open boxes are gathered into a vector for each bound. One pass over those then closes what a
pick overlaps and finds the next, so nothing is sorted.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnxjit.compiler.ir.dims import is_nonnegative
from onnxjit.compiler.ir.types import DType

from ...ops.detection import overlaps, picks
from ..codegen.emit import (
    F32,
    I32,
    I64,
    Value,
    broadcast,
    constant,
    lanes,
    largest,
    maximum,
    select,
    smallest,
    vector,
)
from ..codegen.flow import loop, when, while_
from ..codegen.memory import Pointer, Span, Variable
from ..kernel import FLOAT32, WORK_PER_ELEMENT, Buffer, Job, Kernel, Output, Sizes, require
from ..primitives import emit_elementwise

# The rank of a box that is closed. That of a score of NaN is just above it.
_CLOSED = -(2**31)


@dataclass(frozen=True, kw_only=True)
class Suppression(Kernel):
    """Takes the scores, the bounds, and the overlap and the score that a box has to exceed."""

    kind = "suppression"
    takes_epilogue = False
    most: int
    # The boxes that it has room for.
    room: int
    has_least_score: bool

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return (FLOAT32,) * 3

    @property
    def data_operands(self) -> int:
        return 2

    @property
    def own_dtype(self) -> DType:
        return np.dtype(np.int32)

    def rule(self, scores: Array, bounds: Array, thresholds: Array) -> Array:
        open = scores > thresholds[1] if self.has_least_score else jnp.ones(scores.shape, bool)
        return picks(jnp.asarray(bounds), scores, open, self.most, thresholds[0])

    def shape(self, scores: Sizes, bounds: Sizes, thresholds: Sizes) -> Sizes:
        require(len(scores) == 3 and bounds == (scores[0], scores[2], 4) and thresholds == (2,))
        require(is_nonnegative(self.room - scores[2]))
        return *scores[:2], self.most

    def total_work(self, operands: Sequence[Any]) -> Any:
        return 8 * WORK_PER_ELEMENT * math.prod(operands[0].shape)

    def emit(self, job: Job, y: Output, scores: Buffer, bounds: Buffer, thresholds: Buffer) -> None:
        ranks, indices, *own = (job.scratch(t, self.room + lanes()) for t in (I32, I32, *[F32] * 4))
        for (row,) in job.tasks(scores.rows):
            count, boxes = Variable(0), bounds.row(row // scores.shape[1] * scores.columns)
            for index in loop(scores.columns):
                score = scores.row(row)[index]
                with when(score > thresholds.data[1] if self.has_least_score else True):
                    ranks[count.value], indices[count.value] = (
                        _rank(score),
                        index.cast("trunc", I32),
                    )
                    for side, plane in enumerate(own):
                        plane[count.value] = boxes[index * 4 + side]
                    count.value += 1
            ranks[Span(count.value)] = _CLOSED
            _pick(
                y.buffer.row(row),
                y.buffer.columns,
                ranks,
                indices,
                own,
                count.value,
                thresholds.data[0],
            )


def _rank(score: Value) -> Value:
    """An integer that orders as the score does."""
    bits = select(score.equals(0), constant(0, I32), score.view(I32))
    return select(score.equals(score), bits ^ (bits >> 31 & 2**31 - 1), _CLOSED + 1)


def _pick(
    picked: Pointer,
    most: Value,
    ranks: Pointer,
    indices: Pointer,
    bounds: list[Pointer],
    count: Value,
    overlap: Value,
) -> None:
    done, best = Variable(0), _Best()
    for first in loop(count, step=lanes()):
        best.take(ranks[Span(first)], first)
    with while_(lambda: (done.value < most) & (best.rank > _CLOSED)):
        at = best.position
        picked[done.value], ranks[at] = indices[at], _CLOSED
        box = [broadcast(plane[at], lanes()) for plane in bounds]
        done.value += 1
        best.clear()
        for first in loop(count, step=lanes()):
            shared = emit_elementwise(overlaps, box, [plane[Span(first)] for plane in bounds])
            ranks[Span(first)] = left = select(shared > overlap, _CLOSED, ranks[Span(first)])
            best.take(left, first)
    for rest in loop(most, done.value):
        picked[rest] = -1


class _Best:
    """In each lane, the highest rank so far and where it first came."""

    def __init__(self) -> None:
        self._ranks, self._firsts = (Variable(constant(_CLOSED, I32[lanes()])) for _ in range(2))

    def clear(self) -> None:
        self._ranks.value = _CLOSED

    def take(self, ranks: Value, first: Value) -> None:
        beats = ranks > self._ranks.value
        self._firsts.value = select(beats, first.cast("trunc", I32), self._firsts.value)
        self._ranks.value = maximum(ranks, self._ranks.value)

    @property
    def rank(self) -> Value:
        return largest(self._ranks.value)

    @property
    def position(self) -> Value:
        positions = self._firsts.value + vector(range(lanes()), I32)
        is_best = self._ranks.value.equals(self.rank)
        return smallest(select(is_best, positions, 2**31 - 1)).cast("sext", I64)
