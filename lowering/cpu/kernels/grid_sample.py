"""Reading a channels-last image at computed coordinates.

The pixels and their weights come from the operator's own rule, for a vector of points at a time.
Then each point mixes its pixels, with vectors along the channels.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

from jax import Array

from onnxjit.compiler.ir.dims import is_equal
from onnxjit.compiler.ir.types import DType

from ...ops.sampling import Corner, corners, grid_sample_channels_last, grid_taps
from ..codegen.emit import (
    F32,
    I32,
    I64,
    Value,
    broadcast,
    ceil_div,
    lanes,
    minimum,
    product,
    select,
    vector,
)
from ..codegen.flow import blocks, loop, spans
from ..codegen.memory import Pointer, Span, on_stack
from ..kernel import FLOAT32, WORK_PER_ELEMENT, Buffer, Job, Kernel, Output, Sizes, require
from ..primitives import emit_elementwise

_TASK_POINTS = 256


@dataclass(frozen=True, kw_only=True)
class GridSample(Kernel):
    kind = "resize"
    channels: int
    mode: str
    padding_mode: str
    align_corners: int

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return FLOAT32, FLOAT32

    @property
    def data_operands(self) -> int:
        return 2

    @property
    def _attrs(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("mode", "padding_mode", "align_corners")}

    def rule(self, x: Array, grid: Array) -> Array:
        return grid_sample_channels_last(x, grid, **self._attrs)

    def shape(self, x: Sizes, grid: Sizes) -> Sizes:
        require(self.mode in ("nearest", "linear") and self.padding_mode in ("zeros", "border"))
        require(len(x) == len(grid) > 2 and is_equal(x[0], grid[0]))
        require((x[-1], grid[-1]) == (self.channels, len(x) - 2))
        return *grid[:-1], self.channels

    def work(self, *shapes: Sizes) -> int:
        """However few the channels, a point takes a vector."""
        return 2 * WORK_PER_ELEMENT * ceil_div(self.isa.lanes, self.channels)

    def emit(self, job: Job, y: Output, x: Buffer, grid: Buffer) -> None:
        points, zeros = product(grid.shape[1:-1]), job.scratch(F32, self.channels, fill=0)
        for image, piece in job.tasks(x.shape[0], ceil_div(points, _TASK_POINTS)):
            start = image * points + piece * _TASK_POINTS
            stop = minimum(start + _TASK_POINTS, (image + 1) * points)
            for first, count in blocks(stop, lanes(), start):
                found = self._corners(x, grid.row(first), count)
                tables = [_tabled(corner, x, image, zeros) for corner in found]
                for point in loop(count):
                    pixels = [(Pointer.at(at[point], F32), w[point]) for at, w in tables]
                    target = y.row(first + point)
                    for span in spans(x.columns):
                        target[span] = reduce(operator.add, (p[span] * w for p, w in pixels))

    def _corners(self, x: Buffer, points: Pointer, count: Value) -> list[Any]:
        """Those of so many points. The other lanes repeat the last."""
        rank = len(x.shape) - 2
        places = minimum(vector(range(lanes()), I32), (count - 1).cast("trunc", I32)) * rank
        units = [points.gather(places + axis) for axis in reversed(range(rank))]
        sizes = [broadcast(size.cast("sitofp", F32), lanes()) for size in x.shape[1:-1]]

        def of_a_point(units: list[Array], sizes: list[Array]) -> list[Corner]:
            pairs = zip(units, sizes, strict=True)
            return [*corners(sizes, [grid_taps(*pair, **self._attrs) for pair in pairs])]

        found: list[Any] = emit_elementwise(of_a_point, units, sizes)
        return found


def _tabled(corner: Any, x: Buffer, image: Value, zeros: Pointer) -> tuple[Pointer, Pointer]:
    """For each point, the address of its pixel and the weight. One outside the image is zeros."""
    pixel = image
    for at, size in zip(corner.position, x.shape[1:-1], strict=True):
        pixel = pixel * size + minimum(at.cast("sext", I64[lanes()]), size - 1)
    addresses, weights = on_stack(I64, lanes()), on_stack(F32, lanes())
    inside = x.data.number + pixel * (x.columns * F32.bytes)
    addresses[Span(0)] = select(corner.is_inside, inside, zeros.number)
    weights[Span(0)] = select(corner.is_inside, corner.weight, 0)
    return addresses, weights
