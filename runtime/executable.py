"""One segment, jitted for one signature."""

from __future__ import annotations

import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.types import NDArray
from onnxjit.errors import InputError, TooLargeError, UnsupportedError
from onnxjit.lowering import xla
from onnxjit.lowering.cpu.call import is_kernel, prepare_kernels
from onnxjit.lowering.cpu.clients import keeping_denormals
from onnxjit.lowering.interpreter import named_in, trace
from onnxjit.lowering.interrupts import Interrupts
from onnxjit.lowering.registry import RULES, is_random
from onnxjit.lowering.settings import computing_now
from onnxjit.passes.prologue import split_prologue, works_on_weights
from onnxjit.text import printable

from .cpu.heap import FEWEST_NODES_TO_TRIM, trim_heap, without_collections
from .cpu.inline import MOST_EMBEDDED_BYTES, InlineBody, inline_placement
from .cpu.workspace import LARGE_BYTES, Slabs
from .devices import may_commit, on_automatic_axes, to_host
from .target import Target


class _Body:
    """A graph as a function of its weights, its inputs and a seed, to its outputs and a fault."""

    def __init__(self, graph: Graph, weights: Iterable[Value], target: Target) -> None:
        self._graph, self._parameters, self._target = graph, (*weights, *graph.inputs), target
        self._faults = list[str]()

    def trace(
        self, weights: Any, inputs: Any, run_seed: Any, interrupts: Interrupts | None = None
    ) -> tuple[Any, Any]:
        target = self._target
        inputs = jax.tree.map(target.placement.spread, inputs)
        arguments = dict(zip(self._parameters, (*weights, *inputs), strict=True))
        with jax.default_matmul_precision(target.tuning.float32_products):
            outputs, log = trace(self._graph, target.rules, arguments, run_seed, interrupts)
        self._faults = log.messages
        return outputs, log.code

    def check(self, fault: jax.Array | None) -> None:
        if fault is not None and (code := np.asarray(fault).item()):
            raise InputError(self._faults[code - 1])


