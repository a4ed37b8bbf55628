"""Keeping XLA from changing a rounding where a later node would magnify the change."""

from __future__ import annotations

from onnxjit.compiler.ir import INTERNAL, Graph, Node, Value
from onnxjit.compiler.types import is_float

from .driver import Rewriter, rebuild, rewrite

# The last bit of an operand can change the result of these by a whole step.
_STEPS = {
    *("Ceil", "Floor", "Round", "Sign", "Mod", "Range", "Resize", "Shrink", "ThresholdedRelu"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Cast", "CastLike"),
}
# These sum in no fixed order, so the last bit of their results is arbitrary in any case.
_INEXACT = {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Softmax", "Shape", "Size"}


def protect_divisions(graph: Graph, *, outputs: bool = False) -> Graph:
    """Divide exactly ahead of a step: floor(41k / 41) is k, but floor(41k * (1/41)) may not be.

    With `outputs`, whatever reads the graph's outputs counts as a step.
    """
    sensitive = set(graph.outputs if outputs else ())
    nodes = list(graph.walk())
    for node in reversed(nodes):
        for subgraph in node.subgraphs.values():
            sensitive.update(subgraph.outputs)
        reaches_step = node.op not in _INEXACT and not sensitive.isdisjoint(node.results)
        if reaches_step or node.subgraphs or _is_step(node):
            sensitive.update(node.operands)
    names = {node.output.name for node in nodes if node.op == "Div" and node.output in sensitive}

    @rewrite("Div")
    def divide_exactly(node: Node, build: Rewriter) -> Value | None:
        dtype = node.output.dtype
        if node.output.name not in names or dtype is None or not is_float(dtype):
            return None
        return build(INTERNAL + "ExactDiv", *node.inputs)

    return rebuild(graph, [divide_exactly]) if names else graph


def _is_step(node: Node) -> bool:
    if node.op in ("Cast", "CastLike") and node.output.dtype is not None:
        return not is_float(node.output.dtype)
    return node.op in _STEPS
