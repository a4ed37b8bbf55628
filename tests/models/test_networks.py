"""Whole networks against onnxruntime, within 1e-4 of the largest output."""

import numpy as np
import pytest

import onnxjit
from benchmarks import classics, networks
from benchmarks.workloads import images, tokens
from tests.helpers import assert_close, random, run_ort
from tests.helpers import assert_network_matches_ort as check

pytestmark = pytest.mark.models

LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19"
CLASSICS = "caffenet rcnn_ilsvrc13 googlenet vgg16 vgg16_bn resnet101_duc_hdc tiny_yolov2 arcface"


def test_minilm():
    check(networks.minilm(), *(tokens(*size) for size in [(1, 1), (1, 128), (3, 17), (2, 512)]))


def test_minilm_keeps_its_answers_when_written_back():
    proto, feeds = networks.minilm(), tokens(2, 9)
    written = onnxjit.optimize(onnxjit.load(proto)).to_onnx()
    assert_close(run_ort(written, feeds), run_ort(proto, feeds))


def test_minilm_after_the_transformer_optimizer():
    proto = networks.fused_minilm()
    assert any(node.domain == "com.microsoft" for node in proto.graph.node)
    check(proto, tokens(1, 9), tokens(3, 40))


def test_quantized_minilm():
    """One flipped rounding spreads through the later layers, so the bounds are wide."""
    proto, feeds = networks.quantized_minilm(), tokens(3, 40)
    states = check(proto, feeds, tolerance=0.15) + run_ort(proto, feeds)
    ours, theirs = ((x * feeds["attention_mask"][..., None]).sum(1) for x in states)
    cosines = (ours * theirs).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(theirs, axis=1)
    assert cosines.min() >= 0.99


@pytest.mark.parametrize("network", [networks.resnet18, networks.resnet50, networks.mobilenet_v2])
def test_image_classifier(network):
    check(network(), images(1), images(3))


@pytest.mark.parametrize(("form", "tolerance"), [("QOperator", 1e-4), ("QDQ", 0.1)])
def test_quantized_classifier(form, tolerance):
    """QDQ leaves the order of float sums open, and one flipped rounding spreads."""
    proto = networks.quantized(networks.mobilenet_v2(), images(1), form)
    check(proto, images(1), tolerance=tolerance)


def check_seeded(proto):
    (image,) = onnxjit.load(proto).inputs
    shape = [dim if isinstance(dim, int) else 1 for dim in image.shape]
    first, second = check(proto, *({image.name: random(*shape, seed=seed)} for seed in (0, 1)))
    assert np.abs(first - second).max() > 5e-3 * np.abs(first).max(), "the input must matter"


@pytest.mark.parametrize("name", [*LIGHT.split(), "zfnet512"])
def test_light_graph(name):
    check_seeded(networks.light(name))


@pytest.mark.parametrize("name", [*CLASSICS.split(), "emotion_ferplus", "mnist"])
def test_classic(name):
    check_seeded(getattr(classics, name)())
