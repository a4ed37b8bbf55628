import jax
import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.ops import attention
from onnxjit.passes.cpu import tiles, tune_for_cpu
from onnxjit.passes.prologue import split_prologue
from onnxjit.passes.weights import mark_weights
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    assert_rewrites,
    parse,
    per_call_ops,
    random,
    run_ort,
)


def test_channels_stay_last_between_layers():
    assert_rewrites(
        tune_for_cpu,
        """g (float[1,5,8,8] x) => (float[] y) {
            [conv] c = Conv(x, w)
            [relu] r = Relu(c)
            [pool] y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) }""",
        """
        conv/Transpose: f32[1,8,8,5] = Transpose(x, perm=[0,2,3,1])
        conv/Conv: f32[1,6,6,4] = onnxjit::Conv(conv/Transpose, conv/Transpose_1, auto_pad='NOTSET', group=1)
        relu/Relu: f32[1,6,6,4] = Relu(conv/Conv)
        pool/MaxPool: f32[1,3,3,4] = onnxjit::MaxPool(relu/Relu, auto_pad='NOTSET', ceil_mode=0, kernel_shape=[2,2], storage_order=0, strides=[2,2])
        y: f32[1,4,3,3] = onnxjit::ChannelsFirst(pool/MaxPool)
        """,  # noqa: E501
        w=random(4, 5, 3, 3),
    )


@pytest.mark.parametrize(
    ("x", "w", "attrs", "kernel"),
    [
        ((2, 4, 5, 6), (8, 4, 1, 1), "", ["MatMul"]),
        ((2, 4, 5, 6), (8, 4, 1, 1), "strides=[2,3]", ["Slice", "MatMul"]),
        ((2, 4, 5, 6), (8, 4, 1, 1), "pads=[1,0,0,0]", ["UnrolledConv"]),
        ((2, 3, 9, 8), (8, 3, 3, 3), "strides=[2,1], pads=[1,0,1,1]", ["UnrolledConv"]),
        ((2, 8, 40, 1), (8, 8, 5, 1), "strides=[2,1], dilations=[2,1], pads=[3,0,1,0]", ["Conv"]),
        ((2, 8, 40), (8, 8, 5), "strides=[2], dilations=[2], pads=[3,1]", ["Conv"]),
        ((2, 4, 5, 6), (8, 2, 1, 1), "group=2", ["GroupedConv"]),
        ((2, 6, 9), (9, 2, 3), "group=3, dilations=[2], pads=[2,1]", ["GroupedConv"]),
        ((2, 4, 5, 6), (8, 2, 4, 3), "group=2", ["Conv"]),
        (
            (2, 4, 9, 8),
            (4, 1, 3, 2),
            "group=4, strides=[2,1], dilations=[1,3], pads=[1,0,2,1]",
            ["DepthwiseConv"],
        ),
        ((2, 4, 9), (4, 1, 4), 'group=4, auto_pad="SAME_LOWER"', ["DepthwiseConv"]),
        ((2, 4, 9, 8), (8, 1, 3, 3), "group=4", ["DepthwiseConv"]),
        (
            (2, 3, 20, 19),
            (3, 1, 9, 7),
            "group=3, strides=[2,3], dilations=[1,2], pads=[4,0,1,3]",
            ["DepthwiseConv"],
        ),
        ((2, 3, 80), (6, 1, 63), 'group=3, auto_pad="SAME_UPPER"', ["DepthwiseConv"]),
        ((2, 20, 9, 8), (30, 2, 3, 2), "group=10, strides=[2,1], pads=[1,0,2,1]", ["GroupedConv"]),
        ((1, 128, 25, 22), (32, 128, 3, 3), "pads=[1,1,1,1]", ["WinogradConv"]),
        ((1, 4, 7, 6), (32, 4, 3, 3), "strides=[2,1], pads=[1,1,1,1]", ["Patches", "MatMul"]),
        ((1, 64, 25, 22), (64, 64, 3, 3), "pads=[1,1,1,1]", ["WinogradConv"]),
        ((2, 64, 29, 18), (80, 64, 3, 3), "pads=[0,2,1,0]", ["WinogradConv"]),
        ((1, 64, 13, 14), (64, 64, 3, 3), 'auto_pad="SAME_UPPER"', ["WinogradConv"]),
        ((1, 64, 14, 14), (64, 64, 3, 3), "pads=[5,5,5,5]", ["WinogradConv"]),
        ((1, 64, 25, 22), (64, 64, 3, 3), "dilations=[2,1]", ["Conv"]),
        ((1, 64, 25, 22), (64, 64, 3, 3), "strides=[1,2]", ["Conv"]),
    ],
)
def test_kernel_choice(x, w, attrs, kernel):
    text = f"g (float{list(x)} x) => (float[] y) {{ y = Conv{attrs and f'<{attrs}>'}(x, w, b) }}"
    model = parse(text, w=random(*w) / np.float32(np.prod(w[1:])), b=random(w[0]))
    assert per_call_ops(model) == ["Transpose", *kernel, "Add", "ChannelsFirst"]
    assert_matches_ort(model)


