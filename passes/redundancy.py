"""Removing work that is never used, or is done twice."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from onnxjit.compiler.builder import Results
from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.lowering.registry import DATA_SIZED, is_pure

from .driver import Rewriter, rebuild, rewrite

_MOST_COMPARED_BYTES = 1024


def remove_dead_code(graph: Graph) -> Graph:
    """Drop the nodes that no output depends on."""
    return rebuild(graph)


def merge_common_subexpressions(graph: Graph) -> Graph:
    """Let one node serve for all that apply the same pure operator to the same operands."""
    seen: dict[tuple[Rewriter, Hashable], Node] = {}

    @rewrite()
    def reuse(node: Node, build: Rewriter) -> Results | None:
        if not (is_pure(node) or node.op in DATA_SIZED):
            return None
        # The builder stands for the scope: a value of one subgraph is not visible in another.
        twin = seen.setdefault((build, computation(node, _identity)), node)
        return None if twin is node else twin.outputs

    return rebuild(graph, [reuse])


def computation(node: Node, identify: Callable[[Value], Hashable]) -> Hashable:
    """A key that is equal for pure nodes that compute the same, given one for their operands."""
    return (
        node.op,
        tuple(value and identify(value) for value in node.inputs),
        tuple((name, _frozen(value)) for name, value in sorted(node.attrs.items())),
        tuple(value is None for value in node.outputs),
    )


def _identity(value: Value) -> Hashable:
    data = value.constant
    return value if data is None or data.nbytes > _MOST_COMPARED_BYTES else _frozen(data)


def _frozen(item: Any) -> Hashable:
    # By bytes and by repr, since 0.0 equals -0.0 and NaN does not equal itself.
    return (item.dtype, item.shape, item.tobytes()) if isinstance(item, np.ndarray) else repr(item)
