"""A kernel as a handler of XLA's foreign function interface.

A handler takes the kernel's operands, and has two results: the kernel's, and a workspace with a
row for each thread that it may use.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from onnxjit.compiler.ir.types import DType

from .codegen.emit import I64, PTR, Value
from .codegen.flow import digest, function
from .codegen.isa import Isa
from .codegen.memory import Pointer
from .codegen.module import Module, new_module
from .epilogue import TYPES
from .ffi import BUFFER_DATA, BUFFER_DIMS, FRAME_ARGUMENTS, FRAME_RESULTS, field, handler_function
from .kernel import Broadcast, Buffer, Job, Kernel, Output
from .pool import run_together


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
        with handler_function(name) as frame:
            _, workspace = _results(frame, signature)
            run_together(Value(PTR, "@body"), frame, workspace.shape[0])
    return Handler(name, module, job.workspace_bytes)


@cache
def doing_nothing(isa: Isa) -> Handler:
    with new_module(isa) as module, handler_function(name := "onnxjit_nothing"):
        pass
    return Handler(name, module, 0)


def _buffers(frame: Value, side: int, types: Sequence[tuple[DType, int]]) -> list[Buffer]:
    buffers, addresses = [], Pointer(field(frame, side), PTR)
    for index, (dtype, rank) in enumerate(types):
        data = Pointer(field(addresses[index], BUFFER_DATA), TYPES[dtype])
        dims = Pointer(field(addresses[index], BUFFER_DIMS), I64)
        buffers.append(Buffer(data, [dims[axis] for axis in range(rank)]))
    return buffers


def _results(frame: Value, signature: Signature) -> list[Buffer]:
    return _buffers(frame, FRAME_RESULTS, [signature.result, (np.dtype(np.uint8), 2)])
