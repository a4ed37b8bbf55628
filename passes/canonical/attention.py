"""Attention as one operator, with its past joined on and every mask as a bias."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.types import static_shape

from ..driver import Rewriter, rewrite
from ..matching import Op, made_by, replaces
from .shapes import broadcasts_to


def _in_heads(x: Value, heads: int) -> tuple[int, ...] | None:
    """(batch, heads, length, size), if it is a float32 tensor of those that is not empty."""
    shape = static_shape(x.type) or ()
    if len(shape) == 3 and heads > 0 and shape[2] % heads == 0:
        shape = shape[0], heads, shape[1], shape[2] // heads
    return shape if len(shape) == 4 and all(shape) and x.dtype == np.float32 else None


def scores_shape(q: Value, k: Value, v: Value, heads: int, shared: int) -> tuple[int, ...] | None:
    """The shape of the scores, if these go together."""
    match _in_heads(q, heads), _in_heads(k, shared), _in_heads(v, shared):
        case (batch, heads, queries, size), (_, shared, keys, _) as of_keys, (*of_values, _):
            alike = of_keys == (batch, shared, keys, size) and of_values == [batch, shared, keys]
            return (batch, heads, queries, keys) if alike and heads % shared == 0 else None
    return None


def _with_past(past: Value | None, new: Value, heads: int, build: Rewriter) -> Value:
    if past is None:
        return new
    if new.rank == 3:
        new = build("Transpose", build("Reshape", new, [0, 0, heads, -1]), perm=[0, 2, 1, 3])
    return build("Concat", past, new, axis=2)


def _as_bias(mask: Value, scores: Sequence[int], build: Rewriter) -> Value | None:
    """With four axes, and as few rows as it needs. None if it does not fit the scores."""
    expand = made_by(mask, "Expand")
    if expand and (expand.input(0).shape or ())[-1:] == (mask.shape or (0,))[-1:]:
        mask = expand.input(0)
    shape = static_shape(mask.type)
    if not (shape and broadcasts_to(shape, scores)) or shape[-1] != scores[-1]:
        return None
    if mask.dtype not in (bool, np.float32):
        return None
    bias = build("Where", mask, np.float32(0), np.float32(-np.inf)) if mask.dtype == bool else mask
    return build("Reshape", bias, [*[1] * (4 - len(shape)), *shape])


def attend(
    build: Rewriter,
    operands: Sequence[Value],
    pasts: Sequence[Value | None],
    masks: Sequence[Value | None],
    heads: int,
    shared: int,
    *,
    scale: float | None,
    softcap: float = 0,
    window: tuple[int, int],
) -> list[Value] | None:
    """The result, and the keys and values with their past."""
    q, k, v = operands
    new, has_past = scores_shape(q, k, v, heads, shared), any(pasts)
    if new is None or has_past != all(pasts):
        return None
    # With a past, the operator places its window by lining the last query up with the last key.
    if has_past and max(window) >= 0 and new[2] != new[3]:
        return None
    k, v = (_with_past(past, x, shared, build) for past, x in zip(pasts, (k, v), strict=True))
    if (scores := scores_shape(q, k, v, heads, shared)) is None:
        return None
    biases = [_as_bias(mask, scores, build) for mask in masks if mask is not None]
    if None in biases:
        return None
    _, shared, _, size = _in_heads(k, shared) or ()
    y = build(
        INTERNAL + "Attention",
        *(q, k, v, build("Sum", *biases) if biases else None),
        heads=scores[1],
        shared_heads=shared,
        scale=size**-0.5 if scale is None else scale,
        softcap=max(softcap, 0.0),
        window=window,
        has_past=has_past,
    )
    return [y, k, v]


@rewrite("Attention")
def standard(node: Node, build: Rewriter) -> Results | None:
    attrs, (q, k, v) = node.attrs, node.operands[:3]
    shows_more = len(node.outputs) > (3 if node.optional(4) else 1)
    is_double = attrs.get("softmax_precision") == onnx.TensorProto.DOUBLE
    if shows_more or is_double or node.optional(6) or not q.rank == k.rank == v.rank:
        return None
    return attend(
        build,
        (q, k, v),
        (node.optional(4), node.optional(5)),
        [node.optional(3)],
        attrs.get("q_num_heads", 0),
        attrs.get("kv_num_heads", 0),
        scale=attrs.get("scale"),
        softcap=attrs["softcap"],
        window=(attrs["left_window_size"], 0 if attrs["is_causal"] else attrs["right_window_size"]),
    )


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


ATTENTION = (standard, nan_guard)
