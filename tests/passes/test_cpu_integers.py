"""Quantised models on the CPU path."""

import jax
import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.cpu.codegen import isa
from onnxjit.lowering.cpu.kernels.dots import byte_dot
from onnxjit.passes import fold_constants
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    codes,
    kernel_plan,
    parse,
    per_call_ops,
    random,
    run_ort,
)

HAS_BYTE_DOT = any(byte_dot(each).is_in(each) for each in isa.runnable())
GEOMETRIES = [
    ((2, 8, 5, 6), (4, 8, 1, 1), "strides=[2,1]", "SignedMatMul"),
    ((2, 8, 5, 6), (4, 8, 1, 1), "pads=[1,0,0,2]", "SignedMatMul"),
    ((1, 64, 7, 6), (4, 64, 3, 2), "pads=[1,0,2,1], dilations=[1,2]", "SignedMatMul"),
    ((1, 16, 7, 6), (6, 8, 3, 3), 'group=2, auto_pad="SAME_LOWER", strides=[2,2]', "SignedMatMul"),
    ((1, 8, 9), (4, 8, 7), "strides=[4], pads=[3,2]", "SignedMatMul"),
    ((1, 8, 3, 4, 4), (4, 8, 2, 2, 2), "pads=[1,0,0,0,1,0]", "SignedMatMul"),
    ((2, 4, 7, 6), (4, 1, 3, 3), "group=4, pads=[1,1,1,1], strides=[2,1]", "IntegerDepthwiseConv"),
    ((1, 3, 9, 8), (4, 3, 3, 3), "pads=[1,1,1,1]", "Conv"),
    ((1, 8, 9, 8), (4, 8, 7, 7), "pads=[3,3,3,3]", "ConvInteger"),
]


def assert_equals_plain(model, feeds):
    """The rules as they are, which other tests hold against onnxruntime, have no overflow."""
    tuned, plain = (onnxjit.compile(model, optimize=flag).run(feeds) for flag in (True, False))
    assert_close(tuned.values(), plain.values())


@pytest.mark.usefixtures("either_cpu")
@pytest.mark.parametrize(("image", "weight"), [(np.uint8, np.int8), (np.int8, np.uint8)])
@pytest.mark.parametrize(("x", "w", "attrs", "kernel"), GEOMETRIES)
@pytest.mark.thorough
def test_integer_convolution(x, w, attrs, kernel, image, weight):
    model = parse(
        f"g ({image.__name__}{list(x)} x, {image.__name__} z) => (y)"
        f"{{ y = ConvInteger<{attrs}>(x, w, z, zeros) }}",
        w=codes(*w, dtype=weight),
        zeros=codes(w[0], seed=1, dtype=weight),
    )
    assert kernel in per_call_ops(model)
    assert_equals_plain(model, {"x": codes(*x, dtype=image), "z": image(77)})


@pytest.mark.parametrize(("x", "w", "attrs", "kernel"), GEOMETRIES)
def test_requantised_convolution(x, w, attrs, kernel):
    model = parse(
        f"g (uint8{list(x)} x) => (y) {{ y = QLinearConv<{attrs}>(x, s, z, w, ws, wz, s, z, b) }}",
        s=np.float32(0.5),
        z=np.uint8(110),
        w=codes(*w),
        ws=np.exp(random(w[0])) / np.float32(2000),
        wz=codes(w[0], seed=1),
        b=codes(w[0], dtype=np.int16).astype(np.int32),
    )
    assert {kernel, "Requantize"} <= set(per_call_ops(model))
    assert_matches_ort(model, {"x": codes(*x)})


@pytest.mark.parametrize(("axis", "is_fused"), [(0, True), (-4, True), (1, False)])
def test_dequantised_layers_stay_bytes_and_channels_last(axis, is_fused):
    model = parse(
        f"""g (float[2,8,5,6] x) => (y) {{
            q = QuantizeLinear(x, step, middle) a = DequantizeLinear(q, step, middle)
            k = DequantizeLinear<axis={axis}>(w, scales) c = Conv<pads=[1,1,1,1]>(a, k, b)
            r = QuantizeLinear(c, step, middle) d = DequantizeLinear(r, step, middle)
            y = Conv(d, k) }}""",
        # Powers of two make every sum exact, so that no code can differ.
        step=np.float32(2**-5),
        middle=np.uint8(120),
        w=codes(8, 8, 3, 3, dtype=np.int8),
        scales=np.float32(2.0 ** -np.arange(9, 11)).repeat(4),
        b=codes(8, dtype=np.int8).astype(np.float32) / 64,
    )
    ops = per_call_ops(model)
    assert (ops.count("SignedMatMul"), ops.count("ChannelsFirst")) == (2 * is_fused, 1)
    assert_matches_ort(model)


