"""A graph ready to run: its segments, each with an executable per signature."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.errors import UnsupportedError
from onnxjit.compiler.ir import Graph, Value
from onnxjit.compiler.types import TensorType
from onnxjit.lowering.registry import Rules
from onnxjit.passes import fold_constants, rebuild
from onnxjit.passes.cpu import tune_for_cpu
from onnxjit.passes.rounding import protect_divisions
from onnxjit.passes.segments import Segment, split_segments

from .devices import Device
from .executable import Executable
from .weight_store import WeightStore


@dataclass(frozen=True)
class Target:
    """How and where the programs of one model are compiled."""

    rules: Rules
    device: Device
    optimize: bool
    store: WeightStore
    lock: threading.RLock = field(default_factory=threading.RLock)


class Program:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.graph = graph
        self.segments = split_segments(graph)
        self._target = target
        self._executables: dict[Hashable, Executable] = {}

    @property
    def compilations(self) -> int:
        return sum(executable.is_compiled for executable in list(self._executables.values()))

    def run(self, feeds: Mapping[str, Any], *, traced: bool) -> list[Any]:
        """The graph's outputs, as JAX arrays. `traced` says that there are tracers about."""
        env = {value: feeds[value.name] for value in self.graph.inputs if value.name in feeds}
        for segment in self.segments:
            inputs = segment.graph.inputs
            static = {
                v: _read_back(v, env[v], segment) for v in inputs if v in segment.static_inputs
            }
            dynamic = {value: env[value] for value in inputs if value not in static}
            executable = self._executable(segment, static, dynamic)
            arguments = list(dynamic.values())
            outputs = executable.trace(arguments) if traced else executable(arguments)
            env.update(zip(segment.graph.outputs, outputs, strict=True))
        return [env[value] for value in self.graph.outputs]

    def _executable(
        self, segment: Segment, static: Mapping[Value, Any], dynamic: Mapping[Value, Any]
    ) -> Executable:
        signature = (
            segment.graph,
            *((data.shape, data.dtype, data.tobytes()) for data in static.values()),
            *((array.shape, array.dtype) for array in dynamic.values()),
        )
        if signature not in self._executables:
            target = self._target
            with target.lock:
                if signature not in self._executables:
                    graph = self._specialize(segment, static, dynamic)
                    self._executables[signature] = Executable(
                        graph, target.rules, target.device, target.store
                    )
        return self._executables[signature]

    def _specialize(
        self, segment: Segment, static: Mapping[Value, Any], dynamic: Mapping[Value, Any]
    ) -> Graph:
        """The segment with static shapes, rewritten for the device."""
        substitutes = {value: Value.stored(value.name, data) for value, data in static.items()}
        for value, array in dynamic.items():
            substitutes[value] = Value(value.name, TensorType(array.dtype, array.shape))
        graph = rebuild(segment.graph, substitutes=substitutes)
        if self._target.optimize:
            graph = fold_constants(graph)
        graph = protect_divisions(graph, outputs=segment is not self.segments[-1])
        return (
            tune_for_cpu(graph)
            if self._target.optimize and self._target.device.platform == "cpu"
            else graph
        )


def _read_back(value: Value, array: Any, segment: Segment) -> Any:
    if isinstance(array, jax.core.Tracer):
        user = next(node for node in segment.graph.nodes if value in node.operands)
        raise UnsupportedError(
            f"{user} takes a size from the data in {value.name!r}, which a JAX transformation "
            "cannot provide; call the model outside it"
        )
    return np.array(array)
