"""Pipelines exported by skl2onnx, against scikit-learn's own predictions."""

import numpy as np
import pytest
from skl2onnx import to_onnx
from skl2onnx.common import data_types
from sklearn import (
    compose,
    datasets,
    decomposition,
    ensemble,
    feature_extraction,
    feature_selection,
    impute,
    linear_model,
    naive_bayes,
    neighbors,
    neural_network,
    preprocessing,
    svm,
    tree,
)
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import onnxjit

pytestmark = pytest.mark.filterwarnings("ignore")

FEATURES, CLASSES = datasets.make_classification(
    240, 6, n_informative=4, n_classes=3, random_state=0
)
TRAIN, TEST = np.split(FEATURES.astype(np.float32), [180])
LABELS = {
    "numbers": CLASSES[:180] * 3 + 1,
    "binary": CLASSES[:180] == 1,
    "names": np.array(["ant", "bee", "cow"])[CLASSES[:180]],
}
LABELS["binary"] = np.where(LABELS["binary"], 7, 2)
TARGET = TRAIN[:, 0] * TRAIN[:, 1] + TRAIN[:, 2]


def fitted(estimator, *data):
    estimator = clone(estimator)
    seeds = {name: 0 for name in estimator.get_params() if name.endswith("random_state")}
    return estimator.set_params(**seeds).fit(*data)


def assert_near(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(preprocessing.StandardScaler(), linear_model.LogisticRegression()),
        tree.DecisionTreeClassifier(),
        ensemble.RandomForestClassifier(9, min_samples_leaf=3),
        ensemble.GradientBoostingClassifier(n_estimators=8),
        svm.SVC(probability=True),
        naive_bayes.GaussianNB(),
        neighbors.KNeighborsClassifier(),
        neural_network.MLPClassifier((8,), max_iter=20),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_classifier(estimator, labels):
    estimator = fitted(estimator, TRAIN, labels)
    model = onnxjit.compile(to_onnx(estimator, TRAIN))
    predicted, maps = model(TEST)
    assert predicted.tolist() == estimator.predict(TEST).tolist()
    assert list(maps[0]) == estimator.classes_.tolist()
    assert_near([list(row.values()) for row in maps], estimator.predict_proba(TEST))
    on_host = {node.op for node in model.graph.nodes if node.name in model.report().host_nodes}
    assert "ai.onnx.ml::ZipMap" in on_host


@pytest.mark.parametrize("labels", ["numbers", "binary"])
@pytest.mark.parametrize(
    "estimator",
    [
        svm.LinearSVC(),
        svm.SVC(kernel="poly"),
        svm.NuSVC(nu=0.3, kernel="sigmoid"),
        linear_model.RidgeClassifier(),
    ],
    ids=str,
)
def test_classifier_without_probabilities(estimator, labels):
    estimator = fitted(estimator, TRAIN, LABELS[labels])
    model = onnxjit.compile(to_onnx(estimator, TRAIN))
    assert model(TEST)[0].tolist() == estimator.predict(TEST).tolist()
    assert set(model.report().host_nodes) <= {"ZipMap"}


@pytest.mark.parametrize(
    "estimator",
    [
        linear_model.Ridge(),
        svm.SVR(),
        svm.SVR(kernel="linear"),
        svm.LinearSVR(),
        tree.DecisionTreeRegressor(),
        ensemble.ExtraTreesRegressor(7),
        ensemble.GradientBoostingRegressor(n_estimators=9),
        ensemble.HistGradientBoostingRegressor(max_iter=9),
    ],
    ids=str,
)
def test_regressor(estimator):
    train, test = TRAIN.copy(), TEST.copy()
    if isinstance(estimator, ensemble.HistGradientBoostingRegressor):
        train[::4, 0] = test[::3, 0] = np.nan
    estimator = fitted(estimator, train, TARGET)
    model = onnxjit.compile(to_onnx(estimator, train))
    assert_near(model(test), estimator.predict(test)[:, None])
    assert model(test[:0]).shape == (0, 1)
    assert (len(model.report().segments), model.report().host_nodes) == (1, ())


@pytest.mark.parametrize(
    "estimator", [svm.OneClassSVM(), ensemble.IsolationForest(n_estimators=3)], ids=str
)
@pytest.mark.thorough
def test_outlier_detector(estimator):
    estimator = fitted(estimator, TRAIN)
    labels, scores = onnxjit.compile(
        to_onnx(estimator, TRAIN, target_opset={"": 18, "ai.onnx.ml": 3})
    )(TEST)
    assert labels.ravel().tolist() == estimator.predict(TEST).tolist()
    assert_near(scores.ravel(), estimator.decision_function(TEST))


@pytest.mark.parametrize(
    "transformer",
    [
        *(preprocessing.Normalizer(norm) for norm in ("l1", "l2", "max")),
        preprocessing.Binarizer(threshold=0.5),
        preprocessing.RobustScaler(),
        preprocessing.KBinsDiscretizer(encode="onehot-dense"),
        impute.SimpleImputer(),
        decomposition.PCA(3),
        feature_selection.SelectKBest(k=2),
        compose.make_column_transformer(
            (preprocessing.MinMaxScaler(), [4, 1]), ("passthrough", [0])
        ),
    ],
    ids=lambda transformer: type(transformer).__name__,
)
def test_transformer(transformer):
    test = (
        np.where(TEST > 2, np.nan, TEST) if isinstance(transformer, impute.SimpleImputer) else TEST
    )
    transformer = fitted(transformer, TRAIN, CLASSES[:180])
    assert_near(onnxjit.compile(to_onnx(transformer, TRAIN))(test), transformer.transform(test))


@pytest.mark.parametrize(
    "values",
    [np.array([["x", "é"], ["y", "é"], ["z", "q"]]), np.array([[5, -1], [3, -1], [9, 2**40]])],
)
@pytest.mark.parametrize(
    "encoder",
    [
        preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1),
    ],
    ids=["one-hot", "ordinal"],
)
def test_encoder(encoder, values):
    encoder = fitted(encoder, values[:2])
    assert_near(onnxjit.compile(to_onnx(encoder, values))(values), encoder.transform(values))


