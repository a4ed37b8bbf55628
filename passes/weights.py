"""Telling weights from constants. Rewrites may read a constant, but never a weight."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.compiler.types import is_float
from onnxjit.lowering.staging import trace_time_values

from .driver import rebuild

# Operands that are weights even if they hold one element, and operands that never are.
_PARAMETERS = {"Conv": (1, 2), "ConvTranspose": (1, 2), "Gemm": (1, 2), "PRelu": (1,)}
_STATISTICS = {
    "BatchNormalization": (3, 4),
    "QuantizeLinear": (1, 2),
    "DequantizeLinear": (0, 1, 2),
    "QLinearConv": (1, 4, 6),
    "QLinearMatMul": tuple(range(8)),
}


def mark_weights(graph: Graph) -> Graph:
    """Mark the float tensors that decide no shape and are not lone numbers or statistics."""
    nodes = list(graph.walk())
    parameters = _operands_at(_PARAMETERS, nodes)
    excluded = _operands_at(_STATISTICS, nodes) | trace_time_values(nodes, inspected=False)
    weights = {
        value: Value.stored(value.name, data, is_weight=True)
        for value in graph.captures
        if (data := value.constant) is not None and is_float(data.dtype)
        if value not in excluded and (data.size > 1 or value in parameters)
    }
    return rebuild(graph, substitutes=weights)


def _operands_at(positions: Mapping[str, tuple[int, ...]], nodes: Iterable[Node]) -> set[Value]:
    operands = (node.optional(index) for node in nodes for index in positions.get(node.op, ()))
    return set(map(_source, filter(None, operands)))


def _source(value: Value) -> Value:
    # PyTorch stores equal tensors once and hands them out through Identity nodes.
    while value.producer is not None and value.producer.op == "Identity":
        value = value.producer.input(0)
    return value
