"""Choosing a kernel for each canonical layer. What has none keeps its ordinary rule."""

import importlib
import pkgutil

import numpy as np

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import bounded_shape
from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.cpu.kernel import UnfitOperands
from onnxjit.lowering.registry import PADDED

from ...driver import Rewrite, Rewriter, rewrite
from .layer import CHOOSERS, Layer

# Importing a file registers its choosers.
for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def select_kernels(threads: int | None, *, is_large: bool, in_bfloat16: bool) -> Rewrite:
    """A rewrite that puts kernels in place of layers. `threads` is the most that each may use."""

    @rewrite(*CHOOSERS)
    def select(node: Node, build: Rewriter) -> Value | Results | None:
        # Data decides how much of a padded result counts.
        results = () if node.op.startswith(PADDED) else node.results
        shapes = [bounded_shape(value.type) for value in (*node.operands, *results)]
        if any(shape is None or 0 in shape for shape in shapes):
            return None
        (choose, any_type, any_outputs), isa = CHOOSERS[node.op], host_isa()
        if len(node.outputs) > 1 and not any_outputs:
            return None
        fits = any_type or all(value.dtype == np.float32 for value in node.operands)
        if isa is None or not fits or all(map(build.is_fixed, node.operands)):
            return None
        try:
            return choose(Layer(node, build, isa, threads, is_large, in_bfloat16))
        except UnfitOperands:
            # Inference does not compare symbolic dims. The node's own rule will.
            return None

    return select
