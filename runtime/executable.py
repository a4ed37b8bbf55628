"""One segment, jitted for one signature."""

from __future__ import annotations

import threading
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.ir.graph import Graph
from onnxjit.compiler.ir.types import NDArray
from onnxjit.errors import InputError, TooLargeError, UnsupportedError
from onnxjit.lowering import xla
from onnxjit.lowering.cpu.call import is_kernel, prepare_kernels
from onnxjit.lowering.cpu.clients import keeping_denormals
from onnxjit.lowering.interpreter import named_in, trace
from onnxjit.lowering.interrupts import Interrupts
from onnxjit.lowering.registry import is_random
from onnxjit.lowering.settings import computing_now
from onnxjit.passes.prologue import split_prologue, works_on_weights
from onnxjit.text import printable

from .cpu.heap import FEWEST_NODES_TO_TRIM, trim_heap, without_collections
from .cpu.inline import MOST_EMBEDDED_BYTES, inline_placement, inline_weights
from .cpu.workspace import Slabs
from .devices import may_commit, on_automatic_axes, to_host
from .target import Target


class Executable:
    def __init__(self, graph: Graph, target: Target, run_seeds: Iterator[NDArray]) -> None:
        prologue, body = split_prologue(graph)
        self._kernels = Counter(n.attrs["kernel"].kind for n in body.walk() if is_kernel(n))
        prepare_kernels(body.walk())
        self._shared_weights = target.store.fetch(prologue)
        self._placement = inline_placement(body, target.tuning) or target.placement
        self._weights: Sequence[jax.Array | None] = self._shared_weights
        embedded: dict[int, NDArray] = {}
        if is_inline := self._placement is not target.placement:
            self._weights, embedded = inline_weights(self._shared_weights, self._placement)
        self._receive: Callable[[Any], Any] = self._placement.receive
        self._compiled: jax.stages.Compiled | None = None
        self._lock = threading.Lock()
        self._faults = faults = list[str]()
        self._target, self._run_seeds = target, run_seeds
        self._draws = any(map(is_random, body.walk()))
        self._interrupts = Interrupts() if any(n.op == "Loop" for n in body.walk()) else None
        # An interrupted call is made again, which it cannot be once it has given its slabs away.
        has_slabs = self._kernels and self._interrupts is None
        self._slabs = slabs = Slabs.needed_by(body) if has_slabs else None
        self._is_large = len(list(body.walk())) >= FEWEST_NODES_TO_TRIM
        self._on_cpu = target.placement.platform == "cpu"
        self._options = {}
        if self._on_cpu:
            self._options = xla.cpu_compiler_options(saves_memory=works_on_weights(body))

        def model(
            interrupts: Interrupts | None, weights: Any, inputs: Any, run_seed: Any
        ) -> tuple[Any, Any]:
            inputs = jax.tree.map(target.placement.spread, inputs)
            arguments = zip((*prologue.outputs, *body.inputs), (*weights, *inputs), strict=True)
            with jax.default_matmul_precision(target.tuning.float32_products):
                outputs, log = trace(body, target.rules, dict(arguments), run_seed, interrupts)
            faults[:] = log.messages
            return outputs, log.code

        interrupts = None if target.placement.is_mesh else self._interrupts

        def called(weights: Any, inputs: Any, run_seed: Any, _: Any) -> tuple[Any, Any, Any]:
            weights = [embedded.get(index, weight) for index, weight in enumerate(weights)]
            compute = partial(model, interrupts, weights, inputs, run_seed)
            outputs, fault = keeping_denormals(compute) if is_inline else compute()
            return outputs, fault, slabs.after(outputs) if slabs else ()

        # Profiles tell the segments of a model apart by this name.
        checksum = zlib.crc32(ascii([value.name for value in body.outputs]).encode())
        called.__name__ = f"segment_{checksum:08x}"
        self._function, self._nestable = called, jax.jit(partial(model, None))

    def __call__(self, inputs: Sequence[Any], run_seed: Any = None) -> Sequence[Any]:
        compiled = self._compiled or self.prepare(inputs)
        self._target.last_plan[id(self)] = self._kernels
        if self._draws:
            run_seed = next(self._run_seeds) if run_seed is None else to_host(run_seed)
        arguments = self._weights, self._receive(inputs), run_seed if self._draws else None
        try:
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
                self._check(fault)
        except jax.errors.JaxRuntimeError as error:
            raise _refusal("run", error) from error
        released: Sequence[Any] = self._placement.release(outputs)
        return released

    def trace(self, inputs: Sequence[Any], run_seed: Any) -> Sequence[Any]:
        """Run as part of the caller's trace. Bad data raises only where it is known by now."""
        can_draw = run_seed is not None or not self._draws
        if can_draw and all(map(self._target.placement.has, jax.tree.leaves([inputs, run_seed]))):
            with computing_now():
                outputs = self(inputs, run_seed)
            is_inline = self._placement is not self._target.placement
            return jax.tree.map(self._target.placement.hold, outputs) if is_inline else outputs
        self._target.last_plan[id(self)] = self._kernels
        outputs, fault = on_automatic_axes(self._nestable, self._shared_weights, inputs, run_seed)
        if not isinstance(fault, jax.core.Tracer):
            self._check(fault)
        return list(outputs)

    def _check(self, fault: jax.Array | None) -> None:
        if fault is not None and (code := np.asarray(fault).item()):
            raise InputError(self._faults[code - 1])

    def _placed_trace(self, inputs: Sequence[Any]) -> jax.stages.Traced:
        placement = self._placement
        shardings = jax.tree.map(lambda x: placement.of_input(x.shape), inputs)
        placed = jax.jit(
            self._function,
            in_shardings=(placement.whole, shardings, placement.whole, placement.whole),
            out_shardings=(placement.of_outputs, placement.whole, placement.whole),
            donate_argnums=3,
            keep_unused=self._slabs is not None,
        )
        # From shapes, since a weakly typed sample would promote differently.
        specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
        run_seed = jax.ShapeDtypeStruct((3,), np.uint32) if self._draws else None
        return placed.trace(
            self._weights, specs, run_seed, self._slabs.specs if self._slabs else []
        )

    def prepare(self, inputs: Sequence[Any]) -> jax.stages.Compiled:
        with self._lock, without_collections():
            if self._compiled is None:
                if not all(may_commit(array.dtype) for array in jax.tree.leaves(inputs)):
                    self._receive = partial(jax.tree.map, to_host)
                with (
                    xla.embedding_constants(MOST_EMBEDDED_BYTES) if self._on_cpu else nullcontext()
                ):
                    traced = self._placed_trace(inputs)
                    try:
                        self._compiled = traced.lower().compile(self._options)
                    except (jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:
                        raise _refusal("compile", error) from error
                if self._is_large:
                    trim_heap()
                for watcher in self._target.watchers:
                    watcher(traced, self._compiled)
                with self._target.lock:
                    self._target.compilations += 1
            return self._compiled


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
