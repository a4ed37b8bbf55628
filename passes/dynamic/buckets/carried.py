"""The rule for an operator that has none of its own, and varies only along axes that it carries."""

from __future__ import annotations

from typing import Any

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.builder import Results
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Node, Value
from onnxjit.lowering.axes import Labels
from onnxjit.lowering.registry import axis_map

from .padder import Padder, Unpaddable, demand, padding_rule, true_shape, varying_axes


def along_carried_axes(node: Node, pad: Padder, fill: Any = 0) -> Results:
    """The padding is set to `fill`, which the operator must take without complaint."""
    if (axes := axis_map(node)) is None:
        raise Unpaddable(f"{node.op} has no rule for padded tensors")
    sizes: dict[str | None, Dim] = {}
    for value, labels in zip(node.outputs, axes.outputs, strict=True):
        sizes.update(zip(labels, true_shape(value) if value else (), strict=True))
    for value, labels in zip(
        (*node.inputs, *node.outputs), (*axes.inputs, *axes.outputs), strict=True
    ):
        mixed = value and any(labels[axis] is None for axis in varying_axes(value))
        demand(not mixed, "it mixes the positions along an axis that varies")

    def operand(value: Value, labels: Labels) -> Value:
        pairs = zip(labels, true_shape(value), strict=True)
        shape = tuple(dim if label is None or dim == 1 else sizes[label] for label, dim in pairs)
        demand(all(map(dims.is_equal, shape, true_shape(value))), "the shapes do not agree")
        return pad.mask(pad.aligned(value, shape), shape, range(len(shape)), fill)

    pairs = zip(node.inputs, axes.inputs, strict=True)
    return pad.again(node, *(value and operand(value, labels) for value, labels in pairs))


@padding_rule("ai.onnx.ml::OneHotEncoder")
def one_hot_encoder(node: Node, pad: Padder) -> Results:
    return along_carried_axes(node, pad, fill=node.attrs.get("cats_int64s", [0])[0])


@padding_rule("ai.onnx.ml::ArrayFeatureExtractor")
def extract_features(node: Node, pad: Padder) -> Results:
    """Classifiers look their labels up with it, and then it is the indices that have the rows."""
    x, indices = node.input(0), node.input(1)
    if varying_axes(x) or varying_axes(indices) != [0]:
        return along_carried_axes(node, pad)
    return pad.again(node, pad[x], pad.masked(indices))