class Executable:
    def __init__(self, graph: Graph, target: Target, run_seeds: Iterator[NDArray]) -> None:
        prologue, body = split_prologue(graph)
        nodes = list(body.walk())
        self._kernels = Counter(node.attrs["kernel"].kind for node in nodes if is_kernel(node))
        prepare_kernels(nodes)
        self._shared_weights = target.store.fetch(prologue)
        self._nested = _Body(body, prologue.outputs, target)
        self._nestable = jax.jit(self._nested.trace)

        self._interrupts = Interrupts() if any(node.op == "Loop" for node in nodes) else None
        self._placement = inline_placement(body, target.tuning) or target.placement
        weights = dict(zip(prologue.outputs, self._shared_weights, strict=True))
        self._inline: InlineBody | None = None
        if self._placement is not target.placement:
            # A watcher wants to find each node in the executable, and a loop may outlast its call.
            has_commands = not (target.watchers or self._interrupts)
            self._inline = InlineBody(body, weights, has_commands=has_commands)
        direct, parameters = (
            (self._inline.graph, self._inline.parameters) if self._inline else (body, weights)
        )
        self._direct, self._weights = _Body(direct, parameters, target), self._shared_weights

        self._receive: Callable[[Any], Any] = self._placement.receive
        self._compiled: jax.stages.Compiled | None = None
        self._lock = threading.Lock()
        self._target, self._run_seeds = target, run_seeds
        self._draws = any(map(is_random, nodes))
        # An interrupted call is made again, which it cannot be once it has given its slabs away.
        has_slabs = self._kernels and self._interrupts is None
        self._slabs = Slabs.needed_by(direct) if has_slabs else None
        recording = self._inline.recording if self._inline else None
        arena_bytes = recording.arena_bytes if recording else 0
        self._takes_turns = self._slabs is not None or arena_bytes >= LARGE_BYTES
        self._is_large = len(nodes) >= FEWEST_NODES_TO_TRIM
        self._on_cpu = target.placement.platform == "cpu"
        self._options = _cpu_options(body) if self._on_cpu else {}
        # Profiles tell the segments of a model apart by this.
        self._name = f"segment_{zlib.crc32(ascii([y.name for y in body.outputs]).encode()):08x}"

    def __call__(self, inputs: Sequence[Any], run_seed: Any = None) -> Sequence[Any]:
        if self._compiled is None:
            self.prepare(inputs)
        self._target.last_plan[id(self)] = self._kernels
        if self._draws:
            run_seed = next(self._run_seeds) if run_seed is None else to_host(run_seed)
        arguments = self._weights, self._receive(inputs), run_seed if self._draws else None
        try:
            if self._takes_turns:
                with self._target.workspace.turns:
                    outputs = self._run(*arguments)
            else:
                outputs = self._run(*arguments)
        except jax.errors.JaxRuntimeError as error:
            raise _refusal("run", error) from error
        released: Sequence[Any] = self._placement.release(outputs)
        return released

    def _run(self, *arguments: Any) -> Any:
        if self._inline and self._inline.recording:
            return self._inline.run(self._execute, self._target.workspace, *arguments)
        return self._execute(*arguments)

    def _execute(self, *arguments: Any) -> Any:
        compiled = self._compiled
        assert compiled is not None
        if self._slabs is not None:
            workspace, whole = self._target.workspace, self._placement.whole
            outputs, fault, _ = workspace.run(compiled, self._slabs, whole, *arguments)
        elif self._interrupts is not None:
            outputs, fault, _ = self._interrupts.run(compiled, *arguments, [])
        else:
            outputs, fault, _ = compiled(*arguments, [])
        if self._on_cpu:
            # NumPy would abort the process on reading the result of a run that has failed.
            _wait_for(outputs)
        if fault is not None:
            self._direct.check(fault)
        return outputs

    def trace(self, inputs: Sequence[Any], run_seed: Any) -> Sequence[Any]:
        """Run as part of the caller's trace. Bad data raises only where it is known by now."""
        can_draw = run_seed is not None or not self._draws
        if can_draw and all(map(self._target.placement.has, jax.tree.leaves([inputs, run_seed]))):
            with computing_now():
                outputs = self(inputs, run_seed)
            return jax.tree.map(self._target.placement.hold, outputs) if self._inline else outputs
        self._target.last_plan[id(self)] = self._kernels
        outputs, fault = on_automatic_axes(self._nestable, self._shared_weights, inputs, run_seed)
        if not isinstance(fault, jax.core.Tracer):
            self._nested.check(fault)
        return list(outputs)

    def _placed_trace(self, inputs: Sequence[Any]) -> jax.stages.Traced:
        placement, body, inline, slabs = self._placement, self._direct, self._inline, self._slabs
        interrupts = None if placement.is_mesh else self._interrupts

        def called(weights: Any, inputs: Any, run_seed: Any, _: Any) -> tuple[Any, Any, Any]:
            weights = inline.with_constants(weights) if inline else weights
            compute = partial(body.trace, weights, inputs, run_seed, interrupts)
            outputs, fault = keeping_denormals(compute) if inline else compute()
            return outputs, fault, slabs.after(outputs) if slabs else ()

        called.__name__ = self._name
        inputs = inline.without_lent(inputs) if inline else inputs
        shardings = jax.tree.map(lambda x: placement.of_input(x.shape), inputs)
        placed = jax.jit(
            called,
            in_shardings=(placement.whole, shardings, placement.whole, placement.whole),
            out_shardings=(placement.of_outputs, placement.whole, placement.whole),
            donate_argnums=3,
            keep_unused=slabs is not None,
        )
        # From shapes, since a weakly typed sample would promote differently.
        specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        run_seed = jax.ShapeDtypeStruct((3,), np.uint32) if self._draws else None
        weights = inline.specs if inline else self._weights
        return placed.trace(weights, specs, run_seed, slabs.specs if slabs else [])

    def _compile(self, inputs: Sequence[Any]) -> tuple[jax.stages.Traced, jax.stages.Compiled]:
        with xla.embedding_constants(MOST_EMBEDDED_BYTES) if self._on_cpu else nullcontext():
            traced = self._placed_trace(inputs)
            try:
                return traced, traced.lower().compile(self._options)
            except (jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:
                raise _refusal("compile", error) from error

    def prepare(self, inputs: Sequence[Any]) -> None:
        with self._lock, without_collections():
            if self._compiled is None:
                if not all(may_commit(array.dtype) for array in jax.tree.leaves(inputs)):
                    self._receive = partial(jax.tree.map, to_host)
                traced, compiled = self._compile(inputs)
                if self._inline:
                    self._weights = self._inline.arguments(self._placement)
                self._compiled = compiled
                if self._is_large:
                    trim_heap()
                for watcher in self._target.watchers:
                    watcher(traced, self._compiled)
                with self._target.lock:
                    self._target.compilations += 1


def _cpu_options(body: Graph) -> dict[str, Any]:
    # A custom operator may compute anything.
    has_atan = any(node.op == "Atan" or node.op not in RULES for node in body.walk())
    return xla.cpu_compiler_options(saves_memory=works_on_weights(body), has_atan=has_atan)


def _wait_for(outputs: Sequence[Any]) -> None:
    """They are all ready at once."""
    try:
        outputs[0].block_until_ready()
    except (IndexError, AttributeError):
        jax.block_until_ready(outputs)


def _refusal(action: str, error: Exception) -> UnsupportedError:
    node = named_in(str(error))
    subject = "the model" if node is None else f"node {node!r}"
    kind = TooLargeError if "RESOURCE_EXHAUSTED" in str(error) else UnsupportedError
    return kind(f"XLA cannot {action} {subject}: {printable(str(error)[:300])}")
