"""The target-independent passes, in the order that they run."""

import itertools
from collections.abc import Callable, Iterable

from onnxjit.compiler.ir.graph import Graph
from onnxjit.errors import InputError

from .driver import infer_shapes
from .folding import fold_constants
from .patterns import recognize_layers
from .redundancy import merge_common_subexpressions, merge_constants, remove_dead_code
from .simplify import absorb_into_layers, merge_chains, shorten_shape_arithmetic
from .simplify.batch_norm import fold_batch_norm
from .simplify.loops import simplify_loops
from .simplify.no_ops import remove_no_ops

type Pass = Callable[[Graph], Graph]

PASSES: dict[str, Pass] = {
    step.__name__: step
    for step in (
        infer_shapes,
        remove_dead_code,
        fold_constants,
        remove_no_ops,
        merge_common_subexpressions,
        shorten_shape_arithmetic,
        merge_chains,
        simplify_loops,
        recognize_layers,
        fold_batch_norm,
        absorb_into_layers,
        merge_constants,
    )
}


def optimize(graph: Graph, passes: Iterable[Pass | str] | None = None) -> Graph:
    """Run all the passes until nothing changes, or else the given ones once each, in order."""
    if passes is None:
        return to_fixed_point(*map(find_pass, _repeated_passes()))(graph)
    for step in passes:
        graph = (find_pass(step) if isinstance(step, str) else step)(graph)
    return graph


def stages(graph: Graph, names: Iterable[str] | None = None) -> list[tuple[str, Graph]]:
    """As `optimize`, but gives the name and the result of each pass that changes something."""
    found = []

    def recorded(name: str) -> Pass:
        def step(graph: Graph) -> Graph:
            if str(result := find_pass(name)(graph)) != str(graph):
                found.append((name, result))
            return result

        return step

    steps = list(map(recorded, _repeated_passes() if names is None else names))
    optimize(graph, [to_fixed_point(*steps)] if names is None else steps)
    return found


def to_fixed_point(*passes: Pass) -> Pass:
    """A pass that runs these in turn until none of them changes anything."""

    def run(graph: Graph) -> Graph:
        # A state that comes again also ends two passes that undo each other.
        seen = {(len(passes) - 1, _outline(graph))}
        for index, step in itertools.cycle(enumerate(passes)):
            if (state := (index, _outline(graph := step(graph)))) in seen:
                break
            seen.add(state)
        return graph

    return run


def _repeated_passes() -> list[str]:
    """Every rewriting pass infers shapes and drops dead code by itself."""
    return [name for name, step in PASSES.items() if step not in (infer_shapes, remove_dead_code)]


def find_pass(name: str) -> Pass:
    if name not in PASSES:
        raise InputError(f"there is no pass {name!r}; the passes are {', '.join(PASSES)}")
    return PASSES[name]


def _outline(graph: Graph) -> int:
    return hash(tuple([(node.op, *[v.name for v in node.operands]) for node in graph.walk()]))
