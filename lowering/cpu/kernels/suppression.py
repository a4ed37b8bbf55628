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
    Value,
    broadcast,
    lanes,
    select,
)
from ..codegen.flow import loop, when, while_
from ..codegen.memory import Pointer, Span, Variable
from ..kernel import FLOAT32, WORK_PER_ELEMENT, Buffer, Job, Kernel, Output, Sizes, require
from ..primitives import emit_elementwise
from .ranks import LOWEST, UNRANKED, Best, rank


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
                    ranks[count.value] = rank(score, nan=LOWEST)
                    indices[count.value] = index.cast("trunc", I32)
                    for side, plane in enumerate(own):
                        plane[count.value] = boxes[index * 4 + side]
                    count.value += 1
            ranks[Span(count.value)] = UNRANKED
            _pick(
                y.buffer.row(row),
                y.buffer.columns,
                ranks,
                indices,
                own,
                count.value,
                thresholds.data[0],
            )


def _pick(
    picked: Pointer,
    most: Value,
    ranks: Pointer,
    indices: Pointer,
    bounds: list[Pointer],
    count: Value,
    overlap: Value,
) -> None:
    done, best = Variable(0), Best()
    for first in loop(count, step=lanes()):
        best.take(ranks[Span(first)], first)
    with while_(lambda: (done.value < most) & (best.rank > UNRANKED)):
        at = best.position
        picked[done.value], ranks[at] = indices[at], UNRANKED
        box = [broadcast(plane[at], lanes()) for plane in bounds]
        done.value += 1
        best.clear()
        for first in loop(count, step=lanes()):
            shared = emit_elementwise(overlaps, box, [plane[Span(first)] for plane in bounds])
            ranks[Span(first)] = left = select(shared > overlap, UNRANKED, ranks[Span(first)])
            best.take(left, first)
    for rest in loop(most, done.value):
        picked[rest] = -1
