"""Normalisation layers."""

from functools import partial, reduce

import jax.numpy as jnp
import numpy as np
import onnx
from jax import Array, lax

from onnxjit.compiler.ir.graph import INTERNAL, Node
from onnxjit.compiler.ir.protos import read_dtype
from onnxjit.compiler.ir.types import Shape

from ..axes import Along, up_to_the_axis
from ..registry import Ints, Tensor, op
from ..rounding import quotient
from .common import along, average, axis_index, namespace_of, widened
from .elementwise import absolute
from .inference import like_first_operand, shape_of


def _rsqrt(x: Tensor) -> Tensor:
    return 1 / np.sqrt(x) if namespace_of(x) is np else lax.rsqrt(x)


def _standardized(x: Array, axes: Ints, epsilon: float) -> tuple[Array, Array, Array]:
    """`x` with mean 0 and variance 1 over the axes; its mean; its inverse deviation."""
    mean = average(x, axes)
    centred = x - mean
    inverse = lax.rsqrt(average(centred * centred, axes) + epsilon)
    return centred * inverse, mean, inverse


def _over_rms(x: Array, axes: Ints, epsilon: float) -> Array:
    return x * lax.rsqrt(average(x * x, axes) + epsilon)


def _per_channel(vector: Array, x: Array) -> Array:
    channels = x.shape[1] if x.ndim > 1 else 1
    if vector.shape != (channels,):
        raise ValueError(f"each parameter must have {channels} elements")
    return along(widened(vector), min(1, x.ndim - 1), x.ndim)


def _affine(y: Array, scale: Array, bias: Array) -> Array:
    return y * _per_channel(scale, y) + _per_channel(bias, y)


def _batch_norm_shapes(node: Node) -> list[Shape]:
    shape = shape_of(node.input(0))
    return [shape, *[shape[1:2] if len(shape) > 1 else (1,)] * 4]


@op(
    "BatchNormalization",
    axes=lambda node: None if node.attrs["training_mode"] else "n_...->n_...",
    shape=_batch_norm_shapes,
    statistics="mean variance",
    numpy=True,
)
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int,
    outputs: int,
) -> tuple[Array, ...]:
    wide, running = widened(x), []
    if outputs > 3:
        raise NotImplementedError("the saved mean and variance of old opsets are not supported")
    if training_mode:
        axes = (0, *range(2, x.ndim))
        current = wide.mean(axes), wide.var(axes)
        pairs = zip((mean, variance), current, strict=True)
        running = [
            (widened(old) * momentum + new * (1 - momentum)).astype(old.dtype) for old, new in pairs
        ]
        mean, variance = current
    y = (wide - _per_channel(mean, x)) * _rsqrt(_per_channel(variance, x) + epsilon)
    return _affine(y, scale, bias).astype(x.dtype), *running


@op("InstanceNormalization", axes="n*->n*", shape=like_first_operand, sums=True)
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float) -> Array:
    y, _, _ = _standardized(widened(x), tuple(range(2, x.ndim)), epsilon)
    return _affine(y, scale, bias).astype(x.dtype)


@op("GroupNormalization", axes="n*->n*", shape=like_first_operand, sums=True)
def group_norm(
    x: Array, scale: Array, bias: Array, *, epsilon: float, num_groups: int, stash_type: int
) -> Array:
    groups = _stashed(x, stash_type).reshape(
        len(x), num_groups, x.shape[1] // num_groups, *x.shape[2:]
    )
    y, _, _ = _standardized(groups, tuple(range(2, groups.ndim)), epsilon)
    return _affine(y.reshape(x.shape), scale, bias).astype(x.dtype)


