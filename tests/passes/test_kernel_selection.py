"""Canonical forms, the kernels that are chosen for them, and their epilogues."""

import itertools

import numpy as np
import pytest

import onnxjit
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    codes,
    kernel_plan,
    needs_kernels,
    parse,
    random,
    run,
    run_ort,
    sample_inputs,
)

pytestmark = needs_kernels
_MOVES = ("Reshape", "Transpose", "ChannelsFirst", "Squeeze", "Unsqueeze", "transpose[]")


def work_of(model):
    return [step for step in kernel_plan(model) if step not in _MOVES]


def convolution(op, x, w, attrs, filters):
    text = f"g (float{list(x)} x) => (y) {{ y = {op}{attrs and f'<{attrs}>'}(x, w, b) }}"
    return parse(text, w=random(*w) / np.float32(np.prod(w[1:])), b=random(filters))


@pytest.mark.parametrize(
    ("x", "w", "attrs", "kernel"),
    [
        ((2, 4, 5, 6), (8, 4, 1, 1), "", "dense"),
        ((2, 4, 5, 6), (8, 4, 1, 1), "strides=[2,3]", "conv"),
        ((2, 4, 5, 6), (8, 4, 1, 1), "pads=[1,0,0,0]", "conv"),
        ((2, 3, 9, 8), (8, 3, 3, 3), "strides=[2,1], pads=[1,0,1,1]", "conv"),
        ((2, 3, 50, 41), (8, 3, 5, 4), "strides=[2,1], pads=[1,2,1,3]", "conv"),
        ((2, 8, 40, 1), (8, 8, 5, 1), "strides=[2,1], dilations=[2,1], pads=[3,0,1,0]", "conv"),
        ((2, 8, 40), (8, 8, 5), "strides=[2], dilations=[2], pads=[3,1]", "conv"),
        ((1, 3, 30), (9, 3, 12), "strides=[5], pads=[3,1]", "conv"),
        ((2, 32, 5, 6), (6, 16, 1, 1), "group=2", "conv"),
        ((2, 6, 9), (9, 2, 3), "group=3, dilations=[2], pads=[2,1]", "conv"),
        ((2, 20, 9, 8), (30, 2, 3, 2), "group=10, strides=[2,1], pads=[1,0,2,1]", "conv"),
        ((2, 3, 5, 6, 7), (4, 3, 3, 2, 3), "strides=[2,1,3], dilations=[1,2,1]", "conv"),
        ((2, 3, 5, 6, 7), (4, 3, 2, 3, 3), 'auto_pad="SAME_LOWER", strides=[2,2,1]', "conv"),
        ((2, 4, 9, 8), (4, 1, 3, 2), "group=4, dilations=[1,3], pads=[1,0,2,1]", "depthwise"),
        ((2, 4, 9), (4, 1, 4), 'group=4, auto_pad="SAME_LOWER"', "depthwise"),
        ((2, 4, 9, 8), (8, 1, 3, 3), "group=4", "depthwise"),
        ((2, 3, 20, 19), (3, 1, 9, 7), "group=3, strides=[2,3], pads=[4,0,1,3]", "depthwise"),
        ((2, 3, 80), (6, 1, 63), 'group=3, auto_pad="SAME_UPPER"', "depthwise"),
        ((1, 128, 25, 22), (32, 128, 3, 3), "pads=[1,1,1,1]", "winograd"),
        ((2, 64, 29, 18), (80, 64, 3, 3), "pads=[0,1,1,0]", "winograd"),
        ((1, 64, 13, 14), (64, 64, 3, 3), 'auto_pad="SAME_UPPER"', "winograd"),
        ((1, 64, 14, 14), (64, 64, 3, 3), "pads=[5,5,5,5]", "winograd"),
        ((1, 64, 25, 22), (64, 64, 3, 3), "dilations=[2,1]", "winograd"),
        ((1, 64, 25, 22), (96, 32, 3, 3), "group=2, pads=[1,1,1,1]", "winograd"),
        ((1, 36, 25, 22), (40, 36, 5, 5), "pads=[2,2,2,2]", "winograd"),
        ((2, 40, 90, 1), (33, 40, 5, 1), "", "winograd"),
        ((2, 32, 301), (32, 32, 7), "dilations=[12], pads=[36,36]", "winograd"),
        ((1, 32, 301), (37, 32, 11), "pads=[10,0]", "winograd"),
        ((1, 64, 25, 22), (128, 64, 3, 3), "strides=[2,2], pads=[1,0,1,1]", "conv"),
        ((1, 64, 25, 22), (64, 64, 3, 3), "strides=[1,2]", "conv"),
    ],
)
def test_convolution(x, w, attrs, kernel):
    model = convolution("Conv", x, w, attrs, w[0])
    assert work_of(model)[-1] == f"{kernel}[Add]"
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("x", "w", "attrs"),
    [
        ((2, 3, 9), (3, 9, 8), "strides=[4], pads=[2,2]"),
        ((1, 3, 5, 4), (3, 9, 4, 3), "strides=[2,3], pads=[1,0,2,1], output_padding=[1,0]"),
        ((2, 3, 5, 4), (3, 1, 3, 4), "strides=[2,2], pads=[1,1,1,1], group=3"),
        ((2, 6, 5, 4), (6, 2, 4, 3), "strides=[2,3], pads=[1,0,1,1], group=3"),
        ((1, 3, 5, 4), (3, 2, 2, 2), "strides=[2,2], output_padding=[1,1]"),
        ((1, 3, 5, 4), (3, 2, 3, 1), "strides=[2,3], dilations=[2,1]"),
        ((1, 3, 5, 4), (3, 2, 3, 3), 'strides=[2,2], auto_pad="SAME_UPPER"'),
        ((1, 3, 3, 4, 2), (3, 2, 3, 2, 2), "strides=[2,1,2]"),
    ],
)
def test_transposed_convolution(x, w, attrs):
    model = convolution("ConvTranspose", x, w, attrs, w[1] * (3 if "group" in attrs else 1))
    assert work_of(model) == ["conv[Add]"]
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("x", "w", "attrs"),
    [
        (("n", 3, "t"), (3, 1, 8), "strides=[4], pads=[2,0]"),
        (("n", 5, "t", 4), (5, 2, 4, 3), "strides=[2,3], pads=[1,0,2,1], output_padding=[1,0]"),
        (("n", 3, 2, "t", 3), (3, 2, 2, 3, 6), "strides=[2,1,2], pads=[0,2,3,0,0,1]"),
    ],
)
def test_the_phases_of_few_filters_are_one_plain_convolution(x, w, attrs):
    text = f"g (float[{','.join(map(str, x))}] x) => (y) {{ y = ConvTranspose<{attrs}>(x, w, b) }}"
    model = onnxjit.compile(proto := parse(text, w=random(*w), b=random(w[1])))
    for sizes in {"n": 2, "t": 5}, {"n": 3, "t": 40}, {"n": 1, "t": 17}:
        image = random(*(sizes.get(size, size) for size in x))
        assert_close([model(image)], run_ort(proto, {"x": image}))
    assert "conv[]" in work_of(convolution("ConvTranspose", image.shape, w, attrs, w[1]))


