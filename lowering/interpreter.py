"""Running rules: a whole graph under a JAX trace, or one node on known data."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from onnxjit.compiler.errors import Error, InputError, ModelError, UnsupportedError
from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.compiler.schemas import has_mixed_dtypes
from onnxjit.compiler.text import printable
from onnxjit.compiler.types import NDArray, TensorType, Type, is_float

from .faults import Fault, FaultLog, current_log, recording
from .registry import RULES, Rules
from .staging import trace_time_values

Environment = ChainMap[Value, Any]


@dataclass(frozen=True)
class Subgraph:
    """What the rule of a control-flow operator gets for a graph attribute."""

    graph: Graph
    interpreter: Interpreter
    outer: Environment

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        scope = self.outer.new_child(dict(zip(self.graph.inputs, inputs, strict=True)))
        return self.interpreter.run(self.graph, scope)

    def isolated(self, *inputs: Any) -> tuple[tuple[Any, ...], jax.Array]:
        """The results and the fault code, for use inside a JAX control-flow primitive."""
        with recording(FaultLog(current_log().messages)) as log:
            results = self(*inputs)
        return results, jnp.int32(0) if log.code is None else log.code


def trace(
    graph: Graph, rules: Rules, arguments: Mapping[Value, Any]
) -> tuple[tuple[Any, ...], FaultLog]:
    """Trace the graph. Stored tensors that are not among the arguments become literals."""
    with recording(FaultLog()) as log:
        return Interpreter(graph, rules).run(graph, ChainMap(dict(arguments))), log


class Interpreter:
    def __init__(self, graph: Graph, rules: Rules) -> None:
        self._rules = rules
        self._early = trace_time_values(list(graph.walk()))

    def run(self, graph: Graph, env: Environment) -> tuple[Any, ...]:
        for node in graph.nodes:
            results = self._run_node(node, env)
            env.update((v, result) for v, result in zip(node.outputs, results, strict=True) if v)
        return tuple(self._traced(value, env) for value in graph.outputs)

    def _run_node(self, node: Node, env: Environment) -> Sequence[Any]:
        rule = self._rules[node.op]
        if not self._early.isdisjoint(node.results):
            fetch = self._traced if rule.shape_only else self._known
            return evaluate(node, [fetch(value, env) if value else None for value in node.inputs])

        def operand(index: int, value: Value | None) -> Any:
            if value is None:
                return None
            if value in self._early and index in rule.static | rule.inspected:
                return self._known(value, env)
            if index in rule.static:
                raise UnsupportedError(f"{node}: inside a subgraph, data decides a size")
            return self._traced(value, env)

        operands = [operand(index, value) for index, value in enumerate(node.inputs)]
        subgraphs = {name: Subgraph(graph, self, env) for name, graph in node.subgraphs.items()}
        current_log().subject = repr(node)
        with _blaming(node, operands):
            return rule.call(node, jnp, operands, **subgraphs)

    def _known(self, value: Value, env: Environment) -> Any:
        return env[value] if value.data is None else value.data

    def _traced(self, value: Value, env: Environment) -> Any:
        item = env.get(value, value.data)
        return _literal(item) if isinstance(item, np.ndarray) else item


def _literal(data: NDArray) -> jax.Array:
    # XLA regroups float constants that it can see: (1 - x) + 1e-10 would lose the 1e-10.
    array = jnp.asarray(data)
    return jax.lax.optimization_barrier(array) if is_float(data.dtype) else array


def evaluate(node: Node, operands: Sequence[NDArray | None]) -> list[NDArray]:
    """The results of a pure node, computed now, even while a trace is under way."""
    rule = RULES[node.op]
    with _blaming(node, operands):
        if rule.takes_xp:
            with np.errstate(all="ignore"):
                return list(map(np.asarray, rule.call(node, np, operands)))

        known = rule.static | rule.inspected
        log = FaultLog()

        def compute(traced: dict[int, Any]) -> tuple[list[Any], jax.Array | None]:
            with recording(log):
                merged = [traced.get(index, operand) for index, operand in enumerate(operands)]
                return rule.call(node, jnp, merged), log.code

        with jax.core.eval_context(), jax.enable_x64(True):
            results, code = jax.jit(compute)(
                {i: x for i, x in enumerate(operands) if i not in known}
            )
            if code is not None and code.item():
                raise Fault(log.messages[code.item() - 1].removeprefix(": "))
            return list(map(np.asarray, results))


@contextmanager
def _blaming(node: Node, operands: Sequence[Any]) -> Iterator[None]:
    """Turn whatever a rule raises into an error that names the node."""
    try:
        if has_mixed_dtypes(node, [getattr(operand, "dtype", None) for operand in operands]):
            raise ValueError("its operands must have the same element type")
        yield
    except Error:
        raise
    except Exception as error:
        kinds = {Fault: InputError, NotImplementedError: UnsupportedError}
        types = map(_actual_type, node.inputs, operands)
        reason = printable(str(error).partition("\n")[0])
        raise kinds.get(type(error), ModelError)(f"{node.describe(types)}: {reason}") from error


def _actual_type(value: Value | None, operand: Any) -> Type | None:
    if hasattr(operand, "dtype"):
        return TensorType(operand.dtype, operand.shape)
    return value.type if value else None
