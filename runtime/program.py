"""A graph ready to run, segment by segment."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.errors import UnsupportedError
from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.lowering.evaluation import blaming, evaluate
from onnxjit.passes import rebuild
from onnxjit.passes.masks import mask_selections
from onnxjit.passes.segments import Kind, Segment, split_segments
from onnxjit.passes.sizes import expose_sizes

from .dispatch import Dispatcher
from .signatures import Call
from .steering import steer
from .target import Target

# By name, which is all that a value has in common with its image after a pass.
Environment = dict[str, Any]

_NOT_TRACEABLE = "a JAX transformation cannot hold the model; call the model outside it"


class Program:
    def __init__(self, graph: Graph, target: Target, *, in_loop: bool = False) -> None:
        self.graph = graph
        masked = mask_selections(graph) if target.optimize else graph
        self.segments = split_segments(expose_sizes(masked), in_loop=in_loop)
        self._dispatchers = {
            segment.graph: Dispatcher(segment, target, is_last=segment is self.segments[-1])
            for segment in self.segments
            if segment.kind is not Kind.HOST
        }
        self._subprograms = {
            subgraph: Program(_closed(subgraph), target, in_loop=in_loop or node.op == "Loop")
            for segment in self.segments
            if segment.kind is Kind.STEERED
            for node in segment.graph.nodes
            for subgraph in node.subgraphs.values()
        }

    def obstacles(self) -> Iterator[str]:
        """What has prevented bucketing."""
        yield from filter(None, (each.obstacle for each in self._dispatchers.values()))
        for program in self._subprograms.values():
            yield from program.obstacles()

    def run(self, feeds: Mapping[str, Any], *, traced: bool) -> list[Any]:
        """The graph's outputs, on the host or the device. `traced` says that tracers are about."""
        env = self._run_segments(self.segments, feeds, traced)
        return [env[v.name] if v.data is None else v.data for v in self.graph.outputs]

    def prepare(self, feeds: Mapping[str, Any]) -> None:
        """Compile for these inputs. Earlier segments have to run, for the sizes of later ones."""
        env = self._run_segments(self.segments[:-1], feeds, traced=False)
        for segment in self.segments[-1:]:
            if segment.kind is not Kind.HOST:
                self._dispatchers[segment.graph].prepare(_call(segment, env))

    def _run_segments(
        self, segments: Sequence[Segment], feeds: Mapping[str, Any], traced: bool
    ) -> Environment:
        env = dict(feeds)
        for segment in segments:
            outputs = None
            if dispatcher := self._dispatchers.get(segment.graph):
                outputs = (dispatcher.trace if traced else dispatcher.run)(_call(segment, env))
            if outputs is not None:
                env.update(
                    zip((value.name for value in segment.graph.outputs), outputs, strict=True)
                )
                continue
            (node,) = segment.graph.nodes
            if traced:
                raise UnsupportedError(f"{node} needs Python, so {_NOT_TRACEABLE}")
            results = zip(node.outputs, self._run_in_python(node, env), strict=False)
            env.update((value.name, result) for value, result in results if value)
        return env

    def _run_in_python(self, node: Node, env: Environment) -> Sequence[Any]:
        operands = [value and env.get(value.name, value.data) for value in node.inputs]
        if not node.subgraphs:
            return evaluate(
                node, [np.asarray(x) if isinstance(x, jax.Array) else x for x in operands]
            )
        captured = {value.name: env[value.name] for value in node.operands if value.data is None}

        def run(subgraph: Graph, *inputs: Any) -> list[Any]:
            feeds = zip((value.name for value in subgraph.inputs), inputs, strict=True)
            return self._subprograms[subgraph].run(captured | dict(feeds), traced=False)

        with blaming(node, operands):
            return steer(node, operands, **{k: partial(run, v) for k, v in node.subgraphs.items()})


def _closed(subgraph: Graph) -> Graph:
    """The subgraph with what it captures as further inputs, cut off from their producers."""
    captured = [value for value in subgraph.captures if value.data is None]
    graph = replace(subgraph, inputs=(*subgraph.inputs, *captured))
    return rebuild(graph, substitutes={value: Value(value.name, value.type) for value in captured})


def _call(segment: Segment, env: Environment) -> Call:
    static, dynamic = {}, {}
    for value in segment.graph.inputs:
        item = env[value.name]
        if value not in segment.static_inputs:
            dynamic[value] = item
        elif isinstance(item, jax.core.Tracer):
            user = next(node for node in segment.graph.nodes if value in node.operands)
            raise UnsupportedError(
                f"{user} takes a size from the data in {value.name!r}, so {_NOT_TRACEABLE}"
            )
        else:
            static[value] = np.array(item)
    return Call(static, dynamic)
