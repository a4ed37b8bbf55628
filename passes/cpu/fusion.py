"""Stopping XLA from computing a tensor again when it is in memory anyway."""

from __future__ import annotations

from onnxjit.compiler.ir import INTERNAL, Graph, Node, Value
from onnxjit.compiler.types import byte_size

from ..driver import Rewriter, rebuild, rewrite
from ..inference import ELEMENTWISE

_PRODUCTS = {"MatMul", "Gemm", *(INTERNAL + op for op in ("Conv", "Patches", "WinogradConv"))}
_FEWEST_BYTES = 32 * 1024


def reuse_residuals(graph: Graph) -> Graph:
    """XLA would fuse the whole chain of earlier residual sums into each new one."""
    stored = {
        value.name
        for node in graph.walk()
        if node.op in _PRODUCTS and (value := node.input(0)).producer is not None
        if value.producer.op in ELEMENTWISE and (byte_size(value.type) or 0) >= _FEWEST_BYTES
    }
    residuals = stored.intersection(
        value.name for node in graph.walk() if node.op == "Add" for value in node.operands
    )

    @rewrite(*ELEMENTWISE)
    def materialize(node: Node, build: Rewriter) -> Value | None:
        if node.output.name not in residuals:
            return None
        return build(INTERNAL + "Materialize", build(node.op, *node.inputs, **node.attrs))

    return rebuild(graph, [materialize]) if residuals else graph
