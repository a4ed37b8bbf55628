"""What a kernel is, and what its generator is given to work with."""

import enum
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from jax import Array
from jax.tree_util import register_dataclass

from onnxjit.compiler.ir.dims import broadcasts_to
from onnxjit.compiler.ir.types import DType

from .codegen.emit import (
    I8,
    Index,
    Operand,
    Type,
    Value,
    broadcast,
    constant,
    lanes,
    product,
    select,
    unravel,
)
from .codegen.flow import loop
from .codegen.isa import Isa
from .codegen.memory import CACHE_LINE, Pointer, Span
from .codegen.parameters import parameter
from .epilogue import Epilogue
from .pool import Team

# In a bucket, those that are not compiled in are symbolic.
type Sizes = tuple[Any, ...]

FLOAT32 = np.dtype(np.float32)
# Moving an element through the caches takes about as long as this many multiply-adds.
WORK_PER_ELEMENT = 12


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """The description of a generated function: all that is compiled into it.

    Its operands are its own, and then those of the epilogue. The result has rows, and columns
    along its last axis. Sizes that are not in the description are read when it runs.
    """

    isa: Isa
    epilogue: Epilogue = field(default_factory=Epilogue)

    # What `report().kernels` calls it.
    kind: ClassVar[str]
    takes_epilogue: ClassVar[bool] = True
    least_rank: ClassVar[int] = 2

    # Each kind defines these three, with an argument for each of its own operands.

    # The ordinary rule, in JAX.
    rule: ClassVar[Callable[..., Array]]
    # The result's shape. It raises unless the code stays inside operands of these.
    shape: ClassVar[Callable[..., Sizes]]
    # Write the function that each thread runs, given a Job, an Output and Buffers.
    emit: ClassVar[Callable[..., None]]

    def work(self, *shapes: Sizes) -> int:
        """For each element of the result, in multiply-adds, beside moving it."""
        return 0

    @property
    def dtypes(self) -> tuple[DType, ...]:
        """Those of its own operands."""
        return (FLOAT32,)

    @property
    def data_operands(self) -> int:
        """How many of its own operands have the result's first axis. The others are weights."""
        return 1

    @property
    def own_dtype(self) -> DType:
        """That of the result before the epilogue."""
        return FLOAT32

    def result(self, operands: Sequence[Any]) -> tuple[Sizes, DType]:
        """The shape and dtype that arrays like these give, once they are checked."""
        dtypes = (*self.dtypes, *(operand.dtype for operand in self.epilogue.operands))
        require(tuple(x.dtype for x in operands) == dtypes)
        shapes, count = [tuple(x.shape) for x in operands], len(self.dtypes)
        shape = self.shape(*shapes[:count])
        require(len(shape) >= self.least_rank)
        require(all(broadcasts_to(own, shape) for own in shapes[count:]))
        return shape, self.epilogue.result_dtype(self.own_dtype)

    def total_work(self, operands: Sequence[Any]) -> Any:
        """For a call on arrays like these, in multiply-adds."""
        shapes, results = [tuple(x.shape) for x in operands], math.prod(self.result(operands)[0])
        moved = results + sum(map(math.prod, shapes))
        return results * self.work(*shapes[: len(self.dtypes)]) + moved * WORK_PER_ELEMENT

    def ordinary(self, *operands: Array) -> Array:
        """The rule, and then the epilogue."""
        count = len(self.dtypes)
        return self.epilogue(self.rule(*operands[:count]), *operands[count:])


class UnfitOperands(ValueError):
    pass


def require(condition: bool) -> None:
    if not condition:
        raise UnfitOperands("its operands do not fit the kernel")


@dataclass(frozen=True)
class Buffer:
    """An array in row-major order."""

    data: Pointer
    shape: Sequence[Value]

    @property
    def rows(self) -> Value:
        return product(self.shape[:-1])

    @property
    def columns(self) -> Value:
        return self.shape[-1] if self.shape else constant(1)

    def row(self, index: Index) -> Pointer:
        return self.data + index * self.columns


@register_dataclass
@dataclass(frozen=True)
class Numbers:
    """Some of a bucket's true sizes, by their positions among all of those."""

    sizes: Pointer
    positions: Pointer

    def __getitem__(self, index: Index) -> Value:
        return self.sizes[self.positions[index]]

    def __add__(self, count: Index) -> Numbers:
        return Numbers(self.sizes, self.positions + count)


def broadcast_index(index: Value, whole: Sequence[Value], own: Sequence[Value]) -> Value:
    """From a flat index into the shape `whole` to one into a shape that broadcasts to that."""
    result = constant(0)
    coordinates = unravel(index, whole)[len(whole) - len(own) :] if own else []
    for coordinate, size in zip(coordinates, own, strict=True):
        result = result * size + select(size.equals(1), 0, coordinate)
    return result


