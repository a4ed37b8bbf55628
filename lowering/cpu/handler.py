"""A kernel as a handler of XLA's foreign function interface (xla/ffi/api/c_api.h).

A handler takes the kernel's operands, and has two results: the kernel's, and a workspace with a
row for each thread that it may use.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from onnxjit.compiler.types import DType

from .emit import I8, I32, I64, PTR, Value
from .epilogue import TYPES
from .flow import digest, function, leave, when
from .isa import Isa
from .kernel import Broadcast, Buffer, Job, Kernel, Output
from .memory import Pointer
from .module import Module, new_module
from .pool import run_together

# Where the fields lie in XLA's structures, in bytes.
FRAME_EXTENSION, FRAME_ARGUMENTS, FRAME_RESULTS = 8, 72, 112
BUFFER_DATA, BUFFER_DIMS = 24, 40
_EXTENSION_METADATA, _METADATA_VERSION = 24, 24
# The oldest version of the interface that has all of those, and no traits.
_VERSION_AND_TRAITS = 0, 1, 0

_NULL = Value(PTR, "null")


@dataclass(frozen=True)
class Signature:
    """What is compiled in of a call's arrays: no size, only types, ranks and broadcasting."""

    operands: tuple[tuple[DType, int], ...]
    result: tuple[DType, int]
    broadcasts: tuple[Broadcast, ...]

    @staticmethod
    def of(kernel: Kernel, operands: Sequence[Any]) -> Signature:
        shape, dtype = kernel.result(operands)
        return Signature(
            tuple((x.dtype, len(x.shape)) for x in operands),
            (dtype, len(shape)),
            tuple(Broadcast.of(x.shape, shape) for x in operands[len(kernel.dtypes) :]),
        )


@dataclass(frozen=True)
class Handler:
    # It is made from the code, so that a cached executable can never call other code.
    name: str
    module: Module
    # What each thread needs.
    workspace_bytes: int


@cache
def generate(kernel: Kernel, signature: Signature) -> Handler:
    with new_module(kernel.isa) as module:
        with function("body", PTR, PTR, private=True) as (frame, seat):
            operands = _buffers(frame, FRAME_ARGUMENTS, signature.operands)
            result, workspace = _results(frame, signature)
            own, further = operands[: len(kernel.dtypes)], operands[len(kernel.dtypes) :]
            output = Output(kernel, result, list(zip(further, signature.broadcasts, strict=True)))
            kernel.emit(job := Job(seat, workspace), output, *own)

        name = f"onnxjit_{kernel.kind}_{digest(module)}"
        with function(name, PTR, result=PTR) as (frame,):
            _answer_version_query(frame)
            _, workspace = _results(frame, signature)
            run_together(Value(PTR, "@body"), frame, workspace.shape[0])
            leave(_NULL)
    return Handler(name, module, job.workspace_bytes)


@cache
def doing_nothing(isa: Isa) -> Handler:
    with (
        new_module(isa) as module,
        function(name := "onnxjit_nothing", PTR, result=PTR) as (frame,),
    ):
        _answer_version_query(frame)
        leave(_NULL)
    return Handler(name, module, 0)


def _field(structure: Value, offset: int) -> Value:
    return (Pointer(structure, I8) + offset).to(PTR)[0]


def _buffers(frame: Value, field: int, types: Sequence[tuple[DType, int]]) -> list[Buffer]:
    buffers, addresses = [], Pointer(_field(frame, field), PTR)
    for index, (dtype, rank) in enumerate(types):
        data = Pointer(_field(addresses[index], BUFFER_DATA), TYPES[dtype])
        dims = Pointer(_field(addresses[index], BUFFER_DIMS), I64)
        buffers.append(Buffer(data, [dims[axis] for axis in range(rank)]))
    return buffers


def _results(frame: Value, signature: Signature) -> list[Buffer]:
    return _buffers(frame, FRAME_RESULTS, [signature.result, (np.dtype(np.uint8), 2)])


def _answer_version_query(frame: Value) -> None:
    """XLA calls a handler once, with an extension and no buffers, as it is registered."""
    extension = _field(frame, FRAME_EXTENSION)
    with when(extension.differs(_NULL)):
        metadata = Pointer(_field(extension, _EXTENSION_METADATA), I8)
        for index, number in enumerate(_VERSION_AND_TRAITS):
            (metadata + _METADATA_VERSION).to(I32)[index] = number
        leave(_NULL)
