"""Rewrites for XLA's CPU backend. They run once per signature, when shapes are static."""

from __future__ import annotations

from onnxjit.compiler.ir import Graph

from ..driver import rebuild
from ..folding import FOLDS
from ..no_ops import NO_OPS
from .convolutions import CONVOLUTIONS
from .fusion import reuse_residuals
from .integer_convolutions import INTEGER_CONVOLUTIONS, dequantized_convolution
from .integers import DEQUANTIZED, INTEGERS
from .kernels import KERNELS
from .layout import LAYOUT
from .selections import hoist_selections
from .siblings import merge_siblings


def tune_for_cpu(graph: Graph) -> Graph:
    """Run convolution and pooling channels-last, and keep the nodes between them that way."""
    graph = hoist_selections(graph)
    if any(node.op == "DequantizeLinear" for node in graph.walk()):
        graph = rebuild(graph, [*DEQUANTIZED, dequantized_convolution])
    rewrites = [*FOLDS, *NO_OPS, *CONVOLUTIONS, *KERNELS, *INTEGER_CONVOLUTIONS, *INTEGERS, *LAYOUT]
    return reuse_residuals(rebuild(merge_siblings(graph), rewrites))
