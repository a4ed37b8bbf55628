"""The forms of other layers that XLA runs fastest on a CPU."""

from __future__ import annotations

import numpy as np

from onnxjit.compiler.builder import Results
from onnxjit.compiler.ir import INTERNAL, Node, Value
from onnxjit.compiler.types import static_shape

from ..driver import Rewriter, rewrite
from ..matching import Op, made_by, replaces
from .layout import to_first, to_last
from .shapes import static_shapes


@rewrite("MaxPool", "AveragePool", "LpPool", "GlobalAveragePool", "GlobalMaxPool", "LRN")
def pooling(node: Node, build: Rewriter) -> Value | None:
    shapes = static_shapes(node)
    if shapes is None or len(shapes[0]) < 3:
        return None
    x = to_last(node.input(0), len(shapes[0]), build)
    if node.op == "GlobalAveragePool":
        # XLA would fuse the product before it into the sum, and run both at half speed.
        x = build(INTERNAL + "Materialize", x)
    return to_first(build(INTERNAL + node.op, x, **node.attrs), build)


@rewrite("LayerNormalization")
def stored_operand(node: Node, build: Rewriter) -> Results | None:
    """XLA would compute a convolution's loop anew for each of the three passes over it."""
    x = node.input(0)
    biased = made_by(x, "Add")
    if not made_by(biased.input(0) if biased else x, INTERNAL + "DepthwiseConv"):
        return None
    x = build(INTERNAL + "Materialize", x)
    return build.several(len(node.outputs), node.op, x, *node.inputs[1:], **node.attrs)


@rewrite("Gemm")
def transposed_weight(node: Node, build: Rewriter) -> Value | None:
    """Transposed in the prologue, not in every call."""
    if not node.attrs["transB"] or not build.is_fixed(node.input(1)) or not static_shapes(node):
        return None
    weight = build("Transpose", node.input(1), perm=[1, 0])
    return build("Gemm", node.input(0), weight, node.optional(2), **{**node.attrs, "transB": 0})


@rewrite("Attention")
def broadcast_mask(node: Node, build: Rewriter) -> Value | None:
    """ONNX wants a row of the mask for each query, but the rule can do with one."""
    expand = made_by(node.input(3), "Expand") if node.optional(3) else None
    if expand is None or (expand.input(0).shape or ())[-1:] != (expand.output.shape or (0,))[-1:]:
        return None
    inputs = (*node.inputs[:3], expand.input(0), *node.inputs[4:])
    return build(node.op, *inputs, **node.attrs) if len(node.outputs) == 1 else None


@replaces(Op("ReduceSum", Op("Sub", "v", "v"), "axes", name="root"))
def nan_guard(build: Rewriter, v: Value, axes: Value, root: Node) -> Value | None:
    """Attention's test of its values, as the product with zeros that it stands for."""
    shape = static_shape(v.type)
    if shape is None or len(shape) != 4 or axes.type.contents != (2,) or not root.attrs["keepdims"]:
        return None
    if v.dtype != np.float32 or 0 in shape:
        return None
    zeros = build("Expand", build.constant_like(0, v), [*shape[:2], 1, shape[2]])
    return build("MatMul", build(INTERNAL + "Materialize", zeros), v)


KERNELS = (nan_guard, pooling, stored_operand, transposed_weight, broadcast_mask)
