"""Running a graph a node at a time in NumPy, where that is sooner done than compiling it."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import is_float
from onnxjit.lowering.evaluation import naming_errors
from onnxjit.lowering.randomness import drawing_from
from onnxjit.lowering.registry import rule_of


class Steps:
    """`run` adds the nodes' results to a dict that has their other operands, each under its key."""

    def __init__(self, nodes: Sequence[Node], key: Callable[[Value], Hashable]) -> None:
        def keys(values: Sequence[Value | None]) -> list[Hashable]:
            return [value and key(value) for value in values]

        values = [value for node in nodes for value in (*node.operands, *node.results)]
        self._stored = {None: None, **{key(v): v.data for v in values if v.data is not None}}
        self._steps = [(n, rule_of(n).bound(n, np), keys(n.inputs), keys(n.outputs)) for n in nodes]
        may_warn = any(value.dtype is not None and is_float(value.dtype) for value in values)
        self.run = np.errstate(all="ignore")(self._run) if may_warn else self._run

    def _run(self, env: dict[Any, Any]) -> None:
        env.update(self._stored)
        for node, function, operands, results in self._steps:
            try:
                made = function(*map(env.__getitem__, operands))
            except Exception:
                with naming_errors(node, [*map(env.get, operands)]):
                    raise
            if type(made) is np.ndarray:
                env[results[0]] = made
                continue
            for key, y in zip(results, made if isinstance(made, tuple) else [made], strict=False):
                if key is not None:
                    env[key] = y if type(y) is list else np.asarray(y)


class Interpreted:
    """In place of XLA, for what lies around the rows of a recording, or behind a cut."""

    needs_much_memory = False

    def __init__(self, graph: Graph, weights: Mapping[Value, Any], interim_calls: int) -> None:
        """After `interim_calls`, if there are any, XLA is worth its compilation."""
        self.interim_calls = interim_calls
        self._graph, self._steps = graph, Steps(graph.nodes, lambda value: value)
        self._stored = {v: np.asarray(weights.get(v, v.data)) for v in graph.captures}

    def __call__(self, inputs: Sequence[Any], run_seed: Any) -> list[Any]:
        env = self._stored | dict(zip(self._graph.inputs, map(np.asarray, inputs), strict=True))
        with nullcontext() if run_seed is None else drawing_from(run_seed):
            self._steps.run(env)
        return [env[value] for value in self._graph.outputs]


def interpreted(
    graph: Graph, weights: Mapping[Value, Any], calls: float, *, for_good: bool
) -> Interpreted | None:
    """If NumPy is the better choice for this many calls, and those are enough."""
    if calls == math.inf:
        return Interpreted(graph, weights, 0)
    return Interpreted(graph, weights, math.ceil(calls)) if calls and not for_good else None
