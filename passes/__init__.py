"""Passes take a graph and return a graph that computes the same."""

from .batch_norm import fold_batch_norm
from .driver import Rewrite, Rewriter, infer_shapes, rebuild, rewrite
from .folding import fold_constants
from .no_ops import remove_no_ops
from .patterns import recognize_layers
from .pipeline import PASSES, Pass, optimize
from .redundancy import merge_common_subexpressions, remove_dead_code

__all__ = [
    "PASSES",
    "Pass",
    "Rewrite",
    "Rewriter",
    "fold_batch_norm",
    "fold_constants",
    "infer_shapes",
    "merge_common_subexpressions",
    "optimize",
    "rebuild",
    "recognize_layers",
    "remove_dead_code",
    "remove_no_ops",
    "rewrite",
]
