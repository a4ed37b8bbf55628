"""Direct calls that run command buffers. XLA has no part in one that needs nothing else."""

import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.storage import address_of
from onnxjit.compiler.ir.types import NDArray
from onnxjit.lowering.cpu.call import BOUNDED_KERNEL
from onnxjit.lowering.cpu.commands import CommandTable, row_runner
from onnxjit.passes.cpu.commands import Alias, Recording, record_commands
from onnxjit.passes.cpu.interpreting import calls_to_interpret

from ..jitted import Jitted
from ..target import Target
from .inline import inline_placement
from .interpreted import Interpreted, interpreted
from .workspace import LARGE_BYTES, Workspace


class Recorded:
    def __init__(
        self,
        recording: Recording,
        rest: Jitted | Interpreted | None,
        weights: Mapping[Value, jax.Array],
        workspace: Workspace,
    ) -> None:
        self.interim_calls = rest.interim_calls if rest else 0
        self._recording, self._rest, self._workspace = recording, rest, workspace
        self._table = CommandTable(recording.rows, {v: np.asarray(w) for v, w in weights.items()})
        if not isinstance(rest, Jitted):
            self._run_row = row_runner(recording.rows[0][0].call.attrs["kernel"].isa)
        self._pack = struct.Struct(f"{2 + len(recording.lent) + len(recording.results)}q").pack
        is_bucket = any(each.call.op == BOUNDED_KERNEL for row in recording.rows for each in row)
        self._arena = recording.arena_bytes, is_bucket
        self.unpadded = recording.unpadded
        outputs = [y for y, _ in recording.outputs]
        self._results = [
            (y.shape, y.dtype, outputs.index(y) if y in recording.unpadded else None)
            for y in recording.results
        ]
        roots = [*recording.results, *(recording.rest.outputs if recording.rest else ())]
        self._outputs = [(roots.index(at.root), _part(y, at)) for y, at in recording.outputs]
        self.needs_much_memory = recording.arena_bytes >= LARGE_BYTES or bool(
            rest and rest.needs_much_memory
        )

    def __call__(
        self, inputs: Sequence[Any], run_seed: Any, shapes: Sequence[Any] = ()
    ) -> list[Any]:
        """In a bucket, `shapes` has the true one of each compact output."""
        fresh = self._workspace.results.fresh
        results: list[Any] = [
            fresh((shapes and output is not None and shapes[output]) or shape, dtype)
            for shape, dtype, output in self._results
        ]
        lent = [np.ascontiguousarray(inputs[index]) for index in self._recording.lent] + results
        arena = self._workspace.take_arena(*self._arena)
        try:
            addresses = self._pack(self._table.address, arena.address, *map(address_of, lent))
            if self._rest is None:
                self._run_row(addresses, 0, b"", b"")
            else:
                kept = [inputs[index] for index in self._recording.kept]
                results += self._rest([np.frombuffer(addresses, np.int64), *kept], run_seed)
        finally:
            self._workspace.give_back(arena)
        return [part(results[index]) if part else results[index] for index, part in self._outputs]


def record(
    body: Graph,
    weights: Mapping[Value, jax.Array],
    inputs: Sequence[Any],
    target: Target,
    *,
    for_good: bool,
) -> Recorded | None:
    """With nothing, NumPy or XLA around the rows. None if XLA has to run the whole body."""
    recording, workspace = record_commands(body, weights), target.workspace
    if (rest := recording.rest) is None:
        return Recorded(recording, None, weights, workspace)
    if not recording.rows:
        return None
    calls = calls_to_interpret(rest, recording.work)
    if in_numpy := interpreted(rest, weights, calls, for_good=for_good):
        return Recorded(recording, in_numpy, weights, workspace)
    if (inline := inline_placement(body, target.tuning)) is None:
        return None
    given = [rest.inputs[0], *(inputs[index] for index in recording.kept)]
    return Recorded(recording, Jitted(rest, weights, given, target, inline), weights, workspace)


def _part(output: Value, at: Alias) -> Callable[[NDArray], NDArray] | None:
    """How to take an output from the array that it lies in, unless it is that."""
    if output is at.root:
        return None
    shape: Any = output.shape
    return lambda root: np.ndarray(shape, root.dtype, root, at.offset)