CONSTANTS = {
    "w": random(4, 4, 1, 1),
    "channel": random(4, 1, 1),
    "row": random(4),
    "positive": np.exp(random(4)),
    "low": np.float32(-0.5),
    "pads": np.int64([0, 1, 2, 0, 0, 0, 1, 3]),
    "scales": np.float32([1, 1, 2, 1.5]),
    "starts": np.int64([0, 1, 2]),
    "ends": np.int64([1, 3, 4]),
    "spatial": np.int64([-1, 2]),
}


@pytest.mark.parametrize(
    "nodes",
    [
        "t = Mul(c, channel)",
        "t = Add(row, c)",
        "t = PRelu(c, channel)",
        "t = Clip(c, low)",
        "b = Greater(c, low) t = Where(b, c, channel)",
        "t = BatchNormalization(c, row, row, row, positive)",
        "t = Concat<axis=1>(c, c)",
        "t = Concat<axis=-1>(c, c)",
        "a, t = Split<axis=1, num_outputs=2>(c)",
        "t = Pad(c, pads, low)",
        "t = Slice(c, starts, ends)",
        't = Resize<mode="linear">(c, "", scales)',
        "t = LRN<size=3, alpha=0.5>(c)",
        "m = ReduceMean(c, spatial) t = Mul(c, m)",
        "m = GlobalAveragePool(c) t = Mul(c, m)",
    ],
)
def test_no_transposes_between_layers(nodes):
    model = parse(
        f"""g (float[2,4,4,4] x) => (float[] y) {{
            c = Conv(x, w) {nodes} y = AveragePool<kernel_shape=[2,2]>(t) }}""",
        **CONSTANTS,
    )
    ops = per_call_ops(model)
    assert (ops.count("Transpose"), ops.count("ChannelsFirst")) == (1, 1)
    assert_matches_ort(model)


def test_a_few_large_groups_become_a_product_each():
    text = "g (float[2,32,5,6] x) => (y) { y = Conv<group=2>(x, w, b) }"
    model = parse(text, w=random(6, 16, 1, 1), b=random(6))
    assert per_call_ops(model).count("MatMul") == 2
    assert_matches_ort(model)


def test_a_result_of_one_element():
    text = "g (float[1,4,1] x) => (y) { c = Conv(x, w) y = Sigmoid(c) }"
    assert_matches_ort(parse(text, w=random(1, 4, 1)))


def test_a_channels_last_model_needs_no_transposes():
    model = parse(
        """g (float[2,5,6,4] x) => (float[] y) {
            t = Transpose<perm=[0,3,1,2]>(x)
            c = Conv(t, w)
            y = Transpose<perm=[0,2,3,1]>(c) }""",
        w=random(4, 4, 1, 1),
    )
    assert per_call_ops(model) == ["MatMul"]
    assert_matches_ort(model)