@pytest.mark.usefixtures("either_cpu")
@pytest.mark.parametrize("weight", [np.int8, np.uint8])
@pytest.mark.parametrize("zero", [0, 3, [1, 0, 2]])
def test_dequantised_operands_multiply_as_integers(weight, zero):
    model = parse(
        """g (float[2,5,512] x) => (y) {
            q = QuantizeLinear(x, step, middle) a = DequantizeLinear(q, step, middle)
            b = DequantizeLinear(w, scale, zero) y = MatMul(a, b) }""",
        step=np.float32(0.02),
        middle=np.uint8(120),
        w=(random(512, 3) * 40).astype(int).astype(weight),
        scale=np.exp(random(*np.shape(zero))) / np.float32(5000),
        zero=np.array(zero, weight),
    )
    assert per_call_ops(model) == ["QuantizeLinear", "SignedMatMul", "Cast", "Mul"]
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("operand", "attrs", "scales", "product"),
    [
        ("a", "axis=0", (3,), "SignedMatMul"),
        ("x", "axis=0", (3,), "MatMul"),
        ("a", "axis=1", (8,), "MatMul"),
        ("a", "axis=-1, block_size=4", (3, 2), "MatMul"),
        ("a", "axis=1, block_size=3", (3, 3), "MatMul"),
    ],
)
def test_a_quantised_weight_is_never_transposed_in_a_call(operand, attrs, scales, product):
    model = parse(
        f"""g (float[2,8] x) => (y) {{
            q = QuantizeLinear(x, step) a = DequantizeLinear(q, step)
            k = DequantizeLinear<{attrs}>(w, scales) y = Gemm<transB=1>({operand}, k, b) }}""",
        21,
        step=np.float32(0.02),
        w=codes(3, 8, dtype=np.int8),
        scales=np.exp(random(*scales)) / np.float32(100),
        b=random(3),
    )
    assert {product, "Transpose"} & set(per_call_ops(model)) == {product}
    assert_matches_ort(model)


@pytest.mark.skipif(not HAS_BYTE_DOT, reason="needs dot products of bytes")
@pytest.mark.parametrize(
    ("nodes", "last"),
    [
        ("m = MatMulInteger(x, w, z) f = Cast<to=1>(m) y = Mul(f, s)", "dense[Sub,Cast,Mul]"),
        ("y = QLinearMatMul(x, s, z, w, s, none, s, z)", "dense[Sub,Requantize]"),
    ],
)
def test_bytes_are_multiplied_and_scaled_in_one_kernel(nodes, last):
    w, x = codes(600, 7, dtype=np.int8), codes(2, 5, 600)
    x[0], w[:, 0] = 255, -128
    constants = {"w": w, "s": np.float32(2**-12), "z": np.uint8(77), "none": np.int8(0)}
    model = parse(f"g (uint8[2,5,600] x) => (y) {{ {nodes} }}", **constants)
    assert kernel_plan(model) == [last]
    assert_equals_plain(model, {"x": x})
    compiled = onnxjit.compile(model)
    exported = jax.export.export(jax.jit(compiled), platforms=("cpu", "tpu"))(x)
    assert_close([exported.call(x), jax.vmap(compiled)(x[None])[0]], [compiled(x)] * 2)


def test_weights_are_dequantised_one_at_a_time():
    layers = (f"k{i} = DequantizeLinear(w{i}, s) t{i + 1} = MatMul(t{i}, k{i})" for i in range(8))
    weights = {f"w{i}": codes(512, 512, seed=i, dtype=np.int8) for i in range(8)}
    text = f"g (float[4,512] t0) => (t8) {{ {' '.join(layers)} }}"
    model, sizes = onnxjit.compile(parse(text, s=np.float32(0.01), **weights), device="cpu"), []
    model.watch(lambda _, compiled: sizes.append(compiled.memory_analysis().temp_size_in_bytes))
    model(random(4, 512))
    assert sizes[0] < 3 * 512 * 512 * 4


@pytest.mark.usefixtures("either_cpu")
def test_a_dynamically_quantised_layer_differentiates_and_exports():
    proto = parse(
        """g (float[n,16] x) => (y) { q, s, z = DynamicQuantizeLinear(x)
            m = MatMulInteger(q, w, z) f = Cast<to=1>(m) y = Mul(f, s) }""",
        w=codes(16, 3),
    )
    model, x = onnxjit.compile(proto), random(2, 16)
    (y,) = run_ort(proto, {"x": x})
    assert_close([model.export(x, platforms="cpu").call(x)], [y])
    # The codes are piecewise constant, so only the two ends of the range have a gradient.
    expected = ((x == x.max()) * 1 - (x == x.min())) * y.sum() / np.ptp(x)
    for function in (model, jax.checkpoint(model), lambda x: jax.lax.map(model, x[None])):
        gradient = jax.grad(lambda x, function=function: function(x).sum())(x)
        assert_close([gradient], [expected.astype(np.float32)])


