"""The `com.microsoft` operators of floats, against the runtime that defines them."""

import copy

import numpy as np
import onnx
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

import onnxjit
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    codes,
    one_node,
    random,
    run,
    run_ort,
    texts,
)
from tests.lowering.specimens import SPECIMENS, in_two_groups

MS = "com.microsoft::"
X, SKIP, GAIN, SHIFT, BIAS = (
    random(2, 5, 16),
    random(2, 5, 16, seed=1),
    *(random(16, seed=s) for s in range(3)),
)
IDS, MASK = np.int32([[3, 1, 4, 1, 5], [2, 6, 5, 3, 5]]), np.int32([[1] * 5, [1, 1, 1, 0, 0]])
TABLES = random(9, 16), random(7, 16), random(2, 16)


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        (MS + "Gelu", [X], {}),
        (MS + "BiasGelu", [X, BIAS], {}),
        (MS + "FastGelu", [X, BIAS], {}),
        (MS + "QuickGelu", [X], {}),
        ("SimplifiedLayerNormalization", [X, GAIN], {"epsilon": 0.1}),
        ("LayerNormalization", [X, GAIN, SHIFT], {"opset": 11}),
        (
            MS + "SkipLayerNormalization",
            [X, SKIP, GAIN, SHIFT, BIAS],
            {"outputs": ["y", "", "", "sum"]},
        ),
        (
            MS + "SkipSimplifiedLayerNormalization",
            [X, SKIP, GAIN],
            {"outputs": ["y", "", "", "sum"]},
        ),
        (MS + "EmbedLayerNormalization", [IDS, MASK, *TABLES, GAIN, SHIFT, MASK], {"outputs": 3}),
        (
            MS + "EmbedLayerNormalization",
            [IDS, None, *TABLES[:2], None, GAIN, SHIFT, None, IDS],
            {"outputs": 2},
        ),
        (MS + "FusedMatMul", [X, SKIP], {"transB": 1, "alpha": 0.5}),
        (
            MS + "FusedMatMul",
            [random(4, 2, 3, 5), random(4, 2, 3, 6)],
            {"transA": 1, "transBatchA": 1, "transBatchB": 1},
        ),
        (
            MS + "FusedGemm",
            [X[0], SKIP[0]],
            {"transB": 1, "activation": "LeakyRelu", "activation_alpha": 0.3},
        ),
        (
            MS + "FusedConv",
            [X, random(3, 5, 3), random(3), random(2, 3, 14)],
            {"activation": "Relu"},
        ),
        (
            MS + "FusedConv",
            [X, random(3, 5, 3)],
            {"activation": "Clip", "activation_params": [0.0, 2.0], "strides": [2]},
        ),
        (MS + "RotaryEmbedding", [X, IDS.astype(np.int64), random(9, 4), random(9, 4, seed=1)], {}),
        (
            MS + "RotaryEmbedding",
            [X, [2], random(9, 2), random(9, 2, seed=1)],
            {"interleaved": 1, "num_heads": 2, "rotary_embedding_dim": 4},
        ),
        (MS + "RotaryEmbedding", [random(2, 3, 5, 8), [1], random(9, 4), random(9, 4, seed=1)], {}),
    ],
)
def test_fused_layer(op, operands, attrs):
    assert_matches_ort(*one_node(op, *operands, **attrs))


