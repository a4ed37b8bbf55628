"""Control flow whose shapes do not depend on data. The runtime has the rest on the host."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import (
    NDArray,
    SequenceType,
    TensorType,
    Type,
    join,
    one_of_many,
    without_shapes,
)
from onnxjit.errors import InputError, ModelError

from ..faults import current_log, first_fault, require
from ..interpreter import Subgraph
from ..interrupts import Interrupts, Pace, first_pace, iterations_per_check
from ..randomness import in_iteration
from ..registry import Namespace, Tensor, op
from ..settings import varying

Arrays = tuple[Array, ...]

# A while loop's counter, condition, fault code, pace, state and stacks.
_Carry = tuple[Array, Array, Array, Pace | None, Arrays, Arrays]

_LONGEST_SCAN = 2**20

# Unless its body is slow, a loop of this many strides is soon over. Without checks it is faster,
# and JAX's cache can keep it.
_UNCHECKED_STRIDES = 16


def _branch_types(node: Node) -> Sequence[Type]:
    pairs = zip(node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs, strict=True)
    return [join(a.type, b.type) for a, b in pairs]


@op("If", inspected="condition", types=_branch_types)
def branch(
    condition: Array | NDArray, *, then_branch: Subgraph, else_branch: Subgraph
) -> tuple[Any, ...]:
    if isinstance(condition, np.ndarray):
        return then_branch() if condition.item() else else_branch()
    entered: list[bool] = []

    def enter(side: bool) -> Any:
        entered.append(side)
        return varying((then_branch if side else else_branch).isolated())

    log = current_log()
    subject, checks = log.subject, len(log.messages)
    try:
        results, fault = lax.cond(condition.reshape(()), lambda: enter(True), lambda: enter(False))
    except (ModelError, InputError) as error:
        # A branch that cannot run at these shapes is an error only if the data picks it.
        log.subject = subject
        require(condition != entered[-1], str(error))
        return else_branch() if entered[-1] else then_branch()
    log.merge_since(checks, fault)
    return tuple(results)


def runs_to_the_count(body: Graph) -> bool:
    """Whether a Loop's body never stops it early."""
    going = body.outputs[0]
    while going.producer is not None and going.producer.op == "Identity":
        going = going.producer.input(0)
    return going is body.inputs[1] or (going.constant is not None and bool(going.constant.all()))


def loop_header(xp: Namespace, node: Node, counter: Tensor) -> tuple[Tensor, Tensor]:
    """The first two inputs of a Loop's body, each a scalar or a vector as the body has it."""

    def shaped(item: Tensor, like: Value) -> Tensor:
        return xp.reshape(item, (1,) * (like.rank or 0))

    first, second, *_ = node.attrs["body"].inputs
    return shaped(counter, first), shaped(xp.asarray(True), second)


def _stacked(type: Type, length: Dim, axis: int = 0) -> Type:
    if not isinstance(type, TensorType) or type.shape is None:
        return without_shapes(type)
    shape = list(one_of_many(type).shape or ())
    shape.insert(axis % (len(shape) + 1), length)
    return TensorType(type.dtype, tuple(shape))


def _trip_count(loop: Node) -> Dim:
    if room := loop.attrs.get("room"):
        return int(room)
    trips, going = (value and value.type.contents for value in map(loop.optional, (0, 1)))
    starts = loop.optional(1) is None or going == (1,)
    counted = trips and starts and runs_to_the_count(loop.attrs["body"])
    return dims.maximum(trips[0], 0) if trips and counted else dims.fresh()


def _loop_types(node: Node) -> Sequence[Type]:
    body, trips = node.attrs["body"], _trip_count(node)
    carried = [value.type for value in body.inputs[2:]]
    return [*carried, *(_stacked(value.type, trips) for value in body.outputs[1 + len(carried) :])]


@op("Loop", inspected="trips going", types=_loop_types)
def loop(
    trips: Tensor = None,
    going: Tensor = None,
    *initial: Array,
    body: Subgraph,
    node: Node,
    room: int = 0,
) -> Arrays:
    """In a bucket it has `room` iterations at most, and its stacked outputs have as many rows."""

    def step(counter: Array, state: Arrays) -> tuple[tuple[Arrays, Arrays], Array, Array]:
        (again, *results), fault = body.isolated(*loop_header(jnp, node, counter), *state)
        return (tuple(results[: len(state)]), tuple(results[len(state) :])), fault, again

    going = np.array(True) if going is None else going
    counted = all(isinstance(x, np.ndarray) for x in (trips, going))
    stacks = len(body.graph.outputs) > 1 + len(initial)
    interrupts, stride = body.interpreter.interrupts, iterations_per_check(body.graph)
    most = room or (trips.item() if isinstance(trips, np.ndarray) else math.inf)
    if most <= _UNCHECKED_STRIDES * (stride - 1):
        interrupts = None
    # Only a scan can be differentiated, but it goes on to its end.
    if counted and runs_to_the_count(body.graph) and (stacks or trips.item() <= _LONGEST_SCAN):
        count = max(trips.item(), 0) if going.item() else 0
        if interrupts is None:
            state, stacked = _scan(lambda i, state, _: step(i, state)[:2], initial, (), count)
        else:
            idling = _idle_once_stopped(lambda i, state: step(i, state)[:2], interrupts, stride)
            (_, state), stacked = _scan(idling, (first_pace(stride), initial), (), count)
        return *state, *stacked

    def goes_on(carry: _Carry) -> Array:
        counter, again, fault, pace, *_ = carry
        within = trips is None or counter < trips.reshape(())
        return again & (fault == 0) & (pace is None or pace.stride > 0) & within

    def advance(carry: _Carry) -> _Carry:
        counter, _, _, pace, state, stacked = carry
        with in_iteration(counter):
            (state, rows), fault, again = step(counter, state)
        stacked = tuple(
            lax.dynamic_update_index_in_dim(stack, row, counter, 0)
            for stack, row in zip(stacked, rows, strict=False)
        )
        pace = interrupts.advance(pace, stride) if interrupts and pace else None
        return varying((counter + 1, again.reshape(()), fault, pace, state, stacked))

    checks, pace = len(current_log().messages), first_pace(stride) if interrupts else None
    stacked = tuple(
        jnp.zeros((room, *(y.shape or ())), y.dtype) for y in body.graph.outputs[1 + len(initial) :]
    )
    start = jnp.int64(0), jnp.reshape(going, ()), jnp.int32(0), pace, initial, stacked
    _, _, fault, _, state, stacked = lax.while_loop(goes_on, advance, varying(start))
    current_log().merge_since(checks, fault)
    return *state, *stacked


