"""One segment, compiled for one signature."""

import itertools
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from onnxjit.compiler.ir.graph import Graph
from onnxjit.compiler.ir.types import NDArray
from onnxjit.lowering.cpu.call import is_kernel, prepare_kernels
from onnxjit.lowering.registry import is_random
from onnxjit.lowering.settings import computing_now
from onnxjit.passes.cpu.gaps import close_gaps
from onnxjit.passes.cpu.interpreting import calls_behind_a_cut
from onnxjit.passes.prologue import split_prologue

from .cpu.heap import FEWEST_NODES_TO_TRIM, trim_heap, without_collections
from .cpu.inline import inline_placement
from .cpu.interpreted import Interpreted, interpreted
from .cpu.recorded import Recorded, record
from .devices import on_automatic_axes, to_host
from .jitted import Body, Jitted, has_loop
from .target import Target

type Direct = Jitted | Recorded | Interpreted


class Executable:
    def __init__(
        self, graph: Graph, target: Target, run_seeds: Iterator[NDArray], *, is_behind_a_cut: bool
    ) -> None:
        self._prologue, self._body = split_prologue(graph)
        self._target, self._run_seeds, self._is_behind_a_cut = target, run_seeds, is_behind_a_cut
        nodes = list(self._body.walk())
        self._kernels = Counter(node.attrs["kernel"].kind for node in nodes if is_kernel(node))
        self._draws = any(map(is_random, nodes))
        self._is_large = len(nodes) >= FEWEST_NODES_TO_TRIM
        self.direct: Direct | None = None
        self._nested = Body(self._body, self._prologue.outputs, target)
        self._nestable = jax.jit(self._nested.trace)
        self._weights: list[jax.Array] | None = None
        self._lock, self._calls = threading.RLock(), itertools.count(1)

    def __call__(self, inputs: Sequence[Any], run_seed: Any = None) -> Sequence[Any]:
        return self.run(self.direct or self.prepare(inputs), inputs, run_seed)

    def run(
        self, direct: Direct, inputs: Sequence[Any], run_seed: Any, *further: Any
    ) -> Sequence[Any]:
        """With what has been prepared, which a better one may replace at any time."""
        self._target.last_plan[id(self)] = self._kernels
        if direct.interim_calls and next(self._calls) == direct.interim_calls:
            self._improve()
        if not self._draws:
            run_seed = None
        else:
            run_seed = next(self._run_seeds) if run_seed is None else to_host(run_seed)
        if not direct.needs_much_memory:
            return direct(inputs, run_seed, *further)
        with self._target.workspace.turns:
            return direct(inputs, run_seed, *further)

    def trace(self, inputs: Sequence[Any], run_seed: Any) -> Sequence[Any]:
        """Run as part of the caller's trace. Bad data raises only where it is known by now."""
        placement, can_draw = self._target.placement, run_seed is not None or not self._draws
        if can_draw and all(map(placement.has, jax.tree.leaves([inputs, run_seed]))):
            with computing_now():
                outputs = self(inputs, run_seed)
            return list(
                jax.tree.map(
                    lambda y: y if isinstance(y, jax.Array) else placement.hold(y), outputs
                )
            )
        self._target.last_plan[id(self)] = self._kernels
        weights = self._weights or self._fetch_weights(self._body)
        outputs, fault = on_automatic_axes(self._nestable, weights, inputs, run_seed)
        if not isinstance(fault, jax.core.Tracer):
            self._nested.check(fault)
        return list(outputs)

    def prepare(self, inputs: Sequence[Any], for_good: bool = False) -> Direct:
        """Compile for direct calls. Unless `for_good`, a long compilation may be put off."""
        with self._lock, without_collections(), computing_now():
            if self.direct is None or (for_good and self.direct.interim_calls):
                self.direct = self._compiled(inputs, for_good)
                if self._is_large:
                    trim_heap()
                with self._target.lock:
                    self._target.compilations += 1
            return self.direct

    def _improve(self) -> None:
        if not self._target.background.start(self.prepare, [*self._body.inputs], True):
            self._calls = itertools.count(1)

    def _compiled(self, inputs: Sequence[Any], for_good: bool) -> Direct:
        target = self._target
        # A watcher wants to find each node in the executable, and a loop may outlast its call.
        records = any(map(is_kernel, self._body.nodes))
        records = records and not (target.watchers or has_loop(self._body))
        body = close_gaps(self._body, target.tuning.threads) if records else self._body
        weights = dict(zip(self._prologue.outputs, self._fetch_weights(body), strict=True))
        if records and (recorded := record(body, weights, inputs, target, for_good=for_good)):
            return recorded
        if self._is_behind_a_cut and target.tuning.uses_kernels and not target.watchers:
            calls = calls_behind_a_cut(body)
            if in_numpy := interpreted(body, weights, calls, for_good=for_good):
                return in_numpy
        return Jitted(body, weights, inputs, target, inline_placement(body, target.tuning))

    def _fetch_weights(self, body: Graph) -> list[jax.Array]:
        """The body's kernels are compiled meanwhile."""
        with self._lock:
            prepare_kernels(body.walk())
            if self._weights is None:
                self._weights = self._target.store.fetch(self._prologue)
            return self._weights
