"""Inputs that pick a branch, such as a sample rate. The host picks; each branch is a graph."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxjit.compiler.ir.dag import upstream
from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.types import static_shape
from onnxjit.lowering.evaluation import evaluate
from onnxjit.lowering.registry import RULES, is_pure
from onnxjit.passes import optimize, rebuild
from onnxjit.passes.dynamic.segments import Kind, Segment


@dataclass(frozen=True)
class Switches:
    graph: Graph
    # From the switches to the conditions that they decide.
    logic: Graph
    # Whether XLA could pick the branch too, though it runs no command buffers in one.
    are_optional: bool

    @staticmethod
    def find(graph: Graph, segments: list[Segment]) -> Switches | None:
        """For the Ifs that would otherwise cut the graph, or else for a lone condition."""
        on_host = {s.graph.nodes[0].name for s in segments if s.kind is Kind.HOST_CONTROL}
        decided = {value for value in graph.inputs if is_whole_number(value)}
        for node in graph.nodes:
            known = all(value in decided or value.constant is not None for value in node.operands)
            if known and is_pure(node) and RULES[node.op].numpy:
                decided.update(filter(is_whole_number, node.results))
        branching = [node for node in graph.nodes if node.op == "If" and node.input(0) in decided]
        cutting = [node for node in branching if node.name in on_host]
        conditions = dict.fromkeys(node.input(0) for node in cutting or branching)
        if not cutting and len(conditions) != 1:
            return None
        return Switches(graph, upstream(graph, conditions), are_optional=not cutting)

    def setting(self, feeds: Mapping[str, Any]) -> Hashable:
        """None unless all the switches are NumPy arrays."""
        arrays = [feeds.get(value.name) for value in self.logic.inputs]
        setting = [(x.dtype, x.shape, x.tobytes()) for x in arrays if type(x) is np.ndarray]
        return tuple(setting) if len(setting) == len(arrays) else None

    def decide(self, feeds: Mapping[str, Any]) -> tuple[bool, ...]:
        env = {value: feeds[value.name] for value in self.logic.inputs}
        for node in self.logic.nodes:
            results = evaluate(node, [v and env.get(v, v.data) for v in node.inputs])
            env.update((v, x) for v, x in zip(node.outputs, results, strict=True) if v)
        return tuple(bool(env[condition].item()) for condition in self.logic.outputs)

    def graph_for(self, decisions: tuple[bool, ...]) -> Graph:
        """The graph with only the branches that are taken."""
        taken = {
            condition: Value.stored(f"{condition.name}/decided", np.array(decision))
            for condition, decision in zip(self.logic.outputs, decisions, strict=True)
        }
        nodes = (
            replace(n, inputs=(taken[n.input(0)],)) if n.op == "If" and n.input(0) in taken else n
            for n in self.graph.nodes
        )
        return optimize(rebuild(replace(self.graph, nodes=tuple(nodes), inferred=False)))


def is_whole_number(value: Value) -> bool:
    return (
        static_shape(value.type) in ((), (1,))
        and value.dtype is not None
        and value.dtype.kind in "biu"
    )
