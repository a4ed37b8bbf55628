"""A kernel as a handler of XLA's foreign function interface.

A handler takes the kernel's operands, and has two results: the kernel's, and a workspace with a
row for each thread that it may use.

In a bucket it takes two operands more: the true sizes, and the positions among those of its own
work and of each dim of its operands and result. Those tensors are then compact: their elements lie
at the start of buffers that may be larger, without gaps.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnxjit.compiler.ir.types import DType

from .codegen.emit import I8, I64, PTR, Value, maximum, minimum, product
from .codegen.flow import digest, function
from .codegen.isa import Isa
from .codegen.module import Module, new_module
from .ffi import FRAME_ARGUMENTS, FRAME_RESULTS, buffer_data, buffer_dims, handler_function
from .kernel import Broadcast, Buffer, Job, Kernel, Numbers, Output
from .pages import ask_for_huge_pages
from .pool import run_together
from .primitives import STORED_TYPES

# In multiply-adds. Less than this takes no longer than handing it to another thread.
LEAST_WORK_PER_THREAD = 200_000


@dataclass(frozen=True)
class Signature:
    """What is compiled in of a call's arrays: no size, only types, ranks and broadcasting."""

    operands: tuple[tuple[DType, int], ...]
    result: tuple[DType, int]
    broadcasts: tuple[Broadcast, ...] = ()
    is_bounded: bool = False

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
            (*operands, result), numbers = _tensors(frame, signature)
            own, further = operands[: len(kernel.dtypes)], operands[len(kernel.dtypes) :]
            output = Output(kernel, result, list(zip(further, signature.broadcasts, strict=True)))
            kernel.emit(job := Job(seat, _workspace(frame), numbers), output, *own)

        name = f"onnxjit_{kernel.kind}_{digest(module)}"
        with handler_function(name) as frame:
            seats = _workspace(frame).shape[0]
            if signature.is_bounded:
                work = _numbers(frame, signature)[0]
                seats = minimum(seats, maximum(work // LEAST_WORK_PER_THREAD, 1))
            (*_, result), numbers = _tensors(frame, signature)
            # A result without dims has its count among the numbers.
            count = numbers[0] if numbers and not result.shape else product(result.shape)
            ask_for_huge_pages(result.data, count)
            run_together(Value(PTR, "@body"), frame, seats)
    return Handler(name, module, job.workspace_bytes)


@cache
def doing_nothing(isa: Isa) -> Handler:
    with new_module(isa) as module, handler_function(name := "onnxjit_nothing"):
        pass
    return Handler(name, module, 0)


def _tensors(frame: Value, signature: Signature) -> tuple[list[Buffer], Numbers | None]:
    """The operands and the result, and in a bucket the numbers that come after their dims."""
    types = [*signature.operands, signature.result]
    places = [*((FRAME_ARGUMENTS, index) for index in range(len(types) - 1)), (FRAME_RESULTS, 0)]
    numbers = _numbers(frame, signature) + 1 if signature.is_bounded else None
    tensors = []
    for place, (dtype, rank) in zip(places, types, strict=True):
        data, dims = buffer_data(frame, *place, STORED_TYPES[dtype]), buffer_dims(frame, *place)
        tensors.append(Buffer(data, [(numbers or dims)[axis] for axis in range(rank)]))
        numbers = numbers and numbers + rank
    return tensors, numbers


def _numbers(frame: Value, signature: Signature) -> Numbers:
    first = len(signature.operands)
    return Numbers(*(buffer_data(frame, FRAME_ARGUMENTS, first + i, I64) for i in range(2)))


def _workspace(frame: Value) -> Buffer:
    data, dims = buffer_data(frame, FRAME_RESULTS, 1, I8), buffer_dims(frame, FRAME_RESULTS, 1)
    return Buffer(data, [dims[0], dims[1]])
