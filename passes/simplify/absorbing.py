"""Padding, scales and biases that a neighbouring layer can apply by itself."""

import numpy as np

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.lowering.ops.common import ints
from onnxjit.lowering.ops.padding import pads_by_axis

from ..driver import Rewriter, rewrite
from ..matching import made_by, number_in
from .batch_norm import adjustable_layer, bias_of, scaled_weight
from .no_ops import permutation


@rewrite("Conv", "AveragePool", "MaxPool")
def absorb_pad(node: Node, build: Rewriter) -> Value | None:
    """TensorFlow's models pad channels-last, and then transpose."""
    transpose, attrs = made_by(node.input(0), "Transpose"), dict(node.attrs)
    pad = made_by((transpose or node).input(0), "Pad")
    if pad is None or len(node.outputs) > 1 or attrs.get("ceil_mode"):
        return None
    added = _spatial_pads(pad, transpose)
    if added is None or attrs["auto_pad"] not in ("NOTSET", "VALID") or not _fills_alike(pad, node):
        return None
    own = (attrs["auto_pad"] == "NOTSET" and attrs.get("pads")) or [0] * len(added)
    attrs |= {"auto_pad": "NOTSET", "pads": [a + b for a, b in zip(added, own, strict=False)]}
    if node.op == "AveragePool":
        if any(own) and not attrs["count_include_pad"]:
            return None
        attrs["count_include_pad"] = 1
    # Runtimes refuse a pool with a window that lies wholly in its padding.
    limits = [] if node.op == "Conv" else attrs["kernel_shape"] * 2
    if any(p >= k for p, k in zip(attrs["pads"], limits, strict=False)) or len(own) != len(added):
        return None
    x = build("Transpose", pad.input(0), **transpose.attrs) if transpose else pad.input(0)
    return build(node.op, x, *node.inputs[1:], **attrs)


def _spatial_pads(pad: Node, transpose: Node | None) -> list[int] | None:
    """In the order of a `pads` attribute; None if it crops, or pads the batch or the channels."""
    amounts, axes, rank = pad.input(1).constant, pad.optional(3), pad.output.rank
    if amounts is None or rank is None or (axes is not None and axes.constant is None):
        return None
    pairs = pads_by_axis(
        ints(amounts), None if axes is None or axes.constant is None else ints(axes.constant), rank
    )
    if (order := permutation(transpose) if transpose else range(rank)) is None:
        return None
    pairs = [pairs[axis] for axis in order]
    if (amounts < 0).any() or any(map(any, pairs[:2])):
        return None
    return [pair[side] for side in (0, 1) for pair in pairs[2:]]


def _fills_alike(pad: Node, layer: Node) -> bool:
    fill = 0 if pad.optional(2) is None else number_in(pad.input(2))
    if pad.attrs["mode"] != "constant":
        return False
    if layer.op != "MaxPool":
        return fill == 0
    # A dilated window may miss the input altogether.
    solid = set(layer.attrs.get("dilations", ())) <= {1}
    x = (made_by(pad.input(0), "Transpose") or pad).input(0)
    return solid and (fill == -np.inf or (fill == 0 and made_by(x, "Relu") is not None))


def _per_channel(value: Value, layer: Node, build: Rewriter) -> bool:
    """Whether the value is fixed and finite, and varies along the layer's channels alone."""
    shape, result = value.shape, layer.output.shape
    if shape is None or result is None or len(shape) > len(result) or not build.is_fixed(value):
        return False
    if value.constant is not None and not np.isfinite(value.constant).all():
        return False
    aligned = enumerate(shape, start=len(result) - len(shape))
    return all(dim == 1 or (axis == 1 and dim == result[1]) for axis, dim in aligned)


@rewrite("Add", "Sub", "Mul", "Div")
def absorb_scale_or_bias(node: Node, build: Rewriter) -> Value | None:
    a, b = node.operands
    for y, other in [(a, b), (b, a)] if node.op in ("Add", "Mul") else [(a, b)]:
        layer = adjustable_layer(y, build)
        if layer is None or not _per_channel(other, layer, build):
            continue
        if node.op == "Div" and (other.constant is None or not other.constant.all()):
            continue
        if node.op in ("Mul", "Div") and build.feeds_a_step(node):
            continue
        build.begin(layer.name)
        channels = build("Expand", build("Reshape", other, [-1]), build("Shape", y, start=1, end=2))
        weight, (bias, attrs) = layer.input(1), bias_of(layer, build)
        if node.op in ("Mul", "Div"):
            weight = scaled_weight(layer, node.op, channels, build)
            bias = bias and build(node.op, bias, channels)
        else:
            bias = build(node.op, bias or build.constant_like(0, y), channels)
        return build(layer.op, layer.input(0), weight, bias, **attrs)
    return None


@rewrite("Add")
def matmul_with_bias(node: Node, build: Rewriter) -> Value | None:
    for y, bias in (node.operands, node.operands[::-1]):
        product = made_by(y, "MatMul")
        if product is None or not build.has_one_use(y) or y.dtype not in (np.float32, np.float64):
            continue
        matrices = all(value.rank == 2 for value in product.operands)
        if matrices and build.is_fixed(bias) and node.output.shape == y.shape and _fits(bias, y):
            build.begin(product.name)
            return build("Gemm", *product.operands, bias)
    return None


def _fits(bias: Value, y: Value) -> bool:
    """Gemm broadcasts its bias to the product, but never the product to the bias."""
    pairs = zip((bias.shape or ())[::-1], (y.shape or ())[::-1], strict=False)
    return all(dim in (1, wanted) for dim, wanted in pairs)


@rewrite("Gemm")
def absorb_transpose(node: Node, build: Rewriter) -> Value | None:
    for index, flag in enumerate(("transA", "transB")):
        inner = made_by(node.input(index), "Transpose")
        if (
            inner is not None
            and inner.output.rank == 2
            and inner.attrs.get("perm", (1, 0)) == (1, 0)
        ):
            operands = [*node.inputs[:index], inner.input(0), *node.inputs[index + 1 :]]
            return build("Gemm", *operands, **{**node.attrs, flag: int(not node.attrs[flag])})
    return None


@rewrite("RNN", "GRU", "LSTM")
def drop_zero_states(node: Node, build: Rewriter) -> Results | None:
    """An omitted initial state is zero."""
    states = node.inputs[5:7]
    kept = tuple(None if state is None or _is_zero(state) else state for state in states)
    if kept == states:
        return None
    inputs = (*node.inputs[:5], *kept, *node.inputs[7:])
    return build.emit(node.op, inputs, node.attrs, [v.name if v else None for v in node.outputs])


def _is_zero(value: Value) -> bool:
    while moved := made_by(value, "Expand", "Slice", "Reshape", "Unsqueeze"):
        value = moved.input(0)
    if filled := made_by(value, "ConstantOfShape"):
        return not np.any(filled.attrs.get("value", 0))
    return value.constant is not None and not value.constant.any()


ABSORBING = (absorb_pad, absorb_scale_or_bias, matmul_with_bias, absorb_transpose, drop_zero_states)
