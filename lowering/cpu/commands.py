"""Command buffers: one foreign call that runs a row of kernels.

XLA takes time for each call and each argument, to compile them and to run them. A command has a
kernel's address and the places of its tensors, so XLA sees neither the weights nor the tensors that
only kernels read. The commands lie outside the executable, which thus holds no address.
"""

import ctypes
import enum
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import jax
import numpy as np

from onnxjit.compiler.ir import graph as ir
from onnxjit.compiler.ir.storage import address_of
from onnxjit.compiler.ir.types import NDArray, static_shape

from ..registry import Namespace, Tensor, op
from .call import code_of, workspace_shape
from .codegen.emit import I8, I64, PTR, VOID, Value, call_at, select
from .codegen.flow import function, loop, when
from .codegen.isa import Isa
from .codegen.memory import Pointer, Variable, on_stack
from .codegen.module import Symbol, digest, new_module
from .codegen.native import link
from .ffi import (
    BUFFER_DATA,
    BUFFER_DIMS,
    FRAME_ARGUMENTS,
    FRAME_RESULTS,
    buffer_data,
    foreign_function,
    handler_function,
)
from .kernel import require
from .pool import start_workers

COMMANDS = ir.INTERNAL + "Commands"

# Of one command: a kernel's operands, its positions in a bucket, its result and its workspace.
MOST_TENSORS = 64

# The words of a command, which its parameters and tensors follow, and of a tensor, before its dims.
_FUNCTION, _PARAMETERS, _TENSORS, _COMMAND = range(4)
_SIDE, _INDEX, _OFFSET, _RANK, _TENSOR = range(5)
# Records of buffers lie this many words apart. They overlap, so workers fetch fewer lines.
_RECORD = 4
# The operands of the foreign call that come before the node's own tensors.
_ADDRESSES, _NUMBER, _FIRST_OPERAND = range(3)


class Side(enum.IntEnum):
    ANYWHERE, LENT, OPERANDS, RESULTS = range(4)


class Place(NamedTuple):
    """At the address that `offset` is, in lent memory, or in a tensor of the row's node."""

    side: Side
    buffer: int
    offset: int = 0


@dataclass(frozen=True)
class Command:
    call: ir.Node
    # Those of its operands, its result and its workspace. A weight stands for its own.
    places: Sequence[Place | ir.Value]


@op(COMMANDS)
def run_commands(
    xp: Namespace, addresses: Tensor, *operands: Tensor, node: ir.Node, number: int, isa: Isa
) -> tuple[Tensor, ...]:
    """`addresses` are those of the table and of all that is lent. `number` is the row's."""
    require(all(map(_fits, node.operands[1:], operands, strict=True)))
    if xp is not np:
        specs = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in node.results]
        return tuple(foreign_function(_handler(isa), specs)(addresses, np.int64(number), *operands))
    sources = [*map(np.ascontiguousarray, operands)]
    results = tuple([xp.empty(y.shape, y.dtype) for y in node.results])
    row_runner(isa)(addresses.tobytes(), number, _addresses_of(sources), _addresses_of(results))
    return results


def _addresses_of(arrays: Sequence[NDArray]) -> bytes:
    return struct.pack(f"{len(arrays)}q", *map(address_of, arrays))


def _fits(value: ir.Value, array: Any) -> bool:
    """A command has the sizes that were inferred, and its code checks none."""
    return (array.shape, array.dtype) == (value.shape, value.dtype)


