"""Gradients at kinks and ties are PyTorch's, and those of loops exist."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose, assert_array_equal

import onnxjit
from tests.helpers import assert_matches_ort, one_node, parse, random

F32 = np.float32
both_ways = pytest.mark.parametrize("optimize", [True, False])


def slopes(proto, x, *others, **options):
    model = onnxjit.compile(proto, **options)
    return np.asarray(jax.grad(lambda x: model(x, *others).sum())(jnp.asarray(x)))


@both_ways
@pytest.mark.parametrize(
    ("nodes", "points", "expected"),
    [
        ("y = Relu(x)", [-1, 0, 1], [0, 0, 1]),
        ("y = Abs(x)", [-1, 0, 1], [-1, 0, 1]),
        ("y = LeakyRelu<alpha=0.25>(x)", [0, 1], [0.25, 1]),
        ("y = PRelu(x, half)", [0, 1], [0.5, 1]),
        ("y = Elu<alpha=0.5>(x)", [0], [0.5]),
        ("y = Celu<alpha=0.5>(x)", [0], [1]),
        ("y = Sigmoid(x)", [0], [0.25]),
        ("y = HardSigmoid<alpha=0.25>(x)", [-2, 0, 2], [0, 0.25, 0]),
        ("y = HardSwish(x)", [-3, 3], [0, 1]),
        ("y = Clip(x, zero, half)", [-1, 0, 0.5, 1], [0, 1, 1, 0]),
        ("y = Max(x, zero)", [-1, 0, 1], [0, 0.5, 1]),
        ("y = ReduceL1(x)", [-1, 0], [-1, 0]),
        *(
            (f"r = {closed} y = Sqrt(r)", [-1, 4], [0, 0.25])
            for closed in ("Relu(x)", "Max(x, zero)", "Clip(x, zero)")
        ),
    ],
)
@pytest.mark.thorough
def test_the_slope_at_a_kink(nodes, points, expected, optimize):
    text = f"g (float[n,m] given) => (y) {{ x = Concat<axis=0>(given, given) {nodes} }}"
    proto = parse(text, zero=F32(0), half=F32(0.5))
    for repeats in (1, 2048):
        x = np.tile(F32([points] * 4), repeats)
        assert_allclose(slopes(proto, x, optimize=optimize) / 2, np.resize(expected, x.shape), 1e-6)


@both_ways
@pytest.mark.parametrize(
    ("op", "attrs", "side"),
    [
        ("MaxPool", {"kernel_shape": [3, 3]}, 3),
        ("MaxPool", {"kernel_shape": [5, 5]}, 5),
        ("MaxPool", {"kernel_shape": [2, 2], "dilations": [2, 2]}, 3),
        ("MaxPool", {"kernel_shape": [5, 5], "dilations": [2, 2]}, 9),
        ("GlobalMaxPool", {}, 3),
    ],
)
def test_the_first_maximum_gets_the_gradient(op, attrs, side, optimize):
    x, expected = np.zeros((2, 1, 3, side, side), F32)
    x[..., 0, 2] = x[..., 2, 0] = x[..., 2, 2] = expected[..., 0, 2] = 1
    assert_array_equal(slopes(one_node(op, x, **attrs)[0], x, optimize=optimize), expected)


@pytest.mark.parametrize("mode", ["avg", "max"])
@pytest.mark.parametrize("sampling_ratio", [0, 2])
@pytest.mark.thorough
def test_roi_align(mode, sampling_ratio):
    x = random(2, 3, 9, 11)
    rois = F32([[1.1, 1.3, 6.2, 7.9], [-3.3, -2.1, 14.2, 12.6], [4.1, 4.2, 4.6, 4.9]])
    attrs = {"mode": mode, "sampling_ratio": sampling_ratio, "output_height": 2, "output_width": 3}
    proto, feeds = one_node("RoiAlign", x, rois, np.int64([0, 1, 1]), stored=[2], opset=16, **attrs)
    assert_matches_ort(proto, feeds)
    check_grads(jax.jit(onnxjit.compile(proto)), (x, rois), 1, atol=1e-2, rtol=1e-2, eps=1e-3)


@pytest.mark.parametrize("count", [3, np.int64(3), np.array(3), jnp.int32(3)])
@pytest.mark.parametrize("stacked", ["", ", t"])
def test_a_loop_whose_count_is_not_traced(count, stacked):
    proto = parse(f"""g (float[2] x, int64 n) => ({"z" if stacked else "y"}) {{
        y{", z" * bool(stacked)} = Loop(n, , x) <body = b (int64 i, bool c, s) => (c, t{stacked}) {{
            t = Add(s, s) }}> }}""")
    assert_array_equal(slopes(proto, random(2), count), 14 if stacked else 8)
