"""One executable for a range of sizes: its inputs are padded, and its outputs cut back."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim, ShapeEnv
from onnxjit.compiler.ir.graph import Graph
from onnxjit.compiler.ir.types import NDArray, TensorType, aligned_bytes, static_shape
from onnxjit.passes import fold_constants, rebuild
from onnxjit.passes.cost import compiling_cost, running_cost
from onnxjit.passes.dynamic.buckets import Unpaddable, pad_graph

from .devices import to_host
from .executable import Executable
from .signatures import SMALLEST_PADDED, Call, Numbers

# A bucket may cost this much more than the next step up from the sizes that it serves.
_COARSENESS = 1.1
_WIDEST_REACH = 8

# XLA copies an argument that is not aligned, which for less takes no longer than aligning it.
_FEWEST_ALIGNED_BYTES = 2**14


@dataclass(frozen=True)
class Fit:
    """How the calls of one signature use a bucket."""

    sizes: NDArray
    cuts: tuple[tuple[slice, ...], ...]
    # The work that each call spends on padding, as a share of the work of a compilation.
    waste: float


class Bucket:
    def __init__(
        self,
        graph: Graph,
        call: Call,
        sizes: Sequence[Dim],
        shape_env: ShapeEnv,
        build: Callable[[Graph], Executable],
    ) -> None:
        """`sizes` are the call's numbers in the shape environment's symbols. Raises Unpaddable."""
        if not all(isinstance(value.type, TensorType) for value in call.substitutes().values()):
            raise Unpaddable("an input is a sequence or an optional")
        graph = fold_constants(rebuild(graph, substitutes=call.substitutes(sizes)))
        self._form, self._sizes = call.split()[0], sizes
        self._work, self._compiling = running_cost(graph.walk()), compiling_cost(graph)
        self._limits = self._choose_limits(shape_env.sample)
        padded = pad_graph(graph, shape_env, self._limits)
        self._needed, self._output_shapes = padded.sizes, padded.output_shapes
        self._guards = tuple(shape_env.guards)
        self.input_shapes = [static_shape(value.type) for value in padded.graph.inputs[:-1]]
        self.work = self._work_at(self._limits)
        self.executable = build(padded.graph)

    def fit(self, form: Hashable, numbers: Numbers) -> Fit | None:
        """None unless the bucket is right at these sizes, and not much too large."""
        if form != self._form:
            return None
        sample = {name: numbers[int(name)] for name in self._limits}
        if not all(SMALLEST_PADDED <= sample[name] <= most for name, most in self._limits.items()):
            return None
        if (
            _evaluated(self._sizes, sample) != list(numbers)
            or min(_evaluated(self._guards, sample), default=0) < 0
        ):
            return None
        if self.work > _COARSENESS * self._work_at({k: _step_up(v) for k, v in sample.items()}):
            return None
        cuts = (tuple(map(slice, _evaluated(shape, sample))) for shape in self._output_shapes)
        waste = (self.work - self._work_at(sample)) / self._compiling
        return Fit(np.array(_evaluated(self._needed, sample), np.int64), tuple(cuts), waste)

    def _work_at(self, sizes: Mapping[str, int]) -> int:
        return _evaluated([self._work], sizes)[0]

    def _choose_limits(self, sample: Mapping[str, int]) -> dict[str, int]:
        """The next step up for each size, and further steps for those that hardly add work."""
        limits = {name: _step_up(size) for name, size in sample.items()}
        budget = _COARSENESS * self._work_at(limits)
        for name, size in sample.items():
            while (larger := _step_up(limits[name] + 1)) <= _WIDEST_REACH * size:
                if self._work_at(limits | {name: larger}) > budget:
                    break
                limits[name] = larger
        return limits


class Padded(NamedTuple):
    """A bucket at the sizes of one signature."""

    bucket: Bucket
    fit: Fit

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(self.bucket.executable(self._arguments(inputs)), self.fit.cuts, strict=True)
        return [_near(y)[cut] if cut else y for y, cut in pairs]

    def prepare(self, inputs: Sequence[Any]) -> None:
        self.bucket.executable.prepare(self._arguments(inputs))

    def _arguments(self, inputs: Sequence[Any]) -> list[Any]:
        pairs = zip(inputs, self.bucket.input_shapes, strict=True)
        arrays = [x if shape in (None, x.shape) else padded(_near(x), shape) for x, shape in pairs]
        return [*arrays, self.fit.sizes]


def _step_up(size: int) -> int:
    """The first of 2, 3, 4, 6, 8, 12, 16, 24 and so on that holds the size."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def _evaluated(sizes: Sequence[Dim], sample: Mapping[str, int]) -> list[int]:
    """What has no value, as after a division by 0, is negative and so fails as a guard."""
    values = (dims.substitute(size, sample) for size in sizes)
    return [value if isinstance(value, int) else -1 for value in values]


def _near(array: Any) -> Any:
    """As a NumPy view where there is one, since JAX compiles each new pad or slice."""
    if not isinstance(array, jax.Array) or any(d.platform != "cpu" for d in array.devices()):
        return array
    return to_host(array)


def padded(array: Any, shape: Any) -> Any:
    if isinstance(array, jax.Array):
        return jnp.pad(array, [(0, new - old) for new, old in zip(shape, array.shape, strict=True)])
    if (count := math.prod(shape) * array.itemsize) < _FEWEST_ALIGNED_BYTES:
        result = np.zeros(shape, array.dtype)
    else:
        result = aligned_bytes(count).view(array.dtype).reshape(shape)
        for axis, size in enumerate(array.shape):
            result[(*[slice(None)] * axis, slice(size, None))] = 0
    result[tuple(map(slice, array.shape))] = array
    return result
