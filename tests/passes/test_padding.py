"""A bucket gives the exact path's results, whatever its padding holds."""

import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, run_ort

pytestmark = pytest.mark.usefixtures("garbage_in_padding", "either_path")

# The first size is compiled exactly, and the others share a bucket.
SIZES = [(9, 6), (12, 8), (14, 10), (18, 12), (4, 4)]
CONSTANTS = {
    "w": random(4, 4, 3, 3),
    "w1": random(4, 4, 3),
    "depthwise": random(4, 1, 3, 3),
    "four": random(4),
    "positive": np.exp(random(4)),
    "matrix": random(4, 5),
    "gates": random(2, 12, 4),
    "recurrence": random(2, 12, 3),
    "scales": np.float32([1, 1, 2, 2]),
    "half": np.float32(0.5),
    **{f"i{n}".replace("-", "m"): np.int64([n]) for n in range(-3, 5)},
    **{f"s{n}": np.int64(n) for n in range(3)},
    "end": np.int64([2**63 - 1]),
    "start": np.int64([-(2**63)]),
    "spatial": np.int64([2, 3]),
    "edges": np.int64([0, 0, 2, 1, 0, 0, 3, 2]),
    "swapped": np.int64([0, 1, 3, 2]),
    "repeats": np.int64([2, 1, 3, 2]),
    "many": np.arange(18).reshape(2, 9) % 8 - 4,
    "rows": np.int64([0, 4, -1]),
    "ends": np.int64([0, -1, 2, -3]),
}


def run_at_sizes(inputs, nodes, opset=23):
    proto = parse(f"g ({inputs}) => (y) {{ {nodes} }}", opset, 11, **CONSTANTS)
    model, rng = onnxjit.compile(proto), np.random.default_rng(0)
    for n, m in SIZES:
        feeds = {}
        for value in model.inputs:
            shape = [{"n": n, "m": m}.get(dim, dim) for dim in value.shape]
            draw = rng.normal(size=shape) if value.dtype.kind == "f" else rng.integers(1, 4, shape)
            feeds[value.name] = draw.astype(value.dtype)
        assert_close(model.run(feeds).values(), run_ort(proto, feeds), 1e-4, 1e-4)
    return model.report()


def assert_bucketed(inputs, nodes, **options):
    report = run_at_sizes(inputs, nodes, **options)
    assert report.obstacles == ()
    assert report.compilations <= 2 * len(report.segments)


@pytest.mark.parametrize(
    "nodes",
    [
        *(
            f"y = Reduce{kind}(x, i0)"
            for kind in ("Sum", "Mean", "Max", "Min", "Prod", "L1", "L2", "LogSumExp", "SumSquare")
        ),
        "y = ReduceMean<keepdims=0>(x)",
        *(
            f"y = {op}<axis=0>(x)"
            for op in ("Softmax", "LogSoftmax", "Hardmax", "ArgMax", "ArgMin")
        ),
        "y, at = TopK<axis=0>(x, i3)",
        "top, y = TopK<largest=0>(x, i3)",
        "y = CumSum<reverse=1>(x, s0)",
        "y = LpNormalization<axis=0>(x)",
        "t = Transpose(x) y = MatMul(t, x)",
        'y = Einsum<equation="ij,ik->jk">(x, x)',
        'y = Einsum<equation="i...,i...">(x, x)',
        "s = Shape<start=1>(x) one = ConstantOfShape<value=float[1] {1}>(s)"
        " y = LayerNormalization(x, one)",
        "y, scale, zero = DynamicQuantizeLinear(x)",
        "y = Trilu(x)",
        "y = Reshape(x, im1)",
        "t = Transpose(x) s = Shape(x) y = Reshape(t, s)",
        "y = Concat<axis=0>(x, x, x)",
        "r = Shape(x) two = Div(r, r) twice = Add(two, two) y = Tile(x, twice)",
        "y = Slice(x, i1, im1, i0)",
        "y = Slice(x, im3, end, i1)",
        "y = Slice(x, im1, start, i0, im2)",
        "a, y = Split<num_outputs=2, axis=1>(x)",
        "y = Gather(x, ends)",
        "n = Size(x) f = Cast<to=1>(n) y = Div(x, f)",
        "s = Shape(x) n = Gather(s, s0) y = Range(s0, n, s2)",
        "s = Shape(x) y = Expand(half, s)",
        "b = Greater(x, half) y = NonZero(b)",
    ],
)
def test_matrices(nodes):
    assert_bucketed("float[n,m] x", nodes)


