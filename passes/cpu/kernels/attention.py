"""Kernels for attention, rotary embeddings and caches."""

import numpy as np

from onnxjit.compiler.ir.dims import pinned
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.compiler.ir.types import HALVES
from onnxjit.lowering.cpu.kernels.attention import FEW_QUERIES, Attention
from onnxjit.lowering.cpu.kernels.positions import Append, Rotary
from onnxjit.lowering.cpu.primitives import TYPES
from onnxjit.lowering.ops.inference import shape_of
from onnxjit.lowering.ops.positions import APPEND

from ...matching import made_by
from ...patterns.attention import before_heads
from .images.pixels import unsliced
from .layer import Layer, chooses, with_rank


@chooses(INTERNAL + "Attention", any_type=True)
def _attention(layer: Layer) -> Value | None:
    """The kernel reads heads that lie side by side where they are, and can write them so."""
    node, build, attrs = layer.node, layer.build, layer.node.attrs
    q, k, v = (x and (before_heads(x) or x) for x in node.inputs[:3])
    bias, past_k, past_v, starts, sinks = map(node.optional, range(3, 8))
    if past_k and past_k.dtype not in (np.float32, *HALVES):
        return None
    key_size, value_size = (
        pinned(shape[-1] // attrs["shared_heads"] if len(shape) == 3 else shape[-1])
        for shape in map(layer.shape, (4, 5) if past_k else (1, 2))
    )
    bias, slots = bias and with_rank(bias, 4, build), None
    members = [found for x in (past_k, past_v) if x and (found := _in_a_stack(x))]
    if len(members) == 2:
        (past_k, past_v), indices = zip(*members, strict=True)
        slots = build.constant(indices, np.int32)
    y = layer.call(
        Attention,
        *(q, k, v, bias, past_k, past_v, starts, sinks and build("CastLike", sinks, q), slots),
        key_size=key_size,
        value_size=value_size,
        has_new_keys=k is not None,
        has_bias=bias is not None,
        bias_per_query=bias is not None and shape_of(bias)[2] != 1,
        cache=past_k and past_k.dtype,
        has_sinks=sinks is not None,
        is_stacked=slots is not None,
        are_few=value_size % layer.isa.lanes == 0 and _has_few_queries(layer),
        **attrs,
    )
    if y.rank == node.output.rank:
        return y
    return build("Transpose", build("Reshape", y, [0, 0, attrs["heads"], -1]), perm=[0, 2, 1, 3])


def _has_few_queries(layer: Layer) -> bool | None:
    """None where a bucket may serve both prompts and single tokens."""
    if isinstance(queries := layer.shape(0)[-2], int):
        return queries <= FEW_QUERIES
    return None if layer.node.optional(4) or layer.shape(1)[-2] != queries else False


def _in_a_stack(x: Value) -> tuple[Value, int] | None:
    node = made_by(x, "Gather")
    if node is None or node.attrs["axis"] != 0 or node.input(1).rank != 0:
        return None
    match node.input(0).shape, node.input(1).type.contents:
        case (int(count), *_), (int(index),) if 0 <= index < count:
            return node.input(0), index
    return None


@chooses("RotaryEmbedding")
def _rotary(layer: Layer) -> Value | None:
    """It takes its part of a packed projection from where that lies."""
    (x, cos, sin), attrs = layer.node.operands[:3], layer.node.attrs
    heads, width, pairs = attrs.get("num_heads", 0), layer.shape(0)[-1], layer.shape(1)[-1]
    if (
        x.rank != 3
        or heads < 1
        or not (isinstance(width, int) and isinstance(pairs, int))
        or width % heads
    ):
        return None
    if 2 * pairs != (attrs["rotary_embedding_dim"] or width // heads):
        return None
    (x, columns), split = unsliced(x), made_by(x, "Split")
    first = columns[0] if columns else 0
    if split and split.attrs["axis"] in (2, -1) and len(split.results) == len(split.outputs):
        before = sum(shape_of(part)[2] for part in split.results[: split.results.index(x)])
        if isinstance(before, int):
            first, x = before, split.input(0)
    fields = {
        "heads": heads,
        "size": width // heads,
        "pairs": pairs,
        "interleaved": bool(attrs["interleaved"]),
    }
    return layer.call(Rotary, x, cos, sin, first=first, **fields)


@chooses(APPEND, any_type=True)
def _append(layer: Layer) -> Value | None:
    dtype = layer.node.output.dtype
    return layer.call(Append, *layer.node.operands, dtype=dtype) if dtype in TYPES else None
