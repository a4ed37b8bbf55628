"""Quantised products as int8 by int8, with all that depends on the weight alone done once."""

from __future__ import annotations

import numpy as np
import onnx

from onnxjit.compiler.ir import INTERNAL, Node, Value

from ..driver import Rewriter, rewrite
from ..simplify.chains import made_by

_FLOAT = onnx.TensorProto.FLOAT
_BYTES = (np.int8, np.uint8)


@rewrite("MatMulInteger")
def fixed_integer_weight(node: Node, build: Rewriter) -> Value | None:
    a, b, a_zero, b_zero = node.input(0), node.input(1), node.optional(2), node.optional(3)
    if b.rank != 2 or not build.is_fixed(b) or not (b_zero is None or build.is_fixed(b_zero)):
        return None
    if b_zero is not None and b_zero.constant is not None and not b_zero.constant.any():
        b_zero = None
    signed, offset, sums = build.several(3, INTERNAL + "SignedWeight", b, b_zero)
    centred = b_zero is None and b.dtype == np.int8
    return build(INTERNAL + "SignedMatMul", a, signed, sums, a_zero, None if centred else offset)


@rewrite("QLinearMatMul")
def requantized_product(node: Node, build: Rewriter) -> Value | None:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = node.operands
    if a.dtype not in _BYTES or b.dtype not in _BYTES or b.rank != 2 or not build.is_fixed(b):
        return None
    product = build("MatMulInteger", a, b, a_zero, b_zero)
    return build(INTERNAL + "Requantize", product, a_scale, b_scale, scale, zero)


@rewrite("MatMul")
def dequantized_product(node: Node, build: Rewriter) -> Value | None:
    """The product of two dequantised tensors is that of their codes, scaled."""
    left, right = (made_by(value, "DequantizeLinear") for value in node.operands)
    if left is None or right is None or node.output.dtype != np.float32:
        return None
    (a, a_scale), (b, b_scale) = left.operands[:2], right.operands[:2]
    per_column = b_scale.rank == 1 and right.attrs["axis"] in (1, -1)
    scaled_alike = a_scale.rank == 0 and (b_scale.rank == 0 or per_column)
    if a.dtype not in _BYTES or b.dtype not in _BYTES or b.rank != 2 or not scaled_alike:
        return None
    depth = (b.shape or (0,))[0]
    if not isinstance(depth, int) or depth * 255**2 >= 2**31 or not build.is_fixed(b):
        return None
    if a_scale.dtype != np.float32 or b_scale.dtype != np.float32:
        return None
    product = build("MatMulInteger", a, b, left.optional(2), right.optional(2))
    return build("Mul", build("Cast", product, to=_FLOAT), build("Mul", a_scale, b_scale))


INTEGERS = (fixed_integer_weight, requantized_product, dequantized_product)