def test_a_quantised_table_is_not_dequantised_whole():
    text = "g (int64[9000] i) => (y) { t = DequantizeLinear(q, s) y = Gather(t, i) }"
    model = parse(text, q=codes(4000, 64), s=np.float32(0.1))
    assert kernel_plan(model) == ["DequantizeLinear", "Gather"]


ARRAYS = {
    "w": random(8, 8) / 3,
    "v": random(8),
    "tall": random(4, 2, 8),
    "three": random(3),
    "half": np.float32(0.5),
    "flat": np.int64([-1, 8]),
    "whole": np.int64([2, 3, 8]),
    "two": np.int64(2),
}


def layer(nodes, opset=23):
    text = f"g (float[2,3,8] x, float[2,8,3] z, float[3,8] m) => (y) {{ {nodes} }}"
    return parse(text, opset, **{name: x for name, x in ARRAYS.items() if name in nodes})


@pytest.mark.parametrize(
    ("nodes", "plan"),
    [
        ("y = MatMul(x, w)", ["dense[]"]),
        ("y = MatMul(x, v)", ["dense[]"]),
        ("y = Gemm<transB=1, alpha=0.5, beta=2.0>(m, w, v)", ["dense[Mul,Add]"]),
        ("y = Gemm<transB=1>(m, m)", ["matmul[]"]),
        ("y = MatMul(x, z)", ["matmul[]"]),
        ("y = MatMul(m, z)", ["matmul[]"]),
        ("y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, w)", ["dense[Mul]"]),
        ("y = com.microsoft.FusedMatMul<transA=1, transB=1>(z, x)", ["matmul[]"]),
        ('y = Einsum<equation="bld,hkd->bhlk">(x, tall)', ["dense[]"]),
        ('y = Einsum<equation="...ij,...jk->...ki">(x, z)', ["matmul[]"]),
        ('y = Einsum<equation="bij,bji->i">(x, z)', ["dense[]"]),
        ('y = Einsum<equation="bij,bjk->k">(x, z)', ["Einsum"]),
        (
            "r = Reshape(x, flat) g = Gemm(r, w, v) s = Reshape(g, whole) y = Add(s, x)",
            ["dense[Add,Add]"],
        ),
        ("y = LayerNormalization(x, v, v)", ["norm[Mul,Add]"]),
        ("y = RMSNormalization(x, v)", ["norm[Mul]"]),
        ("y = LayerNormalization<axis=1>(x, m)", ["norm[]", "Mul"]),
        ("y = InstanceNormalization(x, three, three)", ["norm[Mul,Add]"]),
        ("y = Softmax(x)", ["softmax[]"]),
        ("y = AveragePool<kernel_shape=[3], pads=[1,1]>(x)", ["pool[Div]"]),
        ("p = MaxPool<kernel_shape=[3], strides=[2], ceil_mode=1>(x) y = Neg(p)", ["pool[Neg]"]),
        ("y = GlobalMaxPool(x)", ["pool[]"]),
    ],
)
def test_canonical_forms(nodes, plan):
    assert work_of(layer(nodes)) == plan
    assert_matches_ort(layer(nodes))


