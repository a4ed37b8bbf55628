"""Carrying the channels-last layout from one convolution or pool to the next.

A channels-last result is handed on through a ChannelsFirst node. Each rewrite here moves that
node past its user, and it remains only where a user needs ONNX's layout.
"""

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.ir.builder import Operand, Results
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import INTERNAL, Graph, Node, Value
from onnxjit.compiler.ir.types import NDArray, bounded_shape
from onnxjit.lowering.axes import Along
from onnxjit.lowering.ops import RESHAPES
from onnxjit.lowering.ops.common import ints
from onnxjit.lowering.ops.inference import shape_of
from onnxjit.lowering.registry import axis_map, operators, rule_of

from ..driver import Rewriter, rebuild, rewrite
from ..matching import Op, made_by, replaces
from ..simplify.batch_norm import is_scale_and_shift, scale_and_shift
from ..simplify.no_ops import permutation
from .shapes import bounded_shapes

CHANNELS_FIRST = INTERNAL + "ChannelsFirst"
# To combine fewer channels than this, a vector had better run along the pixels.
_FEWEST_COMBINED = 16


def to_last(value: Value, rank: int, build: Rewriter) -> Value:
    """The value with its channels last, ready to broadcast with tensors of this rank."""
    assert value.shape is not None
    if all(dim == 1 for dim in value.shape):
        return last_behind(value) or value
    if len(value.shape) < rank:
        value = build("Unsqueeze", value, list(range(rank - len(value.shape))))
    elif (reshape := made_by(value, *RESHAPES)) and (shape := _reshaped_last(reshape)):
        # The operand may be a transposition, which then cancels.
        return build("Reshape", to_last(reshape.input(0), reshape.input(0).rank or 0, build), shape)
    return build("Transpose", value, perm=_last_order(rank))


def to_first(value: Value, build: Rewriter) -> Value:
    return build(CHANNELS_FIRST, value)


