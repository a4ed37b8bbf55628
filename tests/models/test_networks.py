"""Whole networks against onnxruntime, within 1e-4 of the largest output."""

import numpy as np
import onnx
import pytest

import onnxjit
from benchmarks import classics, networks, runtimes
from benchmarks.workloads import images, tokens
from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.cpu.kernels.dots import byte_dot
from tests.helpers import assert_close, random, run, run_ort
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


def with_given_codes(proto, feeds):
    """The model with its quantisers' results as outputs, and onnxruntime's read in their place.

    A sum in another order flips a rounding now and then, which would spread through later layers.
    """
    graph = proto.graph
    quantizers = (n for n in graph.node if n.op_type in ("QuantizeLinear", "DynamicQuantizeLinear"))
    names = [name for node in quantizers for name in node.output]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    given = dict(zip(names, run_ort(proto, feeds)[-len(names) :], strict=True))
    for node in graph.node:
        node.input[:] = [f"{name} given" if name in given else name for name in node.input]
    for name, x in given.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(f"{name} given", code, x.shape))
    return proto, feeds | {f"{name} given": x for name, x in given.items()}


def check_layer_by_layer(proto, feeds):
    """No code is off by more than 1, and about 3 in a million by that."""
    proto, feeds = with_given_codes(proto, feeds)
    gaps = []
    for got, want in zip(run(proto, feeds), run_ort(proto, feeds), strict=True):
        if want.dtype == np.uint8:
            gaps.append(np.abs(got.astype(int) - want).ravel())
        else:
            assert_close([got], [want], rtol=0, atol=1e-5 * np.abs(want).max())
    gaps = np.concatenate(gaps)
    assert gaps.max() <= 1
    assert gaps.mean() <= 1e-5


def test_quantized_minilm():
    check_layer_by_layer(networks.quantized_minilm(), tokens(3, 40))


@pytest.mark.parametrize("network", [networks.resnet18, networks.resnet50, networks.mobilenet_v2])
def test_image_classifier(network):
    check(network(), images(1), images(3))


def test_classifier_with_quantized_operators():
    def unsaturated(proto, feeds):
        return runtimes.reference(proto)(feeds)

    saturates = host_isa() and byte_dot(host_isa()).may_overflow
    proto = networks.quantized(networks.mobilenet_v2(), images(1), "QOperator")
    check(proto, images(1), oracle=unsaturated if saturates else run_ort)


def test_classifier_with_quantizers_around_its_layers():
    proto = networks.quantized(networks.mobilenet_v2(), images(1), "QDQ")
    check_layer_by_layer(proto, images(1))


def check_seeded(proto):
    (image,) = onnxjit.load(proto).inputs
    shape = [dim if isinstance(dim, int) else 1 for dim in image.shape]
    first, second = check(proto, *({image.name: random(*shape, seed=seed)} for seed in (0, 1)))
    assert np.abs(first - second).max() > 5e-3 * np.abs(first).max(), "the input must matter"


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*LIGHT.split(), "zfnet512"])
def test_light_graph(name):
    check_seeded(networks.light(name))


@pytest.mark.thorough
@pytest.mark.parametrize("name", [*CLASSICS.split(), "emotion_ferplus", "mnist"])
def test_classic(name):
    check_seeded(getattr(classics, name)())
