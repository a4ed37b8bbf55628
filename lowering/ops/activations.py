"""Activation functions."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from onnxjit.compiler.types import NDArray

from ..registry import op
from .common import axis_index, widened
from .reductions import first_extreme


@op("Relu")
def relu(x: Array) -> Array:
    return jnp.maximum(x, 0)


@op("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return jnp.where(x < 0, alpha * x, x)


@op("PRelu")
def parametric_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x < 0, slope * x, x)


@op("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float) -> Array:
    return jnp.where(x > alpha, x, 0)


@op("Elu")
def elu(x: Array, *, alpha: float) -> Array:
    return jax.nn.elu(x, alpha)


@op("Selu")
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha=alpha)


@op("Celu")
def celu(x: Array, *, alpha: float) -> Array:
    return jnp.maximum(x, 0) + alpha * jnp.expm1(jnp.minimum(x, 0) / alpha)


@op("Sigmoid")
def sigmoid(x: Array) -> Array:
    return lax.logistic(widened(x)).astype(x.dtype)


@op("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@op("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@op("Swish")
def swish(x: Array, *, alpha: float) -> Array:
    return x * sigmoid(alpha * x)


@op("Softplus")
def softplus(x: Array) -> Array:
    return jnp.logaddexp(widened(x), 0).astype(x.dtype)


@op("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + jnp.abs(x))


@op("Mish")
def mish(x: Array) -> Array:
    return x * jnp.tanh(softplus(x))


@op("Gelu")
def gelu(x: Array, *, approximate: str) -> Array:
    wide = widened(x)
    if approximate == "tanh":
        return jax.nn.gelu(wide, approximate=True).astype(x.dtype)
    if approximate != "none":
        raise ValueError(f"approximate cannot be {approximate!r}")
    return (0.5 * wide * lax.erfc(wide * -math.sqrt(0.5))).astype(x.dtype)


@op("Shrink")
def shrink(x: Array, *, bias: float, lambd: float) -> Array:
    return jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0)).astype(x.dtype)


@op("Softmax")
def softmax(x: Array, *, axis: int) -> Array:
    return jax.nn.softmax(widened(x), axis).astype(x.dtype)


@op("LogSoftmax")
def log_softmax(x: Array, *, axis: int) -> Array:
    return jax.nn.log_softmax(widened(x), axis).astype(x.dtype)


@op("Hardmax")
def hardmax(x: Array, *, axis: int) -> Array:
    axis = axis_index(axis, x.ndim)
    best = first_extreme(x, axis, largest=True)
    return (lax.broadcasted_iota(best.dtype, x.shape, axis) == best).astype(x.dtype)


@op("Dropout", static="ratio training")
def dropout(
    x: Array, ratio: NDArray | None = None, training: NDArray | None = None, *, seed: int = 0
) -> tuple[Array, Array]:
    if training is not None and training.item() and (ratio is None or ratio.item() != 0):
        raise NotImplementedError("dropout in training mode is not supported")
    return x, jnp.ones(x.shape, bool)
