"""The callable that `onnxjit.compile` returns."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnxjit.compiler.errors import InputError
from onnxjit.compiler.ir import Graph, Value
from onnxjit.compiler.types import STRING, OptionalType
from onnxjit.lowering.registry import runs_on_host
from onnxjit.lowering.support import check_supported
from onnxjit.passes import optimize, rebuild
from onnxjit.passes.segments import Kind
from onnxjit.passes.weights import mark_weights

from .arguments import blank_feeds, by_name, convert_feeds
from .program import Program
from .report import Report, SegmentReport
from .target import Target


class Model:
    """A compiled model. XLA compiles it when it is called with shapes that are new."""

    def __init__(self, source: Graph, target: Target, unused: Collection[Value] = ()) -> None:
        self._source, self._target = source, target
        self._inputs = {value.name: value for value in (*source.inputs, *source.defaults)}
        self._absent = {v.name: None for v in source.inputs if isinstance(v.type, OptionalType)}
        self._required = {v.name for v in source.inputs if v not in unused} - self._absent.keys()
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

    def warm(self, sizes: Mapping[str, Iterable[int]]) -> None:
        """Compile for every combination of these sizes of named dims. Other dims are 1."""
        with jax.enable_x64(True), jax.core.eval_context():
            for feeds in blank_feeds(self.inputs, sizes):
                self._plain.prepare(self._absent | feeds)

    def report(self) -> Report:
        device = str(self._target.device)
        parts = (part for part in self._plain.segments if part.kind is not Kind.HOST)
        on_host = (node for node in self.graph.walk() if runs_on_host(node) and not node.subgraphs)
        return Report(
            tuple(SegmentReport.of(part, device) for part in parts),
            tuple(dict.fromkeys(node.name for node in on_host)),
            self._target.compilations,
            tuple(why for program in list(self._programs.values()) for why in program.obstacles()),
        )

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
            feeds = self._absent | feeds
            arrays = [x for x in jax.tree.leaves(list(feeds.values())) if isinstance(x, jax.Array)]
            if any(isinstance(array, jax.core.Tracer) for array in arrays):
                outputs = program.run(_map_tensors(_detached, feeds), traced=True)
                return [_map_tensors(_as_jax, output) for output in outputs]
            with jax.core.eval_context():
                if not arrays:
                    return [_map_tensors(np.array, y) for y in program.run(feeds, traced=False)]
                outputs = program.run(_map_tensors(self._placed, feeds), traced=False)
                return [_map_tensors(self._placed, output) for output in outputs]

    def _placed(self, array: Any) -> Any:
        array = _detached(array)
        return array if array.dtype == STRING else jax.device_put(array, self._target.device)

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


def _map_tensors(function: Callable[[Any], Any], item: Any) -> Any:
    """Like jax.tree.map on the arrays in the item, but dicts keep their order."""
    if isinstance(item, list):
        return [_map_tensors(function, x) for x in item]
    if isinstance(item, dict):
        return {key: _map_tensors(function, x) for key, x in item.items()}
    return function(item) if isinstance(item, np.ndarray | jax.Array) else item


def _detached(array: Any) -> Any:
    # JAX may still be reading a NumPy argument when the call has returned.
    return array.copy() if isinstance(array, np.ndarray) else array


def _as_jax(array: Any) -> Any:
    return array if array.dtype == STRING else jnp.asarray(array)
