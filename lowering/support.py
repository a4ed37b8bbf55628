"""Finding everything in a graph that cannot be lowered, so that one error lists it all."""

from __future__ import annotations

import inspect
from collections import defaultdict

from onnxjit.compiler.ir.graph import Graph, Node
from onnxjit.compiler.ir.schemas import find_schema
from onnxjit.compiler.read.expansions import EXPANSIONS, refusal
from onnxjit.errors import UnsupportedError
from onnxjit.text import printable, quote

from .registry import DATA_SIZED, Rule, Rules


def find_unsupported(graph: Graph, rules: Rules) -> dict[str, list[Node]]:
    """Each thing that is missing, with the nodes that need it."""
    users: defaultdict[str, list[Node]] = defaultdict(list)
    for node in graph.walk():
        for problem in _problems(node, rules):
            users[problem].append(node)
    return dict(sorted(users.items()))


def check_supported(graph: Graph, rules: Rules) -> None:
    lines = [
        f"  {problem}: {first}" + (f" and {len(others)} more" if others else "")
        for problem, (first, *others) in find_unsupported(graph, rules).items()
    ]
    if lines:
        heading = "the model needs what onnxjit does not support:"
        raise UnsupportedError("\n".join([heading, *lines]))


def _problems(node: Node, rules: Rules) -> list[str]:
    if node.op not in rules and node.op not in DATA_SIZED:
        reason = f" where {printable(refusal(node))}" if node.op in EXPANSIONS else ""
        return [f"operator {quote(node.op)}{reason}"]
    if schema := find_schema(node.op):
        strange = node.attrs.keys() - schema.attribute_kinds.keys()
    else:
        strange = {name for name in node.attrs if not _takes(rules[node.op], name)}
    return [f"attribute {quote(name)} of {quote(node.op)}" for name in strange]


def _takes(rule: Rule, attribute: str) -> bool:
    parameters = inspect.signature(rule.function).parameters.values()
    return any(p.name == attribute or p.kind is p.VAR_KEYWORD for p in parameters)
