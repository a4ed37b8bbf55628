"""Which nodes treat each row of their operands by itself. Rows lie along the first axis."""

from __future__ import annotations

import enum

from onnxjit.compiler.ir.dims import Dim, Expr
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.lowering.axes import AxisMap
from onnxjit.lowering.registry import axis_map, is_pure, static_operands

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Identity")


class Role(enum.Enum):
    """How a value depends on the rows: those of a batch, or the elements that NonZero selects."""

    SELECTION = enum.auto()  # NonZero's own result, with a column for each
    ROWS = enum.auto()  # each row follows from the same row alone
    ROW_NUMBERS = enum.auto()
    OWN_ROW_INDICES = enum.auto()  # ScatterND indices that stay within their row
    SIZES = enum.auto()  # a shape that has the count in it
    SHAPE_ONLY = enum.auto()  # nothing is known of its elements


def role_of(node: Node, given: list[Role | None], count: Dim) -> Role | None:
    """That of the results, from those of the operands. None if the rows are lost."""
    if not is_pure(node):
        return None
    from_sizes = node.op in ("Shape", "Size") or set(given) <= {None, Role.SIZES}
    if from_sizes and all(value.type.contents is not None for value in node.results):
        return Role.SIZES
    if not all(_has_rows(value, count) for value in node.results):
        return None
    sizing = static_operands(node)
    roles = [role for value, role in zip(node.operands, given, strict=True) if value not in sizing]
    match node.op, roles:
        case "Transpose", [Role.SELECTION]:
            return Role.ROWS
        case "Range", [] if [v.type.contents for v in node.operands] == [(0,), (count,), (1,)]:
            return Role.ROW_NUMBERS
        case op, [Role.ROW_NUMBERS] if op in _RESHAPES and node.input(0).rank:
            return Role.ROW_NUMBERS
        case "Concat", [Role.ROW_NUMBERS, *rest] if set(rest) == {Role.ROWS} and _is_last(node):
            return Role.OWN_ROW_INDICES
        case "ScatterND", [Role.ROWS, Role.OWN_ROW_INDICES, Role.ROWS]:
            return Role.ROWS
    if not set(roles) <= {None, Role.ROWS}:
        return Role.SHAPE_ONLY
    if (axes := axis_map(node)) is not None:
        by_row = _carries_rows(node, axes, given)
    else:
        by_row = _goes_by_row(node, roles) and _line_up(node, given)
    return Role.ROWS if by_row else Role.SHAPE_ONLY


def _carries_rows(node: Node, axes: AxisMap, given: list[Role | None]) -> bool:
    """Whether the first axis is carried, by the operands that have rows and by no other."""
    label, *others = {labels[0] for labels in axes.outputs if labels}
    if label is None or others:
        return False
    present = (labels for value, labels in zip(node.inputs, axes.inputs, strict=True) if value)
    for value, labels, role in zip(node.operands, present, given, strict=True):
        if role is Role.ROWS and labels[:1] != (label,):
            return False
        if role is None and label in labels and (value.shape or ())[labels.index(label)] != 1:
            return False
    return True


def _line_up(node: Node, given: list[Role | None]) -> bool:
    """Whether the operands' rows meet the result's, and no other operand varies along those."""
    if node.op in _RESHAPES and node.op != "Expand":
        return given[0] is Role.ROWS
    if node.op.startswith(("Reduce", "Gather")):
        return True
    sizing = static_operands(node)
    rank = node.results[0].rank
    for value, role in zip(node.operands, given, strict=True):
        if role is Role.ROWS and value.rank != rank:
            return False
        spans = value.shape is None or (value.rank == rank and value.shape[0] != 1)
        if role is None and spans and value not in sizing:
            return False
    return True


def _has_rows(value: Value, count: Dim) -> bool:
    shape = value.shape or (None,)
    return shape[0] == count and not any(
        isinstance(dim, Expr) and (dim.anonymous or str(count) in str(dim)) for dim in shape[1:]
    )


def _is_last(concat: Node) -> bool:
    return concat.attrs["axis"] in (-1, (concat.output.rank or 0) - 1)


def _goes_by_row(node: Node, roles: list[Role | None]) -> bool:
    """For an operator without an axis map, given that the result has the operands' rows."""
    first = (0, -(node.input(0).rank or 0))
    match node.op:
        case op if op in _RESHAPES or op.startswith("Reduce"):
            return True
        case "ConstantOfShape" | "Concat" | "Transpose":
            return True
        case "Split" | "GatherElements":
            return node.attrs["axis"] not in first and None not in roles
        case "Gather":
            return roles[0] is None or (roles[1] is None and node.attrs["axis"] not in first)
        case "GatherND":
            return roles[0] is None and not node.attrs["batch_dims"]
        case "CumSum":
            return (node.input(1).type.contents or first)[0] not in first
        case "Slice":
            steps = node.optional(4)
            return steps is None or (
                steps.constant is not None and bool((steps.constant > 0).all())
            )
        case "Pad":
            return node.optional(3) is None and (node.input(1).type.contents or (1,))[0] == 0
    return False