@pytest.mark.skipif(not HAS_BYTE_DOT, reason="needs dot products of bytes")
@pytest.mark.parametrize("codes_of", [np.uint8, np.int8])
def test_a_quantised_block_runs_as_kernels(codes_of):
    model = parse(
        f"""g ({codes_of.__name__}[1,3,64,64] x) => (y) {{
            a = QLinearConv<pads=[1,1,1,1]>(x, s, z, first, ws, wz, s, z)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a)
            d = QLinearConv<pads=[1,1,1,1], group=8>(p, s, z, each, ws, wz, s, z)
            e = QLinearConv(d, s, z, mixing, ws, wz, s, z)
            y = com.microsoft.QLinearAdd(e, s, z, p, s, z, s, z) }}""",
        s=np.float32(0.5),
        z=codes_of(20),
        ws=np.float32(2**-9),
        wz=np.int8(0),
        first=codes(8, 3, 3, 3, dtype=np.int8),
        each=codes(8, 1, 3, 3, dtype=np.int8),
        mixing=codes(8, 8, 1, 1, dtype=np.int8),
    )
    kinds = [step.partition("[")[0] for step in kernel_plan(model)]
    assert [kind for kind in kinds if kind in ("conv", "pool", "depthwise")] == [
        "conv",
        "pool",
        "depthwise",
        "conv",
    ]
    assert not {"DequantizeLinear", "Sub", "Widen"} & set(kinds)
    assert_equals_plain(model, {"x": codes(1, 3, 64, 64, dtype=codes_of)})


@pytest.mark.parametrize("zero", [np.uint8(131), np.int8(-128)])
@pytest.mark.parametrize("other", [0, 1])
def test_codes_that_are_only_dequantised_again_stay_floats(zero, other):
    model = parse(
        "g (float[3,40] x) => (y) { q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, t, u) }",
        s=np.float32(0.25),
        t=np.float32(0.3),
        z=zero,
        u=zero + other,
    )
    assert ("Level" in kernel_plan(model)) == (other == 0)
    x = np.float32(np.arange(-60, 60).reshape(3, 40) ** 3 / 8)
    x[0, :4] = np.nan, np.inf, -0.1, -0.0
    plain = onnxjit.compile(model, optimize=False)(x)
    assert onnxjit.compile(model)(x).tobytes() == plain.tobytes()


@pytest.mark.parametrize(("group", "channels"), [(1, 3), (1, 16), (2, 8), (16, 1)])
def test_a_dynamically_quantised_convolution_has_its_zero_point_in_the_borders(group, channels):
    model = parse(
        f"""g (float[2,{group * channels},17,18] x) => (y) {{
            q, s, z = DynamicQuantizeLinear(x)
            y = ConvInteger<group={group}, pads=[1,2,0,1]>(q, w, z, u) }}""",
        w=codes(16, channels, 3, 3),
        u=np.uint8(101),
    )
    feeds = {"x": random(2, group * channels, 17, 18)}
    assert_close(list(onnxjit.compile(model).run(feeds).values()), run_ort(model, feeds))


@pytest.mark.usefixtures("either_cpu")
@pytest.mark.parametrize("pair", [(64, 64), (64, 65), (-64, -65), (127, 127), (-128, -128)])
def test_two_large_products_of_bytes_do_not_saturate(pair):
    w = np.zeros((300, 70), np.int8)
    for row, column in (0, 0), (6, 9), (262, 41), (298, 69):
        w[row : row + 2, column] = pair
    model = parse("g (uint8[7,300] x) => (y) { y = MatMulInteger(x, w) }", w=w)
    x = np.full((7, 300), 255, np.uint8)
    assert np.array_equal(onnxjit.compile(model)(x), x.astype(int) @ w)


@pytest.mark.parametrize(
    ("attrs", "scales"), [("axis=0", (6,)), ("axis=1, block_size=4", (6, 3)), ("axis=1", ())]
)
def test_a_folded_dequantisation_has_the_bits_of_a_computed_one(attrs, scales):
    node = f"y = DequantizeLinear<{attrs}>(q, s, z)"
    stored, q = {"s": np.exp(random(*scales)), "z": codes(*scales)}, codes(6, 10)
    folded = fold_constants(onnxjit.load(parse(f"g () => (y) {{ {node} }}", 21, q=q, **stored)))
    computed = onnxjit.compile(parse(f"g (uint8[6,10] q) => (y) {{ {node} }}", 21, **stored))
    assert onnxjit.compile(folded)().tobytes() == computed(q).tobytes()
