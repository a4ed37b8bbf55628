"""Making one product of those that share their left operand, such as queries, keys and values."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.compiler.types import static_shape

from ..driver import Rewriter, rebuild, rewrite


def merge_siblings(graph: Graph) -> Graph:
    """Only products of bytes are brief enough to gain."""
    families = defaultdict[Hashable, list[Node]](list)
    for node in graph.nodes:
        if node.op == "MatMulInteger" and _has_stored_matrix(node):
            weight = node.input(1)
            key = node.input(0), node.optional(2), weight.dtype, (weight.shape or ())[0]
            families[key].append(node)
    family_of = {n.output.name: nodes for nodes in families.values() if nodes[1:] for n in nodes}
    results: dict[str, Value] = {}

    @rewrite("MatMulInteger")
    def merge(node: Node, build: Rewriter) -> Value | None:
        name = node.output.name
        if name in family_of and name not in results:
            weights = [sibling.input(1) for sibling in family_of[name]]
            widths = [(static_shape(weight.type) or ())[1] for weight in weights]
            zeros = (
                build("Expand", n.optional(3) or build.constant_like(0, n.input(1)), [width])
                for n, width in zip(family_of[name], widths, strict=True)
            )
            weight, zero = build("Concat", *weights, axis=1), build("Concat", *zeros, axis=0)
            product = build(node.op, node.input(0), weight, node.optional(2), zero)
            parts = build.several(len(widths), "Split", product, widths, axis=-1)
            results.update(zip((n.output.name for n in family_of[name]), parts, strict=True))
        return results.get(name)

    return rebuild(graph, [merge]) if family_of else graph


def _has_stored_matrix(node: Node) -> bool:
    weight, zero = node.input(1).constant, node.optional(3)
    if weight is None or weight.ndim != 2 or node.output.shape is None:
        return False
    return zero is None or (
        zero.constant is not None and zero.shape in ((), (1,), weight.shape[1:])
    )
