"""Activation functions. At a kink, each has the slope that PyTorch gives it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..axes import Along
from ..registry import Tensor, op
from ..rounding import quotient, rounded
from . import denormals
from .common import axis_index, lowest, namespace_of, widened
from .inference import like_first_operand
from .reductions import first_extreme


def activation[F: Callable[..., Array]](name: str, **traits: Any) -> Callable[[F], F]:
    """Register a formula of one operand. It is worked in 32 bits at least, and rounded once.

    Without an axis map of its own, it is elementwise.
    """

    def register(formula: F) -> F:
        @op(name, elementwise=None if "axes" in traits else "unary", **traits)
        def rule(x: Array, **attrs: Any) -> Array:
            return rounded(formula(widened(x), **attrs)).astype(x.dtype)

        return formula

    return register


@op("Relu", elementwise="unary", numpy=True)
def relu(x: Tensor) -> Tensor:
    return np.where(x <= 0, x.dtype.type(0), x) if namespace_of(x) is np else jax.nn.relu(x)


@op("PRelu", elementwise="broadcasting", parameters="slope")
def parametric_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, rounded(slope * x))


@activation("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float) -> Array:
    return jnp.where(x > 0, x, alpha * x)


@activation("ThresholdedRelu", steps=True)
def thresholded_relu(x: Array, *, alpha: float) -> Array:
    return jnp.where(x > alpha, x, 0)


@activation("Elu")
def elu(x: Array, *, alpha: float) -> Array:
    return jax.nn.elu(x, alpha)


@activation("Selu")
def selu(x: Array, *, alpha: float, gamma: float) -> Array:
    return gamma * elu(x, alpha=alpha)


@activation("Celu")
def celu(x: Array, *, alpha: float) -> Array:
    return jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) / alpha))


@activation("Sigmoid", numpy=True)
def sigmoid(x: Array) -> Array:
    y: Array = denormals.logistic(x)
    return y


@activation("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float, beta: float) -> Array:
    ramp = rounded(alpha * x) + beta
    return jnp.where(ramp <= 0, 0, jnp.where(ramp >= 1, 1, ramp))


@activation("HardSwish")
def hard_swish(x: Array) -> Array:
    return x * hard_sigmoid(x, alpha=1 / 6, beta=0.5)


@activation("Swish")
def swish(x: Array, *, alpha: float) -> Array:
    return x * sigmoid(alpha * x)


@activation("Softplus", numpy=True)
def softplus(x: Array) -> Array:
    y: Array = namespace_of(x).logaddexp(x, 0)
    return y


@activation("Softsign")
def softsign(x: Array) -> Array:
    return x / (1 + jnp.abs(x))


@activation("Mish")
def mish(x: Array) -> Array:
    return x * jnp.tanh(softplus(x))


@activation("Gelu")
def gelu(x: Array, *, approximate: str) -> Array:
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x.
        return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))
    if approximate != "none":
        raise ValueError(f"approximate cannot be {approximate!r}")
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


@activation("Shrink", steps=True)
def shrink(x: Array, *, bias: float, lambd: float) -> Array:
    return jnp.where(x < -lambd, x + bias, jnp.where(x > lambd, x - bias, 0))


@activation("Softmax", shape=like_first_operand, axes=Along(), identity=lowest, sums=True)
def softmax(x: Array, *, axis: int) -> Array:
    terms = denormals.exp(x - lax.stop_gradient(x.max(axis, keepdims=True, initial=-math.inf)))
    return quotient(terms, terms.sum(axis, keepdims=True))


@activation("LogSoftmax", shape=like_first_operand, axes=Along(), identity=lowest, sums=True)
def log_softmax(x: Array, *, axis: int) -> Array:
    shifted = x - lax.stop_gradient(x.max(axis, keepdims=True, initial=-math.inf))
    # The largest term is exactly 1. Left out of the sum, it cannot swallow the small ones.
    largest = shifted == 0
    ties = largest.sum(axis, x.dtype, keepdims=True) - 1
    terms = jnp.exp(shifted) - largest
    return shifted - jnp.log1p(terms.sum(axis, keepdims=True) + ties)


@op("Hardmax", shape=like_first_operand, axes=Along(), identity=lowest, steps=True)
def hardmax(x: Array, *, axis: int) -> Array:
    axis = axis_index(axis, x.ndim)
    if x.shape[axis] == 0:
        return x
    best = first_extreme(x, axis, largest=True)
    return (lax.broadcasted_iota(best.dtype, x.shape, axis) == best).astype(x.dtype)
