"""Rewrites for XLA's CPU backend. They run once per signature, when shapes are static."""

from __future__ import annotations

from onnxjit.compiler.ir import Graph

from ..driver import rebuild
from ..folding import FOLDS
from ..no_ops import NO_OPS
from .fusion import reuse_residuals
from .integers import INTEGERS
from .kernels import KERNELS
from .layout import LAYOUT
from .selections import hoist_selections


def tune_for_cpu(graph: Graph) -> Graph:
    """Run convolution and pooling channels-last, and keep the nodes between them that way."""
    rewrites = [*FOLDS, *NO_OPS, *KERNELS, *INTEGERS, *LAYOUT]
    return reuse_residuals(rebuild(hoist_selections(graph), rewrites))
