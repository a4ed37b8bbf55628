"""Letting Ctrl-C end a loop that runs inside XLA, where Python's signal handling cannot reach."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array, lax

# A call back into Python takes as long as a few hundred of the cheapest iterations.
_ITERATIONS_PER_CHECK = 1024


class Interrupts:
    """The loops of one executable ask this object, now and then, whether to go on."""

    def __init__(self) -> None:
        self._stopping = threading.Event()
        self._stops = 0

    def allows(self, counter: Array) -> Array:
        def ask(_: Any) -> Any:
            return np.bool_(not self._stopping.is_set())

        answer: Array = lax.cond(
            counter % _ITERATIONS_PER_CHECK == _ITERATIONS_PER_CHECK - 1,
            lambda: jax.pure_callback(ask, jax.ShapeDtypeStruct((), bool), counter != 0),
            lambda: np.True_,
        )
        return answer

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
