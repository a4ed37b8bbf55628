"""Whether NumPy or XLA runs what lies around the rows of kernels, and until when."""

import math

from onnxjit.compiler.ir.dims import estimate, product
from onnxjit.compiler.ir.graph import Graph, Node
from onnxjit.compiler.ir.schemas import has_mixed_dtypes
from onnxjit.compiler.ir.types import byte_size, static_shape
from onnxjit.lowering.cpu.commands import COMMANDS
from onnxjit.lowering.registry import rule_of

from ..cost import WORK_PER_CALL, compiling_cost, multiply_adds, sorting_steps

# In multiply-adds. NumPy fuses nothing.
_PER_NODE, _PER_ELEMENT = 5 * 10**5, 50
# What NumPy may add to the kernels' work: for good, and for a while if that spares a long wait.
_UNNOTICED, _TOLERATED = 0.03, 0.5
# A compilation of about a second and a half.
_LONG_WAIT = 3 * 10**10
# A few milliseconds.
_BRIEF = 2 * 10**8


def calls_to_interpret(rest: Graph, work: int) -> float:
    """After so many, NumPy has lost as much time as compiling takes. Perhaps none, or no end.

    `work` is that of the kernels.
    """
    if not all(map(_runs_in_numpy, rest.nodes)):
        return 0
    excess, compiling = _cost_in_numpy(rest) - WORK_PER_CALL, compiling_cost(rest)
    if excess <= _UNNOTICED * work:
        return math.inf
    return compiling / excess if compiling >= _LONG_WAIT and excess <= _TOLERATED * work else 0


def calls_behind_a_cut(body: Graph) -> float:
    """The same for a segment without kernels whose sizes data decides, and so seldom repeats."""
    if not all(map(_runs_in_numpy, body.nodes)):
        return 0
    excess = _cost_in_numpy(body) - WORK_PER_CALL
    return math.inf if excess <= 0 else compiling_cost(body) / excess if excess <= _BRIEF else 0


def _runs_in_numpy(node: Node) -> bool:
    are_tensors = all(byte_size(v.type) is not None for v in (*node.operands, *node.results))
    dtypes = [x.dtype if x else None for x in node.inputs]
    # NumPy would promote operands that the node has to refuse.
    return rule_of(node).numpy and are_tensors and not has_mixed_dtypes(node, dtypes)


def _cost_in_numpy(graph: Graph) -> int:
    computing = (n for n in graph.nodes if n.op != COMMANDS and not rule_of(n).reshapes)
    elements = 0
    for node in computing:
        tensors = node.results if rule_of(node).looks_up else (*node.operands, *node.results)
        elements += max(math.prod(static_shape(value.type) or ()) for value in tensors)
        elements += estimate(product(multiply_adds(node)))
        elements += estimate(product(sorting_steps(node)))
    return len(graph.nodes) * _PER_NODE + elements * _PER_ELEMENT
