"""Rules that trace the standard's own definition of an operator."""

from __future__ import annotations

from collections import ChainMap
from typing import Any

from onnxjit.compiler.functions import function_body
from onnxjit.compiler.ir import Node, Value
from onnxjit.compiler.schemas import find_schema
from onnxjit.compiler.types import TensorType

from .interpreter import Interpreter
from .registry import RULES, Rule


def standard_function(name: str, *, static: str = "") -> None:
    """Register such a rule. `static` names the inputs, as in the schema, that decide a size."""
    schema = find_schema(name)
    assert schema is not None
    known = frozenset(map([formal.name for formal in schema.inputs].index, static.split()))

    def describe(index: int, operand: Any) -> Value | None:
        if operand is None:
            return None
        if index in known:
            return Value.stored("", operand)
        return Value("", TensorType(operand.dtype, operand.shape))

    def rule(*operands: Any, node: Node, **attrs: Any) -> tuple[Any, ...]:
        body = function_body(node, [describe(*item) for item in enumerate(operands)])
        traced = (x for index, x in enumerate(operands) if x is not None and index not in known)
        env = ChainMap(dict(zip(body.inputs, traced, strict=True)))
        results = iter(Interpreter(body, RULES).run(body, env))
        return tuple(value and next(results) for value in node.outputs)

    RULES[name] = Rule(rule, static=known, takes_node=True)
