"""Each axis map against its operator's numeric rule."""

import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.registry import RULES, axis_map
from onnxjit.passes import infer_shapes
from onnxjit.passes.dynamic.buckets.padder import PADDING_RULES
from tests.helpers import assert_close, run
from tests.lowering.specimens import SPECIMENS, retyped

MAPPED = sorted(op for op, rule in RULES.items() if rule.axes)


def taken(x, labels, label, positions):
    return np.take(x, positions, labels.index(label), mode="wrap") if label in labels else x


@pytest.mark.parametrize("op", MAPPED)
def test_shuffling_a_carried_axis_shuffles_the_results(op):
    proto, feeds = SPECIMENS[op]
    (node,) = infer_shapes(onnxjit.load(proto)).nodes
    axes, results = axis_map(node), run(proto, feeds)
    carried = {label for labels in axes.outputs for label in labels if label}
    assert carried
    for label in carried:
        positions = np.random.default_rng(0).integers(0, 100, 7)
        shuffled = feeds | {
            value.name: taken(feeds[value.name], labels, label, positions)
            for value, labels in zip(node.inputs, axes.inputs, strict=True)
            if value
        }
        expected = [
            taken(*pair, label, positions) for pair in zip(results, axes.outputs, strict=True)
        ]
        assert_close(run(retyped(proto, shuffled), shuffled), expected)


@pytest.mark.parametrize("op", [op for op in MAPPED if op not in PADDING_RULES])
def test_a_bucket_serves_many_sizes_of_a_carried_axis(op):
    proto, feeds = SPECIMENS[op]
    (node,) = infer_shapes(onnxjit.load(proto)).nodes
    axes = axis_map(node)
    label = next(filter(None, axes.outputs[0]))
    labels = {value.name: own for value, own in zip(node.inputs, axes.inputs, strict=True) if value}
    proto = retyped(proto, feeds)
    for info in (info for info in proto.graph.input if label in labels[info.name]):
        info.type.tensor_type.shape.dim[labels[info.name].index(label)].dim_param = "n"
    model, results = onnxjit.compile(proto), run(*SPECIMENS[op])
    for positions in (range(count) for count in (9, 10, 11, 12)):
        given = {name: taken(x, labels[name], label, positions) for name, x in feeds.items()}
        expected = [
            taken(*pair, label, positions) for pair in zip(results, axes.outputs, strict=True)
        ]
        assert_close(model.run(given).values(), expected)
    assert (model.report().obstacles, model.report().compilations) == ((), 2)