class Rows(enum.Enum):
    """Which of the result's rows an operand of the epilogue has."""

    ONE = enum.auto()
    SOME = enum.auto()
    ALL = enum.auto()


@dataclass(frozen=True)
class Broadcast:
    """How an operand of the epilogue lines up with the result."""

    rows: Rows
    has_columns: bool

    @staticmethod
    def of(shape: Sizes, result: Sizes) -> Broadcast:
        *leading, columns = own = (1,) * (max(len(result), 1) - len(shape)) + shape
        if set(leading) <= {1}:
            return Broadcast(Rows.ONE, columns != 1)
        if own == result:
            return _WHOLE
        return Broadcast(Rows.ALL if own[:-1] == result[:-1] else Rows.SOME, columns != 1)


_SCALAR, _WHOLE = Broadcast(Rows.ONE, has_columns=False), Broadcast(Rows.ALL, has_columns=True)


class Output:
    """The result. What is stored in one of its rows goes through the epilogue."""

    def __init__(
        self, kernel: Kernel, buffer: Buffer, operands: Sequence[tuple[Buffer, Broadcast]]
    ) -> None:
        self.buffer, self._kernel, self._operands = buffer, kernel, operands
        # Read once, so that LLVM can take what follows from them out of the loops.
        self._scalars = [x.data[0] if how == _SCALAR else None for x, how in operands]

    @property
    def is_flat(self) -> bool:
        """Whether the first row may run on through all the others."""
        return all(how in (_SCALAR, _WHOLE) for _, how in self._operands)

    @property
    def epilogue_length(self) -> int:
        return self._kernel.epilogue.length(self._kernel.own_dtype, self._kernel.isa)

    def row(self, index: Value) -> OutputRow:
        operands = [
            self._row_of(*operand, index) if scalar is None else scalar
            for operand, scalar in zip(self._operands, self._scalars, strict=True)
        ]
        return OutputRow(self._kernel, self.buffer.row(index), operands)

    def prefetch(self, first: Value, count: Value, column: Value, width: int) -> None:
        """A tile that is soon to be stored, and its part of the epilogue's whole operands."""
        whole = (x for x, how in self._operands if how == _WHOLE)
        arrays = [self.buffer.data, *(x.data for x in whole)]
        for row in loop(first + count, first):
            for data in arrays:
                for start in range(0, width, CACHE_LINE // data.element.bytes):
                    (data + (row * self.buffer.columns + column + start)).prefetch()

    def _row_of(self, operand: Buffer, how: Broadcast, index: Value) -> Pointer | Value:
        """Or its one element."""
        if how.rows is Rows.ONE:
            return operand.data
        if how.rows is Rows.SOME:
            index = broadcast_index(index, self.buffer.shape[:-1], operand.shape[:-1])
        if how.has_columns:
            return operand.data + index * self.buffer.columns
        return operand.data[index]


@dataclass(frozen=True)
class OutputRow:
    kernel: Kernel
    data: Pointer
    operands: Sequence[Pointer | Value]

    def __setitem__(self, span: Span, result: Value) -> None:
        operands = (
            x[span] if isinstance(x, Pointer) else broadcast(x, lanes()) for x in self.operands
        )
        self.data[span] = self.kernel.epilogue.emit(self.kernel.own_dtype, result, *operands)


class Job(Team):
    """One call of a kernel, as each of its threads sees it."""

    def __init__(self, seat: Value, workspace: Buffer, numbers: Numbers | None) -> None:
        """`numbers` are what a call in a bucket is given beside its shapes."""
        super().__init__(seat)
        self.numbers, self._workspace = numbers, workspace
        self._own, self._taken = Pointer.at(self._start(self.seat), I8), 0

    def _start(self, seat: Value) -> Value:
        return (self._workspace.row(seat).number + (CACHE_LINE - 1)) & -CACHE_LINE

    def of_seat(self, seat: Value, scratch: Pointer) -> Pointer:
        """The same place in the memory of another seat, whether or not a thread has taken that."""
        return Pointer.at(scratch.number - self._own.number + self._start(seat), scratch.element)

    def scratch(self, element: Type, count: int, *, fill: Operand | None = None) -> Pointer:
        """Memory of this thread's own, which lasts from one of its tasks to the next."""
        start = (self._own + parameter(self._taken)).to(element)
        size = (count + -count % lanes()) * element.bytes
        self._taken += size + -size % CACHE_LINE
        if fill is not None:
            for first in loop(parameter(count), step=lanes()):
                start[Span(first)] = fill
        return start

    @property
    def workspace_bytes(self) -> int:
        return self._taken + CACHE_LINE