def _idle_once_stopped(
    step: Callable[[Array, Arrays], Any], interrupts: Interrupts, stride: int
) -> Callable[..., Any]:
    """A step of a scan that also carries a pace, and does nothing after Ctrl-C."""

    def paced(counter: Array, carry: tuple[Pace, Arrays], _: Arrays) -> Any:
        (pace, state), specs = carry, list[Any]()

        def work() -> Any:
            (new, outputs), fault = step(counter, state)
            specs.extend(map(jax.typeof, outputs))
            return ((interrupts.advance(pace, stride), new), outputs), fault

        def idle() -> Any:
            return (carry, tuple(jnp.zeros(x.shape, x.dtype) for x in specs)), jnp.int32(0)

        return lax.switch((pace.stride == 0).astype(np.int32), [work, idle])

    return paced


def _scan(
    step: Callable[[Array, Arrays, Arrays], tuple[tuple[Arrays, Arrays], Array]],
    initial: Any,
    sequences: Arrays,
    length: int,
) -> tuple[Any, Arrays]:
    """`step` maps the counter, the state and the slices to (state, outputs) and a fault code."""

    def advance(carry: tuple[Array, Array, Arrays], slices: Arrays) -> tuple[Any, Arrays]:
        counter, earlier, state = carry
        with in_iteration(counter):
            (state, outputs), fault = step(counter, state, slices)
        return varying((counter + 1, first_fault(earlier, fault), state)), outputs

    checks = len(current_log().messages)
    start = jnp.int64(0), jnp.int32(0), initial
    (_, fault, state), stacked = lax.scan(advance, varying(start), sequences, length)
    current_log().merge_since(checks, fault)
    return state, stacked


def scan_operands(
    xp: Namespace, operands: Sequence[Tensor], attrs: Mapping[str, Any]
) -> tuple[tuple[Tensor, ...], tuple[Tensor, ...]]:
    """A Scan's initial state, and its sequences with their steps in order along axis 0."""
    split = len(operands) - attrs["num_scan_inputs"]
    sequences = tuple(
        xp.moveaxis(xp.flip(x, axis) if backwards else x, axis, 0)
        for x, axis, backwards in _with_layout(operands[split:], attrs, "input")
    )
    if len({len(x) for x in sequences}) != 1:
        raise ValueError("the scanned inputs must have the same length")
    return tuple(operands[:split]), sequences


def scan_outputs(
    xp: Namespace, stacked: Sequence[Tensor], attrs: Mapping[str, Any]
) -> list[Tensor]:
    return [
        xp.moveaxis(xp.flip(x, 0) if backwards else x, 0, axis)
        for x, axis, backwards in _with_layout(stacked, attrs, "output")
    ]


def _with_layout(
    tensors: Sequence[Tensor], attrs: Mapping[str, Any], side: str
) -> list[tuple[Tensor, int, int]]:
    axes, directions = (
        attrs.get(f"scan_{side}_{name}") or [0] * len(tensors) for name in ("axes", "directions")
    )
    return list(zip(tensors, axes, directions, strict=True))


def _scan_types(node: Node) -> Sequence[Type]:
    body, count = node.attrs["body"], len(node.inputs) - node.attrs["num_scan_inputs"]
    scanned, steps = node.input(count).shape, body.outputs[count:]
    length = (
        dims.fresh() if scanned is None else scanned[node.attrs.get("scan_input_axes", (0,))[0]]
    )
    axes = node.attrs.get("scan_output_axes", (0,) * len(steps))
    stacked = (_stacked(value.type, length, axis) for value, axis in zip(steps, axes, strict=True))
    return [*(value.type for value in body.inputs[:count]), *stacked]


@op("Scan", types=_scan_types)
def scan(*operands: Array, body: Subgraph, **attrs: Any) -> Arrays:
    def step(counter: Array, state: Arrays, slices: Arrays) -> tuple[tuple[Arrays, Arrays], Array]:
        results, fault = body.isolated(*state, *slices)
        return (results[: len(state)], results[len(state) :]), fault

    initial, sequences = scan_operands(jnp, operands, attrs)
    state, stacked = _scan(step, initial, sequences, len(sequences[0]))
    return *state, *scan_outputs(jnp, stacked, attrs)


def _mapped_types(node: Node) -> list[Type]:
    return [SequenceType(one_of_many(value.type)) for value in node.attrs["body"].outputs]


@op("SequenceMap", types=_mapped_types)
def map_sequence(
    *operands: Any, body: Callable[..., Sequence[Any]], outputs: int
) -> tuple[list[Any], ...]:
    columns = (x if isinstance(x, list) else [x] * len(operands[0]) for x in operands)
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(outputs))
