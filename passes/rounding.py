"""Where the last bit of a result matters, so that no rewrite may change how it is rounded."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import is_float

# The last bit of an operand can change the result of these by a whole step, or make it NaN.
_STEPS = {
    *("Ceil", "Floor", "Round", "Sign", "Mod", "Range", "Shrink", "ThresholdedRelu", "OneHot"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "NonZero", "Unique"),
    *("ArgMax", "ArgMin", "Hardmax", "TopK", "QuantizeLinear", "DynamicQuantizeLinear"),
    *("Sqrt", "Log", "Log1p", "Reciprocal", "Acos", "Acosh", "Asin", "Atanh", "GridSample"),
    *("Cast", "CastLike", "Pow"),
}

# These sum in no fixed order, so the last bit of their results is arbitrary in any case.
_LAYERS = {
    *("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Attention", "RNN", "GRU", "LSTM"),
    *("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization", "GroupNormalization"),
    "InstanceNormalization",
}


def nodes_before_steps(graph: Graph) -> set[str]:
    """The names of the nodes whose results reach a step, or the edge of a function's domain."""
    names, sensitive = set(), set[Value]()
    for node in reversed(list(graph.walk())):
        sensitive.update(_stepping_operands(node))
        if not sensitive.isdisjoint(node.results):
            names.add(node.name)
            if node.op not in _LAYERS and node.op not in ("Shape", "Size"):
                sensitive.update(node.operands)
    return names


def _stepping_operands(node: Node) -> Sequence[Value]:
    match node.op:
        case "Cast" | "CastLike" if node.output.dtype is not None and is_float(node.output.dtype):
            return ()
        case "Div" | "Resize":
            return node.operands[1:]
        case "Pow" if (exponent := node.input(1).constant) is not None:
            return () if ((exponent >= 0) & (exponent % 1 == 0)).all() else node.operands
        case op if op in _STEPS or op.startswith("ai.onnx.ml::"):
            return node.operands
    inner = [value for subgraph in node.subgraphs.values() for value in subgraph.outputs]
    return [*node.operands, *inner] if inner else ()
