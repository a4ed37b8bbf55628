"""Operator rules: plain functions from operands and attributes to results.

Operands are positional, None where omitted. Attributes are keywords, defaults filled in.
Three parameter names are special:

- `xp`, first: the rule is written for both NumPy and `jax.numpy`, and gets the one to use.
  Such a rule folds without compiling anything.
- `outputs`, a keyword: the number of outputs that the node asks for.
- `node`, a keyword: the node itself.

A sequence is a list, a map a dict, and an empty optional None. Several results are a tuple.
A node with strings or maps among its operands or results runs on the host, in NumPy, where a
tensor of strings is an array of `str` objects.

A rule raises ValueError for operands that make no sense and NotImplementedError for what it
cannot do; the interpreter adds the node.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.types import lives_on_host

from .axes import AxisMap, parse_axes

# In a rule that takes `xp`: the module, and an array of that module.
Namespace: TypeAlias = Any
Tensor: TypeAlias = Any
Ints: TypeAlias = Sequence[int]

Axes: TypeAlias = str | Callable[[Node], str | None] | None

# An elementwise operator broadcasts all its operands, or has one and takes the rest as parameters.
Elementwise: TypeAlias = Literal["broadcasting", "unary"] | None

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
    # Whether it is written for NumPy alone, because it is about text or files.
    host: bool = False
    random: bool = False
    # Its axis map, as `axes.py` describes. The node may decide that, or that there is none.
    axes: Axes = None
    elementwise: Elementwise = None
    takes_xp: bool = False
    takes_outputs: bool = False
    takes_node: bool = False

    def call(self, node: Node, xp: Namespace, operands: Sequence[Any], **attrs: Any) -> list[Any]:
        """The results, one for each output of the node. `attrs` replace the node's own."""
        attrs = {**node.attrs, **attrs}
        if self.takes_outputs:
            attrs["outputs"] = len(node.outputs)
        if self.takes_node:
            attrs["node"] = node
        result = self.function(*[xp][: self.takes_xp], *operands, **attrs)
        results = list(result) if isinstance(result, tuple) else [result]
        if len(results) < len(node.outputs):
            raise ValueError(f"it has {len(results)} results, not {len(node.outputs)}")
        return results[: len(node.outputs)]


Rules: TypeAlias = Mapping[str, Rule]

RULES: dict[str, Rule] = {}

_ELEMENTWISE_AXES: dict[str, Axes] = {
    "broadcasting": lambda node: "...," * len(node.inputs) + "->...",
    "unary": "...->...",
}

PADDED = INTERNAL + "Padded"
# From a node's attributes, the axis of each output whose size data decides, if there is one.
SizedAxes: TypeAlias = Callable[[Mapping[str, Any]], Sequence[int | None]]
DATA_SIZED: dict[str, SizedAxes] = {}


def op(
    name: str,
    *,
    static: str = "",
    inspects: str = "",
    shape_only: bool = False,
    host: bool = False,
    random: bool = False,
    axes: Axes = None,
    elementwise: Elementwise = None,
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
            host=host,
            random=random,
            axes=_ELEMENTWISE_AXES[elementwise] if elementwise else axes,
            elementwise=elementwise,
            takes_xp="xp" in parameters,
            takes_outputs="outputs" in parameters,
            takes_node="node" in parameters,
        )
        return function

    return register


def data_sized(name: str, axes: SizedAxes, *, static: str = "") -> Callable[[F], F]:
    """Register the rule of an operator whose results have a size that data decides.

    The rule returns that size, an int64 vector of one element, and then the results padded at
    the end of `axes` to the most that they can hold. A later segment cuts the padding off.
    """
    DATA_SIZED[name] = axes
    return op(PADDED + name, static=static)


def is_pure(node: Node) -> bool:
    """Whether the node is known to be a function of its inputs, which can be run by itself."""
    return node.op in RULES and not node.subgraphs and not is_random(node)


def axis_map(node: Node) -> AxisMap | None:
    axes = RULES[node.op].axes if node.op in RULES else None
    equation = axes(node) if callable(axes) else axes
    return None if equation is None else parse_axes(equation, node.inputs, node.outputs)


def is_random(node: Node) -> bool:
    if node.op == "Dropout":
        training = node.optional(2)
        return training is not None and (training.constant is None or bool(training.constant.any()))
    return node.op in RULES and RULES[node.op].random


def runs_on_host(node: Node) -> bool:
    if node.op in RULES and RULES[node.op].host:
        return True
    return any(lives_on_host(value.type) for value in (*node.operands, *node.results))


def static_operands(node: Node) -> list[Value]:
    return _pick(node, RULES[node.op].static) if node.op in RULES else []


def inspected_operands(node: Node) -> list[Value]:
    return _pick(node, RULES[node.op].inspected) if node.op in RULES else []


def _pick(node: Node, indices: frozenset[int]) -> list[Value]:
    return [value for index, value in enumerate(node.inputs) if value and index in indices]
