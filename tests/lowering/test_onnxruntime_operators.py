"""The `com.microsoft` operators of floats, against the runtime that defines them."""

import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, assert_matches_ort, one_node, random, run, run_ort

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
