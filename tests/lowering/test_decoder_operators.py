"""The `com.microsoft` operators of language models, against the runtime that defines them."""

import ml_dtypes
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, assert_matches_ort, codes, one_node, random, run, run_ort

MS = "com.microsoft::"
TOKEN = [random(2, 1, 32, seed=seed) for seed in range(3)]
BUFFERS = [random(2, 2, 6, 16, seed=seed) for seed in (3, 4)]
MASK = np.int32([[1, 1, 1, 1], [0, 1, 1, 1]])


def assert_same_scores(model, feeds):
    model.graph.output[-1].type.tensor_type.elem_type = 1
    assert_close(run(model, feeds), run_ort(model, feeds))


def test_the_scores_of_multi_head_attention():
    q, k, v = (random(2, n, 32, seed=seed) for seed, n in enumerate((3, 4, 4)))
    operands = q, k, v, random(96), MASK, random(2, 2, 3, 4)
    assert_same_scores(*one_node(MS + "MultiHeadAttention", *operands, outputs=4, num_heads=2))


def assert_same_rows(model, feeds, count):
    (y, *presents), (expected, *wanted) = run(model, feeds), run_ort(model, feeds)
    assert [x.shape for x in presents] == [x.shape for x in wanted]
    # Given separate buffers, onnxruntime leaves the rows after the new one as it finds them.
    assert_close(
        [y, *(x[:, :, :count] for x in presents)], [expected, *(x[:, :, :count] for x in wanted)]
    )


