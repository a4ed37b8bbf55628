"""Keeping XLA from merging the arithmetic of separate nodes, which would change how it rounds.

XLA contracts a product and a sum into one multiply-add, cancels log against exp, and multiplies by
the reciprocal of a divisor that it sees broadcast. A choice that depends on the data hides a value
from all of that, and unlike a barrier it leaves the loops fused.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from onnxjit.compiler.ir.types import is_float

from .registry import Tensor

ROUNDED = Primitive("rounded")


def rounded[T](x: T) -> T:
    """The same numbers, rounded to their type before anything else reads them."""
    is_computed = isinstance(x, jax.Array) and is_float(x.dtype) and x.dtype.itemsize > 1
    result: T = ROUNDED.bind(x) if is_computed else x
    return result


def quotient(a: Array, b: Tensor) -> Array:
    """Float division, correctly rounded."""
    on_host = not (isinstance(a, jax.Array) or isinstance(b, jax.Array))
    result: Array = a / np.asarray(b, a.dtype) if on_host else divide(a, jnp.asarray(b, a.dtype))
    return result


@jax.jit
def divide(a: Array, b: Array) -> Array:
    """XLA would multiply by the reciprocal of a divisor that it sees to be broadcast."""
    return rounded(a / jnp.where(a == a, b, np.nan))


def _hidden(x: Array) -> Array:
    """Negates one kind of NaN. LLVM sees through a test for any NaN if `x` comes from integers."""
    with jax.enable_x64(True):
        bits = lax.bitcast_convert_type(x, whole := np.dtype(f"i{x.dtype.itemsize}"))
        return lax.select((bits | np.iinfo(whole).min) == -1, lax.neg(x), x)


ROUNDED.def_impl(lambda x: x)
ROUNDED.def_abstract_eval(lambda x: x)
ad.defjvp(ROUNDED, lambda tangent, _: tangent)
batching.defvectorized(ROUNDED)
mlir.register_lowering(ROUNDED, mlir.lower_fun(_hidden, multiple_results=False))
