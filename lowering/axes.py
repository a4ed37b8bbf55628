"""Axis maps: along which axes an operator treats each position by itself.

A map is written like an Einsum equation, with a term for each operand and result. A letter is an
axis that is carried: position i of a result depends only on position i of the operands that have
the letter, or on their only position. `...` is a run of carried axes, `_` an axis that is not
carried, and `*` a run of those. An operand whose term starts with `...` may lack leading axes, as
in broadcasting. An empty or missing term carries nothing.
"""

from __future__ import annotations

import string
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from onnxjit.compiler.ir.graph import Node, Value

# For each axis its label, or None if it is not carried.
Labels: TypeAlias = tuple[str | None, ...]


class AxisMap(NamedTuple):
    inputs: list[Labels]
    outputs: list[Labels]


def parse_axes(
    equation: str, inputs: Sequence[Value | None], outputs: Sequence[Value | None]
) -> AxisMap | None:
    """None unless the ranks of these values are known and fit the equation."""
    sides = []
    for terms, values in zip(equation.split("->"), (inputs, outputs), strict=True):
        pairs = zip(values, [*terms.split(","), *[""] * len(values)], strict=False)
        side = [() if value is None else _labels(term, value.rank) for value, term in pairs]
        if None in side:
            return None
        sides.append([labels or () for labels in side])
    return AxisMap(*sides)


def _labels(term: str, rank: int | None) -> Labels | None:
    before, run, after = term.partition("..." if "..." in term else "*") if term else ("", "*", "")
    if rank is None:
        return None
    if term.startswith("..."):
        after = after[max(len(after) - rank, 0) :]
    count = rank - len(before) - len(after)
    if count < 0 or (count and not run):
        return None
    # A run is numbered from its end, as broadcasting pairs axes.
    middle = [str(count - index) if run == "..." else "_" for index in range(count)]
    return tuple(None if label == "_" else label for label in (*before, *middle, *after))


def all_but_the_axis(node: Node) -> str | None:
    """The map of an operator that works along its `axis` attribute."""
    rank, axis = node.input(0).rank or 0, node.attrs["axis"]
    if not -rank <= axis < rank:
        return None
    term = "..._" + string.ascii_letters[: rank - axis % rank - 1]
    return f"{term}->{term}"


def up_to_the_axis(node: Node) -> str | None:
    """The map of one that works on the axes from its `axis` on, with operands that broadcast."""
    rank, axis = node.input(0).rank or 0, node.attrs["axis"]
    if not -rank <= axis < rank:
        return None
    terms = ",".join(["..." + "_" * (rank - axis % rank)] * 3)
    return f"{terms}->{terms}"