def test_a_residual_that_feeds_a_product_is_computed_once():
    model = parse(
        """g (float[128,128] x) => (float[] y) {
            r = Relu(x) m = MatMul(r, w) s = Add(m, r) t = Relu(s) y = MatMul(t, w) }""",
        w=random(128, 128) / 16,
    )
    assert per_call_ops(model) == ["Relu", "Materialize", "MatMul", "Add", "Relu", "MatMul"]
    assert_matches_ort(model)


def test_gemm_weights_are_transposed_once():
    model = parse("g (float[2,3] x) => (float[] y) { y = Gemm<transB=1>(x, w) }", w=random(5, 3))
    prologue, body = split_prologue(tune_for_cpu(mark_weights(onnxjit.load(model))))
    assert [node.op for node in prologue.nodes] == ["Transpose"]
    assert [node.attrs["transB"] for node in body.nodes] == [0]
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("x", "w", "attrs", "is_plain"),
    [
        ((2, 3, 9), (3, 4, 8), "strides=[4], pads=[2,2]", True),
        ((1, 3, 5, 4), (3, 2, 4, 3), "strides=[2,3], pads=[1,0,2,1], output_padding=[1,0]", True),
        ((1, 3, 5, 4), (3, 2, 2, 2), "strides=[2,2]", True),
        ((2, 3, 5, 4), (3, 1, 4, 4), "strides=[2,2], pads=[1,1,1,1], group=3", True),
        ((2, 6, 5, 4), (6, 2, 4, 3), "strides=[2,3], pads=[1,0,1,1], group=3", True),
        ((1, 3, 5, 4), (3, 2, 2, 2), "strides=[2,2], output_padding=[1,1]", False),
        ((1, 3, 5, 4), (3, 2, 3, 3), "strides=[2,2]", False),
    ],
)
def test_transposed_convolution(x, w, attrs, is_plain):
    text = f"g (float{list(x)} x) => (y) {{ y = ConvTranspose<{attrs}>(x, w, b) }}"
    model = parse(text, w=random(*w), b=random(w[1] * (3 if "group" in attrs else 1)))
    assert ("ConvTranspose" not in per_call_ops(model)) == is_plain
    assert_matches_ort(model)


@pytest.mark.parametrize("attrs", ["strides=[5], pads=[3,1]", "strides=[4], dilations=[2]"])
def test_a_short_signal_goes_window_by_window(attrs):
    model = parse(f"g (float[1,3,30] x) => (y) {{ y = Conv<{attrs}>(x, w) }}", w=random(9, 3, 12))
    assert "Patches" in per_call_ops(model)
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("w", "attrs"),
    [
        ((4, 3, 3, 2, 3), "strides=[2,1,3], dilations=[1,2,1], pads=[1,0,2,0,1,1]"),
        ((4, 3, 2, 3, 3), 'auto_pad="SAME_LOWER", strides=[2,2,1]'),
        ((4, 3, 1, 1, 1), "strides=[1,1,1]"),
        ((4, 3, 2, 1, 1), "dilations=[3,1,1]"),
    ],
)
def test_a_volume_is_convolved_as_images(w, attrs):
    text = f"g (float[2,3,5,6,7] x) => (y) {{ y = Conv<{attrs}>(x, w, b) }}"
    model = parse(text, w=random(*w), b=random(4))
    assert per_call_ops(model)[1] == "Patches"
    assert_matches_ort(model)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = InstanceNormalization<epsilon=0.1>(c, six, six)",
        "y = GroupNormalization<num_groups=2>(c, six, six)",
        "r = Reshape(c, rows) i = InstanceNormalization(r, two, two) y = Reshape(i, shape)",
    ],
)
def test_groups_are_normalised_channels_last(nodes):
    arrays = {"six": random(6), "two": random(2), "rows": np.int64([0, 2, -1])}
    arrays["shape"] = np.int64([3, 6, 5, 7])
    text = f"g (float[3,4,5,7] x) => (y) {{ c = Conv(x, w, far) {nodes} }}"
    model = parse(text, 21, w=random(6, 4, 1, 1), far=random(6) + 9, **arrays)
    graph = onnxjit.compile(model).graph
    assert per_call_ops(graph)[-2:] == ["GroupNormalization", "ChannelsFirst"]
    assert_matches_ort(model, atol=1e-4)


