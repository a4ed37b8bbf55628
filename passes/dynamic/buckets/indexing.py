"""Operators that read or write by index. Indices count, and are checked, by the true sizes."""

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import Dim, Expr
from onnxjit.compiler.ir.graph import INTERNAL, Node, Value
from onnxjit.compiler.ir.types import Shape
from onnxjit.lowering.ops.common import axis_index
from onnxjit.lowering.ops.inference import replaced
from onnxjit.lowering.registry import PADDED

from .padder import Padder, demand, known_shape, padding_rule, true_shape, varying_axes


def _indices(pad: Padder, indices: Value, sizes: Shape) -> Value:
    """For axes of these sizes. In the padding they are 0, which no check objects to."""
    sizes = tuple(pad.index_limit(size, indices) for size in sizes)
    masked = pad.masked(indices)
    if not any(isinstance(size, Expr) for size in sizes):
        return masked
    bounds = pad.size(sizes[0]) if len(sizes) == 1 else pad.vector(sizes)
    return pad(INTERNAL + "CheckedIndex", masked, bounds)


@padding_rule("Gather")
def gather(node: Node, pad: Padder) -> Results:
    x, indices = node.operands
    return pad.again(node, pad[x], _indices(pad, indices, (true_shape(x)[node.attrs["axis"]],)))


@padding_rule("ReverseSequence")
def reverse_sequence(node: Node, pad: Padder) -> Results:
    """A length that reaches into the padding becomes one that the operator refuses."""
    x, lengths = node.operands
    steps, batch = (true_shape(x)[node.attrs[name]] for name in ("time_axis", "batch_axis"))
    demand(dims.are_equal(true_shape(lengths), (batch,)), "its lengths do not fit the batch")
    given = pad.conformed(pad.masked(lengths), (batch,))
    return pad.again(node, pad[x], pad("Where", pad("Greater", given, pad.size(steps)), -1, given))


def _within(pad: Padder, x: Value, indices: Value, axis: int) -> Value:
    """`x`, with room for the padded indices along the other axes."""
    pairs = list(enumerate(zip(true_shape(x), true_shape(indices), strict=True)))
    demand(
        all(i == axis or dims.is_nonnegative(n - m) for i, (n, m) in pairs),
        "the indices are too many",
    )
    return pad.resized(
        pad[x], [max(pad.limit(n), pad.limit(m) * (i != axis)) for i, (n, m) in pairs]
    )


@padding_rule("GatherElements")
def gather_elements(node: Node, pad: Padder) -> Results:
    x, indices = node.operands
    axis = axis_index(node.attrs["axis"], len(true_shape(x)))
    return pad.again(
        node, _within(pad, x, indices, axis), _indices(pad, indices, (true_shape(x)[axis],))
    )


def _depth(indices: Value) -> int:
    depth: Dim = true_shape(indices)[-1]
    demand(isinstance(depth, int), "the length of its indices varies")
    return depth if isinstance(depth, int) else 0


@padding_rule("GatherND")
def gather_nd(node: Node, pad: Padder) -> Results:
    (x, indices), batch = node.operands, node.attrs["batch_dims"]
    shape = (*true_shape(indices)[:batch], *true_shape(x)[batch:])
    checked = _indices(pad, indices, shape[batch : batch + _depth(indices)])
    return pad.again(node, pad.aligned(x, shape, broadcasts=False), checked)


def _scattered(
    pad: Padder, node: Node, x: Value, indices: Value, axis: int, updates: Shape
) -> Results:
    """Updates in the padding go to a further row along `axis`, which is then cut off."""
    stored, given = known_shape(x), node.input(1)
    spare = (
        stored[axis] if node.op == "ScatterElements" else [stored[0], *[0] * (_depth(given) - 1)]
    )
    indices = pad.mask(indices, true_shape(given), varying_axes(given), spare)
    roomy = pad.resized(x, pad.limits(replaced(tuple(stored), axis, stored[axis] + 1)))
    return pad.again(node, roomy, indices, pad.aligned(node.input(2), updates, broadcasts=False))


@padding_rule("ScatterElements")
def scatter_elements(node: Node, pad: Padder) -> Results:
    x, indices, _ = node.operands
    axis = axis_index(node.attrs["axis"], len(true_shape(x)))
    # Checked here in any case, since the further row would pass the operator's own check.
    limit = pad.size(pad.index_limit(true_shape(x)[axis], indices))
    checked = pad(INTERNAL + "CheckedIndex", pad.masked(indices), limit)
    return _scattered(pad, node, _within(pad, x, indices, axis), checked, axis, true_shape(indices))


@padding_rule("ScatterND")
def scatter_nd(node: Node, pad: Padder) -> Results:
    x, indices, _ = node.operands
    indexed, rest = true_shape(x)[: _depth(indices)], true_shape(x)[_depth(indices) :]
    limits = pad.vector([pad.index_limit(size, indices) for size in indexed])
    checked = pad(INTERNAL + "CheckedIndex", pad.masked(indices), limits)
    return _scattered(pad, node, pad[x], checked, 0, (*true_shape(indices)[:-1], *rest))


@padding_rule("OneHot")
def one_hot(node: Node, pad: Padder) -> Results:
    demand(node.input(1).constant is not None, "its depth varies")
    return pad.again(node)


@padding_rule(PADDED + "NonZero")
def nonzero(node: Node, pad: Padder) -> Results:
    return pad.again(node, pad.masked(node.input(0)))


@padding_rule("MaxUnpool")
def unpool(node: Node, pad: Padder) -> Results:
    """Padded rows write what the last true one does."""
    pooled, shape = true_shape(node.input(0)), true_shape(node.output)
    demand(
        varying_axes(node.output) == [0] and len(node.inputs) == 2, "its indices depend on the size"
    )
    x, indices = (pad.repeated(pad.aligned(v, pooled), pooled) for v in node.operands)
    return pad.again(
        node, x, pad(INTERNAL + "CheckedIndex", indices, pad.size(dims.product(shape)))
    )


@padding_rule(INTERNAL + "CheckedIndex")
def checked_index(node: Node, pad: Padder) -> Results:
    return pad.again(node, pad.masked(node.input(0)))
