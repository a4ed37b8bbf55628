"""Cutting a graph where data decides a size, since XLA needs every size before it compiles."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.lowering.registry import is_pure, static_operands
from onnxjit.lowering.staging import knowable_values, trace_time_values


@dataclass(frozen=True)
class Segment:
    """A part of a graph that is one jitted function."""

    graph: Graph
    # The inputs that it is compiled for by value, not only by shape.
    static_inputs: frozenset[Value]
    # The nodes that need a size from the segment before.
    waiting: tuple[Node, ...]


def split_segments(graph: Graph) -> list[Segment]:
    """The fewest segments, in running order. Each takes its inputs from those before it."""
    everything = list(graph.walk())
    known, early = knowable_values(everything), trace_time_values(everything)
    fixed = {value for value in graph.captures if value.data is not None}
    stages: defaultdict[Value, int] = defaultdict(int)
    members: defaultdict[int, list[Node]] = defaultdict(list, {0: []})
    waiting: defaultdict[int, list[Node]] = defaultdict(list)
    shared: list[Node] = []
    for node in graph.nodes:
        needed = [value for value in _sizing_operands(node) if value not in known]
        if is_pure(node) and fixed.issuperset(node.operands) and not needed:
            # Each segment that uses it gets a copy, which ends up in its prologue.
            shared.append(node)
            fixed.update(node.results)
            continue
        ready = max((stages[value] for value in node.operands), default=0)
        stage = max([ready, *(stages[value] + 1 for value in needed if value.producer)])
        members[stage].append(node)
        stages.update(dict.fromkeys(node.results, stage))
        if stage > ready:
            waiting[stage].append(node)

    segments: list[Segment] = []
    wanted = dict.fromkeys(graph.outputs)
    for stage, nodes in sorted(members.items(), reverse=True):
        # The first segment also returns the outputs that are stored tensors or inputs.
        outputs = tuple(value for value in wanted if stages[value] == stage)
        part = Graph(graph.name, (), outputs, (*shared, *nodes)).pruned()
        inputs = tuple(value for value in part.captures if value.data is None)
        static = early.union(*map(_sizing_operands, nodes)).intersection(inputs)
        part = Graph(graph.name, inputs, outputs, part.nodes)
        segments.append(Segment(part, frozenset(static), tuple(waiting[stage])))
        wanted.update(dict.fromkeys(value for value in inputs if value.producer))
    return segments[::-1]


def _sizing_operands(node: Node) -> list[Value]:
    """The operands that decide a size, in the node or anywhere in its subgraphs."""
    sizing = set(static_operands(node))
    for subgraph in node.subgraphs.values():
        nodes = list(subgraph.walk())
        for inner in reversed(nodes):
            sizing.update(static_operands(inner))
            if not sizing.isdisjoint(inner.results) and inner.op not in ("Shape", "Size"):
                sizing.update(inner.operands)
    return [value for value in node.operands if value in sizing]
