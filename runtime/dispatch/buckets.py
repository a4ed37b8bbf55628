"""One executable for a range of sizes: its inputs are padded, and its outputs cut back."""

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnxjit.compiler.ir.dims import Dim, evaluated
from onnxjit.compiler.ir.storage import aligned_bytes
from onnxjit.passes.cpu.tiles import Tiling
from onnxjit.passes.dynamic.buckets import PaddedGraph
from onnxjit.passes.dynamic.buckets.limits import Sample, snug_limits
from onnxjit.passes.specialize import BucketGraph

from ..cpu.recorded import Recorded
from ..cpu.results import with_room
from ..cpu.tiled import Tiled
from ..devices import to_host
from ..executable import Executable
from .signatures import Numbers

# XLA copies an argument that is not aligned, which for less takes no longer than aligning it.
_FEWEST_ALIGNED_BYTES = 2**14


class Fit(NamedTuple):
    """How a bucket would serve the calls of one signature."""

    sample: Sample
    tiling: Tiling | None
    # The work of a call: here, in a bucket that is only just large enough, and at exact sizes.
    work: int
    snug_work: int
    exact_work: int


@dataclass(frozen=True, eq=False)
class Bucket:
    form: Hashable
    # The numbers of a call, in the graph's symbols.
    sizes: Sequence[Dim]
    graph: BucketGraph
    executable: Executable

    def fit(self, form: Hashable, numbers: Numbers) -> Fit | None:
        """None unless the bucket is right at these sizes."""
        if form != self.form:
            return None
        graph = self.graph
        whole = {name: numbers[int(name)] for name in graph.limits}
        if min(whole.values()) < 1 or _values(self.sizes, whole) != numbers:
            return None
        tiling, sample, runs = self._tiled(whole, graph.limits.get(graph.batch, 0))
        if any(sample[name] > most for name, most in graph.limits.items()):
            return None
        slack = _values(graph.guards, sample) + (
            _values(graph.assumptions, whole) if tiling else ()
        )
        if min(slack, default=0) < 0:
            return None
        _, best, fewest = self._tiled(whole, math.inf)
        return Fit(
            sample,
            tiling,
            work=runs * graph.costs.of_call(sample, graph.limits),
            snug_work=fewest * graph.costs.of_call(best, snug_limits(best)),
            exact_work=fewest * graph.costs.of_exact_call(best),
        )

    def _tiled(self, sizes: Sample, most_rows: float) -> tuple[Tiling | None, Sample, int]:
        """How the batch is cut, the sizes of each run, and the number of runs."""
        rows, batch = self.graph.rows, self.graph.batch
        if rows is None or (tiling := rows.tiling(sizes[batch], sizes, most_rows)) is None:
            return None, sizes, 1
        return tiling, {**sizes, batch: tiling.rows}, -(-tiling.batch // tiling.rows)

    def prepare(self, inputs: Sequence[Any], for_good: bool) -> None:
        """For all its sizes, whatever those of the inputs."""
        self.executable.prepare([*self.graph.padded.graph.inputs], for_good)

    def plan(self, fit: Fit) -> Padded | Tiled:
        padded = Padded(self.executable, self.graph.padded, fit.sample)
        return padded if fit.tiling is None else Tiled(padded, fit.tiling)


class Padded:
    """A bucket at the sizes of one signature."""

    def __init__(self, executable: Executable, graph: PaddedGraph, sample: Sample) -> None:
        self._executable, self._graph = executable, graph
        sizes = np.array(_values(graph.sizes, sample), np.int64)
        self._further = sizes, *(make(sample) for make in graph.tables)
        self._shapes = [layout and _values(layout.shape, sample) for layout in graph.outputs]
        pairs = zip(self._shapes, graph.outputs, strict=True)
        self._compact = [layout and layout.is_compact and shape for shape, layout in pairs]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        graph, executable, arguments = self._graph, self._executable, []
        direct = executable.direct or executable.prepare([*graph.graph.inputs])
        unpadded, further = (
            (direct.unpadded, [self._compact]) if isinstance(direct, Recorded) else ((), [])
        )
        for x, room, layout in zip(inputs, graph.graph.inputs, graph.inputs, strict=False):
            if layout and not (layout.is_compact and room in unpadded):
                x = padded(_near(x), room.shape, layout.is_compact)
            arguments.append(x)
        outputs = executable.run(direct, [*arguments, *self._further], None, *further)
        fetch = _near if any(isinstance(x, jax.Array) for x in inputs) else to_host
        return [
            _cut(fetch(y), shape, layout.is_compact) if layout else y
            for y, shape, layout in zip(outputs, self._shapes, graph.outputs, strict=True)
        ]


def _values(sizes: Iterable[Dim], sample: Sample) -> Numbers:
    return tuple([size if type(size) is int else evaluated(size, sample) for size in sizes])


def _near(array: Any) -> Any:
    """As a NumPy view where there is one, since JAX compiles each new pad or slice."""
    if not isinstance(array, jax.Array) or any(d.platform != "cpu" for d in array.devices()):
        return array
    return to_host(array)


def padded(array: Any, shape: Any, is_compact: bool) -> Any:
    """In a buffer of this shape. Nothing reads the padding of a compact one."""
    if array.shape == shape:
        return array
    if isinstance(array, jax.Array):
        return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
    if (count := math.prod(shape) * array.itemsize) < _FEWEST_ALIGNED_BYTES:
        result = np.zeros(shape, array.dtype)
    elif is_compact and (roomy := with_room(array, shape)) is not None:
        return roomy
    else:
        result = aligned_bytes(count).view(array.dtype).reshape(shape)
        for axis, size in enumerate(() if is_compact else array.shape):
            result[(*[slice(None)] * axis, slice(size, None))] = 0
    _cut(result, array.shape, is_compact)[...] = array
    return result


def _cut(buffer: Any, shape: Any, is_compact: bool) -> Any:
    if is_compact:
        return buffer.reshape(-1)[: math.prod(shape)].reshape(shape)
    return buffer[tuple(map(slice, shape))]
