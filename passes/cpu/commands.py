"""Gathering rows of kernels into command buffers, and planning the memory inside each."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.ir.dims import estimate
from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import TensorType, byte_size
from onnxjit.lowering.cpu.call import BOUNDED_KERNEL, is_kernel, kernel_work, workspace_shape
from onnxjit.lowering.cpu.codegen.memory import CACHE_LINE
from onnxjit.lowering.cpu.commands import (
    COMMANDS,
    MOST_TENSORS,
    Command,
    Place,
    Side,
)
from onnxjit.lowering.cpu.kernels.copy import VIEW
from onnxjit.lowering.registry import rule_of

_WORKSPACE = Place(Side.LENT, 0)

# Nodes in their order, each with what it reads. A command reads through aliases.
type _Reads = Mapping[Node, Sequence[Value]]


class Alias(NamedTuple):
    """Where a tensor lies: in the memory of `root`, from this byte on."""

    root: Value
    offset: int = 0


class Recording(NamedTuple):
    """A body as rows of commands, and the rest that runs around them."""

    rows: Sequence[Sequence[Command]]
    arena_bytes: int
    # After the arena, the commands are lent the inputs at these positions, and then these results.
    lent: Sequence[int]
    results: Sequence[Value]
    # It has a node for each row, unless the one row is all. Its first input has the addresses of
    # the table and of what is lent, and its others are those of the body at these positions.
    rest: Graph | None
    kept: Sequence[int]
    # Each output of the body, with where it lies: in a lent result or an output of the rest.
    outputs: Sequence[tuple[Value, Alias]]
    # What is lent to kernels alone that know its true size. If it is compact, it needs no padding.
    unpadded: Collection[Value]

    @property
    def work(self) -> int:
        return sum(estimate(kernel_work(command.call)) for row in self.rows for command in row)


def record_commands(body: Graph, weights: Collection[Value]) -> Recording:
    recorder = _Recorder(body, weights)
    outputs = [(y, recorder.output(y)) for y in body.outputs]
    reads = recorder.needed_for(alias.root for _, alias in outputs)
    for_commands, for_rest = set[Value](), set[Value]()
    for node, operands in reads.items():
        (for_commands if _is_command(node) else for_rest).update(operands)
    roots = dict.fromkeys(alias.root for _, alias in outputs)
    results = [y for y in roots if y in recorder.made and y not in for_rest]
    lent = [index for index, x in enumerate(body.inputs) if x in for_commands]
    borrowed = [*(body.inputs[index] for index in lent), *results]
    places = {x: Place(Side.LENT, index) for index, x in enumerate(borrowed, start=1)}

    rest, rows = _around_rows(
        recorder, reads, places, [y for y in roots if y not in places or y in body.inputs]
    )
    read = {*for_rest, *rest.outputs}
    kept = [index for index, x in enumerate(body.inputs) if x in read]
    rest = replace(rest, inputs=(*rest.inputs, *(body.inputs[index] for index in kept)))
    is_one_row = len(rest.nodes) == len(rows) == 1 and len(results) == len(roots)
    at_full_size = (node for node in body.nodes if not _has_true_sizes(node))
    whole = {*read, *(v for node in at_full_size for v in (*node.operands, *node.results))}
    whole.update(y for y, count in Counter(body.outputs).items() if count > 1)
    around, unpadded = None if is_one_row else rest, places.keys() - whole
    return Recording(rows, recorder.arena_bytes, lent, results, around, kept, outputs, unpadded)


def _around_rows(
    recorder: _Recorder, reads: _Reads, lent: Mapping[Value, Place], outputs: Sequence[Value]
) -> tuple[Graph, list[list[Command]]]:
    """The graph of the rest, and the commands of each of its rows."""
    addresses = Value("addresses", TensorType(np.dtype(np.int64), (2 + len(lent),)))
    parts = list(_rows(reads))
    # The rows share the arena, so each takes a token from the one before. The last is an output.
    token = TensorType(np.dtype(np.uint8), ())
    tokens = [Value("token", token) for part in parts if isinstance(part, list)]
    outputs = *outputs, *tokens[-1:]
    live, nodes, rows = set(outputs), list[Node](), list[list[Command]]()
    for part in reversed(parts):
        if isinstance(part, list):
            operands = [x for x in recorder.operands(part) if x not in lent]
            results = [call.output for call in part if call.output in live]
            places = {x: Place(Side.OPERANDS, i) for i, x in enumerate(operands)}
            places |= {y: Place(Side.RESULTS, i) for i, y in enumerate(results)}
            rows.append(recorder.commands(part, {**lent, **places}))
            made = *results, tokens.pop()
            attrs = {"number": len(tokens), "isa": part[0].attrs["kernel"].isa}
            part = Node(COMMANDS, part[0].name, (addresses, *operands, *tokens[-1:]), made, attrs)
        live.update(part.operands)
        nodes.append(part)
    return Graph("rest", (addresses,), outputs, tuple(reversed(nodes))), rows[::-1]


def _rows(reads: _Reads) -> Iterator[Node | list[Node]]:
    """The nodes in an order in which the kernels come in the longest rows that keep their own."""
    row, made = list[Node](), set[Value]()
    # The nodes that have to come after the row, and their results that it cannot read.
    later, blocked = list[Node](), set[Value]()
    for node, operands in reads.items():
        if _is_command(node):
            if not blocked.isdisjoint(operands):
                yield row
                yield from later
                row, made, later, blocked = [], set(), [], set()
            row.append(node)
            made.add(node.output)
        elif blocked.isdisjoint(operands) and made.isdisjoint(operands):
            yield node
        else:
            later.append(node)
            blocked.update(node.results)
    if row:
        yield row
    yield from later


def _has_true_sizes(node: Node) -> bool:
    """A copy that closes a gap has stored sizes, which in a bucket are the padded ones."""
    return node.op == BOUNDED_KERNEL and node.operands[-1].data is None


def _is_command(node: Node) -> bool:
    tensors = (*node.operands, *node.results)
    fits = is_kernel(node) and len(tensors) + 2 <= MOST_TENSORS
    return fits and all(byte_size(value.type) for value in tensors)


def is_alias(node: Node) -> bool:
    """Whether its result can lie in the memory of its operand."""
    if not (rule_of(node).reshapes or node.op in ("Identity", VIEW)) or len(node.outputs) > 1:
        return False
    size = byte_size(node.output.type)
    return bool(size) and (node.op == VIEW or size == byte_size(node.input(0).type))


class _Recorder:
    def __init__(self, body: Graph, weights: Collection[Value]) -> None:
        self._body, self._weights, self.arena_bytes = body, weights, 0
        self.made = {node.output for node in body.nodes if _is_command(node)}
        self._aliases = dict[Value, Alias]()
        for node in filter(is_alias, body.nodes):
            if not self._is_stored(x := node.input(0)) and x.dtype is not None:
                root, offset = self._alias(x)
                start = node.attrs.get("start", 0) * x.dtype.itemsize
                self._aliases[node.output] = Alias(root, offset + start)

    def _alias(self, value: Value) -> Alias:
        return self._aliases.get(value) or Alias(value)

    def output(self, value: Value) -> Alias:
        alias = self._alias(value)
        return alias if alias.root in self.made else Alias(value)

    def needed_for(self, outputs: Iterable[Value]) -> _Reads:
        live, needed = set(outputs), []
        for node in reversed(self._body.nodes):
            if not live.isdisjoint(node.results):
                operands = self._roots(node) if _is_command(node) else node.operands
                live.update(operands)
                needed.append((node, operands))
        return dict(reversed(needed))

    def _roots(self, call: Node) -> list[Value]:
        return [self._alias(x).root for x in call.operands]

    def _is_stored(self, value: Value) -> bool:
        return value.data is not None or value in self._weights

    def operands(self, row: Sequence[Node]) -> list[Value]:
        """What the row reads that is neither its own nor stored."""
        own = {call.output for call in row}
        read = dict.fromkeys(x for call in row for x in self._roots(call))
        return [x for x in read if x not in own and not self._is_stored(x)]

    def commands(self, row: Sequence[Node], outer: Mapping[Value, Place]) -> list[Command]:
        """Results that have no place yet get one in the arena, after the kernels' workspace."""
        inner = {call.output for call in row}.difference(outer)
        workspace = max(math.prod(workspace_shape(call)) for call in row)
        offsets, end = _offsets({call: self._roots(call) for call in row}, inner, workspace)
        self.arena_bytes = max(self.arena_bytes, end)
        places = {**outer, **{y: _WORKSPACE._replace(offset=at) for y, at in offsets.items()}}

        def place(value: Value) -> Place | Value:
            root, offset = self._alias(value)
            if self._is_stored(root):
                return root
            return places[root]._replace(offset=places[root].offset + offset)

        return [
            Command(call, [*map(place, (*call.operands, call.output)), _WORKSPACE]) for call in row
        ]


def _offsets(row: _Reads, tensors: Collection[Value], start: int) -> tuple[dict[Value, int], int]:
    """Where these results of a row lie in the arena from `start` on, and where the last ends.

    They take turns in slots. In a bucket only the start of a tensor is used, so those should meet.
    """
    last_readers = {x: call for call, operands in row.items() for x in operands}
    sizes, free, slots = list[int](), list[int](), dict[Value, int]()
    for call, operands in row.items():
        if call.output in tensors:
            size = -(-(byte_size(call.output.type) or 0) // CACHE_LINE) * CACHE_LINE
            if not free:
                free.append(len(sizes))
                sizes.append(0)
            # The tightest that fits, or else the one that has to grow least.
            slot = min(free, key=lambda each: (sizes[each] < size, abs(sizes[each] - size)))
            free.remove(slot)
            slots[call.output], sizes[slot] = slot, max(sizes[slot], size)
        free += {slots[x] for x in operands if x in slots and last_readers[x] is call}
    starts = [*itertools.accumulate(sizes, initial=start + -start % CACHE_LINE)]
    return {value: starts[slot] for value, slot in slots.items()}, starts[-1]
