"""float16 layers in float32. XLA computes them so, but converts the weights in every call."""

from __future__ import annotations

import numpy as np
import onnx

from onnxjit.compiler.ir.graph import INTERNAL, Graph, Node, Value
from onnxjit.lowering.cpu.kernels.convolution import TAPS_BY_PHASE
from onnxjit.lowering.ops import RESHAPES
from onnxjit.lowering.registry import operators

from ..driver import Rewriter, rebuild, rewrite
from ..matching import made_by

# A model with more is better served by the memory that float16 saves.
_MOST_BYTES = 2**26


def widen_halves(graph: Graph, *, has_kernels: bool = False) -> Graph:
    """Without kernels, which can widen a weight as they read it, a large model stays as it is."""
    size = sum(data.nbytes for data in graph.stored_data() if data.dtype == np.float16)

    @rewrite("Cast")
    def widened_weight(node: Node, build: Rewriter) -> Value | None:
        x = node.input(0)
        if x.dtype != np.float16 or node.output.dtype != np.float32 or not build.is_fixed(x):
            return None
        return build(INTERNAL + "Widen", x, is_large=size > _MOST_BYTES)

    widens = size > 0 and (has_kernels or size <= _MOST_BYTES)
    return rebuild(graph, [_widened_layer, widened_weight]) if widens else graph


@rewrite(*operators(lambda rule: rule.sums))
def _widened_layer(node: Node, build: Rewriter) -> Value | None:
    if len(node.outputs) > 1 or any(value.dtype != np.float16 for value in node.operands):
        return None
    operands = (x and build("Cast", x, to=onnx.TensorProto.FLOAT) for x in node.inputs)
    return build("Cast", build(node.op, *operands, **node.attrs), to=onnx.TensorProto.FLOAT16)


def stays_narrow(weight: Value) -> bool:
    """Whether it has the elements of a float16 weight of a large model."""
    while moved := made_by(weight, *RESHAPES, "Transpose", TAPS_BY_PHASE):
        weight = moved.input(0)
    widening = made_by(weight, INTERNAL + "Widen")
    return widening is not None and bool(widening.attrs["is_large"])
