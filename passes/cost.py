"""A rough measure of what running and compiling a graph cost, in multiply-adds."""

from collections import Counter
from collections.abc import Iterable

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Graph, Node
from onnxjit.compiler.ir.types import Shape
from onnxjit.lowering.cpu.kernel import WORK_PER_ELEMENT
from onnxjit.lowering.registry import is_random, rule_of

# What else takes as long as one multiply-add, as measured on a CPU.
WORK_PER_CALL = 10**7
_PER_DRAW, _STEPS_TO_SORT = 1000, 32
_PER_NODE_COMPILED = 10**8
_PER_COMPILATION = 3 * 10**9


def running_cost(nodes: Iterable[Node], per_element: int = WORK_PER_ELEMENT) -> Dim:
    weights: Counter[Shape] = Counter()
    for node in nodes:
        if not rule_of(node).looks_up:
            for value in (value for value in node.operands if value.data is not None):
                weights[value.shape or ()] += WORK_PER_ELEMENT
        for value in node.results:
            weights[value.shape or ()] += _PER_DRAW if is_random(node) else per_element
        weights[multiply_adds(node)] += 1
        weights[sorting_steps(node)] += WORK_PER_ELEMENT
    return WORK_PER_CALL + sum(dims.product(shape) * weight for shape, weight in weights.items())


def compiling_cost(graph: Graph) -> int:
    return _PER_COMPILATION + _PER_NODE_COMPILED * len(list(graph.walk()))


def multiply_adds(node: Node) -> Shape:
    """Dims whose product is the number of the node's multiply-adds; () if it has none."""
    shapes = [
        (dims.fresh(),) if value.shape is None else value.shape or (1,)
        for value in (*node.operands[:2], *node.results[:1])
    ]
    if per_row := rule_of(node).work_per_row:
        return shapes[0][0], per_row(node)
    work = rule_of(node).work
    return work(*shapes) if work and len(shapes) == 3 else ()


def sorting_steps(node: Node) -> Shape:
    """Dims whose product is their number."""
    return (*(node.input(0).shape or ()), _STEPS_TO_SORT) if rule_of(node).sorts else (0,)
