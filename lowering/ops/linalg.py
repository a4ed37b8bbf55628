"""Matrix products."""

from collections import Counter
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.types import Shape

from ..registry import op
from ..rounding import rounded
from .common import namespace_of, widened
from .inference import Undetermined, broadcast_shapes, expect, may_equal, shape_of


def _multiplied(a: Shape, b: Shape) -> Shape:
    expect(may_equal(a[-1], b[-2] if len(b) > 1 else b[0]))
    return (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def matmul_shape(node: Node) -> Shape:
    return _multiplied(shape_of(node.input(0)), shape_of(node.input(1)))


def matmul_work(left: Shape, right: Shape, result: Shape) -> Shape:
    return *result, left[-1]


def _matmul_axes(node: Node) -> str | None:
    return "...m_,...__->...m_" if are_matrices(*node.operands) else None


def are_matrices(*operands: Value) -> bool:
    """Whether none is a vector, for which a product has one axis fewer."""
    return all((value.rank or 0) >= 2 for value in operands)


@op("MatMul", axes=_matmul_axes, shape=matmul_shape, work=matmul_work, sums=True, numpy=True)
@op(INTERNAL + "MatMul", axes=_matmul_axes, shape=matmul_shape, work=matmul_work)
def matmul(a: Array, b: Array) -> Array:
    """A narrower `b` asks for products in its type, and sums in that of `a`."""
    if namespace_of(a) is namespace_of(b) is np and a.dtype == b.dtype:
        return (widened(a) @ widened(b)).astype(a.dtype)
    if b.dtype.itemsize < a.dtype.itemsize:
        return jnp.matmul(a.astype(b.dtype), b, preferred_element_type=a.dtype)
    has_vector = min(a.ndim, b.ndim) < 2 or 1 in (a.shape[-2], b.shape[-1])
    return _product(jnp.matmul, a, b) if has_vector else jnp.matmul(a, b)


def matmul_transposed(a: Array, b: Array) -> Array:
    """`a @ b.mT`. For a single row, XLA would copy all of `b` first."""
    return matmul(b, a.mT).mT if a.ndim > 1 and a.shape[-2] == 1 else matmul(a, b.mT)


def _product(function: Callable[..., Array], *operands: Array) -> Array:
    """A CPU is exact by default, and XLA makes a product with a vector 40 times slower if told."""
    on_cpu = partial(function, precision="default")
    result: Array = lax.platform_dependent(*operands, cpu=on_cpu, default=function)
    return result


def _gemm_shape(node: Node) -> Shape:
    a, b = shape_of(node.input(0)), shape_of(node.input(1))
    expect(len(b) == 2)
    a = (*a[:-2], *reversed(a[-2:])) if node.attrs["transA"] else a
    return _multiplied(a, b[::-1] if node.attrs["transB"] else b)


def _gemm_axes(node: Node) -> str:
    return ("_m" if node.attrs["transA"] else "m_") + ",,...m_->m_"


@op(
    "Gemm",
    axes=_gemm_axes,
    shape=_gemm_shape,
    work=lambda left, right, result: (*left, result[-1]),
    parameters="b c",
    numpy=True,
    sums=True,
)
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
    multiply = matmul_transposed if transB else matmul
    y = multiply(widened(a.mT if transA and a.ndim > 1 else a), widened(b))
    if alpha != 1:
        y = _scaled(y, alpha)
    if c is not None and beta != 0:
        y = y + namespace_of(c).broadcast_to(c if beta == 1 else _scaled(widened(c), beta), y.shape)
    return y.astype(a.dtype)


def _scaled(x: Array, factor: float) -> Array:
    # A whole factor keeps integers exact.
    return rounded(x * (int(factor) if x.dtype.kind in "iu" and factor.is_integer() else factor))


def einsum_terms(node: Node) -> list[str] | None:
    """Those of the operands and the result, with digits for the axes of an ellipsis.

    Their ranks must be known. None if the equation does not fit those.
    """
    given, arrow, result = node.attrs["equation"].replace(" ", "").partition("->")
    terms, ranks = given.split(","), [len(shape_of(value)) for value in node.operands]
    if len(terms) != len(ranks) or any(map(str.isdigit, given + result)):
        return None
    if not arrow:
        result = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spelt = [
        term.replace("...", "0123456789"[:count][::-1])
        for term, count in zip([*terms, result], [*counts, max(counts)], strict=True)
    ]
    return spelt if min(counts) >= 0 and [*map(len, spelt[:-1])] == ranks else None


def _einsum_shape(node: Node) -> Shape:
    """A letter's size of 1 is broadcast, which ONNX's own inference overlooks."""
    if (terms := einsum_terms(node)) is None:
        raise Undetermined
    sizes: dict[str, Shape] = {}
    for term, value in zip(terms, node.operands, strict=False):
        for letter, size in zip(term, shape_of(value), strict=True):
            sizes[letter] = broadcast_shapes(sizes.get(letter, ()), (size,))
    return tuple(sizes[letter][0] for letter in terms[-1])


@op("Einsum", shape=_einsum_shape, sums=True)
def einsum(*operands: Array, equation: str) -> Array:
    letters = Counter(filter(str.isalpha, equation))
    # Unless it is one plain product, it has intermediate sums, which could overflow 16 bits.
    is_plain = len(operands) == 2 and ("->" not in equation or 1 not in letters.values())
    factors = operands if is_plain else map(widened, operands)
    result = _product(partial(jnp.einsum, equation.replace(" ", "")), *factors)
    return result.astype(operands[0].dtype)


@op("Det", axes="...__->...")
def determinant(x: Array) -> Array:
    result: Array = jnp.linalg.det(widened(x))
    return result.astype(x.dtype)
