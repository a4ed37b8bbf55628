"""Searches, sums, lookups and resizes along one axis, at exact sizes and in buckets."""

import jax
import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.ops.resize_taps import exact_ratio
from tests.helpers import (
    assert_close,
    kernel_plan,
    needs_kernels,
    parse,
    per_call_ops,
    random,
    run,
    run_ort,
)

pytestmark = needs_kernels
CONSTANTS = {
    "zero": 0,
    "one": 1,
    "i1": [1],
    "i2": [2],
    "i5": [5],
    "rows": [1, 1, 12],
    "stretch": np.float32([1, 2, 2]),
    "shrink": np.float32([1, 0.3, 0.5]),
}
TOP = "v, p = TopK<{}>(x, i5) q = Cast<to=1>(p) y = Concat<axis=0>(v, q)"
COLUMN = "u = Unsqueeze(i, i2)"
CASES = [
    ("select", "y = ArgMax<axis=1>(x)"),
    ("select", "y = ArgMin<axis=-1, keepdims=0>(x)"),
    ("select", "t = Transpose<perm=[0,2,1]>(x) y = ArgMax<axis=2>(t)"),
    ("select", TOP.format("axis=1")),
    ("select", TOP.format("largest=0")),
    ("reduce", "y = CumSum(x, one)"),
    ("lookup", "y = Gather<axis=1>(x, i)"),
    ("lookup", f"{COLUMN} y = GatherND<batch_dims=1>(x, u)"),
    ("lookup", f"{COLUMN} r = Gather(x, zero) y = GatherND(r, u)"),
    ("lookup", f"{COLUMN} t = Tile(u, rows) y = GatherElements<axis=1>(x, t)"),
    ("resize", 'y = Resize<mode="linear">(x, "", stretch)'),
]


def lines(nodes, batch="n", length="m", picks="k"):
    inputs = f"float[{batch},{length},12] x, int64[{batch},{picks}] i"
    return parse(f"g ({inputs}) => (y) {{ {nodes} }}", **CONSTANTS)


def feeds(batch, length, picks=130):
    indices = np.random.default_rng(length).integers(-length, length, (batch, picks))
    return {"x": np.round(random(batch, length, 12) * 4), "i": indices}


@pytest.mark.usefixtures("garbage_in_padding")
@pytest.mark.parametrize("is_exact", [True, pytest.param(False, marks=pytest.mark.thorough)])
@pytest.mark.parametrize(("kind", "nodes"), CASES)
def test_a_kernel_runs_it(kind, nodes, is_exact):
    proto = lines(nodes, 3, 150, 130) if is_exact else lines(nodes)
    model = onnxjit.compile(proto, device="cpu")
    for sizes in [(3, 150)] if is_exact else [(3, 150), (2, 37, 20), (1, 5, 1), (3, 99, 7)]:
        assert_close([model(**feeds(*sizes))], run_ort(proto, feeds(*sizes)))
        assert kind in model.report().kernels or sizes[1] < 99
    assert model.report().compilations <= 3


@pytest.mark.parametrize("nodes", [nodes for kind, nodes in CASES if kind == "lookup"])
@pytest.mark.thorough
def test_an_index_past_the_true_size_is_refused(nodes):
    model = onnxjit.compile(lines(nodes), device="cpu")
    model(**feeds(3, 150))
    model(**(call := feeds(3, 140)))
    call["i"][2, 7] = 140
    with pytest.raises(onnxjit.InputError, match="out of range"):
        model(**call)


@pytest.mark.parametrize("nodes", [CASES[0][1], TOP.format("axis=1")])
def test_positions_inside_the_callers_jit(nodes):
    proto, call = lines(nodes), feeds(3, 150)
    y = jax.jit(onnxjit.compile(proto, device="cpu"))(*call.values())
    np.testing.assert_array_equal(y, run_ort(proto, call)[0])


def test_antialiasing():
    proto = lines('y = Resize<mode="linear", antialias=1>(x, "", shrink)', 9, 400)
    assert kernel_plan(proto).count("resize[]") == 2
    assert_close(run(proto, call := feeds(9, 400)), run(proto, call, optimize=False))


def test_a_long_cumulative_sum_does_not_drift():
    x = np.full(500_000, 0.1, np.float32)
    (y,) = run(parse("g (float[500000] x) => (y) { y = CumSum(x, zero) }", zero=0), {"x": x})
    np.testing.assert_allclose(y, x.cumsum(dtype=float), rtol=1e-6)


