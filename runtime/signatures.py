"""What an executable depends on in a call, and which of its sizes have been seen to vary."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, TypeAlias

from onnxjit.compiler.ir.dims import Dim, ShapeEnv
from onnxjit.compiler.ir.graph import Value
from onnxjit.compiler.ir.types import NDArray, OptionalType, SequenceType, TensorType, Type, join

Numbers: TypeAlias = tuple[int, ...]

# Axes of 0 and 1 broadcast and reshape unlike any other, and padding them wastes the most.
SMALLEST_PADDED = 2


class Call:
    """The inputs of one run of a segment. It is compiled for the static ones by value."""

    def __init__(self, static: Mapping[Value, NDArray], dynamic: Mapping[Value, Any]) -> None:
        self.static, self.dynamic = static, dynamic
        self.signature: Hashable = (
            *((value, data.shape, data.dtype, data.tobytes()) for value, data in static.items()),
            *map(_outline, dynamic.values()),
        )

    def split(self) -> tuple[Hashable, Numbers]:
        """The signature in two parts: what must match exactly, and the sizes that need not."""
        form: list[Hashable] = []
        numbers: list[int] = []
        for data in self.static.values():
            form.append((data.shape, data.dtype, None if _holds_sizes(data) else data.tobytes()))
            numbers += data.ravel().tolist() if _holds_sizes(data) else []
        for item in self.dynamic.values():
            form.append((item.ndim, item.dtype) if _is_tensor(item) else _outline(item))
            numbers += item.shape if _is_tensor(item) else ()
        return tuple(form), tuple(numbers)

    def substitutes(self, sizes: Sequence[Dim] | None = None) -> dict[Value, Value]:
        """The inputs as the passes should see them, with `sizes` in place of the numbers."""
        supply = iter(self.split()[1] if sizes is None else sizes)
        substitutes = {}
        for value, data in self.static.items():
            contents = _next(supply, data.size if _holds_sizes(data) else 0)
            if all(isinstance(item, int) for item in contents):
                substitutes[value] = Value.stored(value.name, data)
            else:
                substitutes[value] = Value(value.name, TensorType(data.dtype, data.shape, contents))
        for value, item in self.dynamic.items():
            type = _type_of(item, value.type)
            if _is_tensor(item):
                shape = _next(supply, item.ndim)
                type = TensorType(item.dtype, shape) if isinstance(type, TensorType) else type
            substitutes[value] = Value(value.name, type)
        return substitutes


class History:
    """Groups the sizes of the calls of one form. Those of a group have always changed in step."""

    def __init__(self, first: Numbers) -> None:
        self._first = first
        # Group 0 has never changed.
        self._groups = [0] * len(first)

    def record(self, numbers: Numbers) -> None:
        numbered = {(0, 0): 0}
        changes = (now - first for now, first in zip(numbers, self._first, strict=True))
        self._groups = [
            numbered.setdefault(key, len(numbered))
            for key in zip(self._groups, changes, strict=True)
        ]

    def generalize(self, numbers: Numbers) -> tuple[list[Dim], ShapeEnv]:
        """Each group's sizes as one symbol plus offsets. A symbol's name is its position."""
        shape_env, leaders = ShapeEnv({}), dict[int, int]()
        sizes: list[Dim] = list(numbers)
        for position, (group, size) in enumerate(zip(self._groups, numbers, strict=True)):
            if group and size >= SMALLEST_PADDED:
                leader = leaders.setdefault(group, position)
                sizes[position] = (
                    shape_env.symbol(str(leader), numbers[leader]) + size - numbers[leader]
                )
        return sizes, shape_env


def _next(supply: Iterator[Dim], count: int) -> tuple[Dim, ...]:
    return tuple(next(supply) for _ in range(count))


def _is_tensor(item: Any) -> bool:
    return hasattr(item, "shape")


def _holds_sizes(data: NDArray) -> bool:
    return data.dtype.kind == "i" and TensorType.of(data).contents is not None


def _outline(item: Any) -> Hashable:
    if isinstance(item, list):
        return tuple(map(_outline, item))
    return (item.shape, item.dtype) if _is_tensor(item) else None


def _type_of(item: Any, declared: Type) -> Type:
    if isinstance(declared, OptionalType):
        return OptionalType(_type_of(item, declared.element))
    if isinstance(item, list) and item and isinstance(declared, SequenceType):
        return SequenceType(reduce(join, (_type_of(x, declared.element) for x in item)))
    return TensorType(item.dtype, item.shape) if _is_tensor(item) else declared