def test_text_pipeline():
    documents = ["The cat sat on the mat", "a dog, and THE cat", "dogs bark; cats don't", ""]
    vectorizer = feature_extraction.text.TfidfVectorizer(ngram_range=(1, 2)).fit(documents[:3])
    proto = to_onnx(vectorizer, initial_types=[("text", data_types.StringTensorType([None]))])
    assert_near(onnxjit.compile(proto)(documents), vectorizer.transform(documents).toarray())


def test_dictionary_input():
    rows = [{"size": 2.0, "age": 3.0}, {"size": 1.0, "colour": 4.0}]
    vectorizer = feature_extraction.DictVectorizer(sparse=False).fit(rows)
    kind = data_types.DictionaryType(
        data_types.StringTensorType([1]), data_types.FloatTensorType([1])
    )
    model = onnxjit.compile(to_onnx(vectorizer, initial_types=[("row", kind)]))
    assert_near(model(rows[1] | {"unseen": 9}), vectorizer.transform(rows[1]))


def test_equal_votes_go_to_the_first_class():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((2200, 4), np.float32)
    forest = fitted(ensemble.RandomForestClassifier(100), x[:200], rng.integers(0, 3, 200))
    labels, _ = onnxjit.compile(to_onnx(forest, x[:1], options={"zipmap": False}))(x)
    votes = np.sort(forest.predict_proba(x))
    assert (votes[:, -1] == votes[:, -2]).sum() > 10
    np.testing.assert_array_equal(labels, forest.predict(x))


@pytest.mark.parametrize(
    "options",
    [{}, {"norm": "l1", "ngram_range": (1, 2)}, {"norm": None, "use_idf": False}],
    ids=["l2", "pairs", "counts"],
)
@pytest.mark.thorough
def test_a_linear_model_of_words_scores_short_and_long_texts_alike(options):
    rng = np.random.default_rng(0)
    words = [f"w{number}" for number in range(60)]
    texts = [" ".join(rng.choice(words[:50], 12)) for _ in range(40)]
    vectorizer = feature_extraction.text.TfidfVectorizer(**options)
    pipeline = make_pipeline(vectorizer, linear_model.Ridge()).fit(texts, rng.random(40))
    proto = to_onnx(pipeline, initial_types=[("text", data_types.StringTensorType([None]))])
    model, plain = onnxjit.compile(proto), onnxjit.compile(proto, optimize=False)
    assert any(n.op == "onnxjit::NgramProduct" for n in model._plain.exposed.nodes)
    for length in (7, 5, 200, 0):
        batch = [" ".join(rng.choice(words, length)), "w1 w1 w2 w1 unseen"[: 4 * length], ""]
        assert_near(model(batch), plain(batch))
        assert_near(model(batch).ravel(), pipeline.predict(batch))
