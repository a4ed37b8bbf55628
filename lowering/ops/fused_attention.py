"""onnxruntime's attention operators. What they do depends on ranks, so they are not expanded."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnxjit.compiler.read.expansions import MICROSOFT

from ..faults import require
from ..registry import Ints, op
from .attention import (
    at_positions,
    attend,
    attention_scores,
    masked_softmax,
    merge_heads,
    rotary_embedding,
    rotate,
    split_heads,
    within_window,
)
from .common import widened
from .integer_products import integer_matmul
from .linalg import matmul
from .normalization import rms_norm


def _refuse(**features: Any) -> None:
    for name, setting in features.items():
        if setting is not None and not (isinstance(setting, int) and setting == 0):
            raise NotImplementedError(f"{name} is not supported")


def _visible(mask: Array, batch: int, keys: int) -> Array:
    """Which keys count, from a mask of ones and zeros or from where each row ends and starts."""
    if mask.ndim in (2, 3):
        return (mask > 0).reshape(len(mask), 1, -1, mask.shape[-1])
    if mask.shape not in ((batch,), (2 * batch,)):
        raise NotImplementedError("this form of mask is not supported")
    ends, *starts = mask.reshape(-1, batch, 1, 1, 1)
    return jnp.logical_and(
        jnp.arange(keys) < ends, jnp.arange(keys) >= (starts[0] if starts else 0)
    )


def _attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    bias: Array | None,
    past: tuple[Array, Array] | None,
    *,
    scale: float,
    unidirectional: int,
    mask_filter_value: float,
) -> tuple[Array, Array, Array]:
    if past is not None:
        k, v = jnp.concatenate([past[0], k], 2), jnp.concatenate([past[1], v], 2)
    scores = attention_scores(q, k, scale or None)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = scores + jnp.where(_visible(mask, len(q), k.shape[2]), 0, mask_filter_value)
    if unidirectional and q.shape[2] > 1:
        scores = within_window(scores, 0 if past is None else past[0].shape[2], -1, 0)
    return merge_heads(attend(masked_softmax(scores), v)).astype(q.dtype), k, v


def _self_attention(
    projected: Array,
    mask: Array | None,
    bias: Array | None,
    past: Array | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    outputs: int,
    **others: Any,
) -> tuple[Array, ...]:
    # rotary_embedding_dim means nothing without do_rotary.
    _refuse(**{**others, "rotary_embedding_dim": None})
    parts = jnp.split(projected, np.cumsum(qkv_hidden_sizes[:2]) if qkv_hidden_sizes else 3, -1)
    q, k, v = (split_heads(part, num_heads) for part in parts)
    options: Any = {
        "scale": scale,
        "unidirectional": unidirectional,
        "mask_filter_value": mask_filter_value,
    }
    y, k, v = _attention(
        q, k, v, mask, bias, None if past is None else (past[0], past[1]), **options
    )
    return (y, jnp.stack([k, v])) if outputs > 1 else (y,)


@op(MICROSOFT + "Attention", axes="n__,,,n*,_n___,n___->n__,_n___")
def projected_attention(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    past: Array | None = None,
    score_bias: Array | None = None,
    past_length: Array | None = None,
    *,
    outputs: int,
    **attrs: Any,
) -> tuple[Array, ...]:
    _refuse(past_sequence_length=past_length)
    projected = matmul(widened(x), weight) + (0 if bias is None else bias)
    results = _self_attention(projected, mask, score_bias, past, outputs=outputs, **attrs)
    return tuple(y.astype(x.dtype) for y in results)


@op(MICROSOFT + "QAttention", axes="n__,,,,,n*,,,_n___->n__,_n___")
def quantized_attention(
    x: Array,
    weight: Array,
    bias: Array,
    x_scale: Array,
    weight_scale: Array,
    mask: Array | None = None,
    x_zero: Array | None = None,
    weight_zero: Array | None = None,
    past: Array | None = None,
    *,
    outputs: int,
    **attrs: Any,
) -> tuple[Array, ...]:
    product = integer_matmul(x, weight, x_zero, weight_zero).astype(np.float32)
    projected = product * (widened(x_scale) * weight_scale) + bias
    results = _self_attention(projected, mask, None, past, outputs=outputs, **attrs)
    return tuple(y.astype(bias.dtype) for y in results)


@op(MICROSOFT + "MultiHeadAttention", axes="n*,n*,n*,,n*,n___,n___,n___->n__,n___,n___")
def multi_head_attention(
    q: Array,
    k: Array | None = None,
    v: Array | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    score_bias: Array | None = None,
    past_key: Array | None = None,
    past_value: Array | None = None,
    past_length: Array | None = None,
    beams: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Array, Array, Array]:
    _refuse(past_sequence_length=past_length, cache_indirection=beams)

    def unpacked(x: Array) -> list[Array]:
        return [part.reshape(*x.shape[:2], -1) for part in jnp.unstack(x, axis=3)]

    parts = unpacked(q) if k is None else [q, *unpacked(k)] if v is None else [q, k, v]
    width, dtype = parts[0].shape[-1], q.dtype
    biases: list[Any] = [0, 0, 0] if bias is None else jnp.split(bias, [width, 2 * width])
    # Keys and values that come in heads are projections from an earlier step, bias included.
    q, k, v = (
        x if x.ndim == 4 else split_heads(widened(x) + b, num_heads)
        for x, b in zip(parts, biases, strict=True)
    )
    past = None if past_key is None or past_value is None else (past_key, past_value)
    options: Any = {
        "scale": scale,
        "unidirectional": unidirectional,
        "mask_filter_value": mask_filter_value,
    }
    y, k, v = _attention(q, k, v, mask, score_bias, past, **options)
    return y.astype(dtype), k.astype(dtype), v.astype(dtype)


def _normalized(heads: Array, scale: Array | None, epsilon: float) -> Array:
    return (
        heads if scale is None else rms_norm(heads, scale, axis=-1, epsilon=epsilon, stash_type=1)
    )


@op(MICROSOFT + "GroupQueryAttention", static="total")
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
    _refuse(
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


@op(MICROSOFT + "RotaryEmbedding", axes="n*,n*->n*")
def offset_rotary_embedding(
    x: Array,
    positions: Array,
    cos: Array,
    sin: Array,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Array:
    """A lone position is that of the first token."""
    _refuse(scale=int(scale != 1), is_packed_batching=is_packed_batching)
    if positions.size == 1:
        positions = positions.reshape(1, 1) + jnp.arange(x.shape[-2])
    return rotary_embedding(
        x,
        cos,
        sin,
        positions,
        interleaved=interleaved,
        rotary_embedding_dim=rotary_embedding_dim,
        num_heads=num_heads or x.shape[-1] // (2 * cos.shape[1]),
    )
