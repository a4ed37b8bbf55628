"""From a segment and the types of one call's inputs to the graph that is traced for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import lives_on_host
from onnxjit.lowering.staging import knowable_values

from .cpu.tiles import Tiling, outgrows_a_tile, tile_batch
from .driver import rebuild
from .dynamic.segments import Kind, Segment, is_traceable
from .folding import fold_constants
from .targets import Tuning
from .weights import weights_as_inputs


class Specialization(NamedTuple):
    graph: Graph
    # How a batch is cut, if the graph is that of one tile.
    tiling: Tiling | None = None
    # The weights that the graph takes after its inputs, in place of a prologue.
    weights: Sequence[str] = ()


def specialize(
    segment: Segment, inputs: Mapping[Value, Value], tuning: Tuning, *, tunable: bool = False
) -> Specialization | None:
    """The segment with `inputs` in place of its own, laid out and with its kernels chosen.

    A `tunable` graph takes its weights as inputs. None if even these shapes leave control flow
    that only the host can decide.
    """
    graph = rebuild(segment.graph, substitutes=inputs)
    if tuning.optimize:
        graph = fold_constants(graph)
    if segment.kind is Kind.HOST_CONTROL and not _is_one_trace(graph):
        return None
    if tunable:
        graph, weights = weights_as_inputs(graph)
        return Specialization(tuning.apply(graph), weights=weights)
    may_tile = tuning.uses_kernels and segment.kind is Kind.COMPILED and outgrows_a_tile(graph)
    graph, tiling = (may_tile and tile_batch(segment.graph, inputs)) or (graph, None)
    return Specialization(tuning.apply(graph), tiling)


def _is_one_trace(graph: Graph) -> bool:
    whole = Node("", "", (), (), {"body": graph})
    on_host = any(lives_on_host(value.type) for value in (*graph.inputs, *graph.outputs))
    return not on_host and is_traceable(whole, knowable_values(list(graph.walk())))
