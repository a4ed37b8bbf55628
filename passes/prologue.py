"""Separating the arithmetic on weights, which runs once, from the work of each call."""

from collections.abc import Iterator, Set
from dataclasses import replace

import numpy as np

from onnxjit.compiler.ir.dag import downstream
from onnxjit.compiler.ir.graph import INTERNAL, Graph, Node, Value
from onnxjit.compiler.ir.types import byte_size, is_float, static_shape
from onnxjit.lowering.ops import BROADCASTING
from onnxjit.lowering.registry import is_pure, rule_of, static_operands
from onnxjit.lowering.staging import trace_time_values

from .folding import is_worth_storing

_LARGEST_LITERAL, _LARGEST_MASK = 16, 2**21


def split_prologue(graph: Graph) -> tuple[Graph, Graph]:
    """The prologue and the body. The prologue's outputs are all that the body takes as weights."""
    stored = {value for value in graph.captures if value.data is not None}
    once = list(_invariant_nodes(graph, stored, always_runs=True))
    early = trace_time_values(list(graph.walk()))
    moved = {node for node in once if early.isdisjoint(node.results)}
    body = _without(graph, moved)
    arguments = tuple(value for value in body.captures if not _is_literal(value))
    return Graph("prologue", (), arguments, tuple(once)).pruned(), body


def _invariant_nodes(graph: Graph, fixed: Set[Value], *, always_runs: bool) -> Iterator[Node]:
    """Those at any depth that follow from these values alone, and are worth keeping."""
    varying = {*graph.inputs, *graph.captures} - fixed

    def stays(node: Node) -> bool:
        can_move = is_pure(node) and (always_runs or _cannot_fail(node))
        return not (can_move and varying.isdisjoint(node.operands) and _is_worth_keeping(node))

    per_call = set(downstream(graph, filter(stays, graph.nodes)))
    once = [node for node in graph.nodes if node not in per_call]
    yield from once
    fixed = {*fixed, *(value for node in once for value in node.results)}
    for subgraph in (inner for node in graph.nodes for inner in node.subgraphs.values()):
        yield from _invariant_nodes(subgraph, fixed, always_runs=False)


def _without(graph: Graph, moved: Set[Node]) -> Graph:
    def kept(node: Node) -> Node:
        subgraphs = {name: _without(inner, moved) for name, inner in node.subgraphs.items()}
        return replace(node, attrs={**node.attrs, **subgraphs}) if subgraphs else node

    return replace(graph, nodes=tuple(kept(n) for n in graph.nodes if n not in moved)).pruned()


def _cannot_fail(node: Node) -> bool:
    """A subgraph may never run, so it gives up only arithmetic on floats whose shapes work out."""
    data = set(node.operands).difference(static_operands(node))
    floats = all(value.dtype is not None and is_float(value.dtype) for value in data)
    shaped = all(static_shape(value.type) is not None for value in node.results)
    return shaped and (floats or node.op.startswith(INTERNAL))


def is_stored(value: Value) -> bool:
    """Whether the value is in the file or will be made by the prologue, and so is kept."""
    pending, seen = [value], set()
    while pending:
        if (each := pending.pop()).data is not None or (node := each.producer) in seen:
            continue
        if node is None or not (is_pure(node) and _is_worth_keeping(node)):
            return False
        seen.add(node)
        pending.extend(node.operands)
    return True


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
    if node.op.startswith(INTERNAL) or is_worth_storing(node) or _makes_a_mask(node):
        return True
    # A product takes longer to make than to read, as does that of a low-rank adapter.
    return rule_of(node).work is not None and byte_size(node.results[0].type) is not None


def _makes_a_mask(node: Node) -> bool:
    """By broadcasting, or from booleans or positions, and so unlike a node that widens a weight."""
    rule, size = rule_of(node), byte_size(node.results[0].type) or 0
    if not (rule.elementwise or rule.looks_up) or not 0 < size <= _LARGEST_MASK:
        return False
    spreads = node.op in BROADCASTING and all(x.shape != node.output.shape for x in node.operands)
    return spreads or any(v.dtype in (bool, np.int64) for v in (*node.operands, node.output))


def _is_literal(value: Value) -> bool:
    return value.constant is not None and value.constant.size <= _LARGEST_LITERAL
