"""Gathering rows of kernels into command buffers, and planning the memory inside each."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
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
    live, nodes, arena = set(body.outputs), list[Node](), _Arena()
    count = sum(isinstance(part, list) for part in parts)
    for part in reversed(parts):
        if isinstance(part, list):
            count -= 1
            part = _commands(part, count, live, aliases, known, addresses, arena)
        elif live.isdisjoint(part.results):
            continue
        live.update(part.operands)
        nodes.append(part)
    return Recording(
        replace(body, nodes=tuple(reversed(nodes))),
        addresses,
        arena.size,
        [*map(body.inputs.index, lent)],
    )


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


def _commands(
    row: Sequence[Node],
    number: int,
    live: Collection[Value],
    aliases: Mapping[Value, Value],
    known: Mapping[Value, Place | Value],
    addresses: Value,
    arena: _Arena,
) -> Node:
    """`live` has the values that are read after the row."""
    own = {call.output for call in row}
    reads = [[aliases[x] if aliases.get(x) in own else x for x in call.operands] for call in row]
    outside = (x for operands in reads for x in operands if x not in own)
    operands = list(dict.fromkeys(x for x in outside if x.data is None and x not in known))
    results = [call.output for call in row if call.output in live]

    places = {x: Place(Side.OPERANDS, i) for i, x in enumerate(operands, FIRST_OPERAND)}
    places |= {y: Place(Side.RESULTS, i) for i, y in enumerate(results)}
    last_reads, workspace = (
        {x: i for i, each in enumerate(reads) for x in each},
        Place(Side.LENT, 0),
    )
    arena.take(None, max(math.prod(workspace_shape(call)) for call in row))
    for index, call in enumerate(row):
        if call.output not in places:
            offset = arena.take(call.output, byte_size(call.output.type) or 0)
            places[call.output] = workspace._replace(offset=offset)
        arena.free(x for x in reads[index] if last_reads[x] == index)
    arena.free([None])

    commands = [
        Command(
            call, [*(places.get(x) or known.get(x, x) for x in (*each, call.output)), workspace]
        )
        for call, each in zip(row, reads, strict=True)
    ]
    attrs = {"number": number, "commands": commands}
    return Node(COMMANDS, row[0].name, (addresses, *operands), tuple(results), attrs)


class _Arena:
    """Gives each tensor the first gap that fits. Each row needs the last, so all share it."""

    def __init__(self) -> None:
        self.size, self._taken = 0, dict[Value | None, range]()

    def take(self, value: Value | None, size: int) -> int:
        start = 0
        for span in sorted(self._taken.values(), key=lambda span: span.start):
            if start + size <= span.start:
                break
            start = span.stop + -span.stop % CACHE_LINE
        self._taken[value], self.size = range(start, start + size), max(self.size, start + size)
        return start

    def free(self, values: Iterable[Value | None]) -> None:
        for value in values:
            self._taken.pop(value, None)
