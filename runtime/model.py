"""The callable that `onnxjit.compile` returns."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.errors import InputError
from onnxjit.compiler.ir import Graph, Value
from onnxjit.lowering.support import check_supported
from onnxjit.passes import optimize, rebuild
from onnxjit.passes.weights import mark_weights

from .arguments import by_name, convert_feeds
from .program import Program, Target
from .report import Report, SegmentReport


class Model:
    """A compiled model. XLA compiles it for each new set of input shapes when first called."""

    def __init__(self, source: Graph, target: Target, optional: Collection[Value] = ()) -> None:
        self._source, self._target = source, target
        self._inputs = {value.name: value for value in (*source.inputs, *source.defaults)}
        self._required = frozenset(value.name for value in source.inputs if value not in optional)
        self._overridable = frozenset(value.name for value in source.defaults)
        self._plain = self._prepare(frozenset())
        self._programs = {frozenset[str](): self._plain}

    @property
    def graph(self) -> Graph:
        """The IR after the target-independent passes."""
        return self._plain.graph

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.graph.inputs

    @property
    def outputs(self) -> tuple[Value, ...]:
        return self.graph.outputs

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The one output, or a tuple of several. Inputs go by position or by name."""
        outputs = self._run(by_name(self.inputs, args, kwargs))
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def run(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        """The outputs by name, in the graph's order."""
        return dict(zip((value.name for value in self.outputs), self._run(feeds), strict=True))

    def report(self) -> Report:
        device = str(self._target.device)
        segments = tuple(
            SegmentReport(device, len(part.graph.nodes), tuple(node.name for node in part.waiting))
            for part in self._plain.segments
        )
        compilations = sum(program.compilations for program in list(self._programs.values()))
        return Report(segments, host_nodes=(), compilations=compilations)

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(str, values)) for values in (self.inputs, self.outputs))
        return f"<onnxjit.Model ({inputs}) -> ({outputs})>"

    def _run(self, feeds: Mapping[str, Any]) -> list[Any]:
        with jax.enable_x64(True):
            feeds = convert_feeds(self._inputs, feeds)
            if missing := self._required - feeds.keys():
                wanted = (str(value) for value in self.inputs if value.name in missing)
                raise InputError(f"missing input {', '.join(wanted)}")
            program = self._program(self._overridable.intersection(feeds))
            arrays = {name: feed for name, feed in feeds.items() if isinstance(feed, jax.Array)}
            if not arrays:
                with jax.core.eval_context():
                    return [np.array(output) for output in program.run(feeds, traced=False)]
            # JAX may still be reading a NumPy argument when the call has returned.
            feeds = {name: feed if name in arrays else feed.copy() for name, feed in feeds.items()}
            if any(isinstance(array, jax.core.Tracer) for array in arrays.values()):
                return program.run(feeds, traced=True)
            with jax.core.eval_context():
                placed = jax.device_put(arrays, self._target.device)
                return program.run(feeds | placed, traced=False)

    def _program(self, overridden: frozenset[str]) -> Program:
        if overridden not in self._programs:
            with self._target.lock:
                if overridden not in self._programs:
                    self._programs[overridden] = self._prepare(overridden)
        return self._programs[overridden]

    def _prepare(self, overridden: frozenset[str]) -> Program:
        """The program for calls that override these initializers. The others are fixed."""
        source = self._source
        fixed = {v: data for v, data in source.defaults.items() if v.name not in overridden}
        graph = rebuild(
            source, substitutes={v: Value.stored(v.name, data) for v, data in fixed.items()}
        )
        graph = replace(graph, inputs=(*graph.inputs, *graph.defaults), defaults={})
        check_supported(graph, self._target.rules)
        graph = mark_weights(graph)
        return Program(optimize(graph) if self._target.optimize else graph, self._target)
