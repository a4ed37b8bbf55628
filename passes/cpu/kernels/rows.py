"""Kernels for normalisation and softmax."""

from onnxjit.compiler.ir.dims import estimate, product
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.lowering.cpu.kernels.group_norm import GroupNorm
from onnxjit.lowering.cpu.kernels.rows import Norm, ResponseNorm
from onnxjit.lowering.cpu.kernels.softmax import ColumnSoftmax, LogSoftmax, Softmax

from .layer import Layer, chooses, with_rank

_MOST_TAPS = 16
_SOFTMAXES = {"Softmax": Softmax, "LogSoftmax": LogSoftmax}


@chooses(INTERNAL + "Norm")
def _norm(layer: Layer) -> Value | None:
    if not (rank := len(layer.result)):
        return None
    rows = with_rank(layer.node.input(0), max(rank, 2), layer.build)
    return layer.build("Reshape", layer.call(Norm, rows, **layer.node.attrs), layer.result)


@chooses(*_SOFTMAXES)
def _softmax(layer: Layer) -> Value | None:
    """Vectors run along its axis, or else along the later ones if those fill them better."""
    x, shape, build, kind = (
        layer.node.input(0),
        layer.result,
        layer.build,
        _SOFTMAXES[layer.node.op],
    )
    if not -len(shape) <= (axis := layer.node.attrs["axis"]) < len(shape):
        return None
    axis %= len(shape)
    outer, size, inner = product(shape[:axis]), shape[axis], product(shape[axis + 1 :])
    if inner == 1:
        rows = with_rank(build("Reshape", x, shape[: axis + 1]), max(axis + 1, 2), build)
        return build("Reshape", layer.call(kind, rows), shape)
    matrices = build("Reshape", x, [outer, size, inner])
    if kind is Softmax and estimate(inner) >= min(layer.isa.lanes // 2, estimate(size)):
        return build("Reshape", layer.call(ColumnSoftmax, matrices), shape)
    y = layer.call(kind, build("Transpose", matrices, perm=[0, 2, 1]))
    return build("Reshape", build("Transpose", y, perm=[0, 2, 1]), shape)


@chooses(INTERNAL + "GroupNormalization")
def _group_norm(layer: Layer) -> Value:
    attrs, channels = layer.node.attrs, layer.result[-1]
    fields = {"group_size": channels // attrs["num_groups"], "epsilon": attrs["epsilon"]}
    return layer.call(GroupNorm, layer.node.input(0), channels=channels, **fields)


@chooses(INTERNAL + "LRN")
def _response_norm(layer: Layer) -> Value | None:
    attrs = dict(layer.node.attrs)
    if attrs.pop("beta") != 0.75 or attrs["size"] > _MOST_TAPS:
        return None
    return layer.call(ResponseNorm, layer.node.input(0), channels=layer.result[-1], **attrs)
