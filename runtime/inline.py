"""Brief calls on the CPU, computed in the caller's thread. Waking another would take longer.

JAX has this only as a setting of the whole process, so the device is of a client of our own.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
from jaxlib import xla_client

from onnxjit.compiler.ir import Graph
from onnxjit.passes.cost import costs_at_most

from .devices import Placement

# About two milliseconds, and a third of that, below which a second core only costs time.
_BRIEF, _TINY = 3 * 10**8, 10**8
_CREATING = threading.Lock()


def inline_placement(graph: Graph) -> Placement | None:
    """None unless the graph's calls are brief."""
    if not costs_at_most(graph, _BRIEF):
        return None
    with _CREATING:
        return _placement(costs_at_most(graph, _TINY))


class _InlinePlacement(Placement):
    """Arrays pass between the clients as NumPy views."""

    def __init__(self, alone: bool) -> None:
        with _one_worker() if alone else nullcontext():
            client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
        super().__init__(client.devices()[0])

    def receive(self, arrays: Any) -> Any:
        return viewed(arrays)

    def release(self, arrays: Any) -> Any:
        return viewed(arrays)


_placement = cache(_InlinePlacement)


@contextmanager
def _one_worker() -> Iterator[None]:
    """A new client reads the size of its thread pool from the environment alone."""
    before = os.environ.get(name := "PJRT_NPROC")
    os.environ[name] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before


def viewed(item: Any) -> Any:
    """With NumPy views in place of the arrays. This is faster than jax.tree.map."""
    if isinstance(item, list | tuple):
        return [viewed(part) for part in item]
    return item if item is None else np.asarray(item)
