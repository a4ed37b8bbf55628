import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxjit
from onnxjit.lowering.evaluation import without_starting_jax
from onnxjit.lowering.ops.gguf import FORMATS
from tests.helpers import assert_close, assert_matches_ort, codes, one_node, random, run, run_ort

MS = "com.microsoft::"
F = np.float32


@pytest.mark.parametrize("left", [np.uint8, np.int8])
@pytest.mark.parametrize("right", [np.uint8, np.int8])
@pytest.mark.parametrize(
    ("a", "b"), [((2, 5, 1536), (1536, 40)), ((9,), (9, 3)), ((4, 9), (9,)), ((2, 3, 9), (2, 9, 4))]
)
def test_integer_products_are_exact(left, right, a, b):
    a, b = codes(*a, dtype=left), codes(*b, dtype=right)
    a_zero, b_zero = codes(dtype=left), codes(*b.shape[1:][-1:], dtype=right, seed=1)
    expected = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - b_zero)
    assert_close(
        run(*one_node("MatMulInteger", a, b, a_zero, b_zero, stored=[1, 3])),
        [expected.astype(np.int32)],
    )


@pytest.mark.parametrize("channels", [4, 256])
def test_integer_convolutions_are_exact(channels):
    x, w = codes(1, channels, 6, 6) | 128, codes(4, channels // 2, 3, 3) | 128
    assert_matches_ort(
        *one_node("ConvInteger", x, w, np.uint8(3), np.uint8(1), group=2, pads=[1, 0, 1, 2])
    )


def test_quantizing_rounds_ties_to_even():
    x = np.arange(-200, 200, dtype=F) / 2 * F(41)
    assert_matches_ort(*one_node("QuantizeLinear", x, F(41), np.int8(3), stored=[1, 2]))


@pytest.mark.parametrize("x", [random(40, 30), np.zeros(4, F), np.abs(random(9))])
def test_dynamic_quantization(x):
    assert_matches_ort(*one_node("DynamicQuantizeLinear", x, outputs=3), rtol=0, atol=0)


def triple(*shape, seed=0):
    return codes(*shape, seed=seed), F(0.03 + seed / 100), np.uint8(120 + seed)


OUT = F(0.07), np.uint8(100)
WEIGHT = codes(8, 5, dtype=np.int8) // 2, np.abs(random(5)) / 50, np.zeros(5, np.int8)


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        (
            "QLinearConv",
            [
                *triple(1, 2, 5, 5),
                codes(3, 2, 3, 3),
                F([1e-3, 2e-3, 3e-3]),
                np.uint8([128] * 3),
                *OUT,
                np.int32([900, -700, 0]),
            ],
            {},
        ),
        (MS + "QLinearAdd", [*triple(4, 5), *triple(5, seed=1), *OUT], {}),
        (MS + "QLinearMul", [*triple(4, 5), *triple(5, seed=1), *OUT], {}),
        (MS + "QLinearSigmoid", [*triple(40), F(1 / 256), None], {}),
        (MS + "QLinearLeakyRelu", [*triple(40), *OUT], {"alpha": 0.2}),
        (
            MS + "QLinearSoftmax",
            [*triple(3, 4, 5), F(1 / 256), np.uint8(0)],
            {"axis": 1, "opset_": 13},
        ),
        (
            MS + "QLinearSoftmax",
            [*triple(3, 4, 5), F(1 / 256), np.uint8(0)],
            {"axis": 1, "opset_": 11},
        ),
        (MS + "QLinearConcat", [*OUT, *triple(2, 3), *triple(2, 4, seed=1)], {"axis": 1}),
        (MS + "QLinearWhere", [random(6) > 0, *triple(6), *triple(6, seed=1), *OUT], {}),
        (
            MS + "QLinearAveragePool",
            [*triple(1, 2, 6, 6), *OUT],
            {"kernel_shape": [3, 3], "pads": [1] * 4},
        ),
        (MS + "QLinearGlobalAveragePool", [*triple(1, 3, 4, 5), *OUT], {"channels_last": 1}),
        (
            MS + "QGemm",
            [*triple(8, 3), *WEIGHT, np.int32([500, 0, -9, 7, 1]), *OUT],
            {"transA": 1, "alpha": 0.5},
        ),
        (MS + "QuantizeLinear", [random(9), F(0.01), np.int16(3)], {}),
    ],
)
def test_quantized_results_are_within_one_step(op, operands, attrs):
    model, feeds = one_node(op, *operands, **attrs)
    for attribute in model.graph.node[0].attribute:
        attribute.name = attribute.name.rstrip("_")
    (got,), (want,) = run(model, feeds), run_ort(model, feeds)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    # onnxruntime rounds in another order, which shows on a tie.
    assert np.abs(got.astype(int) - want).max() <= 1
    assert (got == want).mean() >= 0.9