@pytest.mark.parametrize(
    "op", ["MaxPool<", "AveragePool<", "AveragePool<count_include_pad=1, ", "LpPool<"]
)
@pytest.mark.parametrize(
    "attrs",
    [
        "kernel_shape=[9,5], pads=[4,2,4,1]",
        "kernel_shape=[5,4], strides=[3,2], dilations=[1,2], pads=[1,0,0,2], ceil_mode=1",
        'kernel_shape=[6,5], strides=[2,3], auto_pad="SAME_LOWER"',
    ],
)
def test_a_large_pool_goes_axis_by_axis(op, attrs):
    model = parse(f"g (float[2,3,13,12] x) => (y) {{ y = {op}{attrs}>(x) }}", 19)
    assert "reduce_window" not in str(
        jax.make_jaxpr(onnxjit.compile(model, device="cpu"))(random(2, 3, 13, 12))
    )
    assert_matches_ort(model)


def test_a_long_depthwise_kernel_differentiates_and_exports():
    proto = parse("g (float[n,2,70] x) => (y) { y = Conv<group=2>(x, w) }", w=random(2, 1, 60))
    models, x = [onnxjit.compile(proto, optimize=flag) for flag in (True, False)], random(3, 2, 70)
    tuned, plain = (
        jax.grad(lambda p, x, m=m: m.apply(p, x).sum(), (0, 1))(m.params, x) for m in models
    )
    assert_close(jax.tree.leaves(tuned), jax.tree.leaves(plain))
    assert_close([models[0].export(x, platforms="cpu").call(x[:2])], [models[1](x[:2])])


def test_float16_weights_are_widened_once():
    w, b, x = (random(*shape).astype(np.float16) for shape in [(6, 5), (5,), (3, 6)])
    model, code = (
        onnxjit.compile(
            parse("g (float16[3,6] x) => (y) { y = Gemm(x, w, b) }", w=w, b=b), device="cpu"
        ),
        [],
    )
    model.watch(lambda traced, _: code.append(str(traced.jaxpr)))
    assert_close([model(x)], [(np.float32(x) @ w + b).astype(np.float16)], rtol=1e-3)
    assert "f16[6,5]" not in code[0]
    gradient = jax.grad(lambda params: model.apply(params, x).sum())(model.params)
    assert_close([gradient["b"]], [np.full(5, 3, np.float16)])


def test_the_guard_of_attention_still_finds_what_is_not_finite():
    text = "g (float[2,2,3,4] v) => (y) { d = Sub(v, v) y = ReduceSum(d, axes) }"
    model, v = parse(text, axes=np.int64([2])), random(2, 2, 3, 4)
    v[0, 1, 2, :3] = np.nan, np.inf, -np.inf
    assert "MatMul" in per_call_ops(model)
    assert_matches_ort(model, {"v": v})


LAYER = """g (float[2,6,8] x, float[6,6] mask) => (y) {{
    n = LayerNormalization(x, gain) q = MatMul(n, w) k = MatMul(x, w)
    a = Attention<q_num_heads=2, kv_num_heads=2{}>(q, k, n, mask)
    r = Add(a, x) m = MatMul(r, w) {} }}"""


