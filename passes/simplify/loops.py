"""Loops as tf2onnx writes them: with weights in the state, and a counter's test.

What is left is a plain counted loop over stored weights, which JAX can trace and differentiate.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import Dim, is_nonnegative
from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.lowering.ops import RESHAPES
from onnxjit.lowering.ops.control import runs_to_the_count

from ..driver import Rewriter, rebuild, rewrite
from ..matching import made_by, number_in

# Exporters compare counters as floats, which count exactly up to the first of these. They write
# the second, or more, for no limit.
_MOST_EXACT, _UNLIMITED = 2**24, 2**31 - 1
_COUNTING_TYPES = np.int32, np.int64, np.float32, np.float64

# Values that are the number of the iteration plus a constant, each with that constant.
type _Counters = Mapping[Value, int]


class _Limit(NamedTuple):
    """A number of iterations, and an integer tensor that has it, if one does."""

    trips: Dim
    value: Value | None = None


def simplify_loops(graph: Graph) -> Graph:
    """Take what never changes out of a Loop, and turn a test of a counter into a count."""
    has_loops = any(node.op == "Loop" for node in graph.walk())
    return rebuild(graph, [invariant_state, counted_loop, early_products]) if has_loops else graph


def _is_well_formed(loop: Node) -> bool:
    body = loop.attrs["body"]
    has_state = len(loop.inputs) == len(body.inputs) > 2 and None not in loop.inputs[2:]
    return (has_state or len(loop.inputs) <= len(body.inputs) == 2) and (
        len(body.inputs) - 2 <= len(loop.outputs) < len(body.outputs)
    )


@rewrite("Loop")
def invariant_state(node: Node, build: Rewriter) -> Results | None:
    if not _is_well_formed(node):
        return None
    body = node.attrs["body"]
    state = zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False)
    fixed = {index: given for index, (given, old, new) in enumerate(state) if old is new}
    if not fixed or len(fixed) == len(node.outputs):
        return None

    def others[T](items: tuple[T, ...], header: int) -> tuple[T, ...]:
        return tuple(x for index, x in enumerate(items, -header) if index not in fixed)

    outer = {body.inputs[2 + index]: given for index, given in fixed.items() if given}
    smaller = replace(body, inputs=others(body.inputs, 2), outputs=others(body.outputs, 1))
    results = iter(
        build.several(
            len(node.outputs) - len(fixed),
            "Loop",
            *others(node.inputs, 2),
            body=build.reading(smaller, outer),
        )
    )
    return [fixed.get(index) or next(results) for index in range(len(node.outputs))]


@rewrite("Loop")
def counted_loop(node: Node, build: Rewriter) -> Results | None:
    if not _is_well_formed(node) or runs_to_the_count(body := node.attrs["body"]):
        return None
    trips, going = node.optional(0), node.optional(1)
    given = [_Limit(count, trips) for count in (trips.type.contents or () if trips else ())]
    stops = _limits(body.outputs[0], _counters(node))
    if stops is None or (trips and len(given) != 1) or not (least := _least([*given, *stops])):
        return None
    # Before the first iteration, the counters are constants.
    starts = _limits(going, {}) if going else []
    follows = starts is not None and all(
        is_nonnegative(start.trips - 1) or is_nonnegative(start.trips - least.trips)
        for start in starts
    )
    # A test at the end of the body cannot keep that from running once.
    is_tested_first = any(start.trips == least.trips for start in starts or ())
    if not (least in given or is_tested_first or is_nonnegative(least.trips - 1)):
        return None
    if isinstance(least.trips, int):
        trips = build.constant(least.trips, np.int64)
    elif least.value is None or least.value.producer in body.nodes:
        return None
    elif least not in given:
        trips = build("Reshape", build("Cast", least.value, to=TensorProto.INT64), [])
    endless = replace(body, outputs=(body.inputs[1], *body.outputs[1:])).pruned()
    going = build.constant(True) if follows else going
    return build.several(len(node.outputs), "Loop", trips, going, *node.inputs[2:], body=endless)


@rewrite("Loop")
def early_products(node: Node, build: Rewriter) -> Results | None:
    """One product for all the steps of a recurrent layer, in place of one for each step's row."""
    if not _is_well_formed(node) or not runs_to_the_count(body := node.attrs["body"]):
        return None
    counters, trips = _counters(node), node.optional(0)
    for product in (each for each in body.nodes if each.op == "MatMul"):
        row, matrix = made_by(product.input(0), "Gather"), product.input(1)
        if row is None or row.attrs["axis"] != 0 or not {row.input(0), matrix} <= {*body.captures}:
            continue
        (whole, index), shape = row.operands, row.input(0).shape or ()
        takes_each = trips and shape[:1] == trips.type.contents and counters.get(index) == 0
        if (
            takes_each
            and index.rank == 0
            and matrix.rank == 2
            and shape[1:][-1:] == (matrix.shape or ())[:1]
        ):
            build.begin(product.name)
            taken = replace(
                row, inputs=(build("MatMul", whole, matrix), index), outputs=product.outputs
            )
            nodes = tuple(taken if each is product else each for each in body.nodes)
            shorter = build.reading(replace(body, nodes=nodes), {})
            build.begin(node.name)
            return build.several(len(node.outputs), "Loop", *node.inputs, body=shorter)
    return None


