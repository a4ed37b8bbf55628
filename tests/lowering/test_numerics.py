"""Where JAX left to itself would give another answer than ONNX."""

import numpy as np
import pytest

from tests.helpers import assert_close, assert_matches_ort, one_node, parse, random, run

EXACT = {"rtol": 0, "atol": 0}


@pytest.mark.parametrize(
    ("type", "nodes", "x"),
    [
        ("int64", "k = Constant<value_int=3>() y = Mul(x, k)", np.int64([2**60 + 1, -(2**33)])),
        ("double", "k = Constant<value=double {1e-12}>() y = Add(x, k)", np.float64([1, 1e300])),
        ("int32", "y = ReduceSum(x)", np.int32([2**30, 5])),
        ("int32", "k = Constant<value=int32 {-2}>() y = Div(x, k)", np.int32([7, -7])),
        ("int32", "k = Constant<value=int32 {-2}>() y = Mod(x, k)", np.int32([7, -7])),
        ("int32", "k = Constant<value=int32 {-2}>() y = Mod<fmod=1>(x, k)", np.int32([7, -7])),
        ("float", "y = Round(x)", np.float32([0.5, 1.5, -2.5])),
        ("float", "h = Cast<to=10>(x) y = Cast<to=1>(h)", np.float32([1.0001, 1e-9, 1e6])),
        ("float", "y = ReduceMax(x)", np.float32([])),
        (
            "float",
            "k = Constant<value_float=41.0>() q = Div(x, k) n = Abs(q) y = Floor(n)",
            np.arange(1, 17, dtype=np.float32) * 41,
        ),
        (
            "float",
            """one = Constant<value_float=1.0>() tiny = Constant<value_float=1e-10>()
               d = Sub(one, x) y = Add(d, tiny)""",
            np.float32([1, 1]),
        ),
    ],
)
def test_exactly_as_ort(type, nodes, x):
    assert_matches_ort(parse(f"g ({type}[n] x) => ({type}[] y) {{ {nodes} }}"), {"x": x}, **EXACT)


@pytest.mark.parametrize("op", ["ReduceMax", "ReduceMin"])
def test_nan_survives_a_large_reduction(op):
    x = np.zeros(8192, np.float32)
    x[5] = np.nan
    assert np.isnan(run(parse(f"g (float[n] x) => (float[1] y) {{ y = {op}(x) }}"), {"x": x})[0])


def test_a_backward_slice_clamps_its_start():
    model = parse(
        "g (float[3] x) => (float[] y) { y = Slice(x, far, far, first, back) }",
        far=np.int64([-9]),
        first=np.int64([0]),
        back=np.int64([-1]),
    )
    assert_close(run(model, {"x": [1, 2, 3]}), [np.float32([1])])


def test_a_flat_frame_has_a_phase():
    window = np.hanning(21)[:-1].astype(np.float32)
    signal = np.repeat(random(50), 20).reshape(1, -1, 1)
    (spectra,) = run(*one_node("STFT", signal, np.int64(20), window, stored=[1, 2]))
    assert spectra.any(axis=-1).all()