MASKS = {
    "none": None,
    "ends": np.int32([5, 3]),
    "ends and starts": np.int32([5, 4, 1, 0]),
    "keys": MASK,
    "queries and keys": np.int32(random(2, 5, 5) > -0.5),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_attention_masks(mask):
    operands = X, random(16, 40) / 4, random(40), mask, None, random(1, 2, 5, 5)
    assert_matches_ort(
        *one_node(MS + "Attention", *operands, num_heads=2, qkv_hidden_sizes=[16, 16, 8])
    )


def test_attention_with_a_past():
    operands = X, random(16, 48) / 4, random(48), np.ones((2, 8), np.int32), random(2, 2, 2, 3, 8)
    assert_matches_ort(
        *one_node(MS + "Attention", *operands, outputs=2, num_heads=2, unidirectional=1, scale=0.2)
    )


def test_quantized_attention():
    x, weight = np.uint8(X * 20 + 128), np.int8(random(16, 48) * 15)
    operands = (
        x,
        weight,
        random(48),
        np.float32(0.05),
        np.float32(0.02),
        MASK,
        np.uint8(128),
        np.int8(0),
    )
    assert_matches_ort(*one_node(MS + "QAttention", *operands, num_heads=2))


@pytest.mark.parametrize(
    ("operands", "attrs"),
    [
        ([X, SKIP, random(2, 5, 8), random(40), MASK], {}),
        ([X, random(2, 2, 7, 8), random(2, 2, 7, 8, seed=1), np.pad(BIAS, (0, 32))], {}),
        (
            [
                X,
                SKIP,
                SKIP,
                None,
                None,
                random(2, 2, 5, 8),
                random(2, 2, 3, 8),
                random(2, 2, 3, 8, seed=1),
            ],
            {"outputs": 3, "unidirectional": 1},
        ),
    ],
)
def test_multi_head_attention(operands, attrs):
    assert_matches_ort(*one_node(MS + "MultiHeadAttention", *operands, num_heads=2, **attrs))


@pytest.mark.parametrize(
    ("length", "past", "last"),
    [(5, 0, [4, 4]), (5, 0, [4, 2]), (1, 5, [5, 3]), (3, 4, [6]), (1, 9, [5])],
    ids=["prompt", "padded prompt", "token", "second prompt", "roomy cache"],
)
@pytest.mark.parametrize(
    "attrs",
    [
        {},
        {"do_rotary": 1},
        {"do_rotary": 1, "rotary_interleaved": 1, "local_window_size": 2},
        {"softcap": 1.5, "smooth_softmax": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.thorough
def test_group_query_attention(length, past, last, attrs, packed):
    batch = len(last)
    q, k, v = (random(batch, length, 16 * heads, seed=i) for i, heads in enumerate((4, 2, 2)))
    qkv = (np.concatenate([q, k, v], -1), None, None) if packed else (q, k, v)
    caches = [random(batch, 2, past, 16, seed=seed) for seed in (3, 4)]
    angles = [f(random(12, 8)) for f in (np.cos, np.sin)] if "do_rotary" in attrs else []
    operands = *qkv, *caches, np.int32(last), np.int32(max(last) + 1), *angles
    model, feeds = one_node(
        MS + "GroupQueryAttention", *operands, outputs=3, num_heads=4, kv_num_heads=2, **attrs
    )
    (y, *present), (expected, *wanted) = run(model, feeds), run_ort(model, feeds)
    assert [x.shape for x in present] == [x.shape for x in wanted]
    # What lies past a row's end is arbitrary.
    for row, end in enumerate(np.add(last, 1)):
        assert_close(
            [y[row, :end], *(x[row, :, :end] for x in present)],
            [expected[row, :end], *(x[row, :, :end] for x in wanted)],
        )


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "reason"),
    [
        ("Gelu", [X], {"mystery": 1}, "mystery"),
        ("FusedConv", [X, random(3, 5, 3)], {"activation": "Mystery"}, "Mystery"),
        ("FusedConv", [X, random(3, 5, 3)], {"mystery": 1}, "mystery"),
        ("MultiHeadAttention", [X, X, X], {"num_heads": 2, "mystery": 1}, "mystery"),
        ("Attention", [X, random(16, 48)], {"num_heads": 2, "do_rotary": 1}, "do_rotary"),
        ("SkipSimplifiedLayerNormalization", [X, X, GAIN], {"outputs": 3}, "output 1"),
    ],
)
def test_what_is_not_handled_is_refused(op, operands, attrs, reason):
    model, feeds = one_node(MS + op, *operands, **attrs)
    assert onnxjit.load(model).nodes
    with pytest.raises(onnxjit.UnsupportedError, match=reason) as error:
        run(model, feeds)
    assert "node 'it'" in str(error.value)


def grouped(length, past, *further, **attrs):
    q, k, v = (random(2, length, 16 * heads, seed=i) for i, heads in enumerate((4, 2, 2)))
    caches = [random(2, 2, past, 16, seed=seed) for seed in (3, 4)]
    lengths = np.int32([past + length - 1] * 2), np.int32(past + length)
    operands = q, k, v, *caches, *lengths, *further
    return one_node(
        MS + "GroupQueryAttention", *operands, outputs=3, num_heads=4, kv_num_heads=2, **attrs
    )


@pytest.mark.parametrize(("length", "past"), [(3, 0), (1, 2)])
def test_group_query_attention_with_positions(length, past):
    angles = [f(random(12, 8)) for f in (np.cos, np.sin)]
    positions = np.int64([[2, 7, 1], [5, 0, 9]])[:, :length]
    assert_matches_ort(*grouped(length, past, *angles, positions, do_rotary=1))


def test_group_query_attention_in_both_directions():
    assert_matches_ort(*grouped(3, 0, causal=0))


def test_group_query_attention_with_normalised_heads():
    proto, feeds = grouped(3, 0, *[None] * 7, GAIN, GAIN[::-1], k_norm_epsilon=0.5)
    plain, given = grouped(3, 0)
    for name, gain, epsilon in (("in0", GAIN, 1e-6), ("in1", GAIN[::-1], 0.5)):
        heads = given[name].reshape(2, 3, -1, 16)
        unit = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon)
        given[name] = (unit * gain).reshape(2, 3, -1)
    assert_close(run(proto, feeds), run_ort(plain, given))


DEFAULTS = {
    op: {name: each._default_value for name, each in schema.attributes.items()}
    for schema in get_all_operator_schema()
    if (op := f"{schema.domain}::{schema.name}") in SPECIMENS and op.startswith(MS)
}


@pytest.mark.parametrize("op", sorted(DEFAULTS))
@pytest.mark.thorough
def test_every_attribute_may_be_given_at_its_default(op):
    proto, feeds = SPECIMENS[op]
    (node,) = (explicit := copy.deepcopy(proto)).graph.node
    for name in DEFAULTS[op].keys() - {attribute.name for attribute in node.attribute}:
        if (default := onnx.AttributeProto.FromString(DEFAULTS[op][name])).type:
            default.name = name
            node.attribute.append(default)
    assert_close(run(explicit, feeds), run(proto, feeds))


@pytest.mark.parametrize(
    "parameters",
    [
        {"activation": "Selu", "activation_alpha": 1.67, "activation_gamma": 1.05},
        {"activation": "HardSigmoid", "activation_alpha": 0.3, "activation_beta": 0.4},
        {"activation": "ScaledTanh", "activation_alpha": 2.0, "activation_beta": 0.4},
        {"activation": "ParametricSoftplus", "activation_alpha": 2.0, "activation_beta": 0.4},
    ],
)
def test_activations_of_fused_gemm(parameters):
    assert_matches_ort(*one_node(MS + "FusedGemm", random(3, 4), random(4, 5), **parameters))


@pytest.mark.parametrize("metric", ["euclidean", "sqeuclidean"])
def test_distances(metric):
    points = random(5, 7) + 100
    (y,) = run(*one_node(MS + "CDist", points, points[:3], metric=metric))
    squares = np.square(points[:, None] - points[:3]).sum(-1)
    assert_close([y], [np.sqrt(squares) if metric == "euclidean" else squares])


@pytest.mark.parametrize("positive", [0, 1])
@pytest.mark.parametrize(
    "keys",
    [
        *(np.array([[0, 1], [2**31 - 1, 77]], dtype) for dtype in "iIlLfd"),
        texts(["", "a", "ab", "abc", "abcd", "naïve", "a\0", "a longer key"]),
    ],
)
def test_murmur_hash(keys, positive):
    proto, feeds = one_node(MS + "MurmurHash3", keys, seed=42, positive=positive)
    assert_close(run(proto, feeds), run_ort(proto, feeds))


@pytest.mark.parametrize("has_segments", [True, False])
def test_quantized_embeddings(has_segments):
    ids, mask = np.int32([[1, 8, 3], [0, 2, 2]]), np.int32([[1, 1, 1], [1, 0, 0]])
    tables = [codes(9, 16), codes(7, 16), codes(2, 16), codes(16), codes(16, seed=1)]
    scales, zeros = list(np.float32([0.1, 0.2, 0.3, 0.01, 0.02])), list(codes(5))
    if not has_segments:
        tables[2] = scales[2] = zeros[2] = None
    operands = ids, mask if has_segments else None, *tables, mask, *scales, *zeros
    assert_matches_ort(*one_node(MS + "QEmbedLayerNormalization", *operands, outputs=2))


@pytest.mark.parametrize("skip", [(2, 4), (2, 1, 1, 4), (2, 3, 5, 4)])
def test_the_shapes_of_a_group_norms_skip(skip):
    x, gain, skip = random(2, 3, 5, 4), GAIN[:4], random(*skip, seed=1)
    attrs = {"groups": 2, "activation": 0, "outputs": 2}
    total = x + skip.reshape(2, *(skip.shape[1:3] if skip.ndim == 4 else (1, 1)), 4) + gain
    actual = run(*one_node(MS + "SkipGroupNorm", x, gain, gain, skip, gain, **attrs))
    assert_close(actual, [in_two_groups(total, gain, gain), total])


def test_a_dot_takes_every_character():
    attrs = {"mark": 0, "mincharnum": 1, "pad_value": "#", "tokenexp": "."}
    assert_matches_ort(*one_node(MS + "Tokenizer", texts(["a\nb", "é"]), **attrs))
