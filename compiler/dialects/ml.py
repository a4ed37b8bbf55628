"""Upgrades in the `ai.onnx.ml` domain."""

from __future__ import annotations

from ..builder import Builder, Results
from ..types import STRING
from ..upgrades import EVERY_OPSET, Draft, upgrade


@upgrade(
    "ai.onnx.ml::LinearClassifier ai.onnx.ml::SVMClassifier ai.onnx.ml::TreeEnsembleClassifier",
    before=EVERY_OPSET,
)
def numbered_classes(node: Draft, build: Builder) -> Results | None:
    """Names are looked up by a node of their own, so that the model itself can run on a device."""
    if not (names := node.attrs.pop("classlabels_strings", None)):
        return None
    node.attrs["classlabels_int64s" if "Tree" in node.op else "classlabels_ints"] = tuple(
        range(len(names))
    )
    numbers, scores = build.several(2, node.op, *node.inputs, **node.attrs)
    return build("Gather", build.constant(names, STRING), numbers), scores


@upgrade("ai.onnx.ml::LabelEncoder", before=2)
def classes_by_position(node: Draft, build: Builder) -> None:
    names = node.attrs.pop("classes_strings", ())
    node.op = "ai.onnx.ml::CategoryMapper"
    node.attrs |= {"cats_strings": names, "cats_int64s": tuple(range(len(names)))}
