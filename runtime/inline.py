"""Calls on the CPU that are computed in the caller's thread. Waking another would take longer."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.ir import Graph
from onnxjit.compiler.types import NDArray
from onnxjit.lowering import xla
from onnxjit.lowering.cpu.call import KERNEL
from onnxjit.lowering.cpu.pool import MOST_THREADS, usable_cores
from onnxjit.passes.cost import running_cost
from onnxjit.passes.inference.kernels import specs_of
from onnxjit.passes.targets import Tuning

from .devices import Placement

# About two milliseconds, and a third of that, below which a second core only costs time.
_BRIEF, _TINY = 3 * 10**8, 10**8
# With cold caches each argument costs a call microseconds, and a constant costs it nothing.
_MOST_EMBEDDED_BYTES = 2**14
_CREATING = threading.Lock()


def inline_placement(body: Graph, tuning: Tuning) -> Placement | None:
    """For a body that is brief or has kernels, and no loop.

    XLA's threads would compete with those of the kernels, so it gets them only for much work.
    """
    nodes = list(body.walk())
    if not tuning.uses_kernels or any(node.subgraphs and node.op != "If" for node in nodes):
        return None
    calls = (node for node in nodes if node.op == KERNEL)
    own = sum(call.attrs["kernel"].total_work(specs_of(call)) for call in calls)
    rest = running_cost(node for node in nodes if node.op != KERNEL)
    if not isinstance(rest, int) or (rest > _BRIEF and not own):
        return None
    helpers = min(usable_cores(), tuning.threads or MOST_THREADS) - 1
    with _CREATING:
        return _placement(rest > _TINY and rest * helpers > own)


def inline_weights(
    weights: Sequence[jax.Array], placement: Placement
) -> tuple[list[jax.Array | None], dict[int, NDArray]]:
    """The arguments, with None for each weight that is to be a constant, and those by index."""
    views = [np.asarray(weight) for weight in weights]
    embedded = {
        index: view
        for index, view in enumerate(views)
        if view.nbytes <= _MOST_EMBEDDED_BYTES and view.dtype.kind in "fiu"
    }
    return [None if i in embedded else placement.hold(x) for i, x in enumerate(views)], embedded


@cache
def _placement(has_threads: bool) -> Placement | None:
    device = xla.synchronous_cpu_device(has_threads=has_threads)
    return device and _InlinePlacement(device)


class _InlinePlacement(Placement):
    """Arrays pass between the clients as NumPy views."""

    def receive(self, arrays: Any) -> Any:
        return viewed(arrays)

    def release(self, arrays: Any) -> Any:
        return viewed(arrays)


def viewed(item: Any) -> Any:
    """With NumPy views in place of the arrays. This is faster than jax.tree.map."""
    if isinstance(item, list | tuple):
        return [viewed(part) for part in item]
    return item if item is None else np.asarray(item)
