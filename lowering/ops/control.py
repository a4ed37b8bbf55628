"""Control flow whose shapes do not depend on data. The runtime steers the rest from the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.errors import InputError, ModelError
from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.compiler.types import NDArray

from ..faults import current_log, first_fault, require
from ..interpreter import Subgraph
from ..randomness import in_iteration
from ..registry import Namespace, Tensor, op
from ..settings import varying

Arrays = tuple[Array, ...]

_LONGEST_SCAN = 2**20


@op("If", inspects="condition")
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


@op("Loop", inspects="trips going")
def loop(
    trips: Tensor = None, going: Tensor = None, *initial: Array, body: Subgraph, node: Node
) -> Arrays:
    def step(counter: Array, state: Arrays) -> tuple[tuple[Arrays, Arrays], Array, Array]:
        (again, *results), fault = body.isolated(*loop_header(jnp, node, counter), *state)
        return (tuple(results[: len(state)]), tuple(results[len(state) :])), fault, again

    going = np.array(True) if going is None else going
    counted = all(isinstance(x, np.ndarray) for x in (trips, going))
    stacks = len(body.graph.outputs) > 1 + len(initial)
    # A scan can be differentiated, but only a while loop can be interrupted.
    if counted and runs_to_the_count(body.graph) and (stacks or trips.item() <= _LONGEST_SCAN):
        count = max(trips.item(), 0) if going.item() else 0
        state, stacked = _scan(lambda i, state, _: step(i, state)[:2], initial, (), count)
        return *state, *stacked

    def goes_on(carry: tuple[Array, Array, Array, Arrays]) -> Array:
        counter, again, fault, _ = carry
        return again & (fault == 0) & (trips is None or counter < trips.reshape(()))

    def advance(carry: tuple[Array, Array, Array, Arrays]) -> tuple[Array, Array, Array, Arrays]:
        counter, _, _, state = carry
        with in_iteration(counter):
            (state, _), fault, again = step(counter, state)
        if body.interpreter.interrupts is not None:
            again &= body.interpreter.interrupts.allows(counter)
        return counter + 1, again.reshape(()), fault, state

    checks = len(current_log().messages)
    start = jnp.int64(0), jnp.reshape(going, ()), jnp.int32(0), initial
    _, _, fault, state = lax.while_loop(goes_on, lambda c: varying(advance(c)), varying(start))
    current_log().merge_since(checks, fault)
    return state


def _scan(
    step: Callable[[Array, Arrays, Arrays], tuple[tuple[Arrays, Arrays], Array]],
    initial: Arrays,
    sequences: Arrays,
    length: int,
) -> tuple[Arrays, Arrays]:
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


@op("Scan")
def scan(*operands: Array, body: Subgraph, **attrs: Any) -> Arrays:
    def step(counter: Array, state: Arrays, slices: Arrays) -> tuple[tuple[Arrays, Arrays], Array]:
        results, fault = body.isolated(*state, *slices)
        return (results[: len(state)], results[len(state) :]), fault

    initial, sequences = scan_operands(jnp, operands, attrs)
    state, stacked = _scan(step, initial, sequences, len(sequences[0]))
    return *state, *scan_outputs(jnp, stacked, attrs)


@op("SequenceMap")
def map_sequence(
    *operands: Any, body: Callable[..., Sequence[Any]], outputs: int
) -> tuple[list[Any], ...]:
    columns = (x if isinstance(x, list) else [x] * len(operands[0]) for x in operands)
    rows = [body(*row) for row in zip(*columns, strict=True)]
    return tuple([row[index] for row in rows] for index in range(outputs))