@pytest.mark.parametrize(
    ("attrs", "ending", "rows"),
    [
        ("", "y = Gather<axis=1>(m, last)", [1, 6, 1]),
        ("", "y = Slice(m, one, three, one)", [2, 6, 2]),
        (", is_causal=1", "y = Gather<axis=1>(m, last)", [6, 6, 1]),
        ("", "s = Softmax<axis=1>(m) y = Gather<axis=1>(s, last)", [6, 6, 6]),
        ("", "g = Gather<axis=1>(m, one) y = Add(g, m)", [6, 6, 6]),
        ("", "g = Gather<axis=1>(m, one) h = Gather<axis=1>(m, three) y = Add(g, h)", [6, 6, 6]),
    ],
)
def test_only_the_rows_that_are_read_are_computed(attrs, ending, rows):
    constants = {"last": np.int64(-1), "one": np.int64([1]), "three": np.int64([3])}
    model = parse(LAYER.format(attrs, ending), 23, gain=random(8), w=random(8, 8) / 3, **constants)
    graph = tune_for_cpu(mark_weights(onnxjit.load(model)))
    assert [node.output.shape[1] for node in graph.nodes if node.op == "MatMul"] == rows
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("nodes", "is_tiled"),
    [
        ("g = Gather(w, ids) m = MatMul(g, w) s = Softmax(m) y = Flatten(s)", True),
        ("g = Gather(w, ids) s = Shape(g) e = Expand(bias, s) y = Add(g, e)", True),
        ("g = Gather(w, ids) y = Softmax<axis=0>(g)", False),
        ("g = Gather(w, ids) m = ReduceMean(g) y = Sub(g, m)", False),
        ("g = Gather(w, ids) n = Size(g) f = Cast<to=1>(n) y = Div(g, f)", False),
        ("g = Gather(w, ids) t = Transpose<perm=[1,0,2]>(g) s = Shape(g) y = Reshape(t, s)", False),
    ],
)
def test_a_large_batch_runs_in_tiles_if_its_rows_are_independent(nodes, is_tiled, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_BYTES", 600)
    proto = parse(f"g (int64[n,16] ids, float[4] bias) => (y) {{ {nodes} }}", w=random(4, 4))
    model, code = onnxjit.compile(proto, device="cpu"), []
    model.watch(lambda traced, _: code.append(str(traced.jaxpr)))
    feeds = {"ids": np.random.default_rng(0).integers(0, 4, (7, 16)), "bias": random(4)}
    assert_close(model.run(feeds).values(), run_ort(proto, feeds))
    assert ("[7,16]" not in code[0]) == is_tiled
    assert_close(jax.jit(model.run)(feeds).values(), run_ort(proto, feeds))
    feeds["ids"][3, 0] = 4
    with pytest.raises(onnxjit.InputError, match="out of range"):
        model.run(feeds)


@pytest.mark.parametrize(
    ("other", "nodes"),
    [
        ("float[k] v", "y = Add(x, v)"),
        ("float[k] v", "y = MatMul(x, v)"),
        ("float[k,8] v", "y = MatMul(x, v)"),
        ("float[k,8] v", "a = Add(x, v) y = Concat<axis=1>(a, w)"),
    ],
)
def test_an_axis_that_is_only_as_long_as_the_batch_is_not_tiled(other, nodes, monkeypatch):
    monkeypatch.setattr(tiles, "_TILE_BYTES", 1)
    proto = parse(f"g (float[n,8] x, {other}) => (y) {{ {nodes} }}", w=random(8, 1))
    feeds = {"x": random(8, 8), "v": random(*[8] * (1 + other.count(",")), seed=1)}
    assert_matches_ort(proto, feeds)


@pytest.mark.parametrize("attrs", ["", "<is_causal=1>"])
def test_long_attention_goes_in_blocks(attrs, monkeypatch):
    monkeypatch.setattr(attention, "_MOST_SCORES", 100)
    text = f"g (float[1,2,11,4] x, float[11,11] m) => (y) {{ y = Attention{attrs}(x, x, x, m) }}"
    assert_matches_ort(parse(text, 23))
