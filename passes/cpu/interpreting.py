"""Whether NumPy or XLA runs what lies around the rows of a recording, and until when."""

from __future__ import annotations

import math

from onnxjit.compiler.ir.dims import estimate
from onnxjit.compiler.ir.graph import Graph, Node
from onnxjit.compiler.ir.schemas import has_mixed_dtypes
from onnxjit.compiler.ir.types import TensorType, static_shape
from onnxjit.lowering.cpu.call import kernel_work
from onnxjit.lowering.cpu.commands import COMMANDS
from onnxjit.lowering.registry import RULES, rule_of, static_operands

from ..cost import WORK_PER_CALL, compiling_cost
from .commands import Recording

# In multiply-adds. NumPy fuses nothing.
_PER_NODE, _PER_ELEMENT = 5 * 10**5, 50
# What NumPy may add to the kernels' work: for good, and for a while if that spares a long wait.
_UNNOTICED, _TOLERATED = 0.03, 0.5
# A compilation of about a second and a half.
_LONG_WAIT = 3 * 10**10
# Each of these is compiled by itself.
_MOST_JITTED_NODES = 2


def calls_to_interpret(recording: Recording) -> float:
    """After so many, NumPy has lost as much time as compiling takes. Perhaps none, or no end."""
    rest = recording.rest
    if rest is None or not all(map(_can_run_alone, rest.nodes)):
        return 0
    jitted = sum(not rule_of(node).numpy for node in rest.nodes)
    excess = _cost_in_numpy(rest) + (jitted - 1) * WORK_PER_CALL
    work = sum(estimate(kernel_work(command.call)) for row in recording.rows for command in row)
    if not jitted and excess <= _UNNOTICED * work:
        return math.inf
    is_long = (compiling := compiling_cost(rest)) >= _LONG_WAIT and jitted <= _MOST_JITTED_NODES
    return compiling / excess if is_long and excess <= _TOLERATED * work else 0


def _can_run_alone(node: Node) -> bool:
    """NumPy would promote operands that the node has to refuse."""
    types = (value.type for value in (*node.operands, *node.results))
    are_tensors = all(isinstance(t, TensorType) and static_shape(t) is not None for t in types)
    if has_mixed_dtypes(node, [x.dtype if x else None for x in node.inputs]):
        return False
    is_plain = node.op in RULES and not node.subgraphs and node.results == node.outputs
    is_ready = rule_of(node).numpy or all(x.constant is not None for x in static_operands(node))
    return are_tensors and is_plain and is_ready


def _cost_in_numpy(graph: Graph) -> int:
    computing = (n for n in graph.nodes if n.op != COMMANDS and not rule_of(n).reshapes)
    elements = 0
    for node in computing:
        tensors = *node.operands[rule_of(node).looks_up :], *node.results
        elements += max(math.prod(static_shape(value.type) or ()) for value in tensors)
    return len(graph.nodes) * _PER_NODE + elements * _PER_ELEMENT
