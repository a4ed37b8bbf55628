import re

import numpy as np
import pytest

import onnxjit
from onnxjit.passes import fold_batch_norm
from onnxjit.passes.weights import mark_weights
from tests.helpers import assert_rewrites, assert_stays, body, parse, random

NORM = {name: np.exp(random(12, seed=seed) / 2) for seed, name in enumerate("gbmv")}


def model_of(inputs, layer, outputs="float[] y", **weights):
    text = (
        f"g ({inputs}) => ({outputs}) {{ [n] t = {layer} y = BatchNormalization(t, g, b, m, v) }}"
    )
    return parse(text, **{**NORM, **weights})


@pytest.mark.parametrize(
    ("x", "layer", "w", "expected"),
    [
        ("n,4,5,5", "Conv(x, w)", (12, 4, 3, 3), "f32[n,12,3,3] = Conv(x, n/Mul_1, n/Add_1)"),
        (
            "n,4,5",
            "Conv<group=2>(x, w, c)",
            (12, 2, 3),
            "f32[n,12,3] = Conv(x, n/Mul_1, n/Add_1, group=2)",
        ),
        (
            "n,4,5,5",
            "ConvTranspose<group=2>(x, w, c)",
            (4, 6, 2, 2),
            "f32[n,12,6,6] = ConvTranspose(x, n/Reshape_2, n/Add_1, group=2)",
        ),
        ("n,12", "Gemm(x, w)", (12, 12), "f32[n,12] = Gemm(x, n/Mul_1, n/Add_1)"),
        (
            "n,12",
            "Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, c)",
            (12, 12),
            "f32[n,12] = Gemm(x, n/Mul_2, n/Add_1, alpha=2.0, transB=1)",
        ),
    ],
)
def test_folds(x, layer, w, expected):
    model = model_of(f"float[{x}] x", layer, w=random(*w) / 4, c=random(12))
    assert_rewrites(fold_batch_norm, model, f"y: {expected}")


@pytest.mark.parametrize(
    "model",
    [
        model_of("float[n,4,5] x", "Conv(x, w)", "float[] y, float[] t", w=random(12, 4, 3)),
        model_of("float[n,4,5] x, float[12,4,3] w", "Conv(x, w)"),
        model_of("float[n,4,5] x, float[12] g", "Conv(x, w)", w=random(12, 4, 3)),
        model_of("float[n,12,5] x", "MatMul(x, w)", w=random(5, 12)),
        model_of("float[n,4,5] x", "Conv(x, w)", w=random(12, 4, 3), v=np.float32([-1e-5] * 12)),
    ],
    ids=["other user", "weight is an input", "overridable", "other axis", "infinite scale"],
)
def test_look_alike_stays(model):
    assert_stays(fold_batch_norm, model)


def test_weights_are_combined_but_not_read():
    model = model_of("float[n,4,5] x", "Conv(x, w)", w=random(12, 4, 3))
    graph = fold_batch_norm(mark_weights(onnxjit.load(model)))
    assert {value.name for value in graph.captures if value.is_weight} == {"w", "g", "b"}
    ops = [re.search(r"= (\w+)", line)[1] for line in body(graph)]
    assert ops == ["Div", "Mul", "Add", "Reshape", "Mul", "Conv"]
