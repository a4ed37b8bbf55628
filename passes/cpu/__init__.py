"""Rewrites for XLA's CPU backend. They run once per signature, when shapes are static."""

from __future__ import annotations

from onnxjit.compiler.ir import Graph

from ..driver import rebuild
from ..folding import FOLDS
from ..no_ops import NO_OPS
from .fusion import reuse_residuals
from .kernels import KERNELS
from .layout import LAYOUT


def tune_for_cpu(graph: Graph) -> Graph:
    """Run convolution and pooling channels-last, and keep the nodes between them that way."""
    return reuse_residuals(rebuild(graph, [*FOLDS, *NO_OPS, *KERNELS, *LAYOUT]))