@pytest.mark.parametrize(
    "nodes",
    [
        "c = Conv<pads=[1,1,1,1]>(x, w, four) y = Conv<pads=[1,1,1,1], strides=[2,2]>(c, w)",
        'y = Conv<auto_pad="SAME_UPPER", group=4>(x, depthwise)',
        "y = ConvTranspose<strides=[2,2], pads=[1,1,0,1]>(x, w, four)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)",
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)",
        "y = GlobalAveragePool(x)",
        "y = GlobalMaxPool(x)",
        "y = BatchNormalization(x, four, four, four, positive)",
        "y = InstanceNormalization(x, four, four)",
        "y = GroupNormalization<num_groups=2>(x, four, four)",
        'y = Resize<mode="linear">(x, "", scales)',
        'y = Resize<mode="cubic">(x, "", scales)',
        'y = Resize(x, "", scales)',
        'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", scales)',
        's = Shape(x) t = Gather(s, swapped) y = Resize<mode="cubic">(x, "", "", t)',
        's = Shape<start=2>(x) y = Resize<mode="linear", axes=[2,3]>(w, "", "", s)',
        "c = Conv(x, w) r = Relu(c) y = Concat<axis=1>(r, c)",
        *(f'y = Pad<mode="{mode}">(x, edges)' for mode in ("constant", "edge", "reflect", "wrap")),
        "y = DepthToSpace<blocksize=2>(x)",
        "r = Reshape(x, rows) y = Conv<pads=[2,2], dilations=[2]>(r, w1)",
    ],
)
def test_images(nodes):
    assert_bucketed("float[2,4,n,m] x", nodes)


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("float[n,4] x", "y = Gemm(x, matrix)"),
        (
            "float[n,2,4,4] x",
            "p, at = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)"
            " y = MaxUnpool<kernel_shape=[2,2], strides=[2,2]>(p, at)",
        ),
        (
            "float[n,m] x, float[3,n,m] steps",
            "z, y = Scan<num_scan_inputs=1, body = b (s, u) => (t, v) {"
            " t = Add(s, u) v = Softmax<axis=0>(t) }>(x, steps)",
        ),
        ("float[n,4] a, float[m,4] b", "c = Concat<axis=0>(a, b) y = Softmax<axis=0>(c)"),
        ("float[n,m] a, float[1,m] b", "c = Concat<axis=0>(a, b) y = Softmax<axis=0>(c)"),
        ("float[n,m] a, float[n,1] b", "c = Concat<axis=1>(a, b) y = ReduceSum(c)"),
        ("float[n,m] a, float[n,1] b", "c = Concat<axis=1>(a, b) d = Sub(c, c) y = ReduceL1(d)"),
        (
            "float[1,2,n,4] a, float[1,2,1,4] b",
            "c = Concat<axis=2>(a, b) y = Attention(b, c, c)",
        ),
        ("int64[n,m] a, int64[n,m] b", "y = Div(a, b)"),
        ("float[n,m,4] x", "y = Gather<axis=2>(x, many)"),
        *(
            ("float[2,4,n,m] x", f"c = Conv<pads=[1,1,1,1]>(x, w) y = {node}")
            for node in (
                "AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)",
                "AveragePool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(c)",
                "ReduceL2(c, spatial)",
                "Tile(c, repeats)",
            )
        ),
        ("int64[n,m] ids", "y = Gather(matrix, ids)"),
        ("float[n,m] x, int64[n,m] at", "y = GatherElements<axis=1>(x, at)"),
        ("float[n,4] x, int64[m,1] at", "y = GatherND(x, at)"),
        ("float[n,4] x, int64[m,1] at, float[m,4] u", 'y = ScatterND<reduction="add">(x, at, u)'),
        ("float[n,m] x, int64[n,m] at", 'y = ScatterElements<reduction="max">(x, at, x)'),
        (
            "float[n,m,4] x",
            'all, y, c = LSTM<hidden_size=3, direction="bidirectional">(x, gates, recurrence)',
        ),
        ("float[1,2,n,4] q, float[1,2,m,4] k", "y = Attention(q, k, k)"),
        ("float[1,2,n,4] q, float[1,2,m,4] k, float[n,m] b", "y = Attention(q, k, k, b)"),
        ("float[1,2,n,4] q", "y = Attention<is_causal=1>(q, q, q)"),
    ],
)
@pytest.mark.thorough
def test_several_inputs(inputs, nodes):
    assert_bucketed(inputs, nodes)


@pytest.mark.parametrize(
    "nodes",
    [
        '[it] y = Resize<mode="linear", antialias=1>(x, "", scales)',
        "[it] y = ArgMax<axis=2, select_last_index=1>(x)",
        "[it] p, y = MaxPool<kernel_shape=[2,2]>(x)",
    ],
)
def test_what_is_not_provably_safe_is_compiled_exactly_and_named(nodes):
    report = run_at_sizes("float[2,4,n,m] x", nodes)
    assert report.compilations == len(SIZES)
    assert "not bucketed: node 'it'" in str(report)


def test_an_index_into_the_padding_is_out_of_range():
    model = onnxjit.compile(parse("g (float[n] x, int64 at) => (y) { [it] y = Gather(x, at) }"))
    assert [model(np.arange(n, dtype="f"), -1) for n in (5, 9, 10)] == [4, 8, 9]
    with pytest.raises(onnxjit.InputError, match=r"'it'.*out of range"):
        model(random(10), 10)
    assert model.report().compilations == 2


def test_a_convolution_without_a_whole_window_is_empty_in_a_bucket_too():
    proto = parse("g (float[1,4,n] x) => (y) { y = Conv<strides=[2]>(x, w1) }", **CONSTANTS)
    model = onnxjit.compile(proto)
    assert [model(random(1, 4, n)).shape[2] for n in (9, 2, 7, 2)] == [4, 0, 3, 0]
