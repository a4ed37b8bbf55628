"""Which nodes treat each row of their operands by itself. Rows lie along the first axis."""

from __future__ import annotations

import enum

from onnxjit.compiler.ir.dims import Dim, Expr
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.lowering.registry import is_pure, static_operands

from ..inference import ELEMENTWISE

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Identity")
_PER_IMAGE = ("Conv", "ConvTranspose", "InstanceNormalization", "GroupNormalization", "LRN")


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
    by_row = set(roles) <= {None, Role.ROWS} and _goes_by_row(node, roles)
    return Role.ROWS if by_row and _line_up(node, given) else Role.SHAPE_ONLY


def _line_up(node: Node, given: list[Role | None]) -> bool:
    """Whether the operands' rows meet the result's, and no other operand varies along those."""
    if node.op in _RESHAPES and node.op != "Expand":
        return given[0] is Role.ROWS
    if node.op.startswith(("Reduce", "Gather", "Conv", "Global")):
        return True
    sizing = static_operands(node)
    for index, (value, role) in enumerate(zip(node.operands, given, strict=True)):
        rank = 4 if (node.op, index) == ("Attention", 3) else node.results[0].rank
        is_matrix = node.op in ("MatMul", "Gemm") and index == 1 and value.rank in (1, 2)
        if role is Role.ROWS and (is_matrix or value.rank != rank):
            return False
        spans = value.shape is None or (value.rank == rank and value.shape[0] != 1)
        if role is None and spans and not is_matrix and value not in sizing:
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
    """Given that the result has as many rows as the operands."""
    first = (0, -(node.input(0).rank or 0))
    match node.op:
        case op if op in ELEMENTWISE or op in _RESHAPES or op.startswith("Reduce"):
            return True
        case "ConstantOfShape" | "Concat" | "Transpose" | "MatMul" | "Gemm" | "DepthToSpace":
            return True
        case op if op in _PER_IMAGE or op.endswith("Pool") or op == "BatchNormalization":
            return len(node.outputs) == 1 and not (
                node.attrs.get("training_mode") or any(roles[1:])
            )
        case "Attention":
            return len(node.inputs) <= 4 and None not in roles[:3]
        case "LayerNormalization" | "RMSNormalization":
            return node.attrs["axis"] not in first
        case "Softmax" | "LogSoftmax" | "Split" | "GatherElements":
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