class CommandTable:
    """Rows of commands as words. It keeps alive all that they point to."""

    def __init__(
        self, rows: Sequence[Sequence[Command]], weights: Mapping[ir.Value, NDArray]
    ) -> None:
        """It starts with where each row's commands lie. Those start with their count."""
        self._weights, self._kept = weights, list[NDArray]()
        words = [0] * len(rows)
        for number, row in enumerate(rows):
            words[number] = len(words)
            words.append(len(row))
            for command in row:
                words += self._words(command)
        self.address = self._place(np.array(words, np.int64)).offset

    def _words(self, command: Command) -> Iterator[int]:
        call, code = command.call, code_of(command.call)
        threads, size = workspace_shape(call)
        start_workers(call.attrs["kernel"].isa, threads)
        shapes = [
            *(static_shape(x.type) or () for x in (*call.operands, call.output)),
            (threads, size),
        ]
        places = [x if isinstance(x, Place) else self._place_of(x) for x in command.places]
        if "positions" in call.attrs:
            places.insert(-2, self._place(np.array(call.attrs["positions"], np.int64)))
            shapes.insert(-2, ())
        yield from (link(code.function), len(code.parameters), len(places), *code.parameters)
        for place, shape in zip(places, shapes, strict=True):
            yield from (*place, len(shape), *shape)

    def _place_of(self, weight: ir.Value) -> Place:
        data = self._weights.get(weight, weight.data)
        assert data is not None
        require(_fits(weight, data))
        return self._place(data)

    def _place(self, data: NDArray) -> Place:
        self._kept.append(np.ascontiguousarray(data))
        return Place(Side.ANYWHERE, 0, address_of(self._kept[-1]))


@cache
def _handler(isa: Isa) -> Symbol:
    def in_frame(side: Value, index: Value) -> Value:
        is_operand = side.equals(Side.OPERANDS)
        field = select(is_operand, FRAME_ARGUMENTS, FRAME_RESULTS)
        return buffer_data(frame, field, index + select(is_operand, _FIRST_OPERAND, 0), I8).number

    with new_module(isa) as module:
        with function("run", PTR, private=True) as (frame,):
            given = (buffer_data(frame, FRAME_ARGUMENTS, i, I64) for i in (_ADDRESSES, _NUMBER))
            _run(next(given), next(given)[0], in_frame)
        with handler_function(name := f"onnxjit_commands_{digest(module)}") as frame:
            call_at(Value(PTR, "@run"), VOID, frame)
    return Symbol(name, module)


@cache
def row_runner(isa: Isa) -> Callable[[bytes, int, bytes, bytes], None]:
    """Runs a row without XLA, given what its node is, and the addresses of the node's results."""

    def listed(side: Value, index: Value) -> Value:
        return Pointer(select(side.equals(Side.OPERANDS), operands, results), I64)[index]

    name, text = f"run_row_{isa}", ctypes.c_char_p
    with new_module(isa) as module, function(name, PTR, I64, PTR, PTR) as arguments:
        addresses, number, operands, results = arguments
        _run(Pointer(addresses, I64), number, listed)
    return ctypes.CFUNCTYPE(None, text, ctypes.c_int64, text, text)(link(Symbol(name, module)))


def _run(addresses: Pointer, number: Value, find: Callable[[Value, Value], Value]) -> None:
    """Call each kernel as XLA would, with a frame that has only the fields that it reads."""
    table = Pointer.at(addresses[0], I64)
    inner, tensors = on_stack(I64, FRAME_RESULTS // 8 + 1), on_stack(I64, MOST_TENSORS)
    records = on_stack(I64, (MOST_TENSORS + 1) * _RECORD)
    for index in loop(MOST_TENSORS):
        tensors[index] = (records + index * _RECORD).number
    inner[FRAME_ARGUMENTS // 8] = tensors.number
    position = Variable(table[number] + 1)
    for _ in loop(table[table[number]]):
        command = table + position.value
        position.value += command[_PARAMETERS] + _COMMAND
        for index in loop(command[_TENSORS]):
            tensor, record = table + position.value, records + index * _RECORD
            position.value += tensor[_RANK] + _TENSOR
            data = Variable(tensor[_OFFSET])
            with when(tensor[_SIDE].equals(Side.LENT)):
                data.value += addresses[tensor[_INDEX] + 1]
            with when(tensor[_SIDE] > Side.LENT):
                data.value += find(tensor[_SIDE], tensor[_INDEX])
            record[BUFFER_DATA // 8] = data.value
            record[BUFFER_DIMS // 8] = (tensor + _TENSOR).number
        inner[FRAME_RESULTS // 8] = (tensors + (command[_TENSORS] - 2)).number
        call_at(command.to(PTR)[_FUNCTION], VOID, inner.address, (command + _COMMAND).address)
