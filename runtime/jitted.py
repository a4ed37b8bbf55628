"""A body as JAX traces it, and as XLA compiles and runs it for direct calls."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.errors import InputError, TooLargeError, UnsupportedError
from onnxjit.lowering import xla
from onnxjit.lowering.interpreter import named_in, trace
from onnxjit.lowering.interrupts import Interrupts
from onnxjit.lowering.registry import is_random
from onnxjit.passes.prologue import works_on_weights
from onnxjit.text import printable

from .cpu.inline import MOST_EMBEDDED_BYTES, inline_weights
from .cpu.workspace import Slabs
from .devices import Placement
from .target import Target


class Body:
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


class Jitted:
    interim_calls = 0

    def __init__(
        self,
        body: Graph,
        weights: Mapping[Value, jax.Array],
        inputs: Sequence[Any],
        target: Target,
        inline: Placement | None,
    ) -> None:
        """`inline` is the placement for a call that runs in the caller's thread."""
        self._target, self._placement = target, inline or target.placement
        values, self._constants, self._weights = (
            inline_weights(body, weights, inline)
            if inline
            else ([*weights], [], [*weights.values()])
        )
        self._body, self._draws = Body(body, values, target), any(map(is_random, body.walk()))
        self._interrupts = Interrupts() if has_loop(body) else None
        # An interrupted call is made again, which it cannot be once it has given its slabs away.
        self._slabs = None if self._interrupts else Slabs.needed_by(body)
        self.needs_much_memory = self._slabs is not None
        self._on_cpu = target.placement.platform == "cpu"
        self._options = (
            xla.cpu_compiler_options(saves_memory=works_on_weights(body)) if self._on_cpu else {}
        )
        # Profiles tell the segments of a model apart by this.
        self._name = f"segment_{zlib.crc32(ascii([y.name for y in body.outputs]).encode()):08x}"
        self._compile(inputs)

    def _compile(self, inputs: Sequence[Any]) -> None:
        with xla.embedding_constants(MOST_EMBEDDED_BYTES) if self._on_cpu else nullcontext():
            traced = self._trace(inputs)
            try:
                self._compiled = traced.lower().compile(self._options)
            except (jax.errors.JaxRuntimeError, NotImplementedError, ValueError) as error:
                raise _refusal("compile", error) from error
        for watcher in self._target.watchers:
            watcher(traced, self._compiled)

    def _trace(self, inputs: Sequence[Any]) -> jax.stages.Traced:
        placement, body, slabs = self._placement, self._body, self._slabs
        interrupts = None if placement.is_mesh else self._interrupts

        def called(weights: Any, inputs: Any, run_seed: Any, _: Any) -> tuple[Any, Any, Any]:
            outputs, fault = body.trace([*self._constants, *weights], inputs, run_seed, interrupts)
            return outputs, fault, slabs.after(outputs) if slabs else ()

        called.__name__ = self._name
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
        return placed.trace(self._weights, specs, run_seed, slabs.specs if slabs else [])

    def __call__(self, inputs: Sequence[Any], run_seed: Any) -> Sequence[Any]:
        arguments = self._weights, self._placement.receive(inputs), run_seed
        try:
            with jax.enable_x64(True):
                outputs = self._execute(*arguments)
        except jax.errors.JaxRuntimeError as error:
            raise _refusal("run", error) from error
        released: Sequence[Any] = self._placement.release(outputs)
        return released

    def _execute(self, *arguments: Any) -> Any:
        compiled = self._compiled
        if self._slabs is not None:
            workspace, whole = self._target.workspace, self._placement.whole
            outputs, fault, _ = workspace.run(compiled, self._slabs, whole, *arguments)
        elif self._interrupts is not None and self._interrupts.are_checked:
            outputs, fault, _ = self._interrupts.run(compiled, *arguments, [])
        else:
            outputs, fault, _ = compiled(*arguments, [])
        if self._on_cpu:
            # NumPy would abort the process on reading the result of a run that has failed.
            _wait_for(outputs)
        if fault is not None:
            self._body.check(fault)
        return outputs


def has_loop(body: Graph) -> bool:
    return any(node.op == "Loop" for node in body.walk())


def _wait_for(outputs: Sequence[Any]) -> None:
    """They are all ready at once."""
    try:
        outputs[0].block_until_ready()
    except IndexError, AttributeError:
        jax.block_until_ready(outputs)


def _refusal(action: str, error: Exception) -> UnsupportedError:
    node = named_in(str(error))
    subject = "the model" if node is None else f"node {node!r}"
    kind = TooLargeError if "RESOURCE_EXHAUSTED" in str(error) else UnsupportedError
    return kind(f"XLA cannot {action} {subject}: {printable(str(error)[:300])}")
