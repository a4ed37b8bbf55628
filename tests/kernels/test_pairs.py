"""A product in pairs is as exact as a plain one, whatever its operands are like."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from onnxjit.lowering.cpu.codegen.isa import host_isa
from onnxjit.lowering.cpu.kernels.convolution import Dense
from onnxjit.lowering.cpu.kernels.paired_panels import PairedPanels
from onnxjit.lowering.cpu.kernels.panels import Panels
from tests.helpers import needs_kernels, random
from tests.kernels.calling import prepared

pytestmark = needs_kernels
ROWS, DEPTH, COLUMNS = 64, 400, 96
X, W = random(ROWS, DEPTH), random(DEPTH, COLUMNS, seed=1)


def wide(*shape, digits=6):
    return np.float32(10) ** (np.tanh(random(*shape, seed=2)) * digits)


def put(array, index, value):
    array = array.copy()
    array[index] = value
    return array


def products(x, w):
    """In pairs, and plainly."""
    layouts = PairedPanels.of(host_isa(), *w.shape), Panels.choose(host_isa(), *w.shape)
    kernels = [Dense(isa=host_isa(), panels=panels) for panels in layouts]
    return [prepared(kernel, [x, kernel.panels.pack(np, w)], 2)().copy() for kernel in kernels]


CASES = {
    "noise": (X, W),
    "after a Relu": (X.clip(0), W),
    "all positive": (abs(X), abs(W)),
    "a common offset": (X + 100, W),
    "rows of any size": (X * wide(ROWS, 1, digits=25), W),
    "columns of any size": (X, W * wide(COLUMNS)),
    "tiny columns": (X, W * wide(COLUMNS) * 1e-20),
    "features in their own units": (X * wide(DEPTH, digits=4), W / wide(DEPTH, 1, digits=4)),
    "features of any size": (X * wide(DEPTH), W),
    "weights of any size": (X, W * wide(DEPTH, COLUMNS)),
    "an outlier": (put(X, np.s_[:, 7], 30), W),
    "two outliers that pair up": (put(X, np.s_[:, [0, 34]], 40), W),
    "a marker without a weight": (put(X, np.s_[:, 7], -3e38), put(W, 7, 0)),
    "sparse weights": (X, W * (abs(W) > 2)),
    "two towers": (
        put(X, np.s_[:, :200], X[:, :200] * 1e5),
        put(put(W, np.s_[:200, :48], 0), np.s_[200:, 48:], 0),
    ),
    "unused features": (put(X, np.s_[:, :40], X[:, :40] * 1e13), put(W, np.s_[:40], 0)),
    "huge weights": (X * 1e-20, W * 1e30),
}


@pytest.mark.parametrize("case", CASES)
def test_each_result_is_as_exact_as_its_terms_allow(case):
    x, w = (np.float32(each) for each in CASES[case])
    exact, size = np.float64(x) @ w, np.sqrt(np.float64(x) ** 2 @ np.float64(w) ** 2)
    paired, plain = (abs(y - exact) / size for y in products(x, w))
    assert np.sqrt(np.mean(paired**2)) <= 1.2 * np.sqrt(np.mean(plain**2))
    assert paired.max() <= 2 * plain.max()


def test_noise_does_go_in_pairs():
    even, spoilt = (products(x, W)[0] for x in (X, put(X, np.s_[::4, 0], np.nan)))
    assert (even[1::4] != spoilt[1::4]).mean() > 0.5


@pytest.mark.parametrize(
    ("x", "w"),
    [
        (np.eye(ROWS, DEPTH, dtype=np.float32), W),
        (X, np.eye(DEPTH, COLUMNS, dtype=np.float32)),
        (0 * X, W),
        (X, 0 * W),
    ],
)
def test_a_selection_and_a_zero_stay_exact(x, w):
    np.testing.assert_array_equal(products(x, w)[0], x @ w)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_bad_value_stays_in_its_row_or_column(value):
    for x, w in ((put(X, (3, 5), value), W), (X, put(W, (5, 3), value))):
        np.testing.assert_allclose(*products(x, w), rtol=0, atol=2e-4)


@pytest.mark.parametrize("xp", [np, jnp])
@pytest.mark.parametrize("case", ["noise", "weights of any size", "unused features"])
@pytest.mark.thorough
def test_packing_loses_nothing(case, xp):
    w, panels = CASES[case][1][:, :90], PairedPanels.of(host_isa(), DEPTH, 90)
    with jax.enable_x64(True):
        np.testing.assert_array_equal(panels.unpack(jnp.asarray(panels.pack(xp, xp.asarray(w)))), w)
