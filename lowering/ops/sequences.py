"""Sequences and optionals. They are lists and None, so only their tensors reach the device."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from onnxjit.compiler.ir.types import NDArray, Type

from ..faults import require
from ..registry import Namespace, Tensor, op
from .common import axis_index, ints

# These rearrange a list and touch no tensor.
LIST_EDITS = frozenset({"SequenceAt", "SequenceErase", "SequenceInsert", "SequenceLength"})


@op("SequenceEmpty")
def empty(xp: Namespace, *, dtype: int | None = None) -> list[Tensor]:
    return []


@op("SequenceConstruct")
def construct(xp: Namespace, *tensors: Tensor) -> list[Tensor]:
    return list(tensors)


@op("SequenceLength", shape_only=True)
def length(xp: Namespace, sequence: list[Tensor]) -> Tensor:
    return xp.asarray(len(sequence), np.int64)


def _position(position: NDArray, sequence: list[Tensor], *, past_end: bool = False) -> int:
    index, count = int(position.item()), len(sequence)
    require(-count <= index < count + past_end, f"position {index} is not in a sequence of {count}")
    return index + count if index < 0 else index


@op("SequenceAt", static="position")
def element_at(xp: Namespace, sequence: list[Tensor], position: NDArray) -> Tensor:
    return sequence[_position(position, sequence)]


@op("SequenceInsert", static="position")
def insert(
    xp: Namespace, sequence: list[Tensor], tensor: Tensor, position: NDArray | None = None
) -> list[Tensor]:
    index = len(sequence) if position is None else _position(position, sequence, past_end=True)
    return [*sequence[:index], tensor, *sequence[index:]]


@op("SequenceErase", static="position")
def erase(xp: Namespace, sequence: list[Tensor], position: NDArray | None = None) -> list[Tensor]:
    index = _position(np.array(-1) if position is None else position, sequence)
    return [*sequence[:index], *sequence[index + 1 :]]


@op("SplitToSequence", static="split")
def split_to_sequence(
    xp: Namespace, x: Tensor, split: NDArray | None = None, *, axis: int, keepdims: int
) -> list[Tensor]:
    size = x.shape[axis_index(axis, x.ndim)]
    if split is not None and split.ndim:
        parts = ints(split)
    else:
        if (step := 1 if split is None else split.item()) < 1:
            raise ValueError("the size of the parts must be positive")
        parts = [min(step, size - start) for start in range(0, size, step)]
    if sum(parts) != size or min(parts, default=0) < 0:
        raise ValueError(f"cannot split an axis of {size} into parts of sizes {parts}")
    pieces = xp.split(x, list(itertools.accumulate(parts[:-1])), axis) if parts else []
    return [piece if keepdims or split is not None else piece.squeeze(axis) for piece in pieces]


@op("ConcatFromSequence")
def concat_sequence(xp: Namespace, sequence: list[Tensor], *, axis: int, new_axis: int) -> Tensor:
    return (xp.stack if new_axis else xp.concatenate)(sequence, axis)


@op("Optional")
def optional(xp: Namespace, element: Any = None, *, type: Type | None = None) -> Any:
    return element


@op("OptionalHasElement", shape_only=True)
def has_element(xp: Namespace, optional: Any = None) -> Tensor:
    return xp.asarray(optional is not None)


@op("OptionalGetElement")
def get_element(xp: Namespace, optional: Any) -> Any:
    require(optional is not None, "the optional is empty")
    return optional
