"""Scaled dot-product attention."""

import math

import numpy as np

from onnxjit.compiler.ir.graph import Node, Value

from ..driver import Rewriter
from ..matching import Either, Op, is_number, made_by, number_in, replaces
from ..simplify.no_ops import permutation

_HEADS_FIRST = [0, 2, 1, 3]
# Attention across channels has a head as long as an image. Its scores are few, and need no fusing.
_LONGEST_HEAD_PER_KEY, _FEWEST_KEYS = 8, 64
_PRODUCT = Op("MatMul", "q", "keys")
_SCORES = Either(
    Op("Div", _PRODUCT, "factor", name="scaling"),
    Op("Mul", _PRODUCT, "factor", name="scaling"),
    _PRODUCT,
)
_MASKED = Op("Add", _SCORES, "mask")
_WEIGHTS = Op(
    "Softmax", Either(_SCORES, _MASKED, Op("Add", _MASKED, "second_mask")), name="softmax"
)


# PyTorch zeroes the rows that are wholly masked, and with them any row that has a NaN.
_GUARDED = Op("Where", Op("IsNaN", _WEIGHTS), "zero", _WEIGHTS)


@replaces(Op("MatMul", Either(_WEIGHTS, _GUARDED), "v"))
def attention(
    build: Rewriter,
    q: Value,
    keys: Value,
    v: Value,
    softmax: Node,
    scaling: Node | None = None,
    factor: Value | None = None,
    mask: Value | None = None,
    second_mask: Value | None = None,
    zero: Value | None = None,
) -> Value | None:
    # Such as one that is learned for each head.
    is_on_queries = factor is not None and _is_one_for_each_row(factor)
    scale = _factor(scaling.op, factor) if scaling and factor and not is_on_queries else 1.0
    (q, of_q), (keys, of_keys) = _unscaled(q, build), _unscaled(keys, build)
    if scale is None or q.dtype != np.float32 or softmax.attrs["axis"] not in (-1, 3):
        return None
    if zero is not None and not (is_number(zero, 0) and (zero.rank or 0) <= 4):
        return None
    match q.shape, keys.shape, v.shape:
        case (batch, int(heads), queries, int(size)), (_, _, _, count), (_, _, _, int()):
            scores = batch, heads, queries, count
        case _:
            return None
    # MatMul and Add broadcast in ways that Attention does not.
    alike = keys.shape == (batch, heads, size, count) and (v.shape or ())[:3] == (
        batch,
        heads,
        count,
    )
    if not (alike and heads and size) or softmax.output.shape != scores:
        return None
    if isinstance(count, int) and size > _LONGEST_HEAD_PER_KEY * max(count, _FEWEST_KEYS):
        return None
    if scaling and is_on_queries:
        q = build(scaling.op, q, factor)
    k = build("Transpose", keys, perm=[0, 1, 3, 2])
    if mask and second_mask:
        mask = build("Add", mask, second_mask)
    bias = mask and _as_bias(mask, q, k, build)
    y = build("Attention", q, k, v, bias, scale=scale * of_q * of_keys)
    if zero is None:
        return y
    # What weights of 0 make of the values: 0, or NaN from one that is not finite.
    return build("Where", build("IsNaN", y), build("ReduceSum", build("Sub", v, v), [2]), y)


def _factor(op: str, operand: Value) -> float | None:
    number = number_in(operand)
    if number is None or not 0 < number < math.inf or (operand.rank or 0) > 4:
        return None
    return number if op == "Mul" else 1 / number


def _is_one_for_each_row(factor: Value) -> bool:
    """And no plain number, which Attention takes as an attribute."""
    return (
        number_in(factor) is None and factor.shape is not None and factor.shape[-1:] in ((), (1,))
    )


def _unscaled(x: Value, build: Rewriter) -> tuple[Value, float]:
    node = made_by(x, "Mul", "Div")
    if node is None or node.input(0).rank != 4 or not build.has_one_use(x):
        return x, 1
    factor = _factor(node.op, node.input(1))
    return (x, 1) if factor is None else (node.input(0), factor)


def _as_bias(mask: Value, q: Value, k: Value, build: Rewriter) -> Value:
    """Attention wants a row for each query, and gives 0 where a row that is all -inf gave NaN."""
    lengths = (q.shape or ())[2], (k.shape or ())[2]
    if mask.rank and not _is_finite(mask):
        largest = build("ReduceMax", mask, [-1])
        mask = build("Add", mask, build("Sub", largest, largest))
    if (mask.shape or ())[-2:] == lengths:
        return mask
    shape = build("Concat", *(build("Shape", x, start=2, end=3) for x in (q, k)), axis=0)
    return build("Expand", mask, shape)


def _is_finite(value: Value) -> bool:
    choice = made_by(value, "Where")
    options = (option.constant for option in (choice.operands[1:] if choice else [value]))
    return all(data is not None and np.isfinite(data).all() for data in options)


def before_heads(x: Value) -> Value | None:
    """The (batch, length, heads * size) tensor that `x` is split from."""
    transpose = made_by(x, "Transpose")
    reshape = transpose and made_by(transpose.input(0), "Reshape")
    if transpose is None or reshape is None or permutation(transpose) != _HEADS_FIRST:
        return None
    whole, (batch, heads, length, size) = reshape.input(0), x.shape or (0,) * 4
    return whole if whole.shape == (batch, length, heads * size) else None


_IN_HEADS = Either(*(Op("Attention", *"qkvm"[:count], name="inner") for count in (3, 4)))


@replaces(Op("Reshape", Op("Transpose", _IN_HEADS, perm=tuple(_HEADS_FIRST)), "shape", name="root"))
def absorb_heads(
    build: Rewriter, inner: Node, root: Node, q: Value, k: Value, v: Value
) -> Value | None:
    """Attention can split and merge the heads by itself."""
    whole = [before_heads(x) for x in (q, k, v)]
    match inner.output.shape, k.shape:
        case (batch, int(heads), length, size), (_, int(shared), _, _):
            if all(whole) and root.output.shape == (batch, length, heads * size):
                attrs = {**inner.attrs, "q_num_heads": heads, "kv_num_heads": shared}
                return build("Attention", *whole, inner.optional(3), **attrs)
    return None


ATTENTION = (attention, absorb_heads)
