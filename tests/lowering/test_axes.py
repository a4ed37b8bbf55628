"""Each axis map against its operator's numeric rule."""

from dataclasses import replace

import numpy as np
import pytest

import onnxjit
from onnxjit.compiler.ir.builder import Names
from onnxjit.compiler.ir.graph import INTERNAL, Value
from onnxjit.compiler.ir.types import TensorType, without_shapes
from onnxjit.lowering.evaluation import evaluate
from onnxjit.lowering.ops.regions import REGION_TAPS
from onnxjit.lowering.registry import RULES, axis_map, operators
from onnxjit.passes import infer_shapes
from onnxjit.passes.dynamic.buckets.padder import PADDING_RULES, Padder
from tests.helpers import assert_close, codes, one_node, random, run
from tests.lowering.specimens import IDS, IMAGE, PIXELS, ROWS, SPECIMENS, ZERO, W, X, retyped

MAPPED = sorted(operators(lambda rule: rule.axes))
WINDOW, FIRST = {"kernel_shape": (2, 2)}, np.int64([1])

# Where the usual specimen carries no axis, and the operators that only rewrites make.
FITTING = {
    **{op: ([ROWS, FIRST], {"keepdims": 0}) for op in MAPPED if op.startswith("Reduce")},
    **{op: ([ROWS, np.int64(1)], {}) for op in ("CumSum", "CumProd")},
    "Erfc": ([X], {}),
    "Concat": ([ROWS, ROWS], {"axis": 1}),
    "Split": ([ROWS], {"axis": 2, "num_outputs": 2, "outputs": 2}),
    "Slice": ([ROWS, FIRST, np.int64([3]), FIRST], {}),
    "Pad": ([ROWS, np.int64([0, 1, 0, 0, 2, 0])], {}),
    "Resize": ([IMAGE, None, np.float32([1, 1, 2, 3])], {}),
    "CenterCropPad": ([ROWS, np.int64([5])], {"axes": [2]}),
    "Gather": ([random(2, 4, 3), IDS], {"axis": 1}),
    "GatherND": ([W, np.int64(IDS)[..., None]], {}),
    "GatherElements": ([W[:2], IDS], {"axis": 1}),
    "ai.onnx.ml::OneHotEncoder": ([np.int64(IDS)], {"cats_int64s": [3, 2, 1, 0], "zeros": 0}),
    "LogCumSumExp": ([X], {"axis": 1}),
    "Pack": ([codes(3, 8) % 4], {"bits": 2, "axis": 1}),
    "Unpack": ([codes(3, 2), np.int64(8)], {"bits": 2, "axis": 1}),
    "MeanVarianceNormalization": ([IMAGE], {"axes": [2, 3]}),
    "QuantizeLinear": ([X, np.exp(W[0]) / 50, codes(4)], {}),
    "DequantizeLinear": ([codes(6, 4), W[0]], {}),
    **{
        op: ([W, np.int64([0, 3, 1, 1])], {"reduction": "none"})
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
    },
}
INTERNALS = {
    **{op: ([IMAGE, random(2, 2, 4, 3)], {"group": 1}) for op in ("Conv", "ConvTranspose")},
    **{op: ([IMAGE], {}) for op in ("GlobalAveragePool", "GlobalMaxPool", "ChannelsFirst")},
    "IntegerDepthwiseConv": ([PIXELS, np.int32(codes(2, 2, 1, 4)), ZERO], {"group": 4}),
    "ConvInteger": ([PIXELS, codes(2, 2, 4, 3), ZERO, ZERO], {"group": 1}),
    "FirstPositions": ([np.int32([5, 3, 4]), np.int32(6), np.int64(2), np.int64(4)], {}),
    "Forest": (
        [
            X,
            np.int32([[0, 0, -2, -2], [0, 0, -1, -1], [2, 0, -1, -2]]),
            random(2, 1),
            np.int32([0]),
        ],
        {"features": 2, "targets": 1, "depth": 1, "aggregate": "SUM"},
    ),
    "BoxBounds": ([random(2, 5, 4)], {"center_point_box": 0}),
    "GridSample": (
        [IMAGE, random(len(IMAGE), 3, 2, 2)],
        {"mode": "linear", "padding_mode": "zeros", "align_corners": 0},
    ),
    "RegionTaps": (
        [abs(random(5, 4)) * 4],
        {
            "sizes": (6, 7),
            "bins": (2, 3),
            "sampling_ratio": 2,
            "spatial_scale": 1.0,
            "coordinate_transformation_mode": "half_pixel",
        },
    ),
    "LookUp": ([W, IDS], {}),
    "NgramProduct": (
        [IDS, random(3), random(3, 2)],
        {
            "pool_int64s": [1, 3, 0],
            "ngram_counts": [0],
            "ngram_indexes": [2, 0, 1],
            "min_gram_length": 1,
            "max_gram_length": 1,
            "max_skip_count": 0,
            "mode": "TF",
            "norm": "L2",
        },
    ),
    "Verdict": ([X], {"transform": "SOFTMAX"}),
    "Patches": ([PIXELS, ZERO], WINDOW),
    "MaxPool": ([IMAGE], {**WINDOW, "storage_order": 0}),
    "AveragePool": ([IMAGE], {**WINDOW, "count_include_pad": 0}),
    "LpPool": ([IMAGE], {**WINDOW, "p": 2}),
    "GlobalLpPool": ([IMAGE], {"p": 2}),
    "GroupNormalization": ([IMAGE], {"num_groups": 2, "epsilon": 0.1}),
    "Norm": ([ROWS], {"centred": True, "epsilon": 0.1}),
    "LRN": ([IMAGE], {"alpha": 0.5, "beta": 0.7, "bias": 1.0, "size": 3}),
    "Materialize": ([X], {}),
    "MatMul": ([X, W], {}),
    "SignedMatMul": ([codes(6, 4), codes(4, 3, dtype=np.int8), IDS[:1], ZERO], {}),
    "Level": ([IDS, np.float32([9, 20, 30]), ZERO], {}),
    "RoundTo": ([X], {"to": 10}),
    "RangeScale": ([-abs(X), abs(X)], {}),
    "Requantize": ([IDS, np.float32([9, 20, 30]), ZERO], {}),
}


