"""A module of LLVM IR under construction, as text. `emit` and `flow` write into the current one."""

import hashlib
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .isa import Isa


class Module:
    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        # The modules that define what this one calls.
        self.dependencies: dict[Module, None] = {}
        self.globals: dict[str, str] = {}
        # Whether the code is good for this process alone.
        self.holds_addresses = False
        # Of the function being defined: its stack slots, and then its instructions.
        self.slots: list[str] = []
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        """A name that is not yet taken."""
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, header: str) -> None:
        """Make a function of the instructions written so far."""
        body = "\n".join([*self.slots, *self.lines])
        self.globals[name] = f'define {header} nounwind "probe-stack"="inline-asm" {{\n{body}\n}}'
        self.slots, self.lines = [], []

    def __str__(self) -> str:
        return "\n".join(self.globals.values())


def digest(*contents: object) -> str:
    return hashlib.sha256(" ".join(map(str, contents)).encode()).hexdigest()[:24]


class Symbol(NamedTuple):
    """A function, and the module that defines it."""

    name: str
    module: Module


_symbols: dict[str, Symbol] = {}


def symbol(name: str) -> Symbol:
    """One of the current module, unless an earlier one has this name, and so the same code."""
    return _symbols.setdefault(name, Symbol(name, current()))


_current: ContextVar[Module] = ContextVar("module")


def current() -> Module:
    return _current.get()


@contextmanager
def new_module(isa: Isa) -> Iterator[Module]:
    token = _current.set(Module(isa))
    try:
        yield current()
    finally:
        _current.reset(token)
