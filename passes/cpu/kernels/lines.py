"""Kernels that search or sum along one axis."""

import math

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import estimate, is_nonnegative
from onnxjit.compiler.ir.graph import Value
from onnxjit.lowering.axes import Along
from onnxjit.lowering.cpu.kernels.cumulative import CumSum
from onnxjit.lowering.cpu.kernels.lookups import Pick
from onnxjit.lowering.cpu.kernels.selection import FirstExtreme, TopK
from onnxjit.lowering.registry import rule_of

from .layer import FEWEST_ELEMENTS, Layer, around, chooses, may_reach

# Positions are counted in 32 bits, those of a vector's worth of rows too.
_LONGEST = 2**26


def _axis(layer: Layer) -> int | None:
    """The node's, if a kernel suits its operand."""
    along, shape = rule_of(layer.node).axes, layer.shape(0)
    if layer.node.input(0).dtype != np.float32 or not may_reach(math.prod(shape), FEWEST_ELEMENTS):
        return None
    match isinstance(along, Along) and along.named(layer.node):
        case [int(axis)] if is_nonnegative(_LONGEST - shape[axis]):
            return axis
    return None


@chooses("ArgMax", "ArgMin")
def _first_extreme(layer: Layer) -> Value | None:
    node, build = layer.node, layer.build
    if node.attrs["select_last_index"] or (axis := _axis(layer)) is None:
        return None
    x = around(node.input(0), axis, build)
    is_long = x.rank == 2 and estimate(layer.shape(0)[axis]) >= layer.isa.lanes
    y = layer.call(FirstExtreme, x, largest=node.op == "ArgMax", has_long_rows=is_long)
    return build("Reshape", build("Cast", y, to=TensorProto.INT64), layer.result)


@chooses("TopK", any_type=True, any_outputs=True)
def _top_k(layer: Layer) -> Results | None:
    node, build = layer.node, layer.build
    if (axis := _axis(layer)) is None or not isinstance(count := layer.result[axis], int):
        return None
    perm = list(range(len(layer.result)))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    rows = around(build("Transpose", node.input(0), perm=perm), len(perm) - 1, build)
    indices = layer.call(TopK, rows, largest=bool(node.attrs["largest"]), count=count)
    results = layer.call(Pick, rows, indices), build("Cast", indices, to=TensorProto.INT64)
    shape = [layer.result[index] for index in perm]
    return [build("Transpose", build("Reshape", y, shape), perm=perm) for y in results]


@chooses("CumSum", any_type=True)
def _cumulative_sum(layer: Layer) -> Value | None:
    node, build = layer.node, layer.build
    if node.attrs["exclusive"] or node.attrs["reverse"] or (axis := _axis(layer)) is None:
        return None
    return build("Reshape", layer.call(CumSum, around(node.input(0), axis, build)), layer.result)