@pytest.mark.parametrize(
    ("op", "operands"),
    [
        ("DynamicQuantizeMatMul", [random(2, 3, 8), *WEIGHT, random(5)]),
        (
            "MatMulIntegerToFloat",
            [codes(3, 8), WEIGHT[0], F(0.1), WEIGHT[1], np.uint8(9), WEIGHT[2], random(5)],
        ),
        ("QGemm", [*triple(3, 8), *WEIGHT]),
        ("DequantizeLinear", triple(7)),
    ],
)
def test_quantized_operators_with_float_results(op, operands):
    assert_matches_ort(*one_node(MS + op, *operands))


@pytest.mark.parametrize(
    ("bits", "zeros"), [*itertools.product([2, 4, 8], ["none", "packed"]), (4, "float")]
)
def test_matmul_n_bits(bits, zeros):
    depth, width, blocks = 40, 6, 3
    offsets = {
        "none": None,
        "packed": codes(width, -(-blocks * bits // 8)),
        "float": np.abs(random(width, blocks)),
    }
    operands = (
        random(2, 3, depth),
        codes(width, blocks, 2 * bits),
        random(width, blocks) / 9,
        offsets[zeros],
        None,
        random(width),
    )
    attrs = {"K": depth, "N": width, "bits": bits, "block_size": 16}
    model, feeds = one_node(MS + "MatMulNBits", *operands, stored=range(1, 6), **attrs)
    assert_matches_ort(model, feeds, atol=1e-4)


@pytest.mark.parametrize("zeros", [None, codes(5, 2)])
def test_gather_block_quantized(zeros):
    operands = codes(5, 24), [[4, 0]], random(5, 3), zeros
    assert_matches_ort(
        *one_node(MS + "GatherBlockQuantized", *operands, stored=[0, 2, 3], block_size=16)
    )


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats(name):
    values, size, _ = FORMATS[name]
    # Without these two bits no scale is infinite, and with the other none is subnormal.
    data = codes(8 * size) & 0b10111111 | 0b100
    model, feeds = one_node("DequantizePacked", data, opset=29, format=name, shape=[4, 2 * values])
    assert_close(run(model, feeds), ReferenceEvaluator(model).run(None, feeds), 0, 0)


def test_gguf_formats_with_codebooks_are_refused():
    model, feeds = one_node(
        "DequantizePacked", codes(50), opset=29, format="gguf:iq1_s", shape=[256]
    )
    with pytest.raises(onnxjit.UnsupportedError, match=r"node 'it'.*gguf:iq1_s"):
        run(model, feeds)


@pytest.mark.parametrize("channels", [29, 500, 8000])
def test_long_integer_convolutions_are_exact_without_float64(channels):
    x, w = codes(1, channels, 3, 3) | 128, codes(2, channels, 3, 3) & 63
    proto, feeds = one_node("ConvInteger", x, w, np.uint8(3), np.uint8(200))
    exported = onnxjit.compile(proto).export(**feeds, platforms=("cpu", "cuda", "tpu"))
    exact = ((x - np.int64(3)) * (w - np.int64(200))).sum((1, 2, 3)).astype(np.int32)
    assert_close([np.asarray(exported.call(*feeds.values())).ravel()], [exact])
    assert "f64" not in exported.mlir_module()


@pytest.mark.parametrize("number", [1.5, -3.0, 0.0])
def test_a_lone_number_is_quantised_over_a_range_that_includes_zero(number):
    assert_matches_ort(*one_node("DynamicQuantizeLinear", np.float32([number]), outputs=3))


@pytest.mark.parametrize("floats", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "dtype", [np.int8, np.uint8, np.uint16, ml_dtypes.int4, ml_dtypes.float8_e4m3fn]
)
@pytest.mark.parametrize(("shape", "attrs"), [((), {}), ((8,), {}), ((3, 2), {"block_size": 4})])
def test_constants_are_quantised_as_inputs_are_with_nothing_compiled(floats, dtype, shape, attrs):
    x = random(3, 8) * 40
    x[0] = np.nan, np.inf, -np.inf, -0.0, 0.75, 0.25, -0.75, 6e4
    zero = np.full(shape, 3 * ("int" in np.dtype(dtype).name), dtype)
    operands = "QuantizeLinear", x.astype(floats), np.full(shape, 0.5, floats), zero
    stored, _ = one_node(*operands, stored=(0, 1, 2), opset=23, **attrs)
    with without_starting_jax():
        (folded,) = onnxjit.passes.optimize(onnxjit.load(stored)).outputs
    (expected,) = run(*one_node(*operands, opset=23, **attrs))
    np.testing.assert_array_equal(np.float32(folded.data), np.float32(expected))
