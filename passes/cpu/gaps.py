"""Closing the gaps between the kernels of a direct call.

A brief node is not worth a kernel of its own, unless that keeps XLA out of a row of them. So the
nodes of a gap become kernels if all of them can.
"""

import math
from dataclasses import replace

import networkx as nx
import numpy as np

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import byte_size, static_shape
from onnxjit.lowering.cpu.call import BOUNDED_KERNEL, KERNEL, is_kernel
from onnxjit.lowering.cpu.codegen.isa import Isa, host_isa
from onnxjit.lowering.cpu.kernel import Broadcast, Rows
from onnxjit.lowering.cpu.kernels.copy import COPY, VIEW, Copy, copying_numbers
from onnxjit.lowering.cpu.kernels.lookups import Lookup
from onnxjit.lowering.cpu.primitives import TYPES
from onnxjit.lowering.ops import ELEMENTWISE
from onnxjit.lowering.ops.ml.preprocessing import LOOK_UP
from onnxjit.lowering.registry import rule_of

from ..driver import Rewriter, rebuild, rewrite
from .commands import is_alias
from .copies import PLANNERS, as_copies
from .epilogues import as_elementwise, fuse_epilogue, with_a_whole_operand
from .reductions import REDUCTIONS, as_reduction
from .samples import SAMPLEWISE, as_samplewise

_BRIEF = frozenset([*PLANNERS, *REDUCTIONS, *ELEMENTWISE, *SAMPLEWISE, LOOK_UP])
# XLA takes several short rows at a time, and so is faster on more than these.
_MOST_LOOKED_UP = 2**10
_SHORT_ROW, _FEW_ROWS = 8, 64


def close_gaps(body: Graph, threads: int | None) -> Graph:
    """The body's shapes are fixed, and no transformation will see it."""
    others = body.dag.subgraph(node for node in body.nodes if not is_kernel(node))
    gaps = (gap for gap in nx.weakly_connected_components(others) if all(map(_may_close, gap)))
    closing = {node for gap in gaps for node in gap if not is_alias(node)}
    if not closing or (isa := host_isa()) is None:
        return body

    staying = {node.results[0].name for node in body.walk() if node.results and node not in closing}

    @rewrite(*_BRIEF)
    def close(node: Node, build: Rewriter) -> Value | Results | None:
        if node.results[0].name in staying:
            return None
        if node.op in PLANNERS:
            return as_copies(node, build)
        if node.op in SAMPLEWISE:
            return as_samplewise(node, build, isa, threads)
        if node.op == LOOK_UP:
            return build(KERNEL, *node.operands[::-1], kernel=Lookup(isa=isa), threads=threads)
        if node.op in REDUCTIONS:
            return as_reduction(node, build, threads)
        node = _without_short_rows(node, build)
        if fused := fuse_epilogue.function(node, build):
            return fused
        node = with_a_whole_operand(node, build)
        return as_elementwise(node, build, node.operands, threads)

    closed = rebuild(body, [close])
    nodes = (_fixed_copy(node, isa, threads) if node.op == COPY else node for node in closed.nodes)
    return replace(closed, nodes=tuple(nodes))


def _without_short_rows(node: Node, build: Rewriter) -> Node:
    """Finding each row of an operand that is broadcast would take longer than repeating it does."""
    shape = static_shape(node.output.type)
    if not shape or shape[-1] >= _SHORT_ROW or math.prod(shape[:-1]) <= _FEW_ROWS:
        return node

    def whole(x: Value) -> Value:
        has_some_rows = Broadcast.of(x.shape or (), shape).rows is Rows.SOME
        return build("Expand", x, shape) if has_some_rows else x

    return replace(node, inputs=tuple(x and whole(x) for x in node.inputs))


def _may_close(node: Node) -> bool:
    """A first look, which spares the work on a gap that XLA would have to bridge after all."""
    if is_alias(node):
        return True
    if node.op not in _BRIEF or len(node.results) < len(node.outputs):
        return False
    if node.op == LOOK_UP:
        return 0 < (byte_size(node.input(1).type) or 0) <= 4 * _MOST_LOOKED_UP
    known = rule_of(node).static | rule_of(node).inspected
    operands = (
        x for i, x in enumerate(node.inputs) if x and (i not in known or x.constant is None)
    )
    return all(x.dtype in TYPES and byte_size(x.type) for x in (*operands, *node.results))


def _fixed_copy(node: Node, isa: Isa, threads: int | None) -> Node:
    moves, shape, work = (node.attrs[name] for name in ("moves", "shape", "work"))
    if len(moves) == 1 and moves[0].is_solid:
        return replace(node, op=VIEW, attrs={"start": moves[0].source.start, "shape": shape})
    assert node.output.dtype is not None
    kernel = Copy(isa=isa, dtype=node.output.dtype, count=len(moves))
    numbers = np.array([work, *copying_numbers(moves, shape)], np.int64)
    attrs = {
        "kernel": kernel,
        "signature": kernel.signature,
        "positions": tuple(range(len(numbers))),
        "shape": shape,
        "work": work,
        "most_work": work,
        "threads": threads,
    }
    sizes = Value.stored(f"{node.output.name}/sizes", numbers)
    return replace(node, op=BOUNDED_KERNEL, inputs=(*node.inputs, sizes), attrs=attrs)
