"""`apply(..., training=True)`. The comparison with PyTorch is among the tests of exports."""

import io

import jax
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, run_ort

ONES, ZEROS = np.ones(3, np.float32), np.zeros(3, np.float32)
# PyTorch stores equal tensors once.
NORM = parse(
    """g (float[n,3,2] x) => (y) { mean = Identity(bias) variance = Identity(scale)
    y = BatchNormalization<momentum=0.75>(x, scale, bias, mean, variance) }""",
    scale=ONES,
    bias=ZEROS,
)


def test_batch_statistics_are_used_and_the_running_ones_returned():
    model, x = onnxjit.compile(NORM), 3 * random(4, 3, 2) + 1
    assert model.params.keys() == {"scale", "bias"}
    step = jax.jit(lambda params: model.apply(params, x, training=True))
    mean, variance, statistics = ZEROS, ONES, {}
    for _ in range(2):
        y, statistics = step(statistics)
        mean = 0.75 * mean + 0.25 * x.mean((0, 2))
        variance = 0.75 * variance + 0.25 * x.var((0, 2), ddof=1)
        assert_close(map(np.asarray, statistics.values()), [mean, variance])
    centred = x - x.mean((0, 2), keepdims=True)
    assert_close([np.asarray(y)], [centred / np.sqrt(x.var((0, 2), keepdims=True) + 1e-5)])

    expected = (x - mean[:, None]) / np.sqrt(variance[:, None] + 1e-5)
    model.save(file := io.BytesIO(), statistics)
    saved = onnxjit.load(file.getvalue()).to_onnx()
    results = np.asarray(model.apply(statistics, x)), *run_ort(saved, {"x": x})
    assert_close(results, [expected, expected])
    assert_close([model(x)], run_ort(NORM, {"x": x}))


@pytest.mark.parametrize(("opset", "node"), [(11, "Dropout<ratio=0.25>(x)"), (18, "Dropout(x, p)")])
def test_dropout_is_on(opset, node):
    model = onnxjit.compile(
        parse(f"g (float[n] x) => (y) {{ y = {node} }}", opset, p=np.float32(0.25))
    )
    x = np.ones(4000, np.float32)
    y, statistics = model.apply({}, x, training=True, rng=jax.random.key(0))
    assert (statistics, set(np.unique(y))) == ({}, {0, np.float32(1 / 0.75)})
    assert abs((y == 0).mean() - 0.25) < 0.03
    assert (model.apply({}, x) == 1).all()


def test_layers_that_share_statistics_are_refused():
    text = """g (float[n,3] x) => (y) { h = BatchNormalization(x, s, b, m, v)
        [second] y = BatchNormalization(h, s, b, m, v) }"""
    model = onnxjit.compile(parse(text, s=ONES, b=ZEROS, m=ZEROS, v=ONES))
    with pytest.raises(onnxjit.UnsupportedError, match=r"'second'.*shares 'm'"):
        model.apply({}, random(4, 3), training=True)


def test_an_input_may_be_named_training():
    model = onnxjit.compile(parse("g (bool training) => (y) { y = Not(training) }"))
    assert not model.apply({}, training=np.True_)
