"""A kernel's code, as a command calls it and as a handler of XLA's foreign function interface.

A call takes the kernel's operands, and has two results: the kernel's, and a workspace with a
row for each thread that it may use.

In a bucket it takes two operands more: the true sizes, and the positions among those of its own
work and of each dim of its operands and result. Those tensors are then compact: their elements lie
at the start of buffers that may be larger, without gaps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from onnxjit.compiler.ir.types import DType

from .codegen.emit import I8, I64, PTR, Value, maximum, minimum, product
from .codegen.flow import call_symbol, function
from .codegen.isa import Isa
from .codegen.memory import constants
from .codegen.module import Symbol, digest, new_module, symbol
from .codegen.parameters import parameters_at
from .ffi import FRAME_ARGUMENTS, FRAME_RESULTS, buffer_data, buffer_dims, handler_function
from .kernel import Broadcast, Buffer, Job, Kernel, Numbers, Output
from .pages import ask_for_huge_pages
from .pool import run_together
from .primitives import TYPES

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
class Code:
    """That of a kernel. Its names are hashes, so a cached executable never calls other code."""

    # A function of XLA's call frame and the parameters, which other kernels may share.
    function: Symbol
    parameters: tuple[int, ...]
    # What each thread needs.
    workspace_bytes: int

    @cached_property
    def handler(self) -> Symbol:
        """The function with the parameters, as XLA calls it."""
        name = f"{self.function.name}_{digest(self.parameters)}"
        with new_module(self.function.module.isa):
            with handler_function(name) as frame:
                call_symbol(self.function, frame, constants(self.parameters).address)
            return symbol(name)


@cache
def generate(kernel: Kernel, signature: Signature) -> Code:
    with new_module(kernel.isa) as module:
        with (
            function("body", PTR, PTR, PTR, private=True) as (frame, address, seat),
            parameters_at(address) as parameters,
        ):
            call = _Call(frame, signature)
            operands = [call.tensor(index) for index in range(len(signature.operands))]
            result, numbers = call.result()
            own, further = operands[: len(kernel.dtypes)], operands[len(kernel.dtypes) :]
            output = Output(kernel, result, list(zip(further, signature.broadcasts, strict=True)))
            kernel.emit(job := Job(seat, _workspace(frame), numbers), output, *own)

        name = f"onnxjit_{kernel.kind}_{digest(module, kernel.isa.full_name)}"
        with function(name, PTR, PTR) as (frame, address):
            call, seats = _Call(frame, signature), _workspace(frame).shape[0]
            if call.numbers is not None:
                seats = minimum(seats, maximum(call.numbers[0] // LEAST_WORK_PER_THREAD, 1))
            result, numbers = call.result()
            # A result without dims has its count among the numbers.
            count = numbers[0] if numbers and not result.shape else product(result.shape)
            ask_for_huge_pages(result.data, count)
            run_together(Value(PTR, "@body"), frame, address, seats)
        return Code(symbol(name), parameters.words, job.workspace_bytes)


@cache
def doing_nothing(isa: Isa) -> Symbol:
    with new_module(isa) as module, handler_function(name := "onnxjit_nothing"):
        pass
    return Symbol(name, module)


class _Call:
    """What a call frame holds."""

    def __init__(self, frame: Value, signature: Signature) -> None:
        self._frame, self._types = frame, [*signature.operands, signature.result]
        self._count = count = len(signature.operands)
        tables = (buffer_data(frame, FRAME_ARGUMENTS, count + i, I64) for i in range(2))
        self.numbers = Numbers(*tables) if signature.is_bounded else None

    def tensor(self, index: int) -> Buffer:
        """One of the operands, or after them the result."""
        dtype, rank = self._types[index]
        place = (FRAME_ARGUMENTS, index) if index < self._count else (FRAME_RESULTS, 0)
        dims = self._numbers_from(index) or buffer_dims(self._frame, *place)
        return Buffer(
            buffer_data(self._frame, *place, TYPES[dtype]), [dims[i] for i in range(rank)]
        )

    def result(self) -> tuple[Buffer, Numbers | None]:
        """In a bucket, with the numbers that come after all the dims."""
        return self.tensor(self._count), self._numbers_from(self._count + 1)

    def _numbers_from(self, tensor: int) -> Numbers | None:
        return self.numbers and self.numbers + (1 + sum(rank for _, rank in self._types[:tensor]))


def _workspace(frame: Value) -> Buffer:
    data, dims = buffer_data(frame, FRAME_RESULTS, 1, I8), buffer_dims(frame, FRAME_RESULTS, 1)
    return Buffer(data, [dims[0], dims[1]])
