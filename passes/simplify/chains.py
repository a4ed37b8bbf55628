"""Nodes of one kind in a row."""

import itertools

import numpy as np
from onnx import TensorProto

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.compiler.ir.types import DType, Shape, is_float
from onnxjit.lowering.ops import BROADCASTING, ELEMENTWISE, RESHAPES
from onnxjit.lowering.ops.common import axis_indices, ints
from onnxjit.lowering.ops.inference import NOT_INFERABLE, broadcast_shapes, shape_of
from onnxjit.lowering.registry import harmless_operand

from ..driver import Rewriter, rewrite
from ..matching import is_number, made_by
from .no_ops import permutation

# Merging a longer chain of Concats link by link would take quadratic time.
_MOST_MERGED = 32


def _keeps_order(node: Node) -> bool:
    """Whether the elements stay in their order, as they do when only axes of size 1 move."""
    if node.op != "Transpose":
        return node.op in RESHAPES
    shape, perm = node.input(0).shape, permutation(node)
    if shape is None or perm is None:
        return False
    moved = [axis for axis in perm if shape[axis] != 1]
    return moved == sorted(moved)


@rewrite(*RESHAPES, "Transpose")
def merge_reshapes(node: Node, build: Rewriter) -> Value | None:
    inner = node.input(0).producer
    if inner is None or not (_keeps_order(inner) and _keeps_order(node)):
        return None
    x, new = inner.input(0), node.output.shape
    if x.shape is not None and new is not None:
        if x.shape == new:
            return x
        if (added := _added_ones(x.shape, new)) is not None:
            return build("Unsqueeze", x, added)
        if (removed := _added_ones(new, x.shape)) is not None:
            return build("Squeeze", x, removed)
        if (target := _constant_target(x.shape, new)) is not None:
            return build("Reshape", x, target)
    if node.op == "Reshape" and not _may_copy_a_dim(node):
        return build("Reshape", x, node.input(1), **node.attrs)
    return None


def _may_copy_a_dim(reshape: Node) -> bool:
    entries = reshape.input(1).type.contents
    positive = entries is not None and all(e == -1 or dims.is_nonnegative(e - 1) for e in entries)
    return not (positive or reshape.attrs["allowzero"])


def _added_ones(short: Shape, long: Shape) -> list[int] | None:
    """The axes of size 1 that make one shape of the other."""
    added: list[int] = []
    for axis, dim in enumerate(long):
        if short[axis - len(added) :][:1] != (dim,):
            added.append(axis)
    return (
        added if len(long) - len(added) == len(short) and all(long[a] == 1 for a in added) else None
    )


def _constant_target(old: Shape | None, new: Shape) -> list[int] | None:
    """Reshape's operand without a computed size: 0 copies a dim, and -1 is what remains."""
    target = [
        dim
        if isinstance(dim, int) and dim > 0
        else 0
        if (old or ())[axis : axis + 1] == (dim,)
        else -1
        for axis, dim in enumerate(new)
    ]
    # Next to a copied dim that turns out to be 0, nothing says what remains.
    return target if -1 not in target or (target.count(-1) == 1 and 0 not in target) else None


@rewrite("Reshape")
def constant_reshape(node: Node, build: Rewriter) -> Value | None:
    x, new = node.input(0), node.output.shape
    if node.input(1).constant is not None or new is None:
        return None
    target = _constant_target(x.shape, new)
    return None if target is None else build("Reshape", x, target)


@rewrite("Reshape")
def transpose_of_matrices(node: Node, build: Rewriter) -> Value | None:
    """Stacking the matrices of a batch to transpose them, and unstacking them after."""
    swap = made_by(node.input(0), "Transpose")
    stack = swap and made_by(swap.input(0), "Reshape")
    if swap is None or stack is None or swap.attrs.get("perm") != (0, 2, 1):
        return None
    match stack.input(0).shape:
        case (first, *others, rows, int(columns)) if others and all(
            isinstance(n, int) and n for n in (*others, columns)
        ):
            # By the operands: where rows is 0, the shapes that result are those of an error.
            stacked = stack.input(1).type.contents or stack.output.shape
            restored = node.input(1).type.contents, node.output.shape
            transposed = first, *others, columns, rows
            if (stacked or ())[1:] == (rows, columns) and transposed in restored:
                last = len(others) + 2
                return build("Transpose", stack.input(0), perm=[*range(last - 1), last, last - 1])
    return None


@rewrite("Slice")
def merge_slices(node: Node, build: Rewriter) -> Value | None:
    """Slices of different axes."""
    inner, rank = made_by(node.input(0), "Slice"), node.output.rank
    if inner is None or rank is None or not build.has_one_use(inner.output):
        return None
    first, second = _slice_columns(inner, rank), _slice_columns(node, rank)
    if first is None or second is None or set(first[2]) & set(second[2]):
        return None
    return build("Slice", inner.input(0), *(a + b for a, b in zip(first, second, strict=True)))


def _slice_columns(node: Node, rank: int) -> list[list[int]] | None:
    """The starts, ends, axes and steps."""
    if any(value.constant is None for value in node.operands[1:]):
        return None
    starts, ends, axes, steps = (
        v and v.constant is not None and ints(v.constant) for v in map(node.optional, range(1, 5))
    )
    if not starts or not ends:
        return None
    return [
        starts,
        ends,
        list(axis_indices(axes or range(len(starts)), rank)),
        steps or [1] * len(starts),
    ]


