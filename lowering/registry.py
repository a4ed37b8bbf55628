"""Operator rules: plain functions from operands and attributes to results.

Operands are positional, None where omitted. Attributes are keywords, defaults filled in.
Two parameter names are special:

- `xp`, first: the rule is written for both NumPy and `jax.numpy`, and gets the one to use.
  Such a rule folds without compiling anything.
- `outputs`, a keyword: the number of outputs that the node asks for.

A rule raises ValueError for operands that make no sense and NotImplementedError for what it
cannot do; the interpreter adds the node.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from onnxjit.compiler.ir import Node, Value

# In a rule that takes `xp`: the module, and an array of that module.
Namespace: TypeAlias = Any
Tensor: TypeAlias = Any
Ints: TypeAlias = Sequence[int]

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    # Operands that must be known at trace time. They arrive as NumPy arrays.
    static: frozenset[int] = frozenset()
    # Operands that arrive as NumPy arrays if they are known, and traced if not.
    inspected: frozenset[int] = frozenset()
    # Whether the result depends on the operand's shape alone.
    shape_only: bool = False
    takes_xp: bool = False
    takes_outputs: bool = False

    def call(self, node: Node, xp: Namespace, operands: Sequence[Any], **attrs: Any) -> list[Any]:
        """The results, one for each output of the node. `attrs` replace the node's own."""
        attrs = {**node.attrs, **attrs}
        if self.takes_outputs:
            attrs["outputs"] = len(node.outputs)
        result = self.function(*[xp][: self.takes_xp], *operands, **attrs)
        results = list(result) if isinstance(result, tuple) else [result]
        if len(results) < len(node.outputs):
            raise ValueError(f"it has {len(results)} results, not {len(node.outputs)}")
        return results[: len(node.outputs)]


Rules: TypeAlias = Mapping[str, Rule]

RULES: dict[str, Rule] = {}


def op(
    name: str, *, static: str = "", inspects: str = "", shape_only: bool = False
) -> Callable[[F], F]:
    """Register the rule of an operator. `static` and `inspects` list parameter names."""

    def register(function: F) -> F:
        parameters = list(inspect.signature(function).parameters)
        operands = [parameter for parameter in parameters if parameter != "xp"]
        assert name not in RULES, f"{name} has two rules"
        RULES[name] = Rule(
            function,
            static=frozenset(map(operands.index, static.split())),
            inspected=frozenset(map(operands.index, inspects.split())),
            shape_only=shape_only,
            takes_xp="xp" in parameters,
            takes_outputs="outputs" in parameters,
        )
        return function

    return register


def is_pure(node: Node) -> bool:
    """Whether the node is known to be a function of its inputs, which can be run by itself."""
    return node.op in RULES and not node.subgraphs


def static_operands(node: Node) -> list[Value]:
    return _pick(node, RULES[node.op].static) if node.op in RULES else []


def inspected_operands(node: Node) -> list[Value]:
    return _pick(node, RULES[node.op].inspected) if node.op in RULES else []


def _pick(node: Node, indices: frozenset[int]) -> list[Value]:
    return [value for index, value in enumerate(node.inputs) if value and index in indices]
