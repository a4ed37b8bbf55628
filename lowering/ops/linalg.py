"""Matrix products."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array

from onnxjit.compiler.ir import INTERNAL

from ..registry import op
from .common import widened


@op("MatMul")
@op(INTERNAL + "MatMul")
def matmul(a: Array, b: Array) -> Array:
    """A narrower `b` asks for products in its type, and sums in that of `a`."""
    if b.dtype.itemsize < a.dtype.itemsize:
        return jnp.matmul(a.astype(b.dtype), b, preferred_element_type=a.dtype)
    return jnp.matmul(a, b)


@op("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Array:
    if b.ndim != 2:
        raise ValueError("B must be a matrix")
    y = matmul(widened(a.mT if transA and a.ndim > 1 else a), widened(b.T if transB else b))
    if alpha != 1:
        y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + jnp.broadcast_to(c if beta == 1 else _scaled(widened(c), beta), y.shape)
    return y.astype(a.dtype)


def _scaled(x: Array, factor: float) -> Array:
    # A whole factor keeps integers exact.
    return x * (int(factor) if x.dtype.kind in "iu" and factor.is_integer() else factor)


@op("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    result = jnp.einsum(equation.replace(" ", ""), *operands)
    return result.astype(operands[0].dtype)


@op("Det")
def determinant(x: Array) -> Array:
    result: Array = jnp.linalg.det(widened(x))
    return result.astype(x.dtype)
