"""Finding everything in a graph that cannot be lowered, so that one error lists it all."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from onnxjit.compiler.errors import UnsupportedError
from onnxjit.compiler.ir import Graph, Node
from onnxjit.compiler.schemas import find_schema
from onnxjit.compiler.text import quote
from onnxjit.compiler.types import TensorType, Type, UnknownType, dtype_name

from .registry import Rules

_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
_DTYPES = frozenset(map(np.dtype, _PLAIN.split()))


def check_supported(graph: Graph, rules: Rules) -> None:
    users: defaultdict[str, list[str]] = defaultdict(list)
    for value in (*graph.inputs, *graph.outputs):
        if problem := _type_problem(value.type):
            users[problem].append(f"value {value}")
    for node in graph.walk():
        for problem in _problems(node, rules):
            users[problem].append(repr(node))
    if users:
        lines = [
            f"  {problem}: {first}" + (f" and {len(others)} more" if others else "")
            for problem, (first, *others) in sorted(users.items())
        ]
        raise UnsupportedError(
            "\n".join(["the model needs what onnxjit does not support:", *lines])
        )


def _problems(node: Node, rules: Rules) -> set[str]:
    if node.op not in rules:
        return {f"operator {quote(node.op)}"}
    schema = find_schema(node.op)
    strange = node.attrs.keys() - schema.attribute_kinds.keys() if schema else ()
    types = (_type_problem(value.type) for value in (*node.operands, *node.results))
    return {*(f"attribute {quote(name)} of {node.op}" for name in strange), *filter(None, types)}


def _type_problem(type: Type) -> str | None:
    if isinstance(type, TensorType):
        return None if type.dtype in _DTYPES else f"element type {dtype_name(type.dtype)}"
    return None if isinstance(type, UnknownType) else f"type {type}"