@op(INTERNAL + "GroupNormalization", axes="n*->n*", shape=like_first_operand)
def group_norm_channels_last(x: Array, *, epsilon: float, num_groups: int) -> Array:
    """Without a scale or a bias."""
    groups = x.reshape(*x.shape[:-1], num_groups, x.shape[-1] // num_groups)
    y, _, _ = _standardized(groups, (*range(1, x.ndim - 1), x.ndim), epsilon)
    return y.reshape(x.shape)


@op(INTERNAL + "Norm", axes="..._->..._", shape=like_first_operand)
def norm(x: Array, *, centred: bool, epsilon: float) -> Array:
    """Layer or RMS normalisation of the last axis, without a scale or a bias."""
    return _standardized(x, (-1,), epsilon)[0] if centred else _over_rms(x, (-1,), epsilon)


def _layer_norm_shapes(node: Node) -> list[Shape]:
    shape = shape_of(node.input(0))
    axis = axis_index(node.attrs["axis"], len(shape))
    statistics = shape[:axis] + (1,) * (len(shape) - axis)
    return [shape, statistics, statistics]


@op("LayerNormalization", axes=up_to_the_axis, shape=_layer_norm_shapes, sums=True)
def layer_norm(
    x: Array, scale: Array, bias: Array | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Array, Array, Array]:
    axes = tuple(range(axis_index(axis, x.ndim), x.ndim))
    y, mean, inverse = _standardized(_stashed(x, stash_type), axes, epsilon)
    y = y * jnp.broadcast_to(scale, x.shape)
    if bias is not None:
        y = y + jnp.broadcast_to(bias, x.shape)
    stash = read_dtype(stash_type) if stash_type else x.dtype
    return y.astype(x.dtype), mean.astype(stash), inverse.astype(stash)


@op("RMSNormalization", axes=up_to_the_axis, shape=like_first_operand, sums=True)
def rms_norm(x: Array, scale: Array, *, axis: int, epsilon: float, stash_type: int) -> Array:
    wide, axes = _stashed(x, stash_type), tuple(range(axis_index(axis, x.ndim), x.ndim))
    y = _over_rms(wide, axes, epsilon)
    return (y * jnp.broadcast_to(scale, x.shape)).astype(scale.dtype)


@op("LpNormalization", axes=Along(), shape=like_first_operand, identity=0)
def lp_norm(x: Array, *, axis: int, p: int) -> Array:
    # Dividing by the largest element first keeps the powers from overflowing.
    largest = lax.stop_gradient(jnp.abs(widened(x)).max(axis, keepdims=True, initial=0))
    unit = quotient(widened(x), jnp.where((largest == 0) | jnp.isinf(largest), 1, largest))
    powers = (absolute(jnp, unit) ** p).sum(axis, keepdims=True)
    return quotient(unit, jnp.where(largest == 0, 1, powers) ** (1 / p)).astype(x.dtype)


def _stashed(x: Array, stash_type: int) -> Array:
    """`x` in the type asked for its statistics, or in its own if that is wider."""
    return x.astype(np.float64) if stash_type == onnx.TensorProto.DOUBLE else widened(x)


def local_response_norm(
    x: Array, *, channels: int, alpha: float, beta: float, bias: float, size: int
) -> Array:
    wide, axis = widened(x), axis_index(channels, x.ndim)
    if size < 1:
        raise ValueError("size must be positive")
    # Further taps would see only padding.
    reach = count if isinstance(count := x.shape[axis], int) else size
    before, after = min((size - 1) // 2, reach), min(size // 2, reach)
    padding = [(before, after) if i == axis else (0, 0) for i in range(x.ndim)]
    squares, taps = jnp.pad(wide * wide, padding), range(before + after + 1)
    shifted = (lax.slice_in_dim(squares, tap, tap + count, axis=axis) for tap in taps)
    return (wide * (bias + alpha / size * reduce(jnp.add, shifted)) ** -beta).astype(x.dtype)


op("LRN", axes="n_...->n_...", shape=like_first_operand)(partial(local_response_norm, channels=1))
op(INTERNAL + "LRN", axes="..._->..._", shape=like_first_operand)(
    partial(local_response_norm, channels=-1)
)