@pytest.mark.parametrize(
    ("nodes", "plan"),
    [
        ("a = Add(p, v) b = Add(x, a) y = Gelu(b)", ["dense[Add,Add,Gelu]"]),
        ("a = Mul(p, half) s = Sigmoid(a) y = Mul(p, s)", ["dense[Mul,Sigmoid,Mul]"]),
        ("c = Less(p, x) y = Where(c, p, half)", ["dense[Less,Where]"]),
        ("a = Pow(p, two) y = HardSwish(a)", ["dense[Pow,HardSwish]"]),
        ("q = MatMul(p, w) y = Add(q, p)", ["dense[]", "dense[Add]"]),
        ("q = MatMul(x, w) a = Relu(q) y = Sub(p, a)", ["dense[]", "dense[Relu,Sub]"]),
        ("a = Relu(p) y = Concat<axis=0>(a, p)", ["dense[]", "Relu", "Concat"]),
        ("a = Atan(p) y = Relu(a)", ["dense[]", "Atan", "Relu"]),
        ("a = Cast<to=11>(p) b = Mul(a, a) y = Cast<to=1>(b)", ["dense[]", "Cast", "Mul", "Cast"]),
    ],
)
def test_epilogues(nodes, plan):
    model = layer(f"p = MatMul(x, w) {nodes}")
    assert work_of(model) == plan
    assert_matches_ort(model)


@pytest.mark.parametrize("nodes", ["y = Clip(p, v)", "y = Add(p, two)", "y = Add(p, three)"])
def test_an_epilogue_hides_no_fault_of_the_model(nodes):
    model = layer(f"p = MatMul(x, w) [it] {nodes}")
    with pytest.raises(onnxjit.ModelError, match="'it'"):
        run(model, {"x": random(2, 3, 8), "z": random(2, 8, 3), "m": random(3, 8)})


def test_a_large_tensor_that_is_read_twice_gets_an_elementwise_kernel():
    text = "g (float[300,32] x) => (p, y) { p = MatMul(x, w) r = Relu(p) y = Add(r, x) }"
    model = parse(text, w=random(32, 32))
    assert kernel_plan(model) == ["dense[]", "elementwise[Relu,Add]"]
    assert_matches_ort(model)


@pytest.mark.parametrize("perm", list(itertools.permutations(range(4)))[1:], ids=str)
@pytest.mark.parametrize("shape", [(2, 3, 41, 37), (17, 19, 3, 9)], ids=str)
def test_transpositions(shape, perm):
    model = parse(f"g (float{list(shape)} x) => (y) {{ y = Transpose<perm={list(perm)}>(x) }}")
    assert_close(run(model, {"x": random(*shape)}), [random(*shape).transpose(perm)], 0, 0)