def specimen(op):
    """With the operands that must be known as constants."""
    if op not in FITTING:
        proto, feeds = SPECIMENS[op]
    else:
        proto, feeds = one_node(op, *FITTING[op][0], opset=29, **FITTING[op][1])
    known = [name for i, name in enumerate(proto.graph.node[0].input) if i in RULES[op].static]
    proto = retyped(proto, {name: feeds[name] for name in known if name in feeds}, stored=True)
    feeds = {name: x for name, x in feeds.items() if name not in known}
    return retyped(proto, feeds), feeds


def node_and_operands(op):
    if op.startswith(INTERNAL):
        arrays, attrs = INTERNALS[op.removeprefix(INTERNAL)]
        values = [Value("x", TensorType(x.dtype, x.shape)) for x in arrays]
        count = 4 if op == REGION_TAPS else 1
        return Padder(Names(), None, {}).several(count, op, *values, **attrs)[0].producer, arrays
    proto, feeds = specimen(op)
    (node,) = infer_shapes(onnxjit.load(proto)).nodes
    return node, [value and feeds.get(value.name, value.data) for value in node.inputs]


def at_any_size(node, operands):
    outputs = (y and Value(y.name, without_shapes(y.type)) for y in node.outputs)
    return evaluate(replace(node, outputs=tuple(outputs)), operands)


def taken(arrays, terms, label, positions):
    return [
        np.take(x, positions, labels.index(label), mode="wrap") if label in labels else x
        for x, labels in zip(arrays, terms, strict=True)
    ]


@pytest.mark.parametrize("op", MAPPED)
@pytest.mark.thorough
def test_shuffling_a_carried_axis_shuffles_the_results(op):
    node, operands = node_and_operands(op)
    axes, results = axis_map(node), at_any_size(node, operands)
    carried = {label for labels in axes.outputs for label in labels if label}
    assert carried
    for label in carried:
        positions = np.random.default_rng(0).integers(0, 100, 7)
        shuffled = at_any_size(node, taken(operands, axes.inputs, label, positions))
        assert_close(shuffled, taken(results, axes.outputs, label, positions))


@pytest.mark.parametrize("op", operators(lambda rule: rule.identity is not None))
def test_the_identity_changes_nothing_along_the_other_axes(op):
    node, (x, *others) = node_and_operands(op)
    identity, labels = RULES[op].identity, axis_map(node).inputs[0]
    fill = identity(x.dtype) if callable(identity) else identity
    longer = np.pad(x, [(0, 2 * (label is None)) for label in labels], constant_values=fill)
    (expected,), (result,) = (at_any_size(node, [each, *others]) for each in (x, longer))
    assert_close([result[tuple(map(slice, expected.shape))]], [expected])


@pytest.mark.thorough
@pytest.mark.usefixtures("garbage_in_padding")
@pytest.mark.parametrize(
    "op", [op for op in MAPPED if op not in PADDING_RULES and not op.startswith(INTERNAL)]
)
def test_a_bucket_serves_many_sizes_of_a_carried_axis(op):
    proto, feeds = specimen(op)
    (node,) = infer_shapes(onnxjit.load(proto)).nodes
    axes, results = axis_map(node), run(proto, feeds)
    label = next(filter(None, axes.outputs[0]))
    labels = {value.name: own for value, own in zip(node.inputs, axes.inputs, strict=True) if value}
    for info in (info for info in proto.graph.input if label in labels[info.name]):
        info.type.tensor_type.shape.dim[labels[info.name].index(label)].dim_param = "n"
    model = onnxjit.compile(proto)
    for positions in (range(count) for count in (9, 10, 11, 12)):
        given = taken(feeds.values(), map(labels.get, feeds), label, positions)
        assert_close(
            model.run(dict(zip(feeds, given, strict=True))).values(),
            taken(results, axes.outputs, label, positions),
        )
    assert model.report().obstacles == ()
    assert model.report().compilations <= 2
