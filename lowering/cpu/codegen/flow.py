"""Control flow and functions in generated code.

`for i in loop(n)` runs its Python body once, and what that writes becomes the body of a loop.
A plain `range` unrolls.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax

from .emit import (
    BOOL,
    I32,
    I64,
    VOID,
    Index,
    Type,
    Value,
    as_value,
    call,
    constant,
    intrinsic,
    lanes,
    minimum,
    vector,
    write,
)
from .isa import Isa
from .memory import FirstLanes, Span, Variable
from .module import Symbol, current, digest, new_module


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    then, after = current().fresh("then"), current().fresh("after")
    write(f"br {as_value(condition, BOOL)}, label %{then}, label %{after}\n{then}:")
    yield
    write(f"br label %{after}\n{after}:")


@contextmanager
def while_(condition: Callable[[], Value | bool]) -> Iterator[None]:
    head = current().fresh("head")
    write(f"br label %{head}\n{head}:")
    with when(condition()):
        yield
        _jump(f"br label %{head}")


def loop(stop: Index, start: Index = 0, step: Index = 1) -> Iterator[Value]:
    counter = Variable(start)
    with while_(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def unrolled(stop: Index, copies: int) -> Iterator[tuple[Value, int]]:
    """A loop with several copies of its body. Each index comes with the number of its copy."""
    whole = stop - stop % copies if copies > 1 else 0
    if copies > 1:
        for first in loop(whole, step=copies):
            yield from ((first + copy, copy) for copy in range(copies))
    for index in loop(stop, whole):
        yield index, 0


def blocks(size: Index, block: Index, start: Index = 0) -> Iterator[tuple[Value, Value]]:
    """The first index and the length of each block from `start` up to `size`."""
    for first in loop(size, start, block):
        yield first, minimum(size - first, block)


def cases(x: Index, options: Sequence[int]) -> Iterator[int]:
    """Code for each number that `x` may be, in which that number is a constant."""
    if isinstance(x, int) or len(options) == 1:
        yield x if isinstance(x, int) else options[0]
        return
    *labels, after = (current().fresh("case") for _ in range(len(options) + 1))
    arms = (f"{x.type} {n}, label %{label}" for n, label in zip(options, labels, strict=True))
    write(f"switch {x}, label %{after} [{' '.join(arms)}]")
    for option, label in zip(options, labels, strict=True):
        write(f"{label}:")
        yield option
        write(f"br label %{after}")
    write(f"{after}:")


def first_lanes(count: Index) -> Value:
    """A mask for this many elements."""
    if isinstance(count, int) and count > 0:
        return FirstLanes(count)
    return vector(range(lanes()), I32) < minimum(count, lanes()).cast("trunc", I32)


def unrolled_spans(count: int) -> list[Span]:
    """Those that cover this many elements."""
    return [
        Span(start, None if start + lanes() <= count else first_lanes(count - start))
        for start in range(0, count, lanes())
    ]


def spans(count: Index) -> Iterator[Span]:
    """The same as a loop over the whole vectors, and then once more for what is left."""
    whole = count - count % lanes()
    yield from map(Span, loop(whole, step=lanes()))
    if not isinstance(count, int) or count % lanes():
        with when(whole < count):
            yield Span(whole, first_lanes(count - whole))


def set_lanes(mask: Value) -> Iterator[Value]:
    """A loop over the numbers of those that are true."""
    bits = Variable(mask.cast("bitcast", Type(f"i{mask.type.lanes}")).cast("zext", I64))
    with while_(lambda: bits.value.differs(0)):
        yield intrinsic("cttz", bits.value, constant(True, BOOL))
        bits.value &= bits.value - 1


def leave(result: Value | None = None) -> None:
    """Return from the function."""
    _jump(f"ret {VOID if result is None else result}")


def _jump(text: str) -> None:
    # Whatever is written next needs a block, though nothing reaches it.
    write(f"{text}\n{current().fresh('unreached')}:")


@contextmanager
def function(
    name: str, *parameters: Type, result: Type = VOID, private: bool = False
) -> Iterator[list[Value]]:
    """Define a function, given its arguments. One with a result has to `leave` with that."""
    arguments = [Value(type, f"%argument{index}") for index, type in enumerate(parameters)]
    yield arguments
    write("ret void" if result == VOID else "unreachable")
    header = f"{result} @{name}({', '.join(map(str, arguments))})"
    current().define(name, f"private {header}" if private else header)


def call_symbol(callee: Symbol, *arguments: Value, result: Type = VOID) -> Value:
    current().dependencies[callee.module] = None
    return call(callee.name, result, *arguments)


@dataclass(frozen=True)
class Routine:
    """A function in a module of its own, which is compiled once for all the kernels that call it.

    `body` takes the options, which are compiled in, and then the arguments. Those are numbers,
    values and pointers, or dataclasses of such.
    """

    body: Callable[..., None]
    options: tuple[Hashable, ...] = ()

    def __call__(self, *arguments: object) -> None:
        leaves, structure = jax.tree.flatten(arguments)
        values = list(map(as_value, leaves))
        types = tuple(x.type for x in values)
        call_symbol(_defined(self, current().isa, structure, types), *values)


@cache
def _defined(routine: Routine, isa: Isa, structure: Any, types: tuple[Type, ...]) -> Symbol:
    variant = digest(routine.options, isa.full_name, structure, types)
    name = f"{routine.body.__name__}_{variant}"
    with new_module(isa) as module, function(name, *types) as arguments:
        routine.body(*routine.options, *jax.tree.unflatten(structure, arguments))
    return Symbol(name, module)