@rewrite("Concat")
def merge_concats(node: Node, build: Rewriter) -> Value | None:
    """Take in the operands of inner ones, drop empty operands, and join constant neighbours."""
    if not (rank := node.output.rank):
        return None
    axis, parts = node.attrs["axis"] % rank, list[Value]()
    for value in node.operands:
        inner = made_by(value, "Concat")
        is_alike = inner is not None and inner.attrs["axis"] % rank == axis
        if inner and is_alike and len(inner.inputs) < _MOST_MERGED and build.has_one_use(value):
            parts += inner.operands
        elif value.shape is None or value.shape[axis] != 0:
            parts.append(value)
    runs = [
        (known, list(run))
        for known, run in itertools.groupby(parts, lambda v: v.constant is not None)
    ]
    if len(runs) > 1:
        parts = [
            part
            for known, run in runs
            for part in ([build("Concat", *run, axis=axis)] if known and len(run) > 1 else run)
        ]
    return build("Concat", *parts, axis=axis) if parts and tuple(parts) != node.operands else None


@rewrite("Concat")
def rejoin_split(node: Node, build: Rewriter) -> Value | None:
    split, rank = made_by(node.input(0), "Split"), node.output.rank
    if split is None or not rank or split.outputs != node.inputs:
        return None
    return split.input(0) if (split.attrs["axis"] - node.attrs["axis"]) % rank == 0 else None


@rewrite("Cast")
def merge_casts(node: Node, build: Rewriter) -> Value | None:
    if (inner := made_by(node.input(0), "Cast")) is None:
        return None
    first, middle, last = inner.input(0).dtype, inner.output.dtype, node.output.dtype
    if (
        first is None
        or middle is None
        or last is None
        or not all(map(_is_plain, (first, middle, last)))
    ):
        return None
    # Out of range, an integer wraps round and a float does not.
    same_kind = is_float(first) == is_float(middle) or is_float(last) or first.kind == "b"
    return (
        build("Cast", inner.input(0), **node.attrs) if same_kind and _holds(middle, first) else None
    )


def _is_plain(dtype: DType) -> bool:
    return dtype.kind in "biu" or (dtype.kind == "f" and dtype.itemsize > 1)


def _holds(wide: DType, narrow: DType) -> bool:
    # NumPy takes int64 to fit float64.
    return bool(np.can_cast(narrow, wide)) and (
        narrow.itemsize < wide.itemsize or narrow.kind == "b"
    )


def _before_repeating(value: Value, build: Rewriter) -> tuple[Value, Value | None]:
    """What the value repeats, and the shape that it is repeated to, if it is."""
    if filled := made_by(value, "ConstantOfShape"):
        fill = filled.attrs.get("value", np.zeros(1, np.float32))
        return (
            (build.constant(fill.reshape(())), filled.input(0)) if fill.size == 1 else (value, None)
        )
    expand = made_by(value, "Expand")
    return (expand.input(0), expand.input(1)) if expand else (value, None)


@rewrite(*BROADCASTING)
def needless_expand(node: Node, build: Rewriter) -> Value | None:
    """An operand that the operator would broadcast just as far by itself."""
    for index, value in enumerate(node.operands):
        small, shape = _before_repeating(value, build)
        if shape is None or shape.type.contents is None or node.op == "PRelu":
            continue
        operands = [*node.operands[:index], small, *node.operands[index + 1 :]]
        try:
            if broadcast_shapes(*map(shape_of, operands)) == node.output.shape:
                return build(node.op, *operands, **node.attrs)
        except NOT_INFERABLE:
            continue
    return None


@rewrite(*ELEMENTWISE)
def late_expand(node: Node, build: Rewriter) -> Value | None:
    """Work on an operand before it is repeated, as on a mask that is the same for every query."""
    if node.op == "PRelu" or harmless_operand(node) is not None:
        return None
    for index, value in enumerate(node.operands if node.op in BROADCASTING else node.operands[:1]):
        small, shape = _before_repeating(value, build)
        if shape is not None and build.has_one_use(value):
            operands = [*node.inputs[:index], small, *node.inputs[index + 1 :]]
            y = build(node.op, *operands, **node.attrs)
            build.begin((value.producer or node).name)
            return build("Expand", y, shape)
    return None


@rewrite("ScatterElements")
def scatter_of_rows(node: Node, build: Rewriter) -> Value | None:
    """With one index for each row, repeated, as torchvision's detectors have."""
    (data, indices, updates), expand = node.operands, made_by(node.input(1), "Expand")
    if expand is None or not (shape := updates.shape) or node.attrs["axis"] != 0:
        return None
    is_by_row = expand.input(0).shape == (shape[0], *[1] * (len(shape) - 1))
    if (
        not is_by_row
        or indices.shape != shape
        or (data.shape or (0,))[1:] != shape[1:]
        or data.rank != len(shape)
    ):
        return None
    rows = build("Cast", build("Flatten", expand.input(0)), to=TensorProto.INT64)
    return build("ScatterND", data, rows, updates, reduction=node.attrs["reduction"])


@rewrite("GreaterOrEqual")
def nonnegative_positions(node: Node, build: Rewriter) -> Value | None:
    """How the transformers library writes a mask that hides no query."""
    positions, bound = node.operands
    while reshape := made_by(positions, *RESHAPES):
        positions = reshape.input(0)
    counting = made_by(positions, "Range")
    if counting is None or bound.rank != 0 or not is_number(bound, 0):
        return None
    from_zero = is_number(counting.input(0), 0) and is_number(counting.input(2), 1)
    return build("Expand", True, build("Shape", node.input(0))) if from_zero else None


CHAINS = (
    transpose_of_matrices,
    merge_reshapes,
    constant_reshape,
    merge_slices,
    rejoin_split,
    merge_concats,
    merge_casts,
    needless_expand,
    late_expand,
    scatter_of_rows,
    nonnegative_positions,
)
