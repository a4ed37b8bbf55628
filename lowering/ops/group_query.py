"""onnxruntime's GroupQueryAttention, as the canonical attention and an append to a cache."""

from collections import ChainMap
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import max_dim
from onnx import TensorProto

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.builder import Builder, Names
from onnxjit.compiler.ir.graph import INTERNAL, Graph, Node, Value
from onnxjit.compiler.ir.types import Shape, TensorType
from onnxjit.compiler.read.expansions import MICROSOFT

from ..faults import require
from ..interpreter import Interpreter
from ..registry import RULES, Namespace, Tensor, op
from .attention import past_length
from .common import refuse
from .inference import like_first_operand, shape_of
from .positions import APPEND

GROUP_QUERY, FIRST_POSITIONS = MICROSOFT + "GroupQueryAttention", INTERNAL + "FirstPositions"


@op(FIRST_POSITIONS, shape=like_first_operand, axes="n->n", checks_first=True)
def first_positions(
    xp: Namespace, last: Tensor, total: Tensor, length: Tensor, room: Tensor
) -> Tensor:
    """Those of each sample's queries, which must lie within `room`.

    A first prompt starts at 0 and may be padded at its end. Later tokens end at `last`.
    """
    first = xp.where(total == length, 0, last + 1 - length)
    require((first >= 0) & (first <= room) & (last < total), "a sequence length is out of range")
    return first.astype(np.int32)


def spell_out(
    build: Builder,
    slots: Value,
    q: Value,
    k: Value | None,
    v: Value | None,
    past_k: Value | None,
    past_v: Value | None,
    last: Value,
    total: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    sinks: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm: Value | None = None,
    k_norm: Value | None = None,
    query_lengths: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = -1,
    causal: int = 1,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    **others: Any,
) -> tuple[Value, Value, Value]:
    """`last` is the last position of each row, and `total` the longest row's length.

    `slots` counts the rows of the present. Without new keys, the past already has the queries' own.
    """
    refuse(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_lengths, **others)
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    size = shape_of(q)[2] // (num_heads if k else num_heads + 2 * kv_num_heads)
    length, has_new_keys = _size(build, q, 1), k is None or shape_of(k)[1] != 0
    if k is None or v is None:
        widths = [size * heads for heads in (num_heads, kv_num_heads, kv_num_heads)]
        q, k, v = build.several(3, "Split", q, widths, axis=2)

    def in_heads(x: Value, heads: int) -> Value:
        return build("Reshape", x, [0, 0, heads, size])

    def heads_first(x: Value) -> Value:
        return build("Transpose", in_heads(x, kv_num_heads), perm=[0, 2, 1, 3])

    if past_k is None or past_v is None:
        past_k, past_v = (build("Slice", heads_first(x), [0], [0], [2]) for x in (k, v))
    room = _size(build, past_k, 2)
    last, total = build("Reshape", last, [-1]), build("Reshape", total, [])
    first = build(
        FIRST_POSITIONS, last, total, length, room if has_new_keys else build("Sub", room, length)
    )
    angles = []
    if do_rotary and cos and sin:
        positions = _positions(build, first, length, total, position_ids)
        angles = [build("Gather", table, positions) for table in (cos, sin)]

    def prepared(x: Value, heads: int, gain: Value | None, epsilon: float | None) -> Value:
        if gain is not None:
            x = build(
                "RMSNormalization", in_heads(x, heads), gain, epsilon=epsilon or qk_norm_epsilon
            )
            x = build("Reshape", x, [0, 0, heads * size])
        if not (angles and cos):
            return x
        options = {"interleaved": rotary_interleaved, "rotary_embedding_dim": 2 * shape_of(cos)[1]}
        return build("RotaryEmbedding", x, *angles, num_heads=heads, **options)

    q, starts, presents = prepared(q, num_heads, q_norm, q_norm_epsilon), first, [past_k, past_v]
    if has_new_keys:
        k = prepared(k, kv_num_heads, k_norm, k_norm_epsilon)
        pairs = zip(presents, (k, v), strict=True)
        presents = [build(APPEND, past, heads_first(new), starts, slots) for past, new in pairs]
    else:
        starts, k, v = build("Add", first, build("Cast", length, to=TensorProto.INT32)), None, None
    if not causal:
        is_held = build("LessOrEqual", slots, build("Reshape", last, [-1, 1, 1, 1]))
        bias = build(
            "Where", is_held, bias or build.constant_like(0, q), build.constant_like(-np.inf, q)
        )
    if sinks is None and smooth_softmax == 1:
        sinks = build.constant(np.zeros(num_heads, np.float32))
    y = build(
        INTERNAL + "Attention",
        *(q, k, v, bias, past_k, past_v, starts, sinks),
        heads=num_heads,
        shared_heads=kv_num_heads,
        scale=scale or dims.estimate(size) ** -0.5,
        softcap=softcap,
        window=(max(local_window_size - 1, -1), 0) if causal else (-1, -1),
        has_past=True,
    )
    return y, presents[0], presents[1]


def _size(build: Builder, x: Value, axis: int) -> Value:
    return build("Squeeze", build("Shape", x, start=axis, end=axis + 1), [0])


def _positions(
    build: Builder, first: Value, length: Value, total: Value, given: Value | None
) -> Value:
    """Of those that are given for a first prompt, only the very first is read."""
    starts = build("Unsqueeze", build("Cast", first, to=TensorProto.INT64), [1])
    positions = build("Add", starts, build("Range", 0, length, 1))
    if given is None:
        return positions
    shifted = build("Add", positions, build("Slice", given, [0, 0], [1, 1]))
    is_first = build("Equal", build("Cast", total, to=TensorProto.INT64), length)
    return build("Where", is_first, shifted, given)


def _grouped_shapes(node: Node) -> list[Shape]:
    heads, shared = node.attrs["num_heads"], node.attrs["kv_num_heads"]
    batch, length, size = shape_of(node.input(0))
    size //= heads if node.optional(1) else heads + 2 * shared
    (total,) = node.input(6).type.contents or (dims.fresh(),)
    cache = batch, shared, dims.maximum(total, past_length(node.optional(3))), size
    return [(batch, length, heads * size), cache, cache]


def _batch_axes(node: Node) -> str | None:
    """A first prompt takes all its positions from the first row's."""
    return None if node.optional(9) else "n__,n__,n__,n___,n___,n*,,,,,n___->n__,n___,n___"


@op(GROUP_QUERY, static="total", shape=_grouped_shapes, axes=_batch_axes)
def group_query_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    past_k: Array | None,
    past_v: Array | None,
    last: Array,
    total: Any,
    *further: Array | None,
    node: Node,
    **attrs: Any,
) -> tuple[Array, ...]:
    rows = max_dim(total.item(), 0 if past_k is None else past_k.shape[2])
    counts = jnp.arange(rows, dtype=np.int32), jnp.asarray(total.item(), np.int32)
    arrays = counts[0], q, k, v, past_k, past_v, last, counts[1], *further
    values: Any = [None if x is None else Value("", TensorType(x.dtype, x.shape)) for x in arrays]
    (build := Builder(Names())).begin(node.name)
    env = {value: x for value, x in zip(values, arrays, strict=True) if value}
    body = Graph("", tuple(env), spell_out(build, *values, **attrs), tuple(build.nodes))
    return Interpreter(body, RULES).run(body, ChainMap(env))
