"""Calls like earlier ones, which go through their segments without checks or conversions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from onnxjit.compiler.ir.graph import Graph, Node
from onnxjit.compiler.ir.types import TensorType
from onnxjit.lowering.ops.ml import ML
from onnxjit.lowering.registry import rule_of
from onnxjit.passes.dynamic.segments import Kind, Segment

from ..cpu.results import own_copy
from . import Dispatcher

# From the values so far to a segment's results. None if it takes the long way.
_Step: TypeAlias = Callable[[Mapping[str, Any]], Sequence[Any] | None]


class Shortcut:
    def __init__(
        self, graph: Graph, segments: Sequence[Segment], dispatchers: Mapping[Graph, Dispatcher]
    ) -> None:
        self._outputs = [
            (value.name, isinstance(value.type, TensorType)) for value in graph.outputs
        ]
        self._steps: list[tuple[_Step, list[str]]] = []
        for segment in segments:
            if dispatcher := dispatchers.get(segment.graph):
                self._steps.append(
                    (dispatcher.run_again, [value.name for value in segment.graph.outputs])
                )
            else:
                (node,) = segment.graph.nodes
                self._steps.append(
                    (partial(_on_host, node), [v.name if v else "" for v in node.outputs])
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
        env = dict(feeds)
        with np.errstate(all="ignore") if self._steps[1:] else nullcontext():
            for step, names in self._steps:
                if (results := step(env)) is None:
                    return None
                env.update(zip(names, results, strict=True))
        return [
            own_copy(env[name]) if is_tensor else env[name] for name, is_tensor in self._outputs
        ]


def _on_host(node: Node, env: Mapping[str, Any]) -> Sequence[Any] | None:
    """If it fails, the long way names the cause."""
    try:
        results = rule_of(node).call(node, np, [x and env.get(x.name, x.data) for x in node.inputs])
    except Exception:
        return None
    return [y if isinstance(y, list) else np.asarray(y) for y in results]
