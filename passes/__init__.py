"""Passes take a graph and return a graph that computes the same."""

from onnxjit.compiler.ir.verifier import verify

from .driver import Rewrite, Rewriter, infer_shapes, rebuild, rewrite
from .folding import fold_constants
from .matching import Either, Op, replaces
from .patterns import recognize_layers
from .pipeline import PASSES, Pass, optimize, to_fixed_point
from .redundancy import merge_common_subexpressions, merge_constants, remove_dead_code
from .simplify import absorb_into_layers, merge_chains, shorten_shape_arithmetic
from .simplify.batch_norm import fold_batch_norm
from .simplify.loops import simplify_loops
from .simplify.no_ops import remove_no_ops

__all__ = [
    "PASSES",
    "Either",
    "Op",
    "Pass",
    "Rewrite",
    "Rewriter",
    "absorb_into_layers",
    "fold_batch_norm",
    "fold_constants",
    "infer_shapes",
    "merge_chains",
    "merge_common_subexpressions",
    "merge_constants",
    "optimize",
    "rebuild",
    "recognize_layers",
    "remove_dead_code",
    "remove_no_ops",
    "replaces",
    "rewrite",
    "shorten_shape_arithmetic",
    "simplify_loops",
    "to_fixed_point",
    "verify",
]
