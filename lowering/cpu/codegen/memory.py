"""Pointers and variables in generated code. Nothing here checks an address."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from jax.tree_util import register_dataclass

from .emit import (
    BOOL,
    I32,
    I64,
    PTR,
    VOID,
    Index,
    Operand,
    Type,
    Value,
    as_value,
    broadcast,
    constant,
    instruction,
    intrinsic,
    lanes,
    select,
    shuffle,
    vector,
    write,
)
from .module import current

CACHE_LINE = 64


class FirstLanes(Value):
    """A mask that is known as the code is written."""

    def __init__(self, count: int) -> None:
        mask = vector([int(lane < count) for lane in range(lanes())], BOOL)
        super().__init__(mask.type, mask.name)
        self.count = min(count, lanes())


@dataclass(frozen=True)
class Span:
    """A vector's worth of neighbouring elements. The mask leaves out those past the end."""

    start: Index
    mask: Value | None = None

    def __add__(self, offset: Index) -> Span:
        return Span(self.start + offset, self.mask)

    def only(self, x: Value, other: Operand) -> Value:
        """`x`, with `other` in the lanes that are left out."""
        return x if self.mask is None else select(self.mask, x, other)


@register_dataclass
@dataclass(frozen=True)
class Pointer:
    """To elements of one type. An index reaches one of them, and a Span a vector."""

    address: Value
    element: Type = field(metadata={"static": True})

    @staticmethod
    def at(number: Value, element: Type) -> Pointer:
        return Pointer(number.cast("inttoptr", PTR), element)

    @property
    def number(self) -> Value:
        """The address as an integer."""
        return self.address.cast("ptrtoint", I64)

    def to(self, element: Type) -> Pointer:
        return Pointer(self.address, element)

    def __add__(self, offset: Index) -> Pointer:
        if (offset := as_value(offset)).name == "0":
            return self
        text = f"getelementptr {self.element}, {self.address}, {offset}"
        return Pointer(instruction(PTR, text), self.element)

    def __getitem__(self, where: Index | Span) -> Value:
        if not isinstance(where, Span):
            return instruction(self.element, f"load {self.element}, {self._unaligned(where)}")
        type = self.element[lanes()]
        if where.mask is None:
            return instruction(type, f"load {type}, {self._unaligned(where.start)}")
        address = (self + where.start).address
        return intrinsic("masked.load", address, where.mask, constant(0, type), result=type)

    def __setitem__(self, where: Index | Span, item: Operand) -> None:
        x = as_value(item, self.element)
        if x.type.scalar != self.element.scalar:
            raise TypeError(f"{x.type} cannot be stored among elements of {self.element}")
        if not isinstance(where, Span):
            write(f"store {x}, {self._unaligned(where)}")
        elif where.mask is None:
            self[where.start] = broadcast(x, lanes())
        elif isinstance(where.mask, FirstLanes) and not current().isa.has_fast_masks:
            whole = broadcast(x, lanes())
            self[where.start] = shuffle(whole, whole, range(where.mask.count))
        else:
            address = (self + where.start).address
            intrinsic("masked.store", broadcast(x, lanes()), address, where.mask, result=VOID)

    def gather(self, indices: Value) -> Value:
        """The element at each lane's index. LLVM knows which CPUs are faster one by one."""
        count = indices.type.lanes
        text = f"getelementptr {self.element}, {self.address}, {indices}"
        addresses, zeros = instruction(PTR[count], text), constant(0, self.element[count])
        return intrinsic(
            "masked.gather", addresses, constant(1, BOOL[count]), zeros, result=zeros.type
        )

    def _unaligned(self, index: Index) -> str:
        return f"{(self + index).address}, align 1"

    def prefetch(self, level: int = 2) -> None:
        """Have the line brought into this level of the cache. Any address will do."""
        for_reading, locality, as_data = (constant(number, I32) for number in (0, 4 - level, 1))
        intrinsic("prefetch", self.address, for_reading, locality, as_data, result=VOID)


def on_stack(element: Type, count: int) -> Pointer:
    name = current().fresh("%slot")
    current().slots.append(f"{name} = alloca [{count} x {element}], align {CACHE_LINE}")
    return Pointer(Value(PTR, name), element)


def constants(numbers: Sequence[int]) -> Pointer:
    name, items = current().fresh("constants"), ", ".join(f"i64 {number}" for number in numbers)
    current().globals[name] = f"@{name} = private constant [{len(numbers)} x i64] [{items}]"
    return Pointer(Value(PTR, f"@{name}"), I64)


class Variable:
    """A value that changes from one turn of a loop to the next. LLVM keeps it in a register."""

    def __init__(self, initial: Operand) -> None:
        first = as_value(initial)
        self._slot = on_stack(first.type, 1)
        self.value = first

    @property
    def value(self) -> Value:
        return self._slot[0]

    @value.setter
    def value(self, new: Operand) -> None:
        self._slot[0] = new
