"""Every matrix product as a MatMul."""

import itertools
from collections.abc import Mapping

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim, broadcasts_to
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import bounded_shape
from onnxjit.lowering.ops.inference import shape_of
from onnxjit.lowering.ops.linalg import einsum_terms

from ..driver import Rewriter, rewrite
from ..matching import Either, Op, replaces
from .shapes import bounded_shapes


@rewrite("Gemm")
def gemm(node: Node, build: Rewriter) -> Value | None:
    """In 16 bits it stays, since it rounds only once."""
    shapes, attrs, bias = bounded_shapes(node), node.attrs, node.optional(2)
    if shapes is None or node.output.dtype != np.float32 or len(shapes[0]) != 2:
        return None
    if bias is not None and not broadcasts_to(shapes[2], shapes[-1]):
        return None
    a, b = (
        build("Transpose", x, perm=[1, 0]) if attrs[flag] else x
        for x, flag in zip(node.operands, ("transA", "transB"), strict=False)
    )
    y = build("Mul", build("MatMul", a, b), np.float32(attrs["alpha"]))
    if bias is None or attrs["beta"] == 0:
        return y
    return build("Add", y, build("Mul", bias, np.float32(attrs["beta"])))


@rewrite("MatMul")
def vector_product(node: Node, build: Rewriter) -> Value | None:
    """A vector is a matrix of one row or column."""
    (a, b), shapes = node.operands, bounded_shapes(node)
    if shapes is None or node.output.dtype != np.float32:
        return None
    if b.rank == 1:
        return build("Squeeze", build("MatMul", a, build("Unsqueeze", b, [1])), [-1])
    if a.rank == 1:
        return build("Squeeze", build("MatMul", build("Unsqueeze", a, [0]), b), [-2])
    return None


@replaces(Op("MatMul", "query", Op("Transpose", "rows", perm=(1, 0))))
def one_query(build: Rewriter, query: Value, rows: Value) -> Value | None:
    """One row meets each of many, which are then read once and as they lie."""
    if query.shape is None or query.shape[:-1] != (1,) or build.is_fixed(rows):
        return None
    # The new product would match again.
    if rows.shape is None or rows.shape[0] == 1:
        return None
    column = build("Transpose", query, perm=[1, 0])
    return build("Transpose", build("MatMul", rows, column), perm=[1, 0])


_PRODUCT = Op("MatMul", Op("Reshape", "x", "rows", name="flatten"), "weight", name="product")


@replaces(Op("Reshape", Either(Op("Add", _PRODUCT, "bias"), _PRODUCT), "shape", name="root"))
def flattened_product(
    build: Rewriter,
    x: Value,
    weight: Value,
    flatten: Node,
    product: Node,
    root: Node,
    bias: Value | None = None,
) -> Value | None:
    """Gemm wants a matrix, so exporters reshape around it. That would end the epilogue."""
    before, after = bounded_shape(x.type), bounded_shape(root.output.type)
    if not (before and after and flatten.output.rank == 2) or before[:-1] != after[:-1]:
        return None
    if weight.shape != (before[-1], after[-1]) or (bias is not None and bias.shape != after[-1:]):
        return None
    build.begin(product.name)
    y = build("MatMul", x, weight)
    return y if bias is None else build("Add", y, bias)


_TILE = Op("Tile", "weight", "repeats", name="tile")
_REPEATED = Either(Op("Transpose", _TILE, perm=(0, 2, 1), name="swap"), _TILE)


@replaces(Op("MatMul", "x", _REPEATED, name="root"))
def repeated_matrices(
    build: Rewriter, x: Value, weight: Value, tile: Node, root: Node, swap: Node | None = None
) -> Value | None:
    """A stack that is repeated for each row of a batch, as DeBERTa's positions are, broadcasts."""
    if bounded_shape(root.output.type) is None:
        return None
    match bounded_shape(x.type), bounded_shape(weight.type), bounded_shape(tile.output.type):
        case (count, rows, depth), (int(own), *matrix), whole if own and whole == (count, *matrix):
            w = weight if swap is None else build("Transpose", weight, perm=[0, 2, 1])
            stacks = build("Reshape", x, [count // own, own, rows, depth], allowzero=1)
            return build("Reshape", build("MatMul", stacks, w), shape_of(root.output), allowzero=1)
    return None


@replaces(Op("Gather", Op("Transpose", "weight", perm=(1, 0)), "ids", axis=0))
def tied_embedding(build: Rewriter, weight: Value, ids: Value) -> Value | None:
    """Looked up in the columns of the last layer's weight, which saves a copy of that."""
    if weight.data is None or ids.rank is None:
        return None
    return build(
        "Transpose", build("Gather", weight, ids, axis=1), perm=[*range(1, ids.rank + 1), 0]
    )


@rewrite("Einsum")
def einsum(node: Node, build: Rewriter) -> Value | None:
    """One that only permutes axes, as FusedMatMul's do, or that is one product."""
    shapes = [bounded_shape(value.type) or () for value in node.operands]
    terms = einsum_terms(node) if all(shapes) else None
    if terms is None or any(x.dtype != np.float32 for x in node.operands):
        return None
    if any(len(set(term)) < len(term) for term in terms):
        return None
    *inputs, output = terms
    pairs = set(zip("".join(inputs), itertools.chain(*shapes), strict=True))
    if len(sizes := dict(pairs)) != len(pairs) or 0 in sizes.values():
        return None
    match inputs:
        case [only] if set(only) == set(output):
            return _arranged(node.input(0), only, output, build)
        case [left, right] if set(left) ^ set(right) <= set(output) < {*left, *right}:
            return _contraction(node, left, right, output, sizes, build)
    return None


def _arranged(x: Value, own: str, wanted: str, build: Rewriter) -> Value:
    return build("Transpose", x, perm=[own.index(letter) for letter in wanted])


def _contraction(
    node: Node, left: str, right: str, output: str, sizes: Mapping[str, Dim], build: Rewriter
) -> Value:
    shared = [letter for letter in left if letter in right]
    batch = "".join(letter for letter in shared if letter in output)
    depth = "".join(letter for letter in shared if letter not in output)
    rows, columns = ("".join(c for c in term if c not in shared) for term in (left, right))

    def matrices(x: Value, own: str, down: str, across: str) -> Value:
        shape = [dims.product(sizes[letter] for letter in run) for run in (*batch, down, across)]
        return build("Reshape", _arranged(x, own, batch + down + across, build), shape)

    a, b = (
        matrices(node.input(0), left, rows, depth),
        matrices(node.input(1), right, depth, columns),
    )
    letters = batch + rows + columns
    y = build("Reshape", build("MatMul", a, b), [sizes[letter] for letter in letters])
    return _arranged(y, letters, output, build)


DENSE = (
    gemm,
    vector_product,
    one_query,
    flattened_product,
    repeated_matrices,
    tied_embedding,
    einsum,
)
