"""Calls on the CPU that are computed in the caller's thread. Waking another would take longer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np

from onnxjit.compiler.ir.dims import estimate
from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.types import NDArray
from onnxjit.lowering.cpu.call import BOUNDED_KERNEL, is_kernel, kernel_work
from onnxjit.lowering.cpu.clients import own_device
from onnxjit.lowering.cpu.commands import CommandTable
from onnxjit.lowering.cpu.pool import MOST_THREADS, count_call, usable_cores
from onnxjit.lowering.registry import rule_of
from onnxjit.passes.cost import running_cost
from onnxjit.passes.cpu.commands import record_commands
from onnxjit.passes.targets import Tuning

from ..devices import Device, Placement
from .results import fresh_view
from .workspace import Workspace

T = TypeVar("T")

# About two milliseconds, and a third of that, below which a second core only costs time.
_BRIEF, _TINY = 3 * 10**8, 10**8
# With cold caches each argument costs a call microseconds, and a constant costs it nothing.
MOST_EMBEDDED_BYTES = 2**14


def inline_placement(body: Graph, tuning: Tuning) -> Placement | None:
    """For a body that stays on one CPU device.

    XLA's threads would compete with those of the kernels, so it gets them only for much work.
    """
    if tuning.platform != "cpu" or not tuning.is_local:
        return None
    nodes = list(body.walk())
    own = estimate(sum(map(kernel_work, nodes)))
    rest = running_cost(node for node in nodes if not (is_kernel(node) or rule_of(node).reshapes))
    helpers = min(usable_cores(), tuning.threads or MOST_THREADS) - 1
    if isinstance(rest, int) and (own or rest <= _BRIEF):
        device = own_device(has_threads=rest > _TINY and rest * helpers > own)
    else:
        device = own_device(has_threads=True)
    return device and _placement(device)


class InlineBody:
    """A body for such calls. Each weight is a constant, an argument, or known to commands alone."""

    def __init__(
        self, body: Graph, weights: Mapping[Value, jax.Array], *, has_commands: bool
    ) -> None:
        self._views = {value: np.asarray(weight) for value, weight in weights.items()}
        has_commands = has_commands and sum(map(is_kernel, body.nodes)) > 1
        self.recording = record_commands(body, weights) if has_commands else None
        self._is_bucket = any(node.op == BOUNDED_KERNEL for node in body.nodes)
        self.graph = self.recording.graph if self.recording else body

        read = {value: self._views[value] for value in self.graph.captures if value in weights}
        self._constants = {
            value: view
            for value, view in read.items()
            if view.nbytes <= MOST_EMBEDDED_BYTES and view.dtype.kind in "fiu"
        }
        self._arguments = {v: view for v, view in read.items() if v not in self._constants}
        passed = [*self._arguments, *([self.recording.addresses] if self.recording else [])]
        self.parameters = *self._constants, *passed
        self.specs = [
            jax.ShapeDtypeStruct(x.shape, x.dtype) for x in (read.get(v, v) for v in passed)
        ]

    def with_constants(self, arguments: Sequence[Any]) -> list[Any]:
        return [*self._constants.values(), *arguments]

    def without_lent(self, inputs: Sequence[Any]) -> list[Any]:
        lent = self.recording.lent if self.recording else ()
        return [None if index in lent else x for index, x in enumerate(inputs)]

    def arguments(self, placement: Placement) -> list[jax.Array]:
        """This waits for the kernels' machine code, so it is best left for last."""
        self._table = CommandTable(self.graph, self._views)
        return [placement.hold(view) for view in self._arguments.values()]

    def run(
        self, call: Callable[..., T], workspace: Workspace, weights: Any, inputs: Any, *rest: Any
    ) -> T:
        """Lend the commands an arena and the inputs that only they read. `call` must wait."""
        assert self.recording is not None
        lent = [np.ascontiguousarray(inputs[index]) for index in self.recording.lent]
        arena = workspace.take_arena(self.recording.arena_bytes, self._is_bucket)
        try:
            count_call(1)
            addresses = [self._table.address, arena.address, *[x.ctypes.data for x in lent]]
            inputs = self.without_lent(inputs) if lent else inputs
            return call([*weights, np.array(addresses, np.int64)], inputs, *rest)
        finally:
            count_call(-1)
            workspace.give_back(arena)


@cache
def _placement(device: Device) -> Placement:
    return _InlinePlacement(device)


class _InlinePlacement(Placement):
    """Arrays pass between the clients as NumPy views."""

    def receive(self, arrays: Any) -> Any:
        return viewed(arrays)

    def release(self, arrays: Any) -> Any:
        return viewed(arrays, fresh_view)


def viewed(items: Sequence[Any], view: Callable[[Any], NDArray] = np.asarray) -> list[Any]:
    """With NumPy views in place of the arrays. This is faster than jax.tree.map."""
    return [viewed(x, view) if type(x) is list else x if x is None else view(x) for x in items]