def test_a_very_deep_product_keeps_its_digits():
    x, w = (np.abs(random(*shape)) for shape in [(1, 10**6), (10**6, 1)])
    model = parse("g (float[1,1000000] x) => (y) { y = MatMul(x, w) }", w=w)
    assert_close(run(model, {"x": x}), [np.float32(np.float64(x) @ w)], rtol=3e-6)


@pytest.mark.parametrize(
    ("inputs", "nodes"),
    [
        ("bool[5,5] m", "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x, m)"),
        ("float[2,5,4] k", "y = Attention<q_num_heads=2, kv_num_heads=1, is_causal=1>(x, k, k)"),
        (
            "float[2,2,3,4] p, float[2,1,5,8] m",
            "y, a, b = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1, softcap=2.0>"
            "(x, x, x, m, p, p)",
        ),
        ("int32[2,5] m", "y = com.microsoft.Attention<num_heads=2>(x, w, c, m)"),
        ("int32[2] m", "y = com.microsoft.Attention<num_heads=2>(x, w, c, m)"),
        ("float[1] u", "y = com.microsoft.Attention<num_heads=2, unidirectional=1>(x, w, c)"),
        (
            "int32[2,5] m, float[1,2,5,5] s",
            "y = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, c, m, s)",
        ),
        (
            "float[2,2,3,4] p",
            'y, a, b = com.microsoft.MultiHeadAttention<num_heads=2>(x, x, x, "", "", "", p, p)',
        ),
    ],
)
def test_attention_from_any_exporter(inputs, nodes):
    outputs = nodes.partition(" =")[0]
    text = f"g (float[2,5,8] x, {inputs}) => ({outputs}) {{ {nodes} }}"
    model = parse(text, 23, w=random(8, 24) / 3, c=random(24))
    feeds = sample_inputs(model)
    if "m" in feeds and feeds["m"].dtype != np.float32:
        feeds["m"] = np.int32([2, 5]) if feeds["m"].ndim == 1 else feeds["m"]
        feeds["m"][..., :1] = 1
    assert kernel_plan(model).count("attention[]") == 1
    assert_matches_ort(model, feeds)


@pytest.mark.parametrize(
    ("nodes", "kernels"),
    [
        (
            """y = Loop(three, go, x) <body = b (int64 i, bool c, float[3,8] s) => (c, t) {
                m = MatMul(s, w) t = Tanh(m) }>""",
            1,
        ),
        (
            """y = Scan<num_scan_inputs=1, body = b (float[8] s) => (t) {
                m = MatMul(s, w) t = Tanh(m) }>(x)""",
            1,
        ),
        (
            """p = MatMul(x, w) top = ReduceMax<keepdims=0>(x) c = Cast<to=9>(top)
            y = If(c) <then_branch = l () => (a) { a = Relu(p) },
                       else_branch = r () => (b) { b = Gemm<transB=1>(p, w) }>""",
            2,
        ),
    ],
)
def test_subgraphs_get_kernels_whose_weights_are_packed_once(nodes, kernels):
    text = f"g (float[3,8] x) => (y) <int64 three = {{3}}, bool go = {{1}}> {{ {nodes} }}"
    model, x = parse(text, w=random(8, 8) / 3), random(3, 8)
    assert {"Pack", "Transpose"}.isdisjoint(kernel_plan(model))
    compiled = onnxjit.compile(model, device="cpu")
    compiled(x)
    assert compiled.report().kernels == {"dense": kernels}
    for feeds in ({"x": x}, {"x": x * 0}):
        assert_matches_ort(model, feeds)


