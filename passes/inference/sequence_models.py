"""Types of attention and recurrent layers."""

from __future__ import annotations

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import Shape
from onnxjit.compiler.read.expansions import MICROSOFT

from .rules import Undetermined, shape_of, shape_rule


def _length_of(past: Value | None) -> Dim:
    return 0 if past is None else shape_of(past)[-2]


def _in_heads(x: Value, heads: Dim) -> Shape:
    shape = shape_of(x)
    return shape if len(shape) == 4 else (shape[0], heads, shape[1], shape[2] // heads)


def _attended(
    q: Value, k: Value, v: Value, past: Value | None, heads: Dim, shared: Dim
) -> list[Shape]:
    (batch, heads, length, _), (_, shared, keys, size) = _in_heads(q, heads), _in_heads(k, shared)
    total, value_size = keys + _length_of(past), _in_heads(v, shared)[3]
    y = (batch, length, heads * value_size) if q.rank == 3 else (batch, heads, length, value_size)
    return [
        y,
        (batch, shared, total, size),
        (batch, shared, total, value_size),
        (batch, heads, length, total),
    ]


@shape_rule("Attention")
def attention(node: Node) -> list[Shape]:
    heads = node.attrs.get("q_num_heads", 0), node.attrs.get("kv_num_heads", 0)
    return _attended(node.input(0), node.input(1), node.input(2), node.optional(4), *heads)


@shape_rule(MICROSOFT + "MultiHeadAttention")
def multi_head_attention(node: Node) -> list[Shape]:
    q, k, v, heads = node.input(0), node.optional(1), node.optional(2), node.attrs["num_heads"]
    if k is None or v is None:
        raise Undetermined
    return _attended(q, k, v, node.optional(6), heads, heads)


@shape_rule(MICROSOFT + "GroupQueryAttention")
def group_query_attention(node: Node) -> list[Shape]:
    heads, shared = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    batch, length, size = shape_of(node.input(0))
    size //= heads if node.optional(1) else heads + 2 * shared
    (total,) = node.input(6).type.contents or (dims.fresh(),)
    cache = batch, shared, dims.maximum(total, _length_of(node.optional(3))), size
    return [(batch, length, heads * size), cache, cache]


def _self_attended(node: Node, past: Value | None) -> list[Shape]:
    (batch, length, _), heads = shape_of(node.input(0)), node.attrs["num_heads"]
    width = (node.attrs.get("qkv_hidden_sizes") or [shape_of(node.input(1))[1] // 3])[-1]
    return [(batch, length, width), (2, batch, heads, length + _length_of(past), width // heads)]


shape_rule(MICROSOFT + "Attention")(lambda node: _self_attended(node, node.optional(4)))
shape_rule(MICROSOFT + "QAttention")(lambda node: _self_attended(node, node.optional(8)))
shape_rule(MICROSOFT + "RotaryEmbedding")(lambda node: shape_of(node.input(0)))


@shape_rule("RNN", "GRU", "LSTM")
@shape_rule(MICROSOFT + "DynamicQuantizeLSTM")
def recurrent(node: Node) -> list[Shape]:
    first, second, _ = shape_of(node.input(0))
    sides = 2 if node.attrs.get("direction") == "bidirectional" else 1
    size = node.attrs.get("hidden_size") or shape_of(node.input(2))[2]
    if node.attrs.get("layout"):
        return [(first, second, sides, size), *[(first, sides, size)] * 2]
    return [(first, sides, second, size), *[(sides, second, size)] * 2]
