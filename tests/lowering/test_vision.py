import math
from fractions import Fraction

import cv2
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, assert_matches_ort, one_node, random, run, run_ort

IMAGE = random(2, 4, 9, 7)
BOXES = np.float32([[0, 1, 6, 8], [-3, -2, 4, 5.5], [2.2, 3.3, 2.4, 3.5], [5, 6, 14, 15]])


@pytest.mark.parametrize(
    "mode", ["nearest", "linear", pytest.param("cubic", marks=pytest.mark.thorough)]
)
@pytest.mark.parametrize("padding_mode", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.thorough
def test_grid_sample(mode, padding_mode, align_corners):
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": align_corners}
    assert_matches_ort(*one_node("GridSample", IMAGE, random(2, 5, 6, 2) * 1.5, **attrs), atol=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.parametrize("opset", [10, 16])
@pytest.mark.thorough
def test_roi_align(mode, sampling_ratio, opset):
    attrs = {"mode": mode, "sampling_ratio": sampling_ratio, "spatial_scale": 0.75, "opset": opset}
    assert_matches_ort(
        *one_node("RoiAlign", IMAGE, BOXES, [0, 1, 1, 0], output_height=3, output_width=2, **attrs)
    )


@pytest.mark.parametrize("scale", [1.0, 0.5])
def test_max_roi_pool(scale):
    rois = np.hstack([np.float32([[0], [1], [1], [0]]), BOXES])
    assert_matches_ort(
        *one_node("MaxRoiPool", IMAGE, rois, pooled_shape=[3, 2], spatial_scale=scale, opset=18)
    )


def test_deformable_convolution():
    operands = IMAGE, random(6, 2, 3, 2), random(2, 24, 5, 6), random(6), random(2, 12, 5, 6)
    attrs = {
        "group": 2,
        "offset_group": 2,
        "strides": [2, 1],
        "dilations": [1, 2],
        "pads": [1, 0, 1, 1],
    }
    assert_matches_ort(*one_node("DeformConv", *operands, **attrs))


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_non_max_suppression(center_point_box):
    operands = (
        np.abs(random(2, 60, 4)),
        random(2, 3, 60).round(1),
        [20],
        np.float32([0.2]),
        np.float32([-0.5]),
    )
    assert_matches_ort(*one_node("NonMaxSuppression", *operands, center_point_box=center_point_box))


@pytest.mark.parametrize(
    "attrs",
    [
        {"code_type": 2, "share_location": 1, "keep_top_k": 12, "top_k": 20},
        {"code_type": 2, "share_location": 0, "keep_top_k": 200, "clip": 1},
        {
            "code_type": "CORNER",
            "share_location": 1,
            "keep_top_k": 90,
            "top_k": 9,
            "group_by_classes": 1,
        },
    ],
)
@pytest.mark.thorough
def test_detection_output_is_opencvs(attrs):
    count, classes, rng = 40, 4, np.random.default_rng(0)
    low = rng.random((count, 2))
    priors = np.float32([[np.hstack([low, low + 0.4]).ravel(), [0.1, 0.1, 0.2, 0.2] * count]])
    offsets = random(1, count * 4 * (1 if attrs["share_location"] else classes)) / 3
    operands = offsets, rng.random((1, count * classes), np.float32), priors
    common = {
        "num_classes": classes,
        "background_label_id": 0,
        "nms_threshold": 0.4,
        "confidence_threshold": 0.3,
    }
    model, feeds = one_node("DetectionOutput", *operands, opset=11, **common, **attrs)
    network = cv2.dnn.readNetFromONNX(np.frombuffer(model.SerializeToString(), np.uint8))
    for name, array in feeds.items():
        network.setInput(array, name)
    expected = network.forward()
    assert expected[0, 0, 5, 2] > 0
    assert_close(run(model, feeds), [expected])


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
@pytest.mark.parametrize("attrs", [{}, {"pads": [1, 0, 0, 0]}, {"ceil_mode": 1}])
def test_a_pool_window_may_be_larger_than_its_input(op, attrs):
    proto = one_node(op, random(1, 3, 2, 4), kernel_shape=[4, 2], strides=[4, 2], **attrs)[0]
    for dim, name in zip(proto.graph.input[0].type.tensor_type.shape.dim[2:], "hw", strict=True):
        dim.dim_param = name
    model = onnxjit.compile(proto)
    assert_matches_ort(proto, {"in0": random(1, 3, 2, 4)})
    for size in [(2, 4), (2, 9), (2, 7), (9, 7), (3, 1), (5, 6), (2, 6), (1, 1)]:
        feeds = {"in0": random(1, 3, *size)}
        assert_close(model.run(feeds).values(), run_ort(proto, feeds))


@pytest.mark.parametrize("rounding", ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"])
@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric", "align_corners"])
def test_nearest_resize_is_exact_at_ties(transformation, rounding):
    half = Fraction(1, 2)
    pick = {
        "round_prefer_floor": lambda at: math.ceil(at - half),
        "round_prefer_ceil": lambda at: math.floor(at + half),
    }.get(rounding) or getattr(math, rounding)
    attrs = {"coordinate_transformation_mode": transformation, "nearest_mode": rounding}
    for old, new in [(14, 19), (28, 38), (20, 6), (7, 38), (15, 9)]:
        places = {
            "half_pixel": [(i + half) * old / new - half for i in range(new)],
            "asymmetric": [Fraction(i * old, new) for i in range(new)],
            "align_corners": [Fraction(i * (old - 1), new - 1) for i in range(new)],
        }[transformation]
        expected = np.clip([*map(pick, places)], 0, old - 1)
        by = (np.float32([0.6]),) if old == 15 else (None, np.int64([new]))
        assert_close(run(*one_node("Resize", np.arange(old), None, *by, **attrs)), [expected])


@pytest.mark.parametrize("x", [np.int64([2**60 + 1, -(2**24) - 1]), np.array([True, False])])
def test_nearest_grid_sample_keeps_every_digit(x):
    grid = np.float32([[[[0.5, 0], [-0.5, 0], [3, 0]]]])
    (y,) = run(*one_node("GridSample", x.reshape(1, 1, 1, 2), grid, mode="nearest"))
    assert y.ravel().tolist() == [x[1], x[0], 0]
