import jax
import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.ops import attention
from onnxjit.passes import infer_shapes, verify
from onnxjit.passes.cpu import halves, hoist_selections, tiles, tune_for_cpu
from onnxjit.passes.prologue import split_prologue
from onnxjit.passes.weights import mark_weights
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    assert_rewrites,
    needs_kernels,
    parse,
    per_call_ops,
    random,
    run,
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
    "lines": np.int64([2, 4, 16]),
    "whole": np.int64([2, 4, 4, 4]),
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
        "r = Reshape(c, lines) a = Relu(r) t = Reshape(a, whole)",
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


def test_channels_are_shuffled_last():
    model = parse(
        """g (float[2,4,3,5] x) => (y) { c = Conv(x, w) r = Reshape(c, groups)
            t = Transpose<perm=[0,2,1,3,4]>(r) s = Reshape(t, whole) y = Conv(s, v) }""",
        w=random(6, 4, 1, 1),
        v=random(3, 6, 1, 1),
        groups=np.int64([2, 2, 3, 3, 5]),
        whole=np.int64([2, 6, 3, 5]),
    )
    assert per_call_ops(model).count("ChannelsFirst") == 1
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


def test_gemm_weights_are_transposed_once():
    model = parse("g (float[2,3] x) => (float[] y) { y = Gemm<transB=1>(x, w) }", w=random(5, 3))
    prologue, body = split_prologue(tune_for_cpu(mark_weights(onnxjit.load(model))))
    assert [node.op for node in (*prologue.nodes, *body.nodes)] == ["Transpose", "MatMul"]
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
    assert per_call_ops(graph)[-4:] == ["GroupNormalization", "Mul", "Add", "ChannelsFirst"]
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
@pytest.mark.thorough
def test_a_large_pool_goes_axis_by_axis(op, attrs):
    model = parse(f"g (float[2,3,13,12] x) => (y) {{ y = {op}{attrs}>(x) }}", 19)
    exported = onnxjit.compile(model).export(x := random(2, 3, 13, 12), platforms="cpu")
    assert "stablehlo.reduce_window" not in exported.mlir_module()
    assert_close([exported.call(x)], run_ort(model, {"x": x}))
    assert_matches_ort(model)


@pytest.mark.thorough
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


@needs_kernels
def test_a_large_float16_model_keeps_its_weights_narrow(monkeypatch):
    monkeypatch.setattr(halves, "_MOST_BYTES", 100)
    w, k, x = (random(*shape).astype(np.float16) for shape in [(70, 50), (9, 3, 2), (2, 3, 71)])
    text = "g (float16[2,3,71] x) => (y) { c = Conv(x, k) r = Relu(c) y = MatMul(r, w) }"
    model = onnxjit.compile(proto := parse(text, w=w, k=k), device="cpu")
    assert_close([model(x)], run(proto, {"x": x}, optimize=False), 1e-3, 1e-2)
    assert {"conv", "dense"} <= model.report().kernels.keys()
    assert {array.dtype for array in model._target.store._arrays.values()} == {w.dtype}


def test_the_guard_of_attention_still_finds_what_is_not_finite():
    text = """g (float[2,2,3,4] q, float[2,2,3,4] v) => (y) {
        k = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, k) w = Softmax(s)
        bad = IsNaN(w) kept = Where(bad, zero, w) y = MatMul(kept, v) }"""
    model, q, v = parse(text, zero=np.float32(0)), random(2, 2, 3, 4), random(2, 2, 3, 4, seed=1)
    q[:, 1, 0, 0], v[0, 1, 2, :3] = np.nan, (np.nan, np.inf, -np.inf)
    assert per_call_ops(onnxjit.optimize(onnxjit.load(model))) == ["Attention"]
    assert_close(run(model, {"q": q, "v": v}), run_ort(model, {"q": q, "v": v}))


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


def test_hoisting_selections_leaves_a_sound_graph():
    text = "g (float[1,9,4] x) => (y) { r = Relu(x) m = MatMul(r, w) y = Gather<axis=1>(m, i) }"
    verify(graph := hoist_selections(infer_shapes(onnxjit.load(parse(text, w=random(4, 5), i=2)))))
    assert [node.output.shape for node in graph.nodes if node.op == "MatMul"] == [(1, 1, 5)]
