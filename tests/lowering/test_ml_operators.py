"""Forms of the `ai.onnx.ml` and text operators that scikit-learn's pipelines do not reach."""

import numpy as np
import pytest

import onnxjit
from tests.helpers import (
    assert_close,
    assert_matches_ort,
    one_node,
    parse,
    random,
    run,
    run_ort,
    texts,
)

ML = "ai.onnx.ml::"
X = random(7, 3)
WORDS = texts([["b", "a", "?", "b", "a"], ["a", "a", "c", "b", "c"]])


def stumps(mode):
    return {
        "nodes_treeids": [4, 4, 4, 9, 9, 9, 11],
        "nodes_nodeids": [0, 2, 1, 0, 1, 2, 0],
        "nodes_featureids": [0, 0, 0, 2, 0, 0, 0],
        "nodes_modes": [f"BRANCH_{mode}", "LEAF", "LEAF", "BRANCH_GT", "LEAF", "LEAF", "LEAF"],
        "nodes_values": [float(X[0, 0]), 0.0, 0.0, 0.1, 0.0, 0.0, 0.0],
        "nodes_truenodeids": [1, 0, 0, 2, 0, 0, 0],
        "nodes_falsenodeids": [2, 0, 0, 1, 0, 0, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 0],
        "target_treeids": [4, 4, 4, 9, 9, 11],
        "target_nodeids": [1, 1, 2, 1, 2, 0],
        "target_ids": [0, 1, 1, 0, 1, 1],
        "target_weights": [1.0, -2.0, 3.0, 0.5, 0.25, 0.125],
    }


@pytest.mark.parametrize(
    ("mode", "aggregate", "transform"),
    [
        ("LEQ", "SUM", "NONE"),
        ("LT", "AVERAGE", "SOFTMAX"),
        ("GTE", "MIN", "LOGISTIC"),
        ("EQ", "MAX", "SOFTMAX_ZERO"),
        ("NEQ", "SUM", "NONE"),
    ],
)
@pytest.mark.thorough
def test_tree_modes(mode, aggregate, transform):
    attrs = stumps(mode) | {"aggregate_function": aggregate, "post_transform": transform}
    assert_matches_ort(
        *one_node(ML + "TreeEnsembleRegressor", np.where(X > 1, np.nan, X), n_targets=2, **attrs)
    )


def test_a_tree_with_a_cycle_is_refused():
    attrs = stumps("LT") | {"nodes_truenodeids": [0] * 7}
    with pytest.raises(onnxjit.ModelError, match=r"node 'it'.*cycle"):
        run(*one_node(ML + "TreeEnsembleRegressor", X, n_targets=2, **attrs))


NGRAMS = {
    "min_gram_length": 1,
    "max_gram_length": 3,
    "max_skip_count": 1,
    "ngram_counts": [0, 2, 6],
    "ngram_indexes": [4, 0, 1, 3, 2],
    "weights": [1.0, 2.0, 3.0, 4.0, 5.0],
}


@pytest.mark.parametrize(
    ("op", "operands", "attrs"),
    [
        (ML + "CategoryMapper", [WORDS], {"cats_strings": ["a", "b"], "cats_int64s": [7, 3]}),
        (ML + "CategoryMapper", [[3, 4]], {"cats_strings": ["a", "b"], "cats_int64s": [7, 3]}),
        (
            ML + "LabelEncoder",
            [np.float32([2, np.nan, 9, -1])],
            {"keys_floats": [2.0, np.nan, -1.0], "values_int64s": [1, 2, 3]},
        ),
        (ML + "OneHotEncoder", [np.float32([[4, 1, 2]])], {"cats_int64s": [2, 4]}),
        (ML + "FeatureVectorizer", [X, random(7, 2)], {"inputdimensions": [2, 4]}),
        (ML + "Imputer", [[[1, 0], [0, 5]]], {"imputed_value_int64s": [7, 8]}),
        (ML + "ArrayFeatureExtractor", [WORDS[0], [[0], [4]]], {}),
        (ML + "LinearRegressor", [X[0]], {"coefficients": [1.0, 2.0, 3.0] * 2, "targets": 2}),
        (
            ML + "SVMClassifier",
            [X],
            {
                "coefficients": X[:3].ravel().tolist(),
                "rho": [0.5],
                "classlabels_strings": ["a", "b", "c"],
                "kernel_params": [0.0] * 3,
                "outputs": 2,
            },
        ),
        *(
            (
                "TfIdfVectorizer",
                [WORDS],
                {"mode": mode, "pool_strings": list("abbaacacc"), **NGRAMS},
            )
            for mode in ("TF", "IDF", "TFIDF")
        ),
        (
            "com.microsoft::Tokenizer",
            [texts(["ab cd;e", "", "ü;;xyz"])],
            {"mark": 1, "mincharnum": 2, "pad_value": "#", "separators": [" ", ";"]},
        ),
        ("RegexFullMatch", [texts(["é", "a", "٣", "3"])], {"pattern": r"\pL|[[:digit:]]"}),
    ],
)
def test_operator(op, operands, attrs):
    model, feeds = one_node(op, *operands, **attrs)
    assert_close(run(model, feeds), run_ort(model, feeds))


def test_an_unknown_category_can_be_an_error():
    with pytest.raises(onnxjit.InputError, match=r"node 'it'.*categories"):
        run(*one_node(ML + "OneHotEncoder", [3], cats_int64s=[2, 4], zeros=0))


def test_label_encoder_1():
    model, feeds = one_node(ML + "LabelEncoder", WORDS, classes_strings=["c", "a"])
    model.opset_import[2].version = 1
    assert_matches_ort(model, feeds)


@pytest.mark.parametrize("attrs", ['cast_to="TO_INT64"', 'map_form="SPARSE", max_map=5'])
def test_cast_map(attrs):
    model = parse(
        f"g (map(int64, float) x) => (float[] y) {{ y = ai.onnx.ml.CastMap<{attrs}>(x) }}"
    )
    model.graph.output[0].ClearField("type")
    assert_matches_ort(model, {"x": {3: 1.5, 0: -2.0}})
