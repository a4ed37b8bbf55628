"""Kernels for reductions of what is in memory in any case. XLA fuses others with their operands."""

import numpy as np

from onnxjit.compiler.ir.dims import estimate, product
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import bounded_shape
from onnxjit.lowering.cpu.call import KERNEL
from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.cpu.kernels.reductions import (
    REDUCERS,
    GlobalPool,
    RowReduction,
    ShortRowReduction,
)
from onnxjit.lowering.ops.common import ints
from onnxjit.lowering.ops.reductions import reduced_axes

from ..driver import Rewrite, Rewriter, rewrite
from .epilogues import is_worth_a_kernel

REDUCTIONS = tuple(op for op in REDUCERS if op.startswith("Reduce"))

# Of many rows with fewer columns than this, XLA takes several at a time.
_FEWEST_COLUMNS, _FEW_ROWS = 8, 256


def reduction_kernels(threads: int | None) -> Rewrite:
    @rewrite(*REDUCTIONS)
    def select(node: Node, build: Rewriter) -> Value | None:
        return as_reduction(node, build, threads) if is_worth_a_kernel(node.input(0)) else None

    return select


def as_reduction(node: Node, build: Rewriter, threads: int | None) -> Value | None:
    """Along axes that adjoin."""
    x, given, isa = node.input(0), node.optional(1), host_isa()
    shape, result = bounded_shape(x.type), bounded_shape(node.output.type)
    if not shape or 0 in shape or result is None or x.dtype != np.float32 or isa is None:
        return None
    if (named := np.zeros(0, int) if given is None else given.constant) is None:
        return None
    axes = reduced_axes(ints(named), len(shape), node.attrs["noop_with_empty_axes"])
    if not axes or axes[-1] - axes[0] >= len(axes):
        return None
    first, stop = axes[0], axes[-1] + 1
    outer, inner = product(shape[:first]), product(shape[stop:])
    sizes = [outer, product(shape[first:stop]), *[inner] * (inner != 1)]
    are_many = estimate(product(sizes[:-1])) > _FEW_ROWS
    if inner != 1 and estimate(inner) < _FEWEST_COLUMNS and are_many:
        return None
    is_short = are_many and sizes[-1] in range(_FEWEST_COLUMNS)
    kind = GlobalPool if inner != 1 else ShortRowReduction if is_short else RowReduction
    kernel = kind(isa=isa, op=node.op)
    y = build(KERNEL, build("Reshape", x, sizes), kernel=kernel, threads=threads)
    return build("Reshape", y, result)
