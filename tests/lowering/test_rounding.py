"""Each node rounds by itself, and denormals are numbers, whichever way a model is called."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import onnxjit
from tests.helpers import assert_matches_ort, one_node, parse, run, run_ort

F32 = np.float32
NUMBERS = {f"k{n}": F32(n) for n in (0, 3, 6, 7, 10, 41, 255)} | {"half": F32(0.5)}
BYTES = np.arange(256, dtype=F32)

CHAINS = {
    "a product less a number": ("p = Mul(x, k10) s = Sub(p, k7) y = Floor(s)", F32([0.7])),
    "a square less itself": (
        "p = Mul(x, x) q = Pow(x, two) s = Sub(q, p) y = Sqrt(s)",
        np.linspace(1, 2, 64, dtype=F32),
    ),
    "bytes there and back": (
        "d = Div(x, k255) s = Sub(d, half) n = Div(s, half)"
        " m = Mul(n, half) a = Add(m, half) b = Mul(a, k255) y = Cast<to=2>(b)",
        BYTES,
    ),
    "two divisions": ("d = Div(x, k41) e = Div(d, k7) y = Floor(e)", BYTES * 287),
    "the inverse of a root": ("r = Sqrt(x) y = Reciprocal(r)", BYTES),
    "a root of a square": ("p = Mul(x, x) y = Sqrt(p)", F32([1e30, -1e-30, 3])),
    "a logarithm of an exponential": ("e = Exp(x) y = Log(e)", F32([100, -200, 0])),
    "a ramp": ("a = Add(x, k3) r = Clip(a, k0, k6) d = Div(r, k6) y = Equal(d, half)", F32([0])),
    "a scaler": (
        "s = ai.onnx.ml.Scaler<offset=[0.0], scale=[10.0]>(x) d = Sub(s, k7) y = Sign(d)",
        F32([0.7]),
    ),
    "a dequantiser": (
        "c = Cast<to=2>(x) d = DequantizeLinear(c, tenth) s = Sub(d, k7) y = Sign(s)",
        BYTES,
    ),
}

CALLS = {
    "directly": lambda model, x: model(x),
    "with apply": lambda model, x: model.apply({}, x),
    "under jit": lambda model, x: jax.jit(model)(x),
    "under vmap": lambda model, x: jax.vmap(model)(x[None])[0],
    "exported": lambda model, x: model.export(x).call(x),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_gives_the_bits_that_onnxruntime_gives(chain, call):
    nodes, values = CHAINS[chain]
    x = np.resize(values, (64, 256))
    # After a Concat, the chain is a kernel's epilogue.
    for start in ("x = Identity(given)", "x = Concat<axis=0>(given, given)"):
        text = f"g (float[n,256] given) => (y) {{ {start} {nodes} }}"
        proto = parse(text, **NUMBERS, two=F32(2), tenth=F32(0.1))
        assert_array_equal(CALLS[call](onnxjit.compile(proto), x), *run_ort(proto, {"given": x}))


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Conv(x, ones) y = Div(c, n)",
        "c = Conv(x, ones) y = BatchNormalization<epsilon=0.0>(c, one, zero, zero, one)",
        "y = ReduceMean(x, axes)",
        "y = GlobalAveragePool(x)",
        "y = AveragePool<kernel_shape=[41]>(x)",
    ],
)
def test_the_mean_of_equal_whole_numbers_is_whole(nodes):
    stored = {"ones": np.ones((1, 1, 41), F32), "n": F32(41), "one": F32([1]), "zero": F32([0])}
    proto = parse(f"g (float[b,1,41] x) => (z) {{ {nodes} z = Floor(y) }}", axes=[2], **stored)
    assert_matches_ort(proto, {"x": BYTES.repeat(41).reshape(-1, 1, 41)}, rtol=0, atol=0)


def test_a_scaler_in_front_of_a_tree():
    tree = """ai.onnx.ml.TreeEnsembleRegressor<nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2],
        nodes_featureids=[0,0,0], nodes_modes=["BRANCH_LT","LEAF","LEAF"],
        nodes_values=[0.0,0.0,0.0], nodes_truenodeids=[1,0,0], nodes_falsenodeids=[2,0,0],
        target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0], target_weights=[1.0,2.0],
        n_targets=1>"""
    text = f"g (float[n,1] x) => (y) {{ p = Mul(x, k10) s = Sub(p, k7) y = {tree}(s) }}"
    assert_array_equal(run(parse(text, **NUMBERS), {"x": np.full((99, 1), 0.7, F32)})[0], 2)


DENORMALS = {
    "y = Add(x, x)": (1e-40, 2e-40),
    "y = Greater(x, k0)": (1e-40, 1),
    "y = Log(x)": (1e-40, -92.1034),
    "y = Exp(x)": (-90, 8.194e-40),
    "y = Sigmoid(x)": (-90, 8.194e-40),
    "y = ReduceSum(x, last)": (1e-42, 64 * F32(1e-42)),
    "y = ReduceMax(x, last)": (1e-40, 1e-40),
    "e = Exp(x) s = ReduceSum(e, last) y = Div(e, s)": (-90, 1 / 64),
    "m = MatMul(x, eye) e = Exp(m) y = Log(e)": (-90, -90),
    "m = Mul(x, first) s = Softmax(m) y = ReduceMin(s, last)": (-90, 8.194e-40 / 63),
    "p = Pow(tiny, one) r = Relu(p) y = Add(x, r)": (0, 1e-40),
    "y = Loop(three, , x) <body = b (int64 i, bool c, s) => (c, t) { t = Add(s, s) }>": (
        1e-40,
        8e-40,
    ),
}


@pytest.mark.parametrize("rows", [2, 40000])
@pytest.mark.parametrize("nodes", DENORMALS)
def test_denormals_are_numbers(nodes, rows):
    stored = {"eye": np.eye(64, dtype=F32), "first": np.eye(64, dtype=F32)[0], "tiny": F32(1e-40)}
    proto = parse(
        f"g (float[n,64] x) => (y) {{ {nodes} }}",
        k0=F32(0),
        one=F32(1),
        last=[1],
        three=3,
        **stored,
    )
    given, expected = DENORMALS[nodes]
    x = np.full((rows, 64), given, F32)
    model = onnxjit.compile(proto)
    for y in (model(x), model.apply({}, x), onnxjit.compile(proto, optimize=False)(x)):
        assert_allclose(np.unique(np.asarray(y)).astype(float), expected, rtol=2e-4)


def test_the_callers_own_jax_still_flushes():
    x = np.full(2**22, 1e-40, F32)
    double = jax.jit(lambda x: x + x)
    before = np.asarray(double(x))
    assert_array_equal(run(*one_node("Add", x, x))[0], x + x)
    assert_array_equal(double(x), before)
