"""Types into and out of subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Graph, Node
from onnxjit.compiler.ir.types import (
    UNKNOWN,
    SequenceType,
    TensorType,
    Type,
    join,
    one_of_many,
    without_shapes,
)
from onnxjit.compiler.read.gradients import GRADIENT
from onnxjit.lowering.ops.control import runs_to_the_count

from .rules import type_rule

# Builds a subgraph anew, with these types for its inputs.
Retype: TypeAlias = Callable[[Graph, Sequence[Type]], Graph]


def infer_subgraph(node: Node, inputs: Results, graph: Graph, retype: Retype) -> Graph:
    """The node's subgraph, typed from `inputs`. The shapes that it declares are only hints."""
    declared = [without_shapes(value.type) for value in graph.inputs]
    given = [UNKNOWN if value is None else value.type for value in inputs]
    if node.op == "Loop" and len(graph.inputs) == len(given[2:]) + 2 <= len(graph.outputs) + 1:
        # The counter and the condition may be written as vectors of one element.
        header: list[Type] = [
            TensorType(np.dtype(dtype), (1,) * (value.rank or 0))
            for dtype, value in zip((np.int64, bool), graph.inputs, strict=False)
        ]
        return _settle(graph, retype, header, given[2:], [])
    if node.op == "Scan" and len(graph.inputs) == len(given):
        count = len(given) - node.attrs["num_scan_inputs"]
        axes = node.attrs.get("scan_input_axes", (0,) * len(given))
        if 0 <= count <= len(graph.outputs) and len(axes) >= len(given[count:]):
            return _settle(
                graph, retype, [], given[:count], list(map(_one_step, given[count:], axes))
            )
    if node.op in ("SequenceMap", GRADIENT) and len(graph.inputs) == len(given):
        elements = (one_of_many(t.element) if isinstance(t, SequenceType) else t for t in given)
        return retype(graph, list(elements))
    return retype(graph, declared)


def _settle(
    graph: Graph, retype: Retype, before: list[Type], carried: list[Type], after: list[Type]
) -> Graph:
    """Widen the carried types until they hold for every iteration."""
    carried = [_sized_alike(type) for type in carried]
    varying: set[Dim] = set()
    while True:
        body = retype(graph, [*before, *carried, *after])
        # A Loop's body takes a header, and returns its condition first.
        pairs = zip(carried, body.outputs[bool(before) :], strict=False)
        widened = [_widen(type, output.type, varying) for type, output in pairs]
        if widened == carried:
            return body
        carried = widened


def _sized_alike(type: Type) -> Type:
    """The type without contents, which the first iteration alone would have."""
    return (
        TensorType(type.dtype, type.shape) if isinstance(type, TensorType) else without_shapes(type)
    )


def _widen(carried: Type, returned: Type, varying: set[Dim]) -> Type:
    joined = _sized_alike(join(carried, _sized_alike(returned)))
    if not isinstance(joined, TensorType) or joined.shape is None or carried.shape is None:
        return joined
    pairs = zip(carried.shape, joined.shape, strict=True)
    shape = tuple(old if old in varying else new for old, new in pairs)
    varying.update(set(shape) - set(carried.shape))
    return TensorType(joined.dtype, shape)


def _one_step(type: Type, axis: int) -> Type:
    if (
        not isinstance(type, TensorType)
        or type.shape is None
        or not -len(type.shape) <= axis < len(type.shape)
    ):
        return without_shapes(type)
    shape = list(type.shape)
    del shape[axis]
    return TensorType(type.dtype, tuple(shape))


def _stacked(type: Type, length: Dim, axis: int = 0) -> Type:
    if not isinstance(type, TensorType) or type.shape is None:
        return without_shapes(type)
    shape = list(one_of_many(type).shape or ())
    shape.insert(axis % (len(shape) + 1), length)
    return TensorType(type.dtype, tuple(shape))


@type_rule("If")
def branch(node: Node) -> Sequence[Type]:
    pairs = zip(node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs, strict=True)
    return [join(a.type, b.type) for a, b in pairs]


def _trip_count(loop: Node) -> Dim:
    trips, going = (value and value.type.contents for value in map(loop.optional, (0, 1)))
    starts = loop.optional(1) is None or going == (1,)
    counted = trips and starts and runs_to_the_count(loop.attrs["body"])
    return dims.maximum(trips[0], 0) if trips and counted else dims.fresh()


@type_rule(GRADIENT)
def gradient(node: Node) -> Sequence[Type]:
    return [value.type for value in node.attrs["body"].inputs]


@type_rule("Loop")
def loop(node: Node) -> Sequence[Type]:
    body, trips = node.attrs["body"], _trip_count(node)
    carried = [value.type for value in body.inputs[2:]]
    return [*carried, *(_stacked(value.type, trips) for value in body.outputs[1 + len(carried) :])]


@type_rule("Scan")
def scan(node: Node) -> Sequence[Type]:
    body, count = node.attrs["body"], len(node.inputs) - node.attrs["num_scan_inputs"]
    scanned, steps = node.input(count).shape, body.outputs[count:]
    length = (
        dims.fresh() if scanned is None else scanned[node.attrs.get("scan_input_axes", (0,))[0]]
    )
    axes = node.attrs.get("scan_output_axes", (0,) * len(steps))
    stacked = (_stacked(value.type, length, axis) for value, axis in zip(steps, axes, strict=True))
    return [*(value.type for value in body.inputs[:count]), *stacked]
