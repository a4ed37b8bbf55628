"""Operators that combine elements: one by one, along axes, or in products."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import Shape, is_float
from onnxjit.lowering.ops.common import highest, lowest
from onnxjit.lowering.ops.reductions import reduced_axes

from ...inference import ELEMENTWISE
from .padder import Padder, demand, padding_rule, true_shape, varying_axes


def known_ints(value: Value | None) -> list[int]:
    contents = () if value is None else value.type.contents
    numbers = [item for item in contents or () if isinstance(item, int)]
    demand(contents is not None and len(numbers) == len(contents), "its axes or counts vary")
    return numbers


def extreme(value: Value, *, high: bool) -> Any:
    assert value.dtype is not None
    return highest(value.dtype) if high else lowest(value.dtype)


def holds_floats(value: Value) -> bool:
    return value.dtype is not None and is_float(value.dtype)


@padding_rule(*ELEMENTWISE, "GeGLU", "SwiGLU")
def elementwise(node: Node, pad: Padder) -> Results:
    shape = true_shape(node.output)
    if node.op == "Clip":
        return pad.again(node)
    operands = [value and pad.aligned(value, shape) for value in node.inputs]
    if node.op in ("Div", "Mod") and not holds_floats(node.output):
        divisor = pad.masked(node.input(1), fill=1)
        operands[1] = pad.resized(divisor, known_shape(operands[1]))
    (result,) = pad.again(node, *operands)
    if node.op == "Sub" and operands[0] is operands[1] and operands[0] in pad.zeros_from:
        pad.zeros_from[result] = pad.zeros_from[operands[0]]
    return [result]


def known_shape(padded: Value | None) -> list[int]:
    assert padded is not None
    return [dim for dim in true_shape(padded) if isinstance(dim, int)]


@padding_rule("Identity", "Transpose", "CastLike", "BitCast", "Dropout", "Trilu", "EyeLike")
@padding_rule("Bernoulli", "RandomNormalLike", "RandomUniformLike")
def unaffected(node: Node, pad: Padder) -> Results:
    return pad.again(node)


def mean(pad: Padder, x: Value, shape: Shape, axes: list[int], keepdims: int = 1) -> Value:
    """Over these axes of the padded tensor `x`, whose true shape this is."""
    demand(x.dtype in (np.float32, np.float64), "its sums would be too narrow")
    total = pad("ReduceSum", pad.mask(x, shape, axes, 0), axes, keepdims=keepdims)
    return pad("Div", total, pad("CastLike", pad.size(dims.product(shape[a] for a in axes)), x))


@padding_rule("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceSumSquare")
@padding_rule("ReduceMax", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceSum")
def reduction(node: Node, pad: Padder) -> Value | Results:
    x, attrs = node.input(0), node.attrs
    axes = reduced_axes(
        known_ints(node.optional(1)), len(true_shape(x)), attrs["noop_with_empty_axes"]
    )
    if node.op == "ReduceMean" and varying_axes(x, axes):
        return mean(pad, pad[x], true_shape(x), list(axes), attrs["keepdims"])
    identity = int(node.op == "ReduceProd")
    if node.op in ("ReduceMax", "ReduceMin", "ReduceLogSumExp"):
        identity = extreme(x, high=node.op == "ReduceMin")
    return pad.again(node, pad.masked(x, axes, identity))


@padding_rule("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin")
def ranking(node: Node, pad: Padder) -> Results:
    x, axes = node.input(0), [node.attrs["axis"]]
    demand(
        not (node.attrs.get("select_last_index") and varying_axes(x, axes)),
        "padding could win a tie",
    )
    return pad.again(node, pad.masked(x, axes, extreme(x, high=node.op == "ArgMin")))


@padding_rule("TopK")
def top_k(node: Node, pad: Padder) -> Results:
    x, axis = node.input(0), node.attrs["axis"]
    count, size = true_shape(node.results[0])[axis], true_shape(x)[axis]
    demand(dims.is_nonnegative(size - count), "there are too few elements")
    # On a tie the lower index wins, and NaN ranks highest.
    last = np.nan if holds_floats(x) else extreme(x, high=True)
    fill = extreme(x, high=False) if node.attrs["largest"] else last
    return pad.again(node, pad.masked(x, [axis], fill), [min(pad.limit(count), pad.limit(size))])


@padding_rule("CumSum", "CumProd")
def cumulative(node: Node, pad: Padder) -> Results:
    axes = known_ints(node.input(1)) if node.attrs["reverse"] else []
    return pad.again(node, pad.masked(node.input(0), axes, int(node.op == "CumProd")))


@padding_rule("MatMul", "MatMulInteger")
def matmul(node: Node, pad: Padder) -> Results:
    a, b = node.input(0), node.input(1)
    left, right, result = true_shape(a), true_shape(b), true_shape(node.output)
    depth, batch = left[-1], result[: max(len(left), len(right), 2) - 2]
    plain = node.op == "MatMul" or (isinstance(depth, int) and _are_static(node.operands[2:]))
    demand(plain and dims.is_equal(depth, right[-2:][0]), "its inner size varies")

    def operand(value: Value, matrix: Shape, inner: int) -> Value:
        shape = (*batch, *matrix)[-len(true_shape(value)) :]
        return pad.mask(pad.aligned(value, shape), shape, [inner], 0)

    columns = right[-1:] if len(right) > 1 else ()
    return pad.again(
        node, operand(a, left[-2:], -1), operand(b, (depth, *columns), -1 - len(columns))
    )


def _are_static(values: tuple[Value, ...]) -> bool:
    return not any(map(varying_axes, values))


@padding_rule("Gemm")
def gemm(node: Node, pad: Padder) -> Results:
    a, b, c = node.input(0), node.input(1), node.optional(2)
    demand(a.rank == 2 and _are_static((b,)), "its second operand varies")
    inner = 0 if node.attrs["transA"] else 1
    demand(not varying_axes(a, [inner]), "its inner size varies")
    return pad.again(node, pad[a], pad[b], c and pad.aligned(c, true_shape(node.output)))


@padding_rule("Einsum")
def einsum(node: Node, pad: Padder) -> Results:
    terms, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    demand(bool(arrow) and "." not in terms, "its equation is implicit")
    operands = list(zip(node.operands, terms.split(","), strict=True))
    sizes = {
        label: dim for x, term in operands for label, dim in zip(term, true_shape(x), strict=True)
    }
    sizes |= zip(result, true_shape(node.output), strict=True)

    def operand(value: Value, term: str) -> Value:
        shape = tuple(sizes[label] for label in term)
        summed = (axis for axis, label in enumerate(term) if label not in result)
        return pad.mask(pad.aligned(value, shape, broadcasts=False), shape, summed, 0)

    return pad.again(node, *(operand(value, term) for value, term in operands))


@padding_rule("DynamicQuantizeLinear")
def dynamic_quantization(node: Node, pad: Padder) -> Results:
    # Its range includes 0 in any case.
    return pad.again(node, pad.masked(node.input(0)))


@padding_rule("QuantizeLinear", "DequantizeLinear")
def quantization(node: Node, pad: Padder) -> Results:
    x, scale = node.input(0), node.input(1)
    whole = dims.product(true_shape(scale)) == 1
    fixed_axis = whole or not (node.attrs["block_size"] or varying_axes(x, [node.attrs["axis"]]))
    demand(
        fixed_axis and _are_static(node.operands[1:]), "it is quantised along an axis that varies"
    )
    return pad.again(node)
