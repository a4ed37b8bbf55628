"""MaxPool an axis at a time. A vector runs on across pixels, so any channel count fills it."""

import math
from dataclasses import dataclass

from jax import Array, lax

from onnxjit.compiler.ir.dims import is_nonnegative

from ...ops.pooling import reduce_windows
from ...ops.windows import Window
from ..codegen.emit import I32, ceil_div, lanes, minimum, vector
from ..codegen.flow import loop, spans
from ..codegen.memory import Span
from ..codegen.parameters import parameter
from ..kernel import Buffer, Job, Kernel, Output, Sizes, require
from .addresses import Geometry
from .ranks import Peaks

_TASK_ELEMENTS = 2**12
# Lanes count in 32 bits.
_FURTHEST = 2**30


@dataclass(frozen=True, kw_only=True)
class SlidingMax(Kernel):
    """Along the second of three axes, with a stride of 1."""

    kind = "pool"
    takes_epilogue = False
    taps: int
    dilation: int
    border: tuple[int, int]

    @property
    def _geometry(self) -> Geometry:
        return Geometry((self.taps,), (1,), (self.dilation,), (self.border,))

    def rule(self, x: Array) -> Array:
        return reduce_windows(x, Window.of(self._geometry.attrs), 1, lax.max, -math.inf)

    def shape(self, x: Sizes) -> Sizes:
        shape = self._geometry.output_shape(x, x[-1])
        require(is_nonnegative(_FURTHEST - (x[1] + sum(map(abs, self.border))) * x[2]))
        return shape

    def work(self, *shapes: Sizes) -> int:
        return 4 * self.taps

    def emit(self, job: Job, y: Output, x: Buffer) -> None:
        old, new = (each.shape[1] * each.columns for each in (x, y.buffer))
        taps, gap, before = map(parameter, (self.taps, self.dilation, self.border[0]))
        for outer, piece in job.tasks(x.shape[0], ceil_div(new, _TASK_ELEMENTS)):
            source, first = x.data + outer * old, piece * _TASK_ELEMENTS
            for span in spans(minimum(new - first, _TASK_ELEMENTS)):
                peaks = Peaks()
                for tap in loop(taps):
                    start = first + span.start + (tap * gap - before) * x.columns
                    places = vector(range(lanes()), I32) + start.cast("trunc", I32)
                    seen = Span(start, places.within(old.cast("trunc", I32)))
                    peaks.take(seen.only(source[seen], -math.inf))
                y.buffer.data[span + (outer * new + first)] = peaks.each
