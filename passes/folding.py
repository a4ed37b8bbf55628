"""Constant folding."""

import numpy as np

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import Dim, Expr, is_bounded
from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import byte_size, static_shape
from onnxjit.errors import Error
from onnxjit.lowering.evaluation import evaluate
from onnxjit.lowering.registry import is_pure

from .driver import Rewriter, rebuild, rewrite

_FREE_BYTES = 4096


def fold_constants(graph: Graph) -> Graph:
    """Compute what depends only on constants and static shapes."""
    return rebuild(graph, FOLDS)


def is_worth_storing(node: Node) -> bool:
    """Whether the results take little more room than the operands, unlike a large Expand."""
    sizes = [byte_size(value.type) for value in node.results]
    budget = _FREE_BYTES + sum(byte_size(value.type) or 0 for value in node.operands)
    return None not in sizes and sum(filter(None, sizes)) <= budget


def _contents(node: Node) -> tuple[Dim, ...] | None:
    """Those of a pure node's one result."""
    contents = node.output.type.contents if len(node.outputs) == len(node.results) == 1 else None
    return contents if contents is not None and is_pure(node) else None


@rewrite()
def fold_known_contents(node: Node, build: Rewriter) -> Value | None:
    """Inference may know a result without knowing the operands, as for a static Shape."""
    if (contents := _contents(node)) is None or (shape := static_shape(node.output.type)) is None:
        return None
    if not all(isinstance(item, int) for item in contents):
        return None
    return build.constant(np.array(contents, node.output.dtype).reshape(shape))


@rewrite()
def forget_sources(node: Node, build: Rewriter) -> Value | None:
    """In a bucket, sizes come from the host, and keep no tensor alive that they were read from."""
    if (contents := _contents(node)) is None:
        return None
    varies = any(isinstance(item, Expr) for item in contents) and all(map(is_bounded, contents))
    return Value(build.names.claim(node.output.name), node.output.type) if varies else None


@rewrite()
def fold_node(node: Node, build: Rewriter) -> Results | None:
    if any(value.constant is None for value in node.operands):
        return None
    if not (is_pure(node) and is_worth_storing(node)):
        return None
    try:
        results = evaluate(node, [None if v is None else v.constant for v in node.inputs])
    except Error:
        # The node may be in a branch that never runs. If it does run, it raises then.
        return None
    return [build.constant(result) for result in results]


@rewrite()
def fold_scalars(node: Node, build: Rewriter) -> Value | Results | None:
    """Once kernels are chosen, larger results belong to the prologue, which executables share."""
    are_small = all(value.shape in ((), (1,)) for value in node.results)
    return fold_node.function(node, build) if are_small else None


@rewrite("If")
def fold_branch(node: Node, build: Rewriter) -> Results | None:
    condition = node.input(0).constant
    if condition is None or condition.size != 1:
        return None
    return build.inline(node.attrs["then_branch" if condition.item() else "else_branch"])


FOLDS = (fold_known_contents, fold_node, fold_branch)
