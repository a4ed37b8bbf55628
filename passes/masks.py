"""Removing the cut from `y[mask] = f(x[mask])`, where `f` treats each selected row by itself.

NonZero gives way to an index for every element of the mask. An element that is not selected gets
the index of one that is, so its row is computed twice and written twice, to no further effect.
"""

from __future__ import annotations

import enum

import onnx

from onnxjit.compiler.dims import Dim, Expr
from onnxjit.compiler.ir import Graph, Node, Value
from onnxjit.compiler.types import is_float
from onnxjit.lowering.registry import is_pure, static_operands

from .driver import Rewriter, rebuild, rewrite
from .inference import ELEMENTWISE

_RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand", "Identity")
_INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterND")


class _Role(enum.Enum):
    """How a value depends on the selection. Most have a row for each selected element."""

    SELECTION = enum.auto()  # NonZero's own result, with a column for each
    ROWS = enum.auto()  # each row follows from its element alone
    ROW_NUMBERS = enum.auto()
    OWN_ROW_INDICES = enum.auto()  # ScatterND indices that stay within their row
    SIZES = enum.auto()  # a shape that has the count in it
    SHAPE_ONLY = enum.auto()  # nothing is known of its elements


def mask_selections(graph: Graph) -> Graph:
    selections = [node for node in graph.nodes if node.op == "NonZero" and node.input(0).rank]
    regions = {node.output.name: region for node in selections if (region := _region(graph, node))}
    if not regions:
        return graph
    owners: dict[str, list[str]] = {}
    for selection, nodes in regions.items():
        for node in nodes:
            owners.setdefault(node.results[0].name, []).append(selection)
    anything: dict[str, Value] = {}

    @rewrite()
    def replace(node: Node, build: Rewriter) -> Value | None:
        name = node.results[0].name
        if name in regions:
            indices, anything[name] = _all_indices(node.input(0), build)
            return indices
        selection = owners.pop(name, [None])[0]
        return None if selection is None else _idle_unless(anything[selection], node, build)

    return rebuild(graph, [replace])


def _region(graph: Graph, selection: Node) -> list[Node] | None:
    """The nodes that depend on the selection up to where it is written back, if all go by row."""
    count = (selection.output.shape or (0,))[-1]
    roles, nodes = {selection.output: _Role.SELECTION}, []
    for node in graph.nodes:
        if any(value in roles for value in node.operands):
            given = [roles.get(value) for value in node.operands]
            nodes.append(node)
            if node.op == "ScatterND" and given == [None, _Role.ROWS, _Role.ROWS]:
                if node.attrs["reduction"] != "none":
                    return None
            elif (role := _role(node, given, count)) is not None:
                roles.update(dict.fromkeys(node.results, role))
            else:
                return None
    return nodes if roles.keys().isdisjoint(graph.outputs) else None


def _role(node: Node, given: list[_Role | None], count: Dim) -> _Role | None:
    if not is_pure(node):
        return None
    from_sizes = node.op in ("Shape", "Size") or set(given) <= {None, _Role.SIZES}
    if from_sizes and all(value.type.contents is not None for value in node.results):
        return _Role.SIZES
    if not all(_has_rows(value, count) for value in node.results):
        return None
    sizing = static_operands(node)
    roles = [role for value, role in zip(node.operands, given, strict=True) if value not in sizing]
    match node.op, roles:
        case "Transpose", [_Role.SELECTION]:
            return _Role.ROWS
        case "Range", [] if [value.type.contents for value in node.operands] == [
            (0,),
            (count,),
            (1,),
        ]:
            return _Role.ROW_NUMBERS
        case op, [_Role.ROW_NUMBERS] if op in _RESHAPES and node.input(0).rank:
            return _Role.ROW_NUMBERS
        case "Concat", [_Role.ROW_NUMBERS, *rest] if set(rest) == {_Role.ROWS} and _is_last(node):
            return _Role.OWN_ROW_INDICES
        case "ScatterND", [_Role.ROWS, _Role.OWN_ROW_INDICES, _Role.ROWS]:
            return _Role.ROWS
    return (
        _Role.ROWS
        if set(roles) <= {None, _Role.ROWS} and _goes_by_row(node, roles)
        else _Role.SHAPE_ONLY
    )


def _has_rows(value: Value, count: Dim) -> bool:
    shape = value.shape or (None,)
    return shape[0] == count and not any(
        isinstance(dim, Expr) and dim.anonymous for dim in shape[1:]
    )


def _is_last(concat: Node) -> bool:
    return concat.attrs["axis"] in (-1, (concat.output.rank or 0) - 1)


def _goes_by_row(node: Node, roles: list[_Role | None]) -> bool:
    """Given that the result has as many rows as the operands."""
    first = (0, -(node.input(0).rank or 0))
    match node.op:
        case op if op in ELEMENTWISE or op in _RESHAPES or op.startswith("Reduce"):
            return True
        case "ConstantOfShape" | "Concat":
            return True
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


def _all_indices(mask: Value, build: Rewriter) -> tuple[Value, Value]:
    """In NonZero's layout; and whether anything is selected."""
    selected = build("Reshape", build("Cast", mask, to=onnx.TensorProto.BOOL), [-1])
    count, shape = build("Size", mask), build("Max", build("Shape", mask), 1)
    positions = build("Range", 0, count, 1)
    first = build("ReduceMin", build("Where", selected, positions, count), keepdims=0)
    anything = build("Less", first, count)
    flat = build("Where", selected, positions, build("Where", anything, first, 0))
    rows = []
    for axis in reversed(range(mask.rank or 0)):
        size = build("Gather", shape, axis)
        rows.append(build("Unsqueeze", build("Mod", flat, size), [0]))
        flat = build("Div", flat, size)
    return build("Concat", *rows[::-1], axis=0), anything


def _idle_unless(anything: Value, node: Node, build: Rewriter) -> Value | None:
    """With nothing selected, the rows must neither fail a check nor be written."""
    divides = node.op in ("Div", "Mod") and not (
        node.output.dtype is not None and is_float(node.output.dtype)
    )
    if not (divides or node.op in _INDEXING) or node.input(1).constant is not None:
        return None
    if node.output.type.contents is not None:
        return None
    harmless = build(
        "Where", anything, node.input(1), build.constant_like(int(divides), node.input(1))
    )
    result = build(node.op, node.input(0), harmless, *node.inputs[2:], **node.attrs)
    return build("Where", anything, result, node.input(0)) if node.op == "ScatterND" else result
