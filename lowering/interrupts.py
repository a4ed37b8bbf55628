"""Letting Ctrl-C end a loop that runs inside XLA, where Python's signal handling cannot reach."""

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from onnxjit.compiler.ir.graph import Graph
from onnxjit.compiler.ir.types import static_shape

from .registry import RULES, rule_of

# Computing this many elements takes about ten times as long as a call back into Python.
_ELEMENTS_PER_CHECK = 2**22
_PER_NODE = 64

# The checks are spaced by the clock, but not so far that a body which turns slow goes unseen.
_MILLISECONDS_PER_CHECK, _MOST_STRETCH = 50, 64
_CLOCK_PERIOD = 2**31


class Pace(NamedTuple):
    """What a loop carries from one check to the next. A `stride` of 0 says to stop."""

    left: Array
    stride: Array
    # At the last check, in milliseconds, or -1 before the first.
    clock: Array


def iterations_per_check(body: Graph) -> int:
    """A guess from the sizes of its tensors."""
    return max(int(_ELEMENTS_PER_CHECK / _elements(body)), 1)


def _elements(graph: Graph) -> float:
    """How many one run reads and writes. Infinite where the shapes do not show the work."""
    total: float = _PER_NODE
    for node in graph.nodes:
        read = node.operands[rule_of(node).looks_up :]
        shapes = [static_shape(value.type) for value in (*read, *node.results)]
        if None in shapes or node.op not in RULES:
            return math.inf
        own = _PER_NODE + sum(math.prod(shape or ()) for shape in shapes)
        runs: float = own if node.op == "Scan" else 1
        if node.op == "Loop":
            trips = node.input(0).constant if node.optional(0) else None
            runs = math.inf if trips is None else max(int(trips.max(initial=1)), 1)
        total += own + runs * sum(map(_elements, node.subgraphs.values()))
    return total


def first_pace(stride: int) -> Pace:
    return Pace(jnp.int32(stride), jnp.int32(stride), jnp.int32(-1))


class Interrupts:
    """The loops of one executable ask this object, now and then, whether to go on."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._stops = 0
        # Whether any loop has been traced with checks.
        self.are_checked = False

    def advance(self, pace: Pace, first_stride: int) -> Pace:
        """After one iteration."""
        longest, self.are_checked = first_stride * _MOST_STRETCH, True

        def ask(last: Pace) -> Any:
            now, stride = int(time.monotonic() * 1000) % _CLOCK_PERIOD, int(last.stride)
            if (before := int(last.clock)) >= 0:
                stride = stride * _MILLISECONDS_PER_CHECK // ((now - before) % _CLOCK_PERIOD + 1)
            stride = 0 if self._stopping.is_set() else min(max(stride, 1), longest)
            return tuple(map(np.int32, (stride, stride, now)))

        def check(last: Pace) -> Pace:
            return Pace(*jax.pure_callback(ask, (jax.ShapeDtypeStruct((), np.int32),) * 3, last))

        later: Pace = lax.cond(pace.left > 1, lambda p: p._replace(left=p.left - 1), check, pace)
        return later

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def to_the_end() -> Any:
            with jax.enable_x64(True):
                return jax.block_until_ready(function(*arguments))

        if threading.current_thread() is threading.main_thread():
            return self._run_aside(to_the_end)
        # A stop that is meant for the main thread's call also cuts this one short.
        while True:
            stops, result = self._stops, to_the_end()
            if stops == self._stops and not self._stopping.is_set():
                return result

    def _run_aside(self, task: Callable[[], Any]) -> Any:
        """Only a main thread that is waiting in Python sees the signal."""
        try:
            with ThreadPoolExecutor(1) as pool:
                try:
                    return pool.submit(task).result()
                except KeyboardInterrupt:
                    self._stopping.set()
                    raise
        finally:
            self._stops += self._stopping.is_set()
            self._stopping.clear()
