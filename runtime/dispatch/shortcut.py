"""Calls like earlier ones, which go through their segments without checks or conversions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxjit.compiler.ir.graph import Graph, Node, Value
from onnxjit.compiler.ir.types import TensorType, is_float
from onnxjit.lowering.ops.ml import ML
from onnxjit.lowering.registry import rule_of
from onnxjit.passes.dynamic.segments import Kind, Segment

from ..cpu.results import own_copy
from . import Dispatcher

# By name. None stands for an omitted operand.
_Values: TypeAlias = dict[str | None, Any]


class Shortcut:
    def __init__(
        self, graph: Graph, segments: Sequence[Segment], dispatchers: Mapping[Graph, Dispatcher]
    ) -> None:
        self._outputs = [(v.name, isinstance(v.type, TensorType)) for v in graph.outputs]
        (compiled,) = (segment for segment in segments if segment.kind is not Kind.HOST)
        self._run_again = dispatchers[compiled.graph].run_again
        self._results = [value.name for value in compiled.graph.outputs]
        position = segments.index(compiled)
        self._before, self._after = (
            _host_steps([node for segment in part for node in segment.graph.nodes])
            for part in (segments[:position], segments[position + 1 :])
        )

    @staticmethod
    def suits(graph: Graph, segments: Sequence[Segment]) -> bool:
        """One segment of tensors, with any nodes before and after it that NumPy computes."""
        compiled = [segment for segment in segments if segment.kind is not Kind.HOST]
        hosted = (rule_of(s.graph.nodes[0]) for s in segments if s.kind is Kind.HOST)
        made = {value for segment in segments for value in segment.graph.outputs}
        return (
            len(compiled) == 1
            and not compiled[0].static_inputs
            and all(
                value.dtype is not None
                for value in (*compiled[0].graph.inputs, *compiled[0].graph.outputs)
            )
            and all(rule.host or rule.takes_xp for rule in hosted)
            and made.issuperset(graph.outputs)
            and all(
                v.dtype is not None or (v.producer and v.producer.op == ML + "ZipMap")
                for v in graph.outputs
            )
        )

    def __call__(self, feeds: Mapping[str, Any]) -> list[Any] | None:
        """None if the call has to take the long way, which also names the cause of a failure."""
        env: Any = {**feeds}
        if self._before and not self._before(env):
            return None
        if (results := self._run_again(env)) is None:
            return None
        env.update(zip(self._results, results))  # noqa: B905
        if self._after and not self._after(env):
            return None
        return [
            own_copy(env[name]) if is_tensor else env[name] for name, is_tensor in self._outputs
        ]


def _host_steps(nodes: Sequence[Node]) -> Callable[[_Values], bool] | None:
    """A function that adds the nodes' results to the values, and says whether it could."""
    stored: _Values = {v.name: v.data for n in nodes for v in n.operands if v.data is not None}
    stored[None] = None
    steps = [(rule_of(n).bound(n, np), _names(n.inputs), _names(n.outputs)) for n in nodes]

    def run(env: _Values) -> bool:
        env.update(stored)
        try:
            for function, operands, results in steps:
                y = function(*map(env.__getitem__, operands))
                if type(y) is np.ndarray:
                    env[results[0]] = y
                else:
                    env.update(_named(results, y))
        except Exception:
            return False
        return True

    dtypes = (value.dtype for node in nodes for value in (*node.operands, *node.results))
    may_warn = any(dtype is not None and is_float(dtype) for dtype in dtypes)
    return (np.errstate(all="ignore")(run) if may_warn else run) if nodes else None


def _names(values: Sequence[Value | None]) -> list[str | None]:
    return [value.name if value else None for value in values]


def _named(names: Sequence[str | None], result: Any) -> _Values:
    pairs = zip(names, result if isinstance(result, tuple) else [result], strict=False)
    return {name: y if isinstance(y, list) else np.asarray(y) for name, y in pairs if name}
