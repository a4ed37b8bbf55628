"""Whole networks against onnxruntime, within 1e-4 of the largest output."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import onnxjit
from benchmarks import networks
from benchmarks.workloads import images, tokens
from tests.helpers import assert_close, run_ort

pytestmark = pytest.mark.models

LIGHT = "bvlc_alexnet densenet121 inception_v1 inception_v2 resnet50 shufflenet squeezenet vgg19"
TOLERANCE = 1e-4


def check(proto, *calls):
    model, results = onnxjit.compile(proto), []
    for feeds in calls:
        (expected,) = run_ort(proto, feeds)
        assert np.isfinite(expected).all()
        results.append(model(**feeds))
        assert_close(results[-1:], [expected], rtol=0, atol=TOLERANCE * np.abs(expected).max())
    assert (len(model.report().segments), model.report().host_nodes) == (1, ())
    return results


def test_minilm():
    check(networks.minilm(), *(tokens(*size) for size in [(1, 1), (1, 128), (3, 17), (2, 512)]))


def test_minilm_keeps_its_answers_when_written_back():
    proto, feeds = networks.minilm(), tokens(2, 9)
    written = onnxjit.optimize(onnxjit.load(proto)).to_onnx()
    assert_close(run_ort(written, feeds), run_ort(proto, feeds))


@pytest.mark.parametrize("network", [networks.resnet50, networks.mobilenet_v2])
def test_image_classifier(network):
    check(network(), images(1), images(3))


@pytest.mark.parametrize("name", [*LIGHT.split(), "zfnet512"])
def test_light_graph(name):
    proto = networks.light(name)
    calls = [images(1, proto.graph.input[0].name, seed) for seed in (0, 1)]
    first, second = check(proto, *calls)
    assert np.abs(first - second).max() > 50 * TOLERANCE * np.abs(first).max()


def test_quickstart(capsys):
    runpy.run_path(Path(__file__).parents[2] / "examples" / "quickstart.py", run_name="__main__")
    ranking = capsys.readouterr().out.splitlines()[1:]
    assert "compiler" in ranking[0]
    assert len(ranking) == 4
