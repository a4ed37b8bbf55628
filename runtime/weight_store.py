"""Running prologues, and keeping one copy of each result on the device."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterator

import jax

from onnxjit.compiler.ir import Graph, Value
from onnxjit.compiler.types import NDArray
from onnxjit.lowering.evaluation import evaluate
from onnxjit.passes.redundancy import computation

from .devices import Device


class WeightStore:
    """Shared by a model's executables: each has its own prologue, but most compute the same."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._recipes: dict[Hashable, int] = {}
        self._arrays: dict[int, jax.Array] = {}

    def fetch(self, prologue: Graph) -> list[jax.Array]:
        """The prologue's outputs, computing only those that are not yet on the device."""
        keys = self._identify(prologue)
        missing = [value for value in prologue.outputs if keys[value] not in self._arrays]
        with jax.core.eval_context():
            for value, data in _run(prologue.pruned(missing)):
                self._arrays[keys[value]] = jax.device_put(data, self._device)
        return [self._arrays[keys[value]] for value in prologue.outputs]

    def _identify(self, prologue: Graph) -> dict[Value, int]:
        """Number the values, so that those made the same way get the same number."""

        def number(recipe: Hashable) -> int:
            return self._recipes.setdefault(recipe, len(self._recipes))

        keys = {value: number(_fingerprint(value)) for value in prologue.captures}
        for node in prologue.nodes:
            recipe = computation(node, keys.__getitem__)
            keys.update((value, number((recipe, i))) for i, value in enumerate(node.results))
        return keys


def _fingerprint(value: Value) -> Hashable:
    if (data := value.constant) is None:
        return value.name
    return data.dtype, data.shape, hashlib.sha256(data.tobytes()).digest()


def _run(prologue: Graph) -> Iterator[tuple[Value, NDArray]]:
    """The outputs as they become ready. Intermediates are dropped after their last use."""
    outputs = set(prologue.outputs)
    env = {value: value.data for value in prologue.captures if value.data is not None}
    yield from ((value, data) for value, data in env.items() if value in outputs)
    uses = Counter(value for node in prologue.nodes for value in node.operands)
    for node in prologue.nodes:
        results = evaluate(node, [None if value is None else env[value] for value in node.inputs])
        for value, data in zip(node.outputs, results, strict=True):
            if value is not None and uses[value]:
                env[value] = data
            if value in outputs:
                yield value, data
        uses.subtract(node.operands)
        for value in node.operands:
            if not uses[value]:
                env.pop(value, None)
