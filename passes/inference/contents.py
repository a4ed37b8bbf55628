"""Following the elements of small tensors of whole numbers, so that computed shapes resolve."""

import math

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim, Expr
from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import (
    CONTENT_DTYPES,
    MOST_CONTENTS,
    DType,
    TensorType,
    Type,
    is_float,
    static_shape,
)
from onnxjit.lowering.faults import Fault
from onnxjit.lowering.ops.contents import SIZE_FLOATS
from onnxjit.lowering.ops.inference import NOT_INFERABLE
from onnxjit.lowering.registry import rule_of

_LARGEST_EXACT_FLOAT = 2**24


def with_contents(node: Node, type: Type) -> Type:
    """The type of the node's one result, with its contents if they can be followed."""
    rule = rule_of(node).contents
    if rule is None or not isinstance(type, TensorType) or not _may_be_followed(node, type.dtype):
        return type
    shape = static_shape(type)
    if shape is None or math.prod(shape) > MOST_CONTENTS:
        return type
    try:
        contents = tuple(np.broadcast_to(np.asarray(rule(node), object), shape).flat)
    except (*NOT_INFERABLE, Fault):
        return type
    return (
        TensorType(type.dtype, shape, contents)
        if all(_fits(x, type.dtype) for x in contents)
        else type
    )


def _may_be_followed(node: Node, dtype: DType) -> bool:
    if dtype not in SIZE_FLOATS:
        return dtype in CONTENT_DTYPES
    items = (item for value in node.operands for item in value.type.contents or ())
    # A quotient of floats is not that of whole numbers.
    divides = rule_of(node).harmless == 1
    return not divides and any(isinstance(x, Expr) and x.shape_env for x in items)


def _fits(item: Dim, dtype: DType) -> bool:
    """Whether the dtype holds the item without wrapping round. Sizes are taken to fit int32."""
    if dtype.kind == "b":
        return item in (0, 1)
    if is_float(dtype):
        return dims.is_nonnegative(item) and dims.is_nonnegative(_LARGEST_EXACT_FLOAT - item)
    if isinstance(item, int):
        return -(bound := 1 << 8 * dtype.itemsize - 1) <= item < bound
    return all(abs(coefficient) < 2**30 for _, coefficient in item.terms)
