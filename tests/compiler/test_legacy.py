"""What old exporters wrote, against onnxruntime or the operator's formula."""

import numpy as np
import pytest

from tests.helpers import assert_close, assert_matches_ort, one_node, random, run

X = random(2, 3, 6, 5)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("ImageScaler", {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Affine", {"alpha": 2.0, "beta": -1.0}),
        ("Scale", {"scale": 3.0}),
        ("ScaledTanh", {"alpha": 2.0, "beta": 0.5}),
        ("ParametricSoftplus", {"alpha": 2.0, "beta": 0.5}),
        ("ThresholdedRelu", {"alpha": 0.5}),
        ("Crop", {"border": [1, 2, 0, 1]}),
        ("Crop", {"border": [1, 2, 0, 0], "scale": [3, 2]}),
        ("MeanVarianceNormalization", {"across_channels": 1, "normalize_variance": 1}),
        ("MeanVarianceNormalization", {"across_channels": 0, "normalize_variance": 0}),
    ],
)
def test_experimental_operator(op, attrs):
    assert_matches_ort(*one_node(op, X, opset=8, **attrs))


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "expected"),
    [
        ("ConstantFill", [], {"shape": [2, 1], "value": 3.0}, np.float32([[3], [3]])),
        ("ConstantFill", [X], {"extra_shape": [2], "dtype": 6}, np.zeros((*X.shape, 2), np.int32)),
        ("ConstantFill", [np.int32([1, 2])], {"input_as_shape": 1}, np.float32([[0, 0]])),
        ("GivenTensorFill", [], {"shape": [2, 1], "values": [1.0, 2.0]}, np.float32([[1], [2]])),
    ],
)
def test_fills(op, operands, attrs, expected):
    assert_close(run(*one_node(op, *operands, opset=6, **attrs)), [expected])


@pytest.mark.parametrize("opset", [1, 7, 9])
def test_caffe2_upsample_in_any_opset(opset):
    model, feeds = one_node("Upsample", X, opset=opset, height_scale=2.0, width_scale=3.0)
    assert_close(run(model, feeds), [X.repeat(2, 2).repeat(3, 3)])


def test_the_hamming_window_keeps_its_old_coefficients():
    assert_matches_ort(*one_node("HammingWindow", 9, opset=17))