def test_a_mask_of_constants_is_made_once():
    text = "g (float[90,90] x) => (y) { b = Less(i, j) m = Where(b, low, high) y = Add(x, m) }"
    steps = np.arange(90, dtype=np.float32)
    model = parse(text, i=steps, j=steps[:, None], low=np.float32(-9), high=np.float32(0))
    assert work_of(model) == ["Add"]
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("nodes", "work"),
    [
        ("r = Reshape(p, rows) a = Add(r, b) y = Relu(a)", ["dense[Add,Relu]"]),
        ("r = Reshape(p, heads) s = Reshape(z, heads) y = Mul(r, s)", ["dense[Mul]"]),
        ("r = Reshape(p, heads) y = Add(r, short)", ["dense[]", "Add"]),
        (
            "r = Reshape(p, rows) a = Relu(r) y = Concat<axis=0>(a, r)",
            ["dense[]", "Relu", "Concat"],
        ),
    ],
)
def test_an_epilogue_reaches_past_a_reshape(nodes, work):
    model = parse(
        f"g (float[2,3,8] x, float[2,3,6] z) => (y) {{ p = MatMul(x, w) {nodes} }}",
        w=random(8, 6),
        b=random(6),
        short=random(2),
        rows=np.int64([6, 6]),
        heads=np.int64([2, 3, 3, 2]),
    )
    assert work_of(model) == work
    assert_matches_ort(model)


@pytest.mark.parametrize(("shape", "fuses"), [((3, 1, 1), True), ((3, 5, 1), True), ((5,), False)])
def test_attention_with_a_scale_for_each_head(shape, fuses):
    model = parse(
        """g (float[2,3,5,4] q, float[2,3,4,5] k, float[2,3,5,4] v) => (y)
        { p = MatMul(q, k) s = Mul(p, scale) a = Softmax(s) y = MatMul(a, v) }""",
        scale=random(*shape),
    )
    assert ("attention[]" in work_of(model)) == fuses
    assert_matches_ort(model)


def test_a_low_rank_adapter_is_merged_once():
    model = parse(
        """g (float[3,64] x) => (y) { d = MatMul(a, b) m = Add(w, d) y = MatMul(x, m) }""",
        w=random(64, 64) / 8,
        a=random(64, 2) / 8,
        b=random(2, 64),
    )
    assert work_of(model) == ["dense[]"]
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("x", "columns", "kernel"),
    [((1, 9216), 32, "conv"), ((2, 7, 4100), 10, "conv"), ((3, 4099), 32, "dense")],
)
def test_a_deep_and_narrow_product_goes_in_parts_if_those_are_equal(x, columns, kernel):
    text = f"g (float{list(x)} x) => (y) {{ p = MatMul(x, w) y = Relu(p) }}"
    model = parse(text, w=random(x[-1], columns) / 100)
    assert work_of(model)[0].startswith(kernel)
    assert_matches_ort(model, atol=1e-5)


def test_a_product_in_parts_serves_any_batch():
    proto = parse("g (float[n,8192] x) => (y) { y = MatMul(x, w) }", w=random(8192, 20) / 100)
    model = onnxjit.compile(proto)
    for batch in (3, 1, 0, 40, 7, 19, 2):
        feeds = {"x": random(batch, 8192)}
        assert_close(model.run(feeds).values(), run_ort(proto, feeds), atol=1e-5)
    assert model.report().obstacles == ()


@pytest.mark.parametrize("centring", ["m = ReduceMean(c, axes) d = Sub(c, m)", "d = Identity(c)"])
@pytest.mark.parametrize(("axis", "fuses"), [(1, True), (2, False)])
def test_a_written_out_norm_of_channels(centring, axis, fuses):
    model = parse(
        f"""g (float[2,4,9,8] x) => (y) <int64[1] axes = {{{axis}}}, float epsilon = {{1e-3}}> {{
            c = Conv(x, w) {centring} s = Mul(d, d) v = ReduceMean(s, axes)
            e = Add(v, epsilon) r = Sqrt(e) n = Div(d, r) y = Mul(n, scale) }}""",
        w=random(32, 4, 1, 1),
        scale=random(32, 1, 1),
    )
    assert ("norm[Mul]" in work_of(model)) == fuses
    assert_matches_ort(model, atol=1e-5)


@pytest.mark.parametrize(("pixels", "fuses"), [(196, True), (1024, False)])
def test_attention_across_the_channels_of_a_large_image_stays_two_products(pixels, fuses):
    model = parse(f"""g (float[1,2,24,{pixels}] x) => (y) {{
        k = Transpose<perm=[0,1,3,2]>(x) p = MatMul(x, k) a = Softmax(p) y = MatMul(a, x) }}""")
    assert ("attention[]" in work_of(model)) == fuses
    assert_matches_ort(model, atol=1e-5)
