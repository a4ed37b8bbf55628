"""Running a graph a node at a time in NumPy, where that is sooner done than compiling it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import UNKNOWN, is_float
from onnxjit.lowering.evaluation import naming_errors
from onnxjit.lowering.registry import rule_of

# A runner takes a graph's inputs and the seed of a run. It is compiled for samples of those.
_Runner: TypeAlias = Callable[[Sequence[Any], Any], Sequence[Any]]
_Compile: TypeAlias = Callable[[Graph, Sequence[Any]], _Runner]

_RUN_SEED = Value("run_seed", UNKNOWN)


class Steps:
    """`run` adds the nodes' results to a dict that has their other operands, each under its key."""

    def __init__(
        self,
        nodes: Sequence[Node],
        key: Callable[[Value], Hashable],
        compile: _Compile | None = None,
    ) -> None:
        """With `compile`, a node whose rule needs JAX is compiled by itself."""

        def keys(values: Sequence[Value | None]) -> list[Hashable]:
            return [value and key(value) for value in values]

        values = [value for node in nodes for value in (*node.operands, *node.results)]
        self._stored = {None: None, **{key(v): v.data for v in values if v.data is not None}}
        self._steps = []
        for node in nodes:
            function, arguments = rule_of(node).bound(node, np), node.inputs
            if compile and not rule_of(node).numpy:
                function, arguments = _alone(node, compile)
            self._steps.append((node, function, keys(arguments), keys(node.outputs)))
        may_warn = any(value.dtype is not None and is_float(value.dtype) for value in values)
        self.run = np.errstate(all="ignore")(self._run) if may_warn else self._run

    def _run(self, env: dict[Any, Any]) -> None:
        env.update(self._stored)
        for node, function, operands, results in self._steps:
            try:
                made = function(*map(env.__getitem__, operands))
            except Exception:
                with naming_errors(node, [*map(env.get, operands[-len(node.inputs) :])]):
                    raise
            if type(made) is np.ndarray:
                env[results[0]] = made
                continue
            for key, y in zip(results, made if isinstance(made, tuple) else [made], strict=False):
                if key is not None:
                    env[key] = y if type(y) is list else np.asarray(y)


def _alone(node: Node, compile: _Compile) -> tuple[Callable[..., Any], tuple[Value | None, ...]]:
    """The node as a function, and its arguments."""
    positions = {x: index for index, x in enumerate(node.inputs) if x and x.data is None}
    runner = compile(Graph(node.name, (*positions,), node.results, (node,)), [*positions])

    def run(run_seed: Any, *inputs: Any) -> tuple[Any, ...]:
        return tuple(runner([inputs[index] for index in positions.values()], run_seed))

    return run, (_RUN_SEED, *node.inputs)


class Interpreted:
    """In place of XLA's executable for what lies around the rows of a recording."""

    needs_much_memory = False

    def __init__(self, graph: Graph, weights: Mapping[Value, Any], compile: _Compile) -> None:
        self._graph, self._steps = graph, Steps(graph.nodes, lambda value: value, compile)
        self._stored = {v: np.asarray(weights.get(v, v.data)) for v in graph.captures}

    def __call__(self, inputs: Sequence[Any], run_seed: Any) -> list[Any]:
        env = {**self._stored, _RUN_SEED: run_seed}
        env.update(zip(self._graph.inputs, map(np.asarray, inputs), strict=True))
        self._steps.run(env)
        return [env[value] for value in self._graph.outputs]
