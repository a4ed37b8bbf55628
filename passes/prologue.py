"""Separating the arithmetic on weights, which runs once, from the work of each call."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxjit.compiler.ir import INTERNAL, Graph, Node, Value
from onnxjit.lowering.registry import is_pure
from onnxjit.lowering.staging import trace_time_values

from .folding import is_worth_storing

_LARGEST_LITERAL = 16


def split_prologue(graph: Graph) -> tuple[Graph, Graph]:
    """The prologue and the body. The prologue's outputs are all that the body takes as weights."""
    fixed = {value for value in graph.captures if value.data is not None}
    once: list[Node] = []
    for node in graph.nodes:
        if is_pure(node) and fixed.issuperset(node.operands) and _is_worth_keeping(node):
            once.append(node)
            fixed.update(node.results)

    early = trace_time_values(list(graph.walk()))
    moved = {node for node in once if early.isdisjoint(node.results)}
    body = replace(graph, nodes=tuple(node for node in graph.nodes if node not in moved)).pruned()
    arguments = tuple(value for value in body.captures if not _is_literal(value))
    return Graph("prologue", (), arguments, tuple(once)).pruned(), body


def works_on_weights(body: Graph) -> bool:
    """Whether the body has kept work that is too large to store, such as dequantising.

    XLA adds such work itself to every product of float16 on a CPU.
    """
    weights = {value for value in body.captures if not _is_literal(value)}
    stored = set(body.captures)
    return any(value.dtype == np.float16 for value in weights) or any(
        stored.issuperset(node.operands) and not weights.isdisjoint(node.operands)
        for node in body.nodes
    )


def _is_worth_keeping(node: Node) -> bool:
    # A target rewrite that enlarges a weight has weighed the cost itself.
    return node.op.startswith(INTERNAL) or is_worth_storing(node)


def _is_literal(value: Value) -> bool:
    return value.constant is not None and value.constant.size <= _LARGEST_LITERAL