@pytest.mark.parametrize("beams", [1, 2])
def test_multi_head_attention_in_shared_buffers(beams):
    owners = np.int32(codes(2 // beams, beams, 6) % beams)
    operands = *TOKEN, None, None, None, *BUFFERS, np.int32([3]), owners
    assert_same_rows(*one_node(MS + "MultiHeadAttention", *operands, outputs=3, num_heads=2), 4)


@pytest.mark.parametrize("beams", [1, 2])
def test_masked_attention_for_one_token(beams):
    owners = np.int32([beams]), np.int32(codes(2 // beams, beams, 6) % beams)
    operands = *TOKEN, MASK, random(1, 2, 1, 4), *BUFFERS, np.int32([3]), *owners, random(96)
    attrs = {"num_heads": 2, "past_present_share_buffer": 1, "outputs": 3}
    assert_same_rows(*one_node(MS + "DecoderMaskedMultiHeadAttention", *operands, **attrs), 4)


def test_masked_attention_across_to_an_encoder():
    attrs = {"num_heads": 2, "output_qk": 1, "outputs": ["y", "", "", "scores"]}
    assert_same_scores(
        *one_node(MS + "DecoderMaskedMultiHeadAttention", TOKEN[0], *BUFFERS, **attrs)
    )


def test_a_write_past_the_end_of_a_shared_buffer_is_an_error():
    operands = *TOKEN, None, None, None, *BUFFERS, np.int32([6])
    with pytest.raises(onnxjit.InputError, match="'it'"):
        run(*one_node(MS + "MultiHeadAttention", *operands, outputs=3, num_heads=2))


@pytest.mark.parametrize("length", [1, 2, 6])
def test_group_query_attention_with_the_keys_of_another_layer(length):
    none, angles = np.zeros((1, 0, 32), np.float32), [f(random(9, 8)) for f in (np.cos, np.sin)]
    operands = (
        random(1, length, 64),
        none,
        none,
        *(x[:1] for x in BUFFERS),
        np.int32([5]),
        np.int32(6),
        *angles,
    )
    attrs = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": 3}
    assert_matches_ort(*one_node(MS + "GroupQueryAttention", *operands, **attrs))


@pytest.mark.parametrize("tokens", [1, 3, 40])
@pytest.mark.parametrize(
    "attrs",
    [
        {"activation_type": "relu", "k": 2},
        {"activation_type": "gelu", "normalize_routing_weights": 1, "k": 3},
        {"activation_type": "silu", "k": 1},
        {
            "activation_type": "swiglu",
            "swiglu_fusion": 1,
            "swiglu_limit": 0.7,
            "k": 2,
            "activation_alpha": 1.7,
            "activation_beta": 1.0,
        },
    ],
)
@pytest.mark.thorough
def test_mixture_of_experts(attrs, tokens):
    width = 24 * (1 + attrs.get("swiglu_fusion", 0))
    layers = random(4, width, 16) / 4, random(4, width), random(4, 16, 24) / 4, random(4, 16)
    assert_matches_ort(
        *one_node(MS + "MoE", random(1, tokens, 16), random(tokens, 4), *layers, **attrs)
    )


@pytest.mark.parametrize(("has_shares", "normalize"), [(False, 1), (True, 0), (True, 1)])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"),
    [(4, 0, False), (8, 0, True), (4, 0, True), (4, 16, True), (2, 16, False)],
)
@pytest.mark.thorough
def test_quantized_mixture_of_experts(bits, block, has_zeros, has_shares, normalize):
    def layer(rows, depth):
        shape = (4, rows, depth // block) if block else (4, rows)
        zeros = codes(*shape[:-1], shape[-1] * bits // 8) if has_zeros else None
        return (
            codes(4, rows, depth * bits // 8),
            abs(random(*shape)) / 2**bits,
            random(4, rows),
            zeros,
        )

    (*first, first_zeros), (*last, last_zeros) = layer(128, 64), layer(64, 64)
    shares = abs(random(5, 4, seed=1)) if has_shares else None
    operands = (
        random(5, 64),
        random(5, 4),
        *first,
        *last,
        *[None] * 3,
        first_zeros,
        last_zeros,
        None,
        shares,
    )
    attrs = {"activation_type": "swiglu", "swiglu_fusion": 1, "k": 2, "expert_weight_bits": bits}
    attrs |= {"normalize_routing_weights": normalize, "block_size": block or None}
    assert_matches_ort(*one_node(MS + "QMoE", *operands, **attrs), rtol=1e-4, atol=1e-4)


def test_quantized_experts_are_weighed_as_those_of_floats_are():
    """On a CPU, onnxruntime normalises their weights whatever the attribute says."""
    packed, x, logits = codes(4, 16, 16), random(5, 16), random(5, 4)
    layer, floats = (
        (packed, np.full((4, 16), 2**-7, np.float32), None),
        (np.float32(packed) / 128 - 1, None),
    )
    quantized = one_node(MS + "QMoE", x, logits, *layer, *layer, k=2, expert_weight_bits=8)
    assert_close(
        run(*quantized),
        run_ort(*one_node(MS + "MoE", x, logits, *floats, *floats, k=2, activation_type="relu")),
    )


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize(("rows", "columns"), [(32, 6), (7, 5)])
def test_four_bits_of_bitsandbytes(rows, columns, kind):
    weight = codes((rows * columns + 1) // 2), random(-(-rows * columns // 16))
    attrs = {"K": rows, "N": columns, "block_size": 16, "quant_type": kind, "stored": (1, 2)}
    forward = one_node(MS + "MatMulBnb4", np.eye(rows, dtype=np.float32), *weight, **attrs)
    assert_matches_ort(*forward)
    backward = one_node(
        MS + "MatMulBnb4", np.eye(columns, dtype=np.float32), *weight, transB=0, **attrs
    )
    assert_close(run(*backward), [run_ort(*forward)[0].T])


@pytest.mark.parametrize(
    ("dtype", "scales", "attrs"),
    [
        (ml_dtypes.float8_e4m3fn, (40, 3), {"block_size": 16}),
        (ml_dtypes.float8_e5m2, (40, 1), {"block_size": 0}),
        (ml_dtypes.float8_e4m3fn, (1, 1), {"block_size": 0}),
        (ml_dtypes.float8_e4m3fn, (1, 3), {"block_size": 16}),
        (ml_dtypes.float4_e2m1fn, (40, 3), {"block_size": 16}),
        (ml_dtypes.int4, (3, 40), {"block_size": 16, "quantize_axis": 0}),
        (ml_dtypes.int4, (40, 3), {"block_size": 16, "gather_axis": 1}),
    ],
)
def test_quantized_tables(dtype, scales, attrs):
    operands = random(40, 40).astype(dtype), np.int64([[3, -1, 17], [40, 0, -41]]), random(*scales)
    model, feeds = one_node(MS + "GatherBlockQuantized", *operands, stored=(0, 2), **attrs)
    assert_close(run(model, feeds), run_ort(model, feeds))


@pytest.mark.parametrize("attrs", [{}, {"activation": "silu", "dilation": 2}, {"channels_last": 1}])
def test_causal_convolution(attrs):
    x, past = random(2, 6, 5), random(2, 6, 3 * attrs.get("dilation", 1))
    x, past = (x.mT, past.mT) if "channels_last" in attrs else (x, past)
    model, feeds = one_node(
        MS + "CausalConvWithState", x, random(6, 1, 4), random(6), past, outputs=2, **attrs
    )
    assert_close(run(model, feeds), run_ort(model, feeds))


@pytest.mark.parametrize("rule", ["linear", "gated_delta"])
@pytest.mark.parametrize(
    ("queries", "keys", "values"), [(2, 2, 2), (4, 2, 2), (2, 2, 4), (2, 4, 4), (4, 2, 4)]
)
def test_linear_attention(queries, keys, values, rule):
    gates = -abs(random(2, 5, values)), abs(random(2, 5, values, seed=1)) / 3
    projections = (
        random(2, 5, queries * 8),
        random(2, 5, keys * 8, seed=1) / 3,
        random(2, 5, values * 4),
    )
    operands = *projections, random(2, values, 8, 4), *gates * (rule != "linear")
    attrs = {"q_num_heads": queries, "kv_num_heads": values, "update_rule": rule, "outputs": 2}
    model, feeds = one_node(MS + "LinearAttention", *operands, **attrs)
    assert_close(run(model, feeds), run_ort(model, feeds))


def test_a_search_inside_the_model_says_what_to_export():
    model, _ = one_node(MS + "BeamSearch", np.int32([[1]]), np.int32([9]), eos_token_id=0)
    with pytest.raises(onnxjit.UnsupportedError, match=r"export the encoder.*stateful.*'it'"):
        onnxjit.compile(model)
