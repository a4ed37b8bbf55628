"""Normalisation of the last axis, or of groups of channels, and then a Mul and an Add."""

import numpy as np
import onnx

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import broadcasts_to
from onnxjit.compiler.ir.graph import INTERNAL, Node, Value

from ..driver import Rewriter, rewrite
from ..patterns import normalization as written_out
from .layout import last_behind, to_first
from .shapes import bounded_shapes, image_shapes


def _is_single(node: Node) -> bool:
    return (
        node.output.dtype == np.float32 and node.attrs.get("stash_type") != onnx.TensorProto.DOUBLE
    )


def _affine(y: Value, scale: Value, bias: Value | None, build: Rewriter) -> Value:
    y = build("Mul", y, scale)
    return y if bias is None else build("Add", y, bias)


@rewrite("LayerNormalization", "RMSNormalization")
def layer_norm(node: Node, build: Rewriter) -> Value | None:
    shapes, axis, x = bounded_shapes(node), node.attrs["axis"], node.input(0)
    if shapes is None or not _is_single(node) or not -len(shapes[0]) <= axis < len(shapes[0]):
        return None
    if not all(broadcasts_to(shape, shapes[0]) for shape in shapes[1:]):
        return None
    options = {"centred": node.op == "LayerNormalization", "epsilon": node.attrs["epsilon"]}
    if len(shapes[0][axis:]) == 1:
        y = build(INTERNAL + "Norm", x, **options)
    else:
        rows = build("Reshape", x, [-1, dims.product(shapes[0][axis:])])
        y = build("Reshape", build(INTERNAL + "Norm", rows, **options), build("Shape", x))
    return _affine(y, node.input(1), node.optional(2), build)


@rewrite("InstanceNormalization", "GroupNormalization")
def group_norm(node: Node, build: Rewriter) -> Value | None:
    (x, scale, bias), shapes, epsilon = node.operands, image_shapes(node), node.attrs["epsilon"]
    if shapes is None or not _is_single(node) or len(shapes[0]) < 3:
        return None
    _, channels, *sizes = shapes[0]
    groups = node.attrs.get("num_groups", channels)
    if not (shapes[1] == shapes[2] == (channels,) and groups > 0 and channels % groups == 0):
        return None
    if (last := last_behind(x)) is not None:
        y = build(INTERNAL + "GroupNormalization", last, num_groups=groups, epsilon=epsilon)
        return to_first(_affine(y, scale, bias, build), build)
    # With the channels first, each group is one row.
    y = build(
        INTERNAL + "Norm", build("Reshape", x, [0, groups, -1]), centred=True, epsilon=epsilon
    )
    scale, bias = (build("Reshape", each, [channels, 1]) for each in (scale, bias))
    y = _affine(build("Reshape", y, [0, channels, -1]), scale, bias, build)
    return build("Reshape", y, [0, channels, *sizes])


# One of each pixel's channels can be recognised only now that those are last.
NORMS = (written_out.layer_norm, written_out.rms_norm, layer_norm, group_norm)
