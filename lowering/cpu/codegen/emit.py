"""Typed values whose Python operators write LLVM instructions.

A value is a scalar or a vector. A Python number takes the type of the value that it meets, and a
scalar that meets a vector is broadcast. Sizes and indices are 64 bits wide and never negative
where they are divided.
"""

import operator
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import overload

import numpy as np

from .module import current


@dataclass(frozen=True)
class Type:
    scalar: str
    # 0 for a scalar.
    lanes: int = 0

    def __getitem__(self, lanes: int) -> Type:
        return Type(self.scalar, lanes)

    @property
    def is_float(self) -> bool:
        return self.scalar in ("float", "double")

    @property
    def bytes(self) -> int:
        """Those of one element."""
        return {"i8": 1, "i16": 2, "i32": 4, "float": 4, "i64": 8, "double": 8, "ptr": 8}[
            self.scalar
        ]

    @cached_property
    def text(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    def __str__(self) -> str:
        return self.text


BOOL, I8, I16, I32, I64 = (Type(f"i{bits}") for bits in (1, 8, 16, 32, 64))
F32, F64, _HALF, PTR, VOID = map(Type, ("float", "double", "half", "ptr", "void"))
_NEUTRAL = {"add": "0", "sub": "0", "mul": "1", "udiv": "1"}


class Value:
    def __init__(self, type: Type, name: str) -> None:
        self.type, self.name = type, name

    def __add__(self, other: Operand) -> Value:
        return binary(self, other, "add", "fadd")

    def __sub__(self, other: Operand) -> Value:
        return binary(self, other, "sub", "fsub")

    def __rsub__(self, other: Operand) -> Value:
        return binary(other, self, "sub", "fsub")

    def __mul__(self, other: Operand) -> Value:
        return binary(self, other, "mul", "fmul")

    def __truediv__(self, other: Operand) -> Value:
        return binary(self, other, "fdiv")

    def __rtruediv__(self, other: Operand) -> Value:
        return binary(other, self, "fdiv")

    def __floordiv__(self, other: Index) -> Value:
        return binary(self, other, "udiv")

    def __rfloordiv__(self, other: Index) -> Value:
        return binary(other, self, "udiv")

    def __mod__(self, other: Index) -> Value:
        return binary(self, other, "urem")

    def __and__(self, other: Index) -> Value:
        return binary(self, other, "and")

    def __or__(self, other: Index) -> Value:
        return binary(self, other, "or")

    def __xor__(self, other: Index) -> Value:
        return binary(self, other, "xor")

    def __lshift__(self, other: Index) -> Value:
        return binary(self, other, "shl")

    def __rshift__(self, other: Index) -> Value:
        return binary(self, other, "ashr")

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return instruction(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ -1

    def __abs__(self) -> Value:
        return intrinsic("fabs", self) if self.type.is_float else maximum(self, -self)

    def __lt__(self, other: Operand) -> Value:
        return compare(self, other, "slt", "olt")

    def __le__(self, other: Operand) -> Value:
        return compare(self, other, "sle", "ole")

    def __gt__(self, other: Operand) -> Value:
        return compare(self, other, "sgt", "ogt")

    def __ge__(self, other: Operand) -> Value:
        return compare(self, other, "sge", "oge")

    def equals(self, other: Operand) -> Value:
        return compare(self, other, "eq", "oeq")

    def differs(self, other: Operand) -> Value:
        return compare(self, other, "ne", "une")

    def within(self, size: Index) -> Value:
        """Whether this is an index into that many elements."""
        return compare(self, size, "ult", "")

    def cast(self, how: str, type: Type) -> Value:
        """`how` is the conversion's name in LLVM."""
        return instruction(type, f"{how} {self} to {type}")

    def view(self, scalar: Type) -> Value:
        """The same bits as elements of another type."""
        return self.cast("bitcast", scalar[self.type.lanes])

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known until the kernel runs: use `when`")

    def __str__(self) -> str:
        return f"{self.type.text} {self.name}"


type Operand = Value | float
type Index = Value | int


def write(text: str) -> None:
    current().lines.append(text)


def instruction(type: Type, text: str) -> Value:
    module = current()
    module.lines.append(f"{(name := module.fresh('%v'))} = {text}")
    return Value(type, name)


def lanes() -> int:
    return current().isa.lanes


def constant(number: float, type: Type = I64) -> Value:
    if type.lanes:
        return Value(type, f"splat ({constant(number, type[0])})")
    if type.is_float:
        # LLVM spells a float as the bits of the double that equals it.
        exact = np.float32(number) if type == F32 else number
        return Value(type, "0x" + struct.pack(">d", exact).hex())
    return Value(type, str(int(number)))


def floats(number: float) -> Value:
    """A whole vector of one number."""
    return constant(number, F32[lanes()])


def vector(numbers: Sequence[int], scalar: Type) -> Value:
    items = ", ".join(f"{scalar} {number}" for number in numbers)
    return Value(scalar[len(numbers)], f"<{items}>")


def as_value(x: Operand, type: Type = I64) -> Value:
    return x if isinstance(x, Value) else constant(x, type)


def shuffle(a: Value, b: Value, indices: Sequence[int]) -> Value:
    """The lanes at these indices, counted through `a` and then `b`."""
    return instruction(a.type[len(indices)], f"shufflevector {a}, {b}, {vector(indices, I32)}")


def broadcast(x: Value, count: int) -> Value:
    if x.type.lanes == count:
        return x
    type = x.type[count]
    first = instruction(type, f"insertelement {type} poison, {x}, i32 0")
    return shuffle(first, first, [0] * count)


def alike(*operands: Operand) -> list[Value]:
    """The operands in one type."""
    match operands:
        case Value() as a, Value() as b if a.type == b.type:
            return [a, b]
        case Value() as a, int() | float() as number:
            return [a, constant(number, a.type)]
    types = [x.type for x in operands if isinstance(x, Value)] or [I64]
    if len({type.scalar for type in types}) > 1:
        raise TypeError(f"operands of the types {', '.join(map(str, types))} do not go together")
    widest = max(types, key=lambda type: type.lanes)
    return [broadcast(as_value(x, widest), widest.lanes) for x in operands]


def binary(a: Operand, b: Operand, opcode: str, for_floats: str = "") -> Value:
    a, b = alike(a, b)
    opcode = for_floats if for_floats and a.type.is_float else opcode
    if b.name == _NEUTRAL.get(opcode):
        return a
    if a.name == _NEUTRAL.get(opcode) and opcode in ("add", "mul"):
        return b
    return instruction(a.type, f"{opcode} {a}, {b.name}")


def compare(a: Operand, b: Operand, for_integers: str, for_floats: str) -> Value:
    a, b = alike(a, b)
    test = f"fcmp {for_floats}" if a.type.is_float else f"icmp {for_integers}"
    return instruction(BOOL[a.type.lanes], f"{test} {a}, {b.name}")


def select(condition: Value, a: Operand, b: Operand) -> Value:
    a, b = alike(a, b)
    if condition.type.lanes:
        a, b = (broadcast(x, condition.type.lanes) for x in (a, b))
    return instruction(a.type, f"select {condition}, {a}, {b}")


def own_address(number: int) -> Value:
    """One in this process."""
    current().holds_addresses = True
    return constant(number).cast("inttoptr", PTR)


def call(name: str, result: Type, *arguments: Value) -> Value:
    """Call a function that another module defines."""
    parameters = ", ".join(str(x.type) for x in arguments)
    current().globals.setdefault(name, f"declare {result} @{name}({parameters})")
    return call_at(Value(PTR, f"@{name}"), result, *arguments)


def call_at(address: Value, result: Type, *arguments: Value) -> Value:
    text = f"call {result} {address.name}({', '.join(map(str, arguments))})"
    if result != VOID:
        return instruction(result, text)
    write(text)
    return Value(VOID, "")


def intrinsic(name: str, *arguments: Value, result: Type | None = None) -> Value:
    """One of LLVM's functions, by default with a result like its first argument."""
    # LLVM declares these by itself, for the types that they are called with.
    return call_at(Value(PTR, f"@llvm.{name}"), result or arguments[0].type, *arguments)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, rounded once."""
    return intrinsic("fma", *alike(a, b, c))


def fma_in_place(a: Value, b: Value, c: Value) -> Value:
    """In the register of `c`. LLVM would take that of a factor that is not used again."""
    result = fma(a, b, c)
    for factor in (a, b):
        write(f"call void (...) @llvm.fake.use({factor})")
    return result


def maximum(a: Operand, b: Operand) -> Value:
    """NaN if either is."""
    return _extreme(a, b, "smax", "maximum")


def minimum(a: Operand, b: Operand) -> Value:
    """NaN if either is."""
    return _extreme(a, b, "smin", "minimum")


def _extreme(a: Operand, b: Operand, for_integers: str, for_floats: str) -> Value:
    a, b = alike(a, b)
    return intrinsic(for_floats if a.type.is_float else for_integers, a, b)


def at_least(x: Value, bound: Operand) -> Value:
    """`maximum` in one instruction, for when a NaN in `bound` may be lost."""
    return select(x < bound, bound, x)


def at_most(x: Value, bound: Operand) -> Value:
    return select(x > bound, bound, x)


def total(x: Value) -> Value:
    """The sum of a vector's lanes."""
    zero = constant(-0.0, F32)
    return instruction(F32, f"call reassoc float @llvm.vector.reduce.fadd({zero}, {x})")


def largest(x: Value) -> Value:
    """The greatest of a vector's lanes. A NaN among floats is passed over."""
    name = "vector.reduce.fmax" if x.type.is_float else "vector.reduce.smax"
    return intrinsic(name, x, result=x.type[0])


def any_lane(mask: Value) -> Value:
    return intrinsic("vector.reduce.or", mask, result=BOOL)


def smallest(x: Value) -> Value:
    return -largest(-x)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Index, b: Index) -> Index: ...
def ceil_div(a: Index, b: Index) -> Index:
    return (a + (b - 1)) // b


def product(sizes: Sequence[Index]) -> Value:
    return reduce(operator.mul, sizes, constant(1))


def unravel(index: Value, sizes: Sequence[Index]) -> list[Value]:
    """The coordinates of a flat index into an array of this shape."""
    coordinates = []
    for size in reversed(sizes[1:]):
        coordinates.append(index % size)
        index //= size
    return [index, *reversed(coordinates)]


def from_float16(bits: Value) -> Value:
    """Kernels hold 16-bit floats as integers, and compute in float32."""
    return bits.view(_HALF).cast("fpext", F32[bits.type.lanes])


def from_bfloat16(bits: Value) -> Value:
    count = bits.type.lanes
    halves = [index for lane in range(count) for index in (0, count + lane)]
    return shuffle(constant(0, bits.type), bits, halves).cast("bitcast", F32[count])


def to_float16(x: Value) -> Value:
    return x.cast("fptrunc", _HALF[x.type.lanes]).view(I16)
