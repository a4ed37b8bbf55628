"""onnxruntime's GroupQueryAttention."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import Shape
from onnxjit.compiler.read.expansions import MICROSOFT

from ..faults import require
from ..registry import op
from .attention import (
    attend,
    attention_scores,
    masked_softmax,
    merge_heads,
    past_length,
    split_heads,
    within_window,
)
from .common import refuse
from .inference import shape_of
from .normalization import rms_norm
from .positions import at_positions, rotate


def _normalized(heads: Array, scale: Array | None, epsilon: float) -> Array:
    return (
        heads if scale is None else rms_norm(heads, scale, axis=-1, epsilon=epsilon, stash_type=1)
    )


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


@op(
    MICROSOFT + "GroupQueryAttention",
    static="total",
    shape=_grouped_shapes,
    axes=_batch_axes,
)
def group_query_attention(
    q: Array,
    k: Array | None,
    v: Array | None,
    past_key: Array | None,
    past_value: Array | None,
    last: Array,
    total: Any,
    cos: Array | None = None,
    sin: Array | None = None,
    position_ids: Array | None = None,
    score_bias: Array | None = None,
    sinks: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    q_norm: Array | None = None,
    k_norm: Array | None = None,
    query_lengths: Array | None = None,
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
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> tuple[Array, Array, Array]:
    """`last` is the last position of each row, and `total` the longest row's length."""
    refuse(
        k_scale=k_scale,
        v_scale=v_scale,
        query_seqlens=query_lengths,
        qk_output=qk_output,
        sliding_window_cache=sliding_window_cache,
        k_quant_type=k_quant_type != "NONE",
        v_quant_type=v_quant_type != "NONE",
    )
    if k is None or v is None:
        heads = split_heads(q, num_heads + 2 * kv_num_heads)
        q, k, v = jnp.split(heads, [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = (
            split_heads(q, num_heads),
            split_heads(k, kv_num_heads),
            split_heads(v, kv_num_heads),
        )
    q = _normalized(q, q_norm, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, k_norm, k_norm_epsilon or qk_norm_epsilon)
    batch, _, length, _ = q.shape
    is_first = total.item() == length
    ends = last.reshape(batch, 1) + 1
    # A first prompt starts at 0 and may be padded at its end. Later tokens end at `last`.
    starts = jnp.zeros_like(ends) if is_first else ends - length
    require((starts >= 0) & (ends <= total.item()), "a sequence length is out of range")
    positions = starts + jnp.arange(length)
    if do_rotary and cos is not None and sin is not None:
        at = positions
        if position_ids is not None:
            # Of a first prompt's, only the very first is read.
            at = position_ids.ravel()[0] + positions if is_first else position_ids
        q, k = (
            rotate(x, at_positions(cos, at), at_positions(sin, at), rotary_interleaved)
            for x in (q, k)
        )

    def cached(past: Array | None, new: Array) -> Array:
        past = new[:, :, :0] if past is None else past
        room = max(total.item() - past.shape[2], 0)
        cache = jnp.pad(past, [(0, 0), (0, 0), (0, room), (0, 0)])
        cache = jnp.where(jnp.arange(cache.shape[2])[:, None] < starts[..., None, None], cache, 0)
        return cache.at[jnp.arange(batch)[:, None], :, positions].set(new.swapaxes(1, 2))

    k, v = cached(past_key, k), cached(past_value, v)
    scores = attention_scores(q, k, scale or None)
    if softcap:
        scores = softcap * jnp.tanh(scores / softcap)
    if score_bias is not None:
        scores = scores.at[..., : score_bias.shape[-1]].add(score_bias)
    reach = local_window_size - 1 if local_window_size > 0 else -1
    if causal:
        scores = within_window(scores, starts[..., None, None], reach, 0)
    else:
        scores = jnp.where(jnp.arange(k.shape[2]) < ends[..., None, None], scores, -np.inf)
    if sinks is not None or smooth_softmax == 1:
        # A further score that takes a share of the attention and has no value.
        sink = jnp.broadcast_to(
            0.0 if sinks is None else sinks[:, None, None], (*scores.shape[:3], 1)
        )
        scores = jnp.concatenate([scores, sink.astype(scores.dtype)], -1)
    weights = masked_softmax(scores)[..., : k.shape[2]]
    return merge_heads(attend(weights, v)).astype(q.dtype), k, v
