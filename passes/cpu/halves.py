"""float16 layers in float32. XLA computes them so, but converts the weights in every call."""

from __future__ import annotations

import numpy as np
import onnx

from onnxjit.compiler.ir.graph import INTERNAL, Graph, Node, Value

from ..driver import Rewriter, rebuild, rewrite

# A model with more is better served by the memory that float16 saves.
_MOST_BYTES = 2**26


def widen_halves(graph: Graph) -> Graph:
    size = sum(data.nbytes for data in graph.stored_data() if data.dtype == np.float16)
    return rebuild(graph, [_widened_layer, _widened_weight]) if 0 < size <= _MOST_BYTES else graph


@rewrite("MatMul", "Gemm", "Conv", "ConvTranspose")
def _widened_layer(node: Node, build: Rewriter) -> Value | None:
    if any(value.dtype != np.float16 for value in node.operands):
        return None
    operands = (build("Cast", x, to=onnx.TensorProto.FLOAT) for x in node.operands)
    return build("Cast", build(node.op, *operands, **node.attrs), to=onnx.TensorProto.FLOAT16)


@rewrite("Cast")
def _widened_weight(node: Node, build: Rewriter) -> Value | None:
    x = node.input(0)
    widens = x.dtype == np.float16 and node.output.dtype == np.float32
    return build(INTERNAL + "Widen", x) if widens and build.is_fixed(x) else None
