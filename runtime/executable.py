"""One segment, jitted for one signature."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.errors import InputError
from onnxjit.compiler.ir import Graph
from onnxjit.compiler.types import NDArray
from onnxjit.lowering.interpreter import trace
from onnxjit.lowering.registry import is_random
from onnxjit.passes.prologue import split_prologue

from .target import Target

# XLA stops at 256-bit vectors by default, even where the CPU has wider ones.
_COMPILER_OPTIONS: dict[str, dict[str, Any]] = {"cpu": {"xla_cpu_prefer_vector_width": 512}}


class Executable:
    def __init__(self, graph: Graph, target: Target, entropies: Iterator[NDArray]) -> None:
        prologue, body = split_prologue(graph)
        self._weights = target.store.fetch(prologue)
        self._sharding = jax.sharding.make_single_device_sharding(target.device)
        self._options = _COMPILER_OPTIONS.get(target.device.platform)
        self._compiled: jax.stages.Compiled | None = None
        self._lock = threading.Lock()
        self._faults = faults = list[str]()
        self._entropies = entropies
        self._target, self._draws = target, any(map(is_random, body.walk()))

        def function(
            weights: Sequence[Any], inputs: Sequence[Any], entropy: Any
        ) -> tuple[Any, Any]:
            arguments = zip((*prologue.outputs, *body.inputs), (*weights, *inputs), strict=True)
            outputs, log = trace(body, target.rules, dict(arguments), entropy)
            faults[:] = log.messages
            return outputs, log.code

        self._function = function
        self._nestable = jax.jit(function)

    def __call__(self, inputs: Sequence[Any]) -> Sequence[Any]:
        compiled = self._compiled or self.prepare(inputs)
        entropy = next(self._entropies) if self._draws else None
        outputs: Sequence[Any]
        outputs, fault = compiled(self._weights, inputs, entropy)
        if fault is not None and (code := fault.item()):
            raise InputError(self._faults[code - 1])
        return outputs

    def trace(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """Run as part of the caller's trace, where nothing can raise."""
        outputs: Sequence[Any] = self._nestable(self._weights, inputs, None)[0]
        return outputs

    def prepare(self, inputs: Sequence[Any]) -> jax.stages.Compiled:
        with self._lock:
            if self._compiled is None:
                placed = jax.jit(
                    self._function, in_shardings=self._sharding, out_shardings=self._sharding
                )
                # From shapes, since a weakly typed sample would promote differently.
                specs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), inputs)
                entropy = jax.ShapeDtypeStruct((3,), np.uint32) if self._draws else None
                self._compiled = placed.lower(self._weights, specs, entropy).compile(self._options)
                with self._target.lock:
                    self._target.compilations += 1
            return self._compiled