@pytest.mark.parametrize("node", ["ArgMax<axis=1, keepdims=0>(c)", "ReduceMin<keepdims=0>(c, i2)"])
def test_a_layer_is_not_transposed_to_be_reduced(node):
    text = f"g (float[2,16,20,30] x) => (y) {{ c = Conv(x, w) y = {node} }}"
    proto, x = parse(text, w=random(24, 16, 1, 1), i2=[2]), random(2, 16, 20, 30)
    ops = per_call_ops(proto)
    assert ops[ops.index("MatMul") + 1] == node.partition("<")[0]
    assert_close(run(proto, {"x": x}), run_ort(proto, {"x": x}))


@pytest.mark.parametrize("right", ["r = Identity(t)", "r = Transpose<perm=[0,2,1]>(t)"])
def test_matrices_that_are_repeated_for_a_batch_broadcast(right):
    text = f"g (float[6,5,8] x) => (y) {{ t = Tile(w, repeats) {right} y = MatMul(x, r) }}"
    proto, x = parse(text, w=random(2, 8, 8), repeats=[3, 1, 1]), random(6, 5, 8)
    assert "Tile" not in per_call_ops(proto)
    assert_close(run(proto, {"x": x}), run_ort(proto, {"x": x}))


@pytest.mark.usefixtures("garbage_in_padding")
@pytest.mark.parametrize(
    ("kind", "node", "weight"),
    [
        ("conv", "ConvTranspose<strides=[64], pads=[5,9]>(x, w)", (6, 1, 256)),
        ("conv", "ConvTranspose<strides=[50]>(x, w)", (6, 11, 120)),
        ("conv", "ConvTranspose<strides=[3], pads=[0,1]>(x, w)", (6, 2, 4)),
        ("depthwise", "ConvTranspose<strides=[2], group=6>(x, w)", (6, 1, 5)),
        ("depthwise", "ConvTranspose<strides=[2,3], pads=[1,1,1,0], group=6>(x, w)", (6, 1, 4, 3)),
        ("pool", "MaxPool<kernel_shape=[5,3], pads=[2,1,0,2], dilations=[1,2]>(x)", (0,) * 4),
    ],
)
@pytest.mark.thorough
def test_windows_that_are_taken_apart(kind, node, weight):
    rank = len(weight) - 2
    text = f"g (float[2,6,{','.join('hw'[:rank])}] x) => (y) {{ y = {node} }}"
    proto = parse(text, w=random(*weight))
    model = onnxjit.compile(proto, device="cpu")
    for size in (20, 7, 13):
        x = random(2, 6, *[size] * rank)
        x[1, 2, 3] = np.inf
        assert_close([model(x)], run_ort(proto, {"x": x}))
        assert kind in model.report().kernels
    assert model.report().compilations <= 2


def test_the_rows_that_one_query_meets_are_not_transposed():
    proto = parse("g (float[1,300] q, float[4000,300] x) => (y) { y = Gemm<transB=1>(q, x) }")
    assert [step for step in kernel_plan(proto) if step != "Reshape"] == ["dense[]"]
    call = {"q": random(1, 300) / 16, "x": random(4000, 300)}
    assert_close(run(proto, call), run_ort(proto, call))


@pytest.mark.parametrize("scale", [1 / 300, 0.7, 1.5])
@pytest.mark.thorough
def test_any_simple_scale_shares_a_bucket(scale):
    text = 'g (float[1,3,n] x) => (y) { y = Resize<mode="linear">(x, "", s) }'
    proto = parse(text, s=np.float32([1, 1, scale]))
    model = onnxjit.compile(proto, device="cpu")
    for length in (3000, 2999, 2700, 2701, 2990, 2810):
        x = np.sin(np.arange(3 * length, dtype=np.float32) / 50).reshape(1, 3, length)
        assert_close([model(x)], run_ort(proto, {"x": x}))
    assert model.report().compilations <= 2


@pytest.mark.parametrize("scale", np.float32([1 / 300, 1 / 41, 0.7, 0.999, 3.14159]))
def test_a_scale_has_a_formula_only_as_far_as_float32_agrees(scale):
    numerator, denominator, most = exact_ratio(float(scale))
    for size in (*range(0, most, most // 50 + 1), most, most + 1):
        agrees = np.floor(np.float32(size) * scale) == size * numerator // denominator
        assert agrees == (size <= most) or size == 2**22


def test_one_query_meets_one_row():
    proto = parse("g (float[1,30] q, float[1,30] x) => (y) { y = Gemm<transB=1>(q, x) }")
    call = {"q": random(1, 30, seed=1), "x": random(1, 30)}
    assert_close(run(proto, call), run_ort(proto, call))
