"""Rewrites for the CPU. They run once per signature or bucket, when shapes are bounded."""

from onnxjit.compiler.ir.graph import Graph

from ..canonical import CANONICAL
from ..canonical.caches import CACHES
from ..canonical.layout import mark_layouts
from ..canonical.projections import split_projections
from ..driver import rebuild
from ..folding import FOLDS, fold_scalars, forget_sources
from ..patterns.attention import attention
from ..redundancy import merge_common_subexpressions
from ..simplify.no_ops import NO_OPS
from .blocks import dequantized_weight
from .copies import strided_copies
from .epilogues import elementwise_kernels, fuse_epilogue, late_reshape
from .halves import is_large
from .integer_convolutions import INTEGER_CONVOLUTIONS, dequantized_convolution, for_a_kernel
from .integers import (
    DEQUANTIZED,
    INTEGERS,
    already_in_memory,
    elementwise_quantization,
    fake_quantization,
)
from .kernels import select_kernels
from .reductions import reduction_kernels
from .selections import hoist_selections


def tune_for_cpu(graph: Graph, *, has_kernels: bool = False) -> Graph:
    """Put the layers in their canonical forms, with the channels last between them."""
    graph = mark_layouts(hoist_selections(graph))
    if any(node.op == "Softmax" and node.output.rank == 4 for node in graph.walk()):
        # A decoder's shapes may agree only now that its sizes are known not to be 0.
        graph = merge_common_subexpressions(rebuild(graph, [forget_sources, *NO_OPS, attention]))
    if any(node.op == "DequantizeLinear" for node in graph.walk()):
        graph = rebuild(graph, [*DEQUANTIZED, dequantized_convolution])
    rewrites = [
        *FOLDS,
        *NO_OPS,
        *[for_a_kernel, dequantized_weight] * has_kernels,
        *INTEGER_CONVOLUTIONS,
        *INTEGERS,
        *CANONICAL,
    ]
    return split_projections(rebuild(graph, rewrites))


def use_kernels(graph: Graph, threads: int | None = None, *, in_bfloat16: bool = False) -> Graph:
    """Replace canonical layers with this machine's kernels, and fill their epilogues."""
    if any(node.op == "DequantizeLinear" for node in graph.walk()):
        graph = fake_quantization(graph)
    select = select_kernels(threads, is_large=is_large(graph), in_bfloat16=in_bfloat16)
    graph = rebuild(
        graph,
        [
            fold_scalars,
            *NO_OPS,
            *CACHES,
            elementwise_quantization,
            already_in_memory,
            select,
            fuse_epilogue,
            late_reshape,
        ],
    )
    light = elementwise_kernels(threads), reduction_kernels(threads), strided_copies
    return rebuild(graph, [already_in_memory, fuse_epilogue, *light])
