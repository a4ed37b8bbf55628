"""Kernels that read by index. One that is out of range gets the nearest element."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from onnxjit.compiler.ir.dims import broadcasts_to
from onnxjit.compiler.ir.types import DType

from ..codegen.emit import (
    I32,
    I64,
    Value,
    maximum,
    minimum,
    unravel,
)
from ..codegen.flow import spans
from ..kernel import (
    FLOAT32,
    WORK_PER_ELEMENT,
    Buffer,
    Job,
    Kernel,
    Output,
    Sizes,
    broadcast_index,
    require,
)
from .rows import own_rows


def nearest_index(index: Value, size: Value) -> Value:
    """An int32 as an index into so many elements."""
    return minimum(maximum(index.cast("sext", I64), 0), size - 1)


def nearest_indices(indices: Value, size: Value) -> Value:
    """The same for a vector, which stays in 32 bits."""
    return minimum(maximum(indices, 0), (size - 1).cast("trunc", I32))


@dataclass(frozen=True, kw_only=True)
class _Indexed(Kernel):
    kind = "lookup"

    def total_work(self, operands: Sequence[Any]) -> Any:
        return 2 * WORK_PER_ELEMENT * math.prod(self.result(operands)[0])


@dataclass(frozen=True, kw_only=True)
class Lookup(_Indexed):
    """Rows of a table."""

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return np.dtype(np.int32), FLOAT32

    def rule(self, indices: Array, table: Array) -> Array:
        return table[indices.clip(0, len(table) - 1)]

    def shape(self, indices: Sizes, table: Sizes) -> Sizes:
        require(len(table) == 2 and table[0] > 0)
        return *indices, table[1]

    def emit(self, job: Job, y: Output, indices: Buffer, table: Buffer) -> None:
        for index in own_rows(job, y.buffer):
            number = nearest_index(indices.data[index], table.rows)
            row, target = table.row(number), y.row(index)
            for span in spans(table.columns):
                target[span] = row[span]


@dataclass(frozen=True, kw_only=True)
class Pick(_Indexed):
    """Elements of each row, by indices whose rows broadcast."""

    @property
    def dtypes(self) -> tuple[DType, ...]:
        return FLOAT32, np.dtype(np.int32)

    @property
    def data_operands(self) -> int:
        return 2

    def rule(self, x: Array, indices: Array) -> Array:
        return jnp.take_along_axis(x, indices.clip(0, x.shape[-1] - 1), -1)

    def shape(self, x: Sizes, indices: Sizes) -> Sizes:
        require(len(x) == len(indices) and broadcasts_to(indices[:-1], x[:-1]) and x[-1] != 0)
        return *x[:-1], indices[-1]

    def emit(self, job: Job, y: Output, x: Buffer, indices: Buffer) -> None:
        for index in own_rows(job, y.buffer):
            own = indices.row(broadcast_index(index, x.shape[:-1], indices.shape[:-1]))
            row, target = x.row(index), y.row(index)
            for span in spans(indices.columns):
                target[span] = row.gather(nearest_indices(own[span], x.columns))


@dataclass(frozen=True, kw_only=True)
class PickRows(Pick):
    """Rows of each matrix, by a row of indices for each or one for all."""

    def rule(self, x: Array, indices: Array) -> Array:
        return jnp.take_along_axis(x, indices.clip(0, x.shape[1] - 1)[..., None], 1)

    def shape(self, x: Sizes, indices: Sizes) -> Sizes:
        require(len(x) == 3)
        return *super().shape(x[:2], indices), x[2]

    def emit(self, job: Job, y: Output, x: Buffer, indices: Buffer) -> None:
        for index in own_rows(job, y.buffer):
            matrix, place = unravel(index, y.buffer.shape[:2])
            own = indices.row(broadcast_index(matrix, x.shape[:1], indices.shape[:1]))
            row = x.row(matrix * x.shape[1] + nearest_index(own[place], x.shape[1]))
            target = y.row(index)
            for span in spans(x.columns):
                target[span] = row[span]
