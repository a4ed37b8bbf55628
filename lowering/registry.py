"""One record for each operator: all that the compiler knows of it.

Its numeric rule is a plain function from operands and attributes to results.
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

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.types import DType, Shape, Type, is_float, lives_on_host

from .axes import AxisMap, parse_axes

# In a rule that takes `xp`: the module, and an array of that module.
type Namespace = Any
type Tensor = Any
type Ints = Sequence[int]

type Axes = str | Callable[[Node], str | None] | None
type ContentsRule = Callable[[Node], Any]


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]

    # Operands that must be known at trace time. They arrive as NumPy arrays.
    static: frozenset[int] = frozenset()
    # Operands that arrive as NumPy arrays if they are known, and traced if not.
    inspected: frozenset[int] = frozenset()
    # Operands that are weights even if they hold one element, and operands that never are.
    parameters: frozenset[int] = frozenset()
    statistics: frozenset[int] = frozenset()

    # One shape for all the outputs, or a list with one for each. By default ONNX infers them.
    shape: Callable[[Node], Shape | list[Shape]] | None = None
    # In place of that, where no schema fixes the outputs' dtypes, or where they are no tensors.
    types: Callable[[Node], Sequence[Type]] | None = None
    # The elements of a small result, as dims.
    contents: ContentsRule | None = None
    # From the shapes of two operands and the result, dims whose product is its multiply-adds.
    work: Callable[[Shape, Shape, Shape], Shape] | None = None
    # In place of that, where attributes decide it: as many for each row of its first operand.
    work_per_row: Callable[[Node], int] | None = None

    # Its axis map, as `axes.py` describes. The node may decide that, or that there is none.
    axes: Axes = None
    # An element that changes nothing along the axes that are not carried, perhaps by dtype.
    identity: int | Callable[[DType], Any] | None = None
    # It broadcasts all its operands, or has one and takes the rest as parameters.
    elementwise: Literal["broadcasting", "unary"] | None = None
    # Its result has the first operand's elements, in the same order.
    reshapes: bool = False
    commutes: bool = False
    # It reads only some rows of its first operand.
    looks_up: bool = False
    # For an output, the operand that it begins with along its last axis but one, if it is longer.
    extends: Mapping[int, int] | None = None
    # It rearranges a list, and touches no tensor.
    edits_list: bool = False
    # Its result depends on the operand's shape alone.
    shape_only: bool = False
    # It is written for NumPy alone, because it is about text or files.
    host: bool = False
    # It takes NumPy's arrays too, as every rule with `xp` does, and then compiles nothing.
    numpy: bool = False
    random: bool = False
    # It can fail on the elements of its first operand.
    checks_first: bool = False
    # It can fail on integers in its second operand, but not on this one.
    harmless: int | None = None
    # The last bit of its operands, or of some, can change the result by a step or make it NaN.
    steps: bool | Callable[[Node], Sequence[Value]] = False
    # It sums floats in no fixed order, so the last bit of its result is arbitrary.
    sums: bool = False
    # It takes many steps for each element of its first operand.
    sorts: bool = False

    takes_xp: bool = False
    takes_outputs: bool = False
    takes_node: bool = False

    def bound(self, node: Node, xp: Namespace, **attrs: Any) -> Callable[..., Any]:
        """The function of the node's operands alone. `attrs` replace the node's own."""
        attrs = {**node.attrs, **attrs}
        if self.takes_outputs:
            attrs["outputs"] = len(node.outputs)
        if self.takes_node:
            attrs["node"] = node
        return partial(self.function, *[xp][: self.takes_xp], **attrs)

    def call(self, node: Node, xp: Namespace, operands: Sequence[Any], **attrs: Any) -> list[Any]:
        """The results, one for each output of the node."""
        result = self.bound(node, xp, **attrs)(*operands)
        results = list(result) if isinstance(result, tuple) else [result]
        if len(results) < len(node.outputs):
            raise ValueError(f"it has {len(results)} results, not {len(node.outputs)}")
        return results[: len(node.outputs)]


type Rules = Mapping[str, Rule]

RULES: dict[str, Rule] = {}
# Of a custom operator nothing is known.
_NO_TRAITS = Rule(NotImplementedError)

_ELEMENTWISE_AXES: dict[str, Axes] = {
    "broadcasting": lambda node: "...," * len(node.inputs) + "->...",
    "unary": "...->...",
}

PADDED = INTERNAL + "Padded"
# From a node's attributes, the axis of each output whose size data decides, if there is one.
type SizedAxes = Callable[[Mapping[str, Any]], Sequence[int | None]]
DATA_SIZED: dict[str, SizedAxes] = {}


def op[F: Callable[..., Any]](name: str, **fields: Any) -> Callable[[F], F]:
    """Register an operator with these fields of its record. Operands go by parameter name."""

    def register(function: F) -> F:
        parameters = list(inspect.signature(function).parameters)
        operands = [parameter for parameter in parameters if parameter != "xp"]
        record = dict(fields)
        for special in ("xp", "outputs", "node"):
            record[f"takes_{special}"] = special in parameters
        record.setdefault("numpy", record["takes_xp"])
        for field in ("static", "inspected", "parameters", "statistics"):
            record[field] = frozenset(map(operands.index, fields.get(field, "").split()))
        if kind := fields.get("elementwise"):
            record["axes"] = _ELEMENTWISE_AXES[kind]
        assert name not in RULES, f"{name} has two rules"
        RULES[name] = Rule(function, **record)
        return function

    return register


def data_sized[F: Callable[..., Any]](
    name: str, axes: SizedAxes, **fields: Any
) -> Callable[[F], F]:
    """Register the rule of an operator whose results have a size that data decides.

    The rule returns that size, an int64 vector of one element, and then the results padded at
    the end of `axes` to the most that they can hold. A later segment cuts the padding off.
    """
    DATA_SIZED[name] = axes
    return op(PADDED + name, **fields)


def rule_of(node: Node) -> Rule:
    return RULES.get(node.op, _NO_TRAITS)


def operators(has_trait: Callable[[Rule], object]) -> tuple[str, ...]:
    return tuple(name for name, rule in RULES.items() if has_trait(rule))


def is_pure(node: Node) -> bool:
    """Whether the node is known to be a function of its inputs, which can be run by itself."""
    return node.op in RULES and not node.subgraphs and not is_random(node)


def axis_map(node: Node) -> AxisMap | None:
    axes = rule_of(node).axes
    equation = axes(node) if callable(axes) else axes
    return None if equation is None else parse_axes(equation, node.inputs, node.outputs)


def is_random(node: Node) -> bool:
    if node.op == "Dropout":
        training = node.optional(2)
        return training is not None and (training.constant is None or bool(training.constant.any()))
    return rule_of(node).random


def harmless_operand(node: Node) -> int | None:
    """If the node can fail on its second operand, a number on which it cannot."""
    if (number := rule_of(node).harmless) is None:
        return None
    dtype = node.input(1).dtype
    return None if dtype is not None and is_float(dtype) else number


def runs_on_host(node: Node) -> bool:
    if rule_of(node).host:
        return True
    return any(lives_on_host(value.type) for value in (*node.operands, *node.results))


def static_operands(node: Node) -> list[Value]:
    return operands_at(node, rule_of(node).static)


def inspected_operands(node: Node) -> list[Value]:
    return operands_at(node, rule_of(node).inspected)


def operands_at(node: Node, indices: frozenset[int]) -> list[Value]:
    return [value for index, value in enumerate(node.inputs) if value and index in indices]
