"""A graph ready to run: its segments, each with an executable per signature."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.errors import UnsupportedError
from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.compiler.types import OptionalType, SequenceType, TensorType, Type, join, lives_on_host
from onnxjit.lowering.evaluation import blaming, evaluate
from onnxjit.lowering.staging import knowable_values
from onnxjit.passes import fold_constants, rebuild
from onnxjit.passes.cpu import tune_for_cpu
from onnxjit.passes.rounding import protect_divisions
from onnxjit.passes.segments import Kind, Segment, is_traceable, split_segments
from onnxjit.passes.sizes import expose_sizes

from .executable import Executable
from .steering import steer
from .target import Target

Environment = Mapping[Value, Any]


class Program:
    def __init__(self, graph: Graph, target: Target, *, in_loop: bool = False) -> None:
        self.graph = graph
        self.segments = split_segments(expose_sizes(graph), in_loop=in_loop)
        self._target = target
        # None where a control-flow node has to be steered at these shapes.
        self._executables: dict[Hashable, Executable | None] = {}
        self._subprograms = {
            subgraph: Program(_closed(subgraph), target, in_loop=in_loop or node.op == "Loop")
            for segment in self.segments
            if segment.kind is Kind.STEERED
            for node in segment.graph.nodes
            for subgraph in node.subgraphs.values()
        }

    @property
    def compilations(self) -> int:
        own = sum(each.is_compiled for each in list(self._executables.values()) if each)
        return own + sum(program.compilations for program in self._subprograms.values())

    def run(self, feeds: Mapping[str, Any], *, traced: bool) -> list[Any]:
        """The graph's outputs, on the host or the device. `traced` says that tracers are about."""
        # By name, which is all that a value has in common with its image after a pass.
        env = dict(feeds)
        for segment in self.segments:
            inputs = {value: env[value.name] for value in segment.graph.inputs}
            outputs = self._run_segment(segment, inputs, traced)
            env.update(zip((value.name for value in segment.graph.outputs), outputs, strict=True))
        return [env[v.name] if v.data is None else v.data for v in self.graph.outputs]

    def _run_segment(self, segment: Segment, env: Environment, traced: bool) -> Sequence[Any]:
        if segment.kind is not Kind.HOST:
            static = {
                v: _read_back(v, x, segment) for v, x in env.items() if v in segment.static_inputs
            }
            dynamic = {value: x for value, x in env.items() if value not in static}
            if executable := self._executable(segment, static, dynamic):
                arguments = list(dynamic.values())
                return executable.trace(arguments) if traced else executable(arguments)

        (node,) = segment.graph.nodes
        if traced:
            raise UnsupportedError(f"{node} needs Python, so {_NOT_TRACEABLE}")
        operands = [value and env.get(value, value.data) for value in node.inputs]
        if segment.kind is Kind.HOST:
            results = evaluate(
                node, [np.asarray(x) if isinstance(x, jax.Array) else x for x in operands]
            )
        else:
            results = self._steer(node, operands, env)
        by_value = dict(zip(node.outputs, results, strict=False))
        return [by_value[value] for value in segment.graph.outputs]

    def _steer(self, node: Node, operands: Sequence[Any], env: Environment) -> list[Any]:
        captured = {value.name: x for value, x in env.items()}

        def run(subgraph: Graph, *inputs: Any) -> list[Any]:
            feeds = zip((value.name for value in subgraph.inputs), inputs, strict=True)
            return self._subprograms[subgraph].run(captured | dict(feeds), traced=False)

        with blaming(node, operands):
            bodies = {name: partial(run, subgraph) for name, subgraph in node.subgraphs.items()}
            return list(steer(node, operands, **bodies))

    def _executable(
        self, segment: Segment, static: Environment, dynamic: Environment
    ) -> Executable | None:
        signature = (
            segment.graph,
            *((data.shape, data.dtype, data.tobytes()) for data in static.values()),
            *map(_outline, dynamic.values()),
        )
        if signature not in self._executables:
            with self._target.lock:
                if signature not in self._executables:
                    self._executables[signature] = self._compile(segment, static, dynamic)
        return self._executables[signature]

    def _compile(
        self, segment: Segment, static: Environment, dynamic: Environment
    ) -> Executable | None:
        target = self._target
        substitutes = {value: Value.stored(value.name, data) for value, data in static.items()}
        substitutes |= {v: Value(v.name, _type_of(x, v.type)) for v, x in dynamic.items()}
        graph = rebuild(segment.graph, substitutes=substitutes)
        if target.optimize:
            graph = fold_constants(graph)
        # Static shapes may settle what symbolic ones left open.
        if segment.kind is Kind.STEERED and not _is_one_trace(graph):
            return None
        graph = protect_divisions(graph, outputs=segment is not self.segments[-1])
        if target.optimize and target.device.platform == "cpu":
            graph = tune_for_cpu(graph)
        return Executable(graph, target)


_NOT_TRACEABLE = "a JAX transformation cannot hold the model; call the model outside it"


def _closed(subgraph: Graph) -> Graph:
    """The subgraph with what it captures as further inputs, cut off from their producers."""
    captured = [value for value in subgraph.captures if value.data is None]
    graph = replace(subgraph, inputs=(*subgraph.inputs, *captured))
    return rebuild(graph, substitutes={value: Value(value.name, value.type) for value in captured})


def _is_one_trace(graph: Graph) -> bool:
    whole = Node("", "", (), (), {"body": graph})
    on_host = any(lives_on_host(value.type) for value in (*graph.inputs, *graph.outputs))
    return not on_host and is_traceable(whole, knowable_values(list(graph.walk())))


def _outline(item: Any) -> Hashable:
    """All that an executable depends on in an argument."""
    if isinstance(item, list):
        return tuple(map(_outline, item))
    return (item.shape, item.dtype) if hasattr(item, "shape") else None


def _type_of(item: Any, declared: Type) -> Type:
    if isinstance(declared, OptionalType):
        return OptionalType(_type_of(item, declared.element))
    if isinstance(item, list) and item and isinstance(declared, SequenceType):
        return SequenceType(reduce(join, (_type_of(x, declared.element) for x in item)))
    return TensorType(item.dtype, item.shape) if hasattr(item, "shape") else declared


def _read_back(value: Value, array: Any, segment: Segment) -> Any:
    if isinstance(array, jax.core.Tracer):
        user = next(node for node in segment.graph.nodes if value in node.operands)
        raise UnsupportedError(
            f"{user} takes a size from the data in {value.name!r}, so {_NOT_TRACEABLE}"
        )
    return np.array(array)
