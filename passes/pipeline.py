"""The target-independent passes, in the order that they run."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeAlias

from onnxjit.compiler.errors import InputError
from onnxjit.compiler.ir import Graph

from .batch_norm import fold_batch_norm
from .driver import infer_shapes
from .folding import fold_constants
from .no_ops import remove_no_ops
from .patterns import recognize_layers
from .redundancy import merge_common_subexpressions, remove_dead_code

Pass: TypeAlias = Callable[[Graph], Graph]

PASSES: dict[str, Pass] = {
    step.__name__: step
    for step in (
        infer_shapes,
        remove_dead_code,
        fold_constants,
        remove_no_ops,
        merge_common_subexpressions,
        recognize_layers,
        fold_batch_norm,
    )
}


def optimize(graph: Graph, passes: Iterable[Pass | str] | None = None) -> Graph:
    """Run all the passes until nothing changes, or else the given ones once each, in order."""
    if passes is not None:
        for step in passes:
            graph = (find_pass(step) if isinstance(step, str) else step)(graph)
        return graph
    # Every rewriting pass infers shapes and drops dead code by itself.
    rewriting = [step for step in PASSES.values() if step not in (infer_shapes, remove_dead_code)]
    unchanged, turn = 0, 0
    while unchanged < len(rewriting):
        before, graph = _outline(graph), rewriting[turn % len(rewriting)](graph)
        unchanged = unchanged + 1 if _outline(graph) == before else 0
        turn += 1
    return graph


def find_pass(name: str) -> Pass:
    if name not in PASSES:
        raise InputError(f"there is no pass {name!r}; the passes are {', '.join(PASSES)}")
    return PASSES[name]


def _outline(graph: Graph) -> list[str]:
    return [node.op for node in graph.walk()]
