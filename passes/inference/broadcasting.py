"""Shapes of elementwise operators, reductions and matrix products."""

from __future__ import annotations

from functools import reduce

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.types import UNKNOWN, Shape, TensorType, Type
from onnxjit.lowering.ops.common import axis_index
from onnxjit.lowering.ops.reductions import reduced_axes
from onnxjit.lowering.registry import RULES

from .rules import (
    Undetermined,
    expect,
    fresh_shape,
    length_of,
    may_equal,
    numbers_in,
    shape_of,
    shape_rule,
    type_rule,
)

BROADCASTING = tuple(op for op, rule in RULES.items() if rule.elementwise == "broadcasting")
_POINTWISE = tuple(op for op, rule in RULES.items() if rule.elementwise == "unary")

# Each element of the result depends only on the elements at the same position.
ELEMENTWISE = (*BROADCASTING, *_POINTWISE)


def broadcast_shapes(*shapes: Shape) -> Shape:
    def both(a: Dim, b: Dim) -> Dim:
        if (dim := dims.broadcast(a, b)) is None:
            raise Undetermined
        return dim

    rank = max(map(len, shapes))
    aligned = ((1,) * (rank - len(shape)) + shape for shape in shapes)
    return tuple(reduce(both, column) for column in zip(*aligned, strict=True))


@shape_rule(*BROADCASTING)
def broadcasting(node: Node) -> Shape:
    return broadcast_shapes(*map(shape_of, node.operands))


@shape_rule(*_POINTWISE, "CastLike", "Dropout", "Softmax", "LogSoftmax", "Hardmax", "CumSum")
@shape_rule("CumProd", "BitCast", "LpNormalization", "RMSNormalization", "ReverseSequence")
@shape_rule("InstanceNormalization", "GroupNormalization", "LRN", INTERNAL + "LRN")
@shape_rule(INTERNAL + "GroupNormalization", INTERNAL + "Norm")
@shape_rule("ScatterElements", "ScatterND", "Trilu", INTERNAL + "Materialize")
@shape_rule(INTERNAL + "Place", INTERNAL + "CheckedIndex", "RotaryEmbedding")
def like_first_operand(node: Node) -> Shape:
    return shape_of(node.input(0))


def _reduced(shape: Shape, axes: tuple[int, ...], keepdims: int) -> Shape:
    return tuple(
        1 if i in axes else dim for i, dim in enumerate(shape) if keepdims or i not in axes
    )


@shape_rule("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@shape_rule("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def reduction(node: Node) -> Shape:
    x, given, keepdims = node.input(0), node.optional(1), node.attrs["keepdims"]
    noop = node.attrs["noop_with_empty_axes"]
    if given is not None and given.type.contents is None and keepdims:
        return fresh_shape(len(shape_of(x)))
    axes = numbers_in(given) if given is not None and length_of(given) else []
    if not (axes or noop or keepdims):
        return ()
    return _reduced(shape_of(x), reduced_axes(axes, len(shape_of(x)), noop), keepdims)


@shape_rule("ArgMax", "ArgMin")
def arg_reduction(node: Node) -> Shape:
    shape = shape_of(node.input(0))
    return _reduced(shape, (axis_index(node.attrs["axis"], len(shape)),), node.attrs["keepdims"])


def _product(a: Shape, b: Shape) -> Shape:
    expect(may_equal(a[-1], b[-2] if len(b) > 1 else b[0]))
    return (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


@shape_rule("MatMul", INTERNAL + "MatMul")
def matmul(node: Node) -> Shape:
    return _product(shape_of(node.input(0)), shape_of(node.input(1)))


@shape_rule("Gemm")
def gemm(node: Node) -> Shape:
    a, b = shape_of(node.input(0)), shape_of(node.input(1))
    expect(len(b) == 2)
    a = (*a[:-2], *reversed(a[-2:])) if node.attrs["transA"] else a
    return _product(a, b[::-1] if node.attrs["transB"] else b)


@type_rule(INTERNAL + "SignedWeight")
def signed_weight(node: Node) -> list[Type]:
    shape, int32 = shape_of(node.input(0)), np.dtype(np.int32)
    zero = shape_of(node.input(1)) if node.optional(1) else ()
    offsets = TensorType(int32, () if set(zero) <= {1} else zero)
    return [TensorType(np.dtype(np.int8), shape), offsets, TensorType(int32, (1, shape[1]))]


@type_rule(INTERNAL + "SignedMatMul")
def signed_matmul(node: Node) -> list[Type]:
    shape = _product(shape_of(node.input(0)), shape_of(node.input(1)))
    return [TensorType(np.dtype(np.int32), shape)]


@type_rule(INTERNAL + "Requantize")
def requantize(node: Node) -> list[Type]:
    dtype = node.input(2).dtype
    return [UNKNOWN if dtype is None else TensorType(dtype, node.input(0).shape)]


@type_rule(INTERNAL + "Widen")
def widen(node: Node) -> list[Type]:
    return [TensorType(np.dtype(np.float32), node.input(0).shape)]
