"""An operator on float16 overflows only where its result does not fit."""

import numpy as np
import pytest

from tests.helpers import assert_close, one_node, run

MS = "com.microsoft::"


def full(value, *shape):
    return np.full(shape, value, np.float16)


ROWS, LABELS = full(-1, 70000, 4), np.zeros(70000, np.int64)
LARGE = np.float16([[[60000, 40000, -50000, 1000]]])
ONES, IMAGE, FILTER = full(1, 4), full(300, 1, 2, 3, 3), full(150, 2, 2, 1, 1)
# Their product is 102,400.
LEFT, RIGHT = full(40, 1, 64), full(40, 64, 1)

CASES = [
    ("SoftmaxCrossEntropyLoss", [ROWS, LABELS], {"ignore_index": -1}),
    ("NegativeLogLikelihoodLoss", [ROWS, LABELS, ONES], {}),
    ("MeanVarianceNormalization", [LARGE[None]], {"axes": [3]}),
    ("Range", [full(-60000), full(60000), full(8000)], {"opset": 29}),
    ("Sum", [LARGE, LARGE, -LARGE], {}),
    ("Mean", [LARGE, LARGE], {}),
    ("Einsum", [LEFT, RIGHT, full(1e-3, 1, 1)], {"equation": "ij,jk,kl->il"}),
    ("Einsum", [full(60000, 1, 2), full(0.25, 1)], {"equation": "ij,k->ik"}),
    ("Gemm", [LEFT, RIGHT], {"alpha": 0.125}),
    ("Conv", [IMAGE, FILTER, full(-60000, 2)], {}),
    ("Conv", [IMAGE, full(150, 2, 2, 2, 2) / 4, full(-60000, 2)], {}),
    ("ConvTranspose", [IMAGE, FILTER, full(-60000, 2)], {}),
    (
        "ScatterElements",
        [LARGE[0, 0], np.int64([0, 0]), np.float16([6e4, -6e4])],
        {"reduction": "add"},
    ),
    ("Affine", [LARGE[..., :2]], {"alpha": 2.0, "beta": -60000.0}),
    ("ParametricSoftplus", [LARGE], {"alpha": 0.25, "beta": 3.0}),
    (MS + "FusedMatMul", [LEFT, RIGHT], {"alpha": 0.125}),
    (MS + "TransposeMatMul", [LEFT, LEFT], {"alpha": 0.125, "transB": 1}),
    (MS + "FusedConv", [IMAGE, FILTER, None, -200 * IMAGE], {"activation": "Relu"}),
    (MS + "SkipLayerNormalization", [LARGE, LARGE, ONES, ONES], {}),
    (MS + "SkipSimplifiedLayerNormalization", [LARGE, LARGE, ONES], {}),
    (
        MS + "EmbedLayerNormalization",
        [np.int32([[0]]), None, LARGE[0], LARGE[0], None, ONES, ONES],
        {},
    ),
    (MS + "BiasGelu", [-abs(LARGE), full(-60000, 4)], {}),
    (MS + "GemmFastGelu", [LEFT, RIGHT, full(-60000, 1)], {}),
    (MS + "BiasAdd", [LARGE, LARGE[0, 0], -LARGE], {}),
    (MS + "Attention", [LEFT[None], full(40, 64, 3), full(-60000, 3)], {"num_heads": 1}),
    (
        MS + "MatMulIntegerToFloat",
        [np.full((1, 64), 255, np.uint8), np.full((64, 1), 255, np.uint8), full(1e-4), full(1e-4)],
        {},
    ),
    (
        MS + "MatMulNBits",
        [
            full(800, 1, 16),
            np.full((1, 1, 8), 255, np.uint8),
            full(1, 1),
            None,
            None,
            full(-6e4, 1),
        ],
        {"K": 16, "N": 1, "block_size": 16},
    ),
]


@pytest.mark.parametrize("optimize", [True, False])
@pytest.mark.parametrize(("op", "operands", "attrs"), CASES, ids=[case[0] for case in CASES])
@pytest.mark.thorough
def test_it_gives_what_float32_gives(op, operands, attrs, optimize):
    wide = [x.astype("f") if x is not None and x.dtype == "e" else x for x in operands]
    expected = run(*one_node(op, *wide, **attrs))[0].astype(np.float16)
    assert np.isfinite(expected).all()
    for stored in ((), range(1, len(operands))):
        actual = run(*one_node(op, *operands, stored=stored, **attrs), optimize=optimize)
        assert_close(actual, [expected], rtol=1e-3, atol=0)


def test_the_statistics_of_a_skip_layer_norm_are_those_of_the_wide_sum():
    _, mean, inverse = run(*one_node(MS + "SkipLayerNormalization", LARGE, LARGE, ONES, outputs=3))
    total = 2 * LARGE.astype(np.float32)
    expected = total.mean(-1, keepdims=True), 1 / total.std(-1, keepdims=True)
    assert_close([mean, inverse], expected, atol=0)