def _counters(loop: Node) -> _Counters:
    body = loop.attrs["body"]
    counters = {body.inputs[0]: 0}
    for given, old, new in zip(loop.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False):
        if given and (start := _integer(given)) is not None and _step(new) == (old, 1):
            counters[old] = start
    for node in body.nodes:
        match node.results and _step(node.results[0]):
            case earlier, step if earlier in counters:
                counters[node.output] = counters[earlier] + step
    return counters


def _step(value: Value) -> tuple[Value, int] | None:
    """The value from which it differs by a constant, and that constant."""
    if value.dtype not in _COUNTING_TYPES:
        return None
    if copy := made_by(value, "Cast", "Identity", *RESHAPES):
        return copy.input(0), 0
    add = made_by(value, "Add")
    for a, b in (add.operands, add.operands[::-1]) if add else ():
        if (step := _integer(b)) is not None:
            return a, step
    return None


def _integer(value: Value) -> int | None:
    number = number_in(value)
    is_exact = number is not None and abs(number) < _MOST_EXACT and number.is_integer()
    return int(number) if number is not None and is_exact else None


def _limits(condition: Value, counters: _Counters) -> list[_Limit] | None:
    """If it is only tests of counters: for each, the iterations after which it has failed."""
    if condition.constant is not None:
        return [] if condition.constant.all() else None
    if both := made_by(condition, "And"):
        first, second = (_limits(x, counters) for x in both.operands)
        return None if first is None or second is None else first + second
    if (test := made_by(condition, "Less", "Greater")) is None:
        return None
    low, high = test.operands[:: 1 if test.op == "Less" else -1]
    # The body tests the counter for the iteration after its own.
    first_tested = counters[low] - 1 if low in counters else None if counters else _integer(low)
    if first_tested is None or (bound := _bound(high)) is None:
        return None
    return [_Limit(bound.trips - first_tested, None if first_tested else bound.value)]


def _bound(value: Value) -> _Limit | None:
    if (number := number_in(value)) is not None:
        return _Limit(int(number)) if number.is_integer() else None
    if (
        value.dtype in _COUNTING_TYPES
        and (cast := made_by(value, "Cast"))
        and not value.type.contents
    ):
        value = cast.input(0)
    match value.type.contents:
        case (count,):
            return _Limit(count, value)
    return None


def _least(limits: list[_Limit]) -> _Limit | None:
    real = [each for each in limits if not isinstance(each.trips, int) or each.trips < _UNLIMITED]
    for candidate in real:
        if all(is_nonnegative(other.trips - candidate.trips) for other in real):
            is_exact = not isinstance(candidate.trips, int) or candidate.trips < _MOST_EXACT // 2
            return candidate if is_exact else None
    return None
