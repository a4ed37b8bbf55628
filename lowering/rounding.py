"""Keeping XLA from merging the arithmetic of separate nodes, which would change how it rounds.

XLA contracts a product and a sum into one multiply-add, cancels log against exp, and multiplies by
the reciprocal of a divisor that it sees broadcast. A choice that depends on the data hides a value
from all of that, and unlike a barrier it leaves the loops fused.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnxjit.compiler.types import is_float

from .registry import Tensor

ROUNDED = Primitive("rounded")


def rounded(x: Tensor) -> Tensor:
    """The same numbers, rounded to their type before anything else reads them."""
    return ROUNDED.bind(x) if isinstance(x, jax.Array) and is_float(x.dtype) else x


def quotient(a: Array, b: Tensor) -> Array:
    """Float division, correctly rounded."""
    divisor = jnp.where(a == a, jnp.asarray(b, a.dtype), np.nan)
    result: Array = rounded(a / divisor)
    return result


def _hidden(x: Array) -> Array:
    return lax.select(lax.eq(x, x), x, lax.neg(x))


ROUNDED.def_impl(lambda x: x)
ROUNDED.def_abstract_eval(lambda x: x)
ad.defjvp(ROUNDED, lambda tangent, _: tangent)
batching.defvectorized(ROUNDED)
mlir.register_lowering(ROUNDED, mlir.lower_fun(_hidden, multiple_results=False))