def _last_order(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _moved(axes: Sequence[int], rank: int) -> list[int]:
    return [_last_order(rank).index(axis) for axis in axes]


def last_behind(value: Value) -> Value | None:
    """The channels-last tensor behind the value, if there is one."""
    producer = value.producer
    return producer.input(0) if producer and producer.op == CHANNELS_FIRST else None


def _rank_if_movable(node: Node, operands: Sequence[Value]) -> int | None:
    """The node's rank, if it is well-formed and one of these operands is channels-last."""
    if any(value.rank is None for value in (*node.operands, *node.results)):
        return None
    rank = node.results[0].rank
    return rank if any(last_behind(value) and value.rank == rank for value in operands) else None


def mark_layouts(graph: Graph) -> Graph:
    """Take the model's own transpositions to channels-first as that, so that they move on too."""

    def is_to_first(node: Node) -> bool:
        perm = (permutation(node) or []) if node.op == "Transpose" else []
        return len(perm) > 2 and perm == _moved(range(len(perm)), len(perm))

    @rewrite("Transpose")
    def mark(node: Node, build: Rewriter) -> Value | None:
        x = node.input(0)
        return to_first(x, build) if is_to_first(node) and not build.is_fixed(x) else None

    has_images = any(node.op == "Conv" for node in graph.walk())
    return rebuild(graph, [mark]) if has_images and any(map(is_to_first, graph.walk())) else graph


@rewrite(CHANNELS_FIRST)
def first_of_first(node: Node, build: Rewriter) -> Value | None:
    """With one spatial axis, the transposition is its own inverse."""
    return last_behind(node.input(0)) if node.output.rank == 3 else None


@rewrite("Transpose")
def transpose_from_last(node: Node, build: Rewriter) -> Value | None:
    x, perm = last_behind(node.input(0)), permutation(node)
    return (
        None if x is None or perm is None else build("Transpose", x, perm=_moved(perm, len(perm)))
    )


@rewrite(*operators(lambda rule: rule.elementwise or isinstance(rule.axes, Along)))
def by_axis_map(node: Node, build: Rewriter) -> Results | None:
    """For an operator that carries every axis, or can be told which ones to work along."""
    axes, along = axis_map(node), rule_of(node).axes
    count = along.operands if isinstance(along, Along) else None
    rank = _rank_if_movable(node, node.operands[:count])
    if axes is None or rank is None or any(value.rank != rank for value in node.results):
        return None
    combines = rule_of(node).identity is not None and axes.inputs[0][1] is None
    if combines and shape_of(node.input(0))[1] in range(_FEWEST_COMBINED):
        return None
    inputs: list[Operand] = [x and to_last(x, rank, build) for x in node.inputs[:count]]
    inputs += node.inputs[len(inputs) :]
    attrs = dict(node.attrs)
    if isinstance(along, Along) and (moved := _moved(along.named(node) or (), rank)):
        if isinstance(along.source, str):
            attrs[along.source] = moved[0] if isinstance(attrs.get(along.source), int) else moved
        else:
            inputs += [None] * (along.source + 1 - len(inputs))
            inputs[along.source] = _axes_operand(node, along.source, moved)
    return [to_first(y, build) for y in build.several(len(node.outputs), node.op, *inputs, **attrs)]


def _axes_operand(node: Node, index: int, axes: list[int]) -> NDArray:
    """With the shape of the node's own, and the type of its other positions."""
    given, like = node.optional(index), node.optional(1)
    data = np.array(axes, like.dtype if like else np.int64)
    return data.reshape(()) if given and given.rank == 0 else data


@rewrite("Resize")
def resized_weight(node: Node, build: Rewriter) -> Value | None:
    """As a transformer's table of positions is for each image. Transposing it costs nothing."""
    x, *others = node.operands
    if x.rank != 4 or not build.is_fixed(x) or all(map(build.is_fixed, others)) or last_behind(x):
        return None
    shape = bounded_shape(node.output.type)
    if (
        shape is None
        or shape[:2] != shape_of(x)[:2]
        or not isinstance(shape[1], int)
        or shape[1] < _FEWEST_COMBINED
    ):
        return None
    return build("Resize", to_first(to_last(x, 4, build), build), *node.inputs[1:], **node.attrs)


@rewrite("GridSample")
def sampled_pixels(node: Node, build: Rewriter) -> Value | None:
    (x, grid), shapes = node.operands, bounded_shapes(node)
    if shapes is None or len({*map(len, shapes)}) > 1 or not isinstance(shapes[0][1], int):
        return None
    y = build(INTERNAL + node.op, to_last(x, len(shapes[0]), build), grid, **node.attrs)
    return to_first(y, build)


@rewrite("QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear")
def quantization(node: Node, build: Rewriter) -> Results | None:
    """With one scale for the whole tensor."""
    x, *parameters = node.inputs
    if x is None or _rank_if_movable(node, [x]) is None or node.attrs.get("block_size"):
        return None
    if any(value and value.shape not in ((), (1,)) for value in parameters):
        return None
    y, *others = build.several(
        len(node.outputs), node.op, last_behind(x), *parameters, **node.attrs
    )
    if node.op != "DequantizeLinear":
        # With a reshape or padding fused in, XLA would store the quotients as floats first.
        y = build(INTERNAL + "Materialize", y)
    return [to_first(y, build), *others]


@rewrite("BatchNormalization")
def batch_norm(node: Node, build: Rewriter) -> Value | None:
    """Where the channels are last, as they are in a matrix."""
    given = node.input(0)
    x = given if given.rank == 2 else last_behind(given)
    if x is None or not is_scale_and_shift(node, build):
        return None
    scale, shift = scale_and_shift(node, None, build)
    y = build("Add", build("Mul", x, scale), shift)
    return y if x is given else to_first(y, build)


@rewrite(*RESHAPES)
def spatial_reshape(node: Node, build: Rewriter) -> Value | None:
    """As around TensorFlow's 1-D convolutions, and after a transformer's patches."""
    x = last_behind(node.input(0))
    shape = _reshaped_last(node) if x else None
    return to_first(build("Reshape", x, shape), build) if shape else None


@replaces(
    Op("Reshape", Op("Transpose", Op("Reshape", "x", "groups"), name="swap"), "shape", name="root")
)
def channel_shuffle(build: Rewriter, x: Value, swap: Node, root: Node) -> Value | None:
    last, shape, grouped = last_behind(x), bounded_shape(x.type), bounded_shape(swap.input(0).type)
    if not (last and shape and grouped) or 0 in shape or root.output.shape != shape:
        return None
    if (grouped[0], *grouped[3:]) != (shape[0], *shape[2:]):
        return None
    if permutation(swap) != [0, 2, 1, *range(3, len(grouped))]:
        return None
    shuffled = build("Transpose", build("Reshape", last, [-1, *grouped[1:3]]), perm=[0, 2, 1])
    return to_first(build("Reshape", shuffled, build("Shape", last)), build)


def _reshaped_last(reshape: Node) -> list[Dim] | None:
    """The channels-last shape of the result, if only the spatial axes change."""
    match bounded_shape(reshape.input(0).type), bounded_shape(reshape.output.type):
        case (batch, channels, _, *_) as old, (_, _, *sizes) as new if old[:2] == new[:2]:
            return [batch, *sizes, channels] if sizes and 0 not in new else None
    return None


@rewrite("ReduceMean", "ReduceMax", "ReduceSum")
def spatial_reduction(node: Node, build: Rewriter) -> Value | None:
    """How exporters write global pooling."""
    x, axes = last_behind(node.input(0)), node.optional(1)
    if x is None or x.rank is None or axes is None or axes.constant is None:
        return None
    if node.output.rank is None or sorted(a % x.rank for a in ints(axes.constant)) != list(
        range(2, x.rank)
    ):
        return None
    if node.op == "ReduceSum" or x.rank < 3 or x.dtype != np.float32:
        y = build(node.op, x, list(range(1, x.rank - 1)), **node.attrs)
        return to_first(y, build) if node.attrs["keepdims"] else y
    y = build(INTERNAL + ("GlobalMaxPool" if node.op == "ReduceMax" else "GlobalAveragePool"), x)
    if node.attrs["keepdims"]:
        return to_first(y, build)
    return build("Squeeze", y, list(range(1, x.rank - 1)))


@rewrite("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "ArgMax", "ArgMin")
def kept_dims(node: Node, build: Rewriter) -> Value | None:
    """With those, `by_axis_map` can move the transposition on to the smaller tensor."""
    along = rule_of(node).axes
    if node.attrs["keepdims"] or not last_behind(node.input(0)) or not isinstance(along, Along):
        return None
    if not (axes := along.named(node)) or len(set(axes)) < len(axes):
        return None
    return build("Squeeze", build(node.op, *node.inputs, **{**node.attrs, "keepdims": 1}), axes)


LAYOUT = (
    first_of_first,
    transpose_from_last,
    quantization,
    batch_norm,
    spatial_reshape,
    channel_shuffle,
    spatial_reduction,
    kept_dims,
    by_axis_map,
    resized_weight,
    sampled_pixels,
)
