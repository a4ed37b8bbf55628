"""Gathering rows of kernels into command buffers, and planning the memory inside each."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import TensorType, byte_size
from onnxjit.lowering.cpu.call import is_kernel, workspace_shape
from onnxjit.lowering.cpu.codegen.memory import CACHE_LINE
from onnxjit.lowering.cpu.commands import (
    COMMANDS,
    FIRST_OPERAND,
    MOST_TENSORS,
    Command,
    Place,
    Side,
)
from onnxjit.lowering.registry import rule_of

# XLA copies an argument that is not aligned, which from this size on takes longer than lending it.
_FEWEST_LENT_BYTES = 2**15
_WORKSPACE = Place(Side.LENT, 0)


class Recording(NamedTuple):
    # It captures `addresses`: those of the table, the arena and the inputs that are lent.
    graph: Graph
    addresses: Value
    arena_bytes: int
    # By position. The graph no longer reads them.
    lent: Sequence[int]


def record_commands(body: Graph, weights: Collection[Value]) -> Recording:
    """The body of a direct call, with one node for each row of kernels."""
    readers = (node for node in body.nodes if not _is_command(node))
    for_xla = {*body.outputs, *(value for node in readers for value in node.operands)}
    large = (x for x in body.inputs if (byte_size(x.type) or 0) >= _FEWEST_LENT_BYTES)
    lent = [x for x in large if x not in for_xla]
    addresses = Value("addresses", TensorType(np.dtype(np.int64), (2 + len(lent),)))
    known: dict[Value, Place | Value] = {value: value for value in weights}
    known |= {x: Place(Side.LENT, index) for index, x in enumerate(lent, start=1)}

    aliases = dict[Value, Value]()
    parts = list(_rows(body, aliases))
    recorder = _Recorder(aliases, known, addresses, sum(isinstance(part, list) for part in parts))
    live, nodes = set(body.outputs), list[Node]()
    for part in reversed(parts):
        node = recorder.node_for(part, live) if isinstance(part, list) else part
        if not live.isdisjoint(node.results):
            live.update(node.operands)
            nodes.append(node)
    graph = replace(body, nodes=tuple(reversed(nodes)))
    return Recording(graph, addresses, recorder.arena.size, [*map(body.inputs.index, lent)])


def _rows(body: Graph, aliases: dict[Value, Value]) -> Iterator[Node | list[Node]]:
    """The nodes in an order in which the kernels come in the longest rows that keep their own.

    `aliases` gets each reshaped result of a kernel that its own row reads, with that result.
    """
    row, made = list[Node](), dict[Value, Value]()
    # The nodes that have to come after the row, and their results that it cannot read.
    later, blocked = list[Node](), set[Value]()
    for node in body.nodes:
        if _is_command(node):
            if not blocked.isdisjoint(node.operands):
                yield row
                yield from later
                row, made, later, blocked = [], {}, [], set()
            row.append(node)
            made[node.output] = node.output
        elif blocked.isdisjoint(node.operands) and made.keys().isdisjoint(node.operands):
            yield node
        else:
            later.append(node)
            if _is_alias(node) and node.input(0) in made:
                aliases[node.output] = made[node.output] = made[node.input(0)]
            else:
                blocked.update(node.results)
    if row:
        yield row
    yield from later


def _is_command(node: Node) -> bool:
    tensors = (*node.operands, *node.results)
    fits = is_kernel(node) and len(tensors) + 2 <= MOST_TENSORS
    return fits and all(byte_size(value.type) for value in tensors)


def _is_alias(node: Node) -> bool:
    if not rule_of(node).reshapes or len(node.outputs) > 1:
        return False
    return byte_size(node.input(0).type) == byte_size(node.output.type)


class _Recorder:
    """Makes the nodes for the rows, from the last to the first."""

    def __init__(
        self,
        aliases: Mapping[Value, Value],
        known: Mapping[Value, Place | Value],
        addresses: Value,
        count: int,
    ) -> None:
        self._aliases, self._known, self._addresses = aliases, known, addresses
        # The rows share the arena, so each takes a token from the one before.
        self._tokens = [Value("token", TensorType(np.dtype(np.uint8), ())) for _ in range(count)]
        self.arena = _Arena()

    def node_for(self, row: Sequence[Node], live: Collection[Value]) -> Node:
        """`live` has the values that are read after the row."""
        own, aliases = {call.output for call in row}, self._aliases
        reads = {c: [aliases[x] if aliases.get(x) in own else x for x in c.operands] for c in row}
        outside = (x for operands in reads.values() for x in operands if x not in own)
        operands = list(
            dict.fromkeys(x for x in outside if x.data is None and x not in self._known)
        )
        results = [call.output for call in row if call.output in live]

        places = {x: Place(Side.OPERANDS, i) for i, x in enumerate(operands, FIRST_OPERAND)}
        places |= {y: Place(Side.RESULTS, i) for i, y in enumerate(results)}
        places |= self._plan(reads, own.difference(results))

        def command(call: Node) -> Command:
            tensors = (places.get(x) or self._known.get(x, x) for x in (*reads[call], call.output))
            return Command(call, [*tensors, _WORKSPACE])

        token = self._tokens.pop()
        attrs = {"number": len(self._tokens), "commands": list(map(command, row))}
        inputs = self._addresses, *operands, *self._tokens[-1:]
        return Node(COMMANDS, row[0].name, inputs, (*results, token), attrs)

    def _plan(self, reads: Mapping[Node, Sequence[Value]], inner: Set[Value]) -> dict[Value, Place]:
        """The places of the inner values, which follow the kernels' workspace in the arena."""
        last_readers, places = {x: call for call in reads for x in reads[call]}, {}
        self.arena.clear(reserved=max(math.prod(workspace_shape(call)) for call in reads))
        for call, operands in reads.items():
            if call.output in inner:
                places[call.output] = _WORKSPACE._replace(offset=self.arena.take(call.output))
            self.arena.free(x for x in operands if last_readers[x] is call)
        return places


class _Arena:
    """Gives each tensor the first gap that fits."""

    def __init__(self) -> None:
        self.size, self._reserved, self._taken = 0, range(0), dict[Value, range]()

    def clear(self, *, reserved: int) -> None:
        self.size, self._reserved, self._taken = max(self.size, reserved), range(reserved), {}

    def take(self, value: Value) -> int:
        start, size = 0, byte_size(value.type) or 0
        for span in (self._reserved, *sorted(self._taken.values(), key=lambda span: span.start)):
            if start + size <= span.start:
                break
            start = span.stop + -span.stop % CACHE_LINE
        self._taken[value], self.size = range(start, start + size), max(self.size, start + size)
        return start

    def free(self, values: Iterable[Value]) -> None:
        for value in values:
            self._taken.pop(value, None)
