"""Types in the `ai.onnx.ml` domain. ONNX's inference knows few, and would copy whole forests."""

from __future__ import annotations

import numpy as np

from onnxjit.compiler.ir import dims
from onnxjit.compiler.ir.dims import Dim
from onnxjit.compiler.ir.graph import Node
from onnxjit.compiler.ir.types import STRING, MapType, SequenceType, Shape, TensorType, Type
from onnxjit.lowering.ops.ml import ML
from onnxjit.lowering.ops.ml.hashing import MURMUR, hash_dtype
from onnxjit.lowering.ops.ml.maps import CAST_TARGETS
from onnxjit.lowering.ops.ml.preprocessing import listed

from .rules import shape_of, shape_rule, type_rule

_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int64)


def _samples(node: Node) -> Dim:
    shape = node.input(0).shape
    return dims.fresh() if shape is None else shape[0] if len(shape) > 1 else 1


@type_rule(ML + "LinearClassifier", ML + "SVMClassifier", ML + "TreeEnsembleClassifier")
def classifier(node: Node) -> list[Type]:
    attrs, samples = node.attrs, _samples(node)
    columns = len(attrs.get("classlabels_ints") or attrs.get("classlabels_int64s", ()))
    if columns > 2 and any(attrs.get("vectors_per_class", ())) and not attrs.get("prob_a"):
        columns = columns * (columns - 1) // 2
    return [TensorType(_INT, (samples,)), TensorType(_FLOAT, (samples, columns))]


@shape_rule(
    ML + "LinearRegressor", ML + "SVMRegressor", ML + "TreeEnsembleRegressor", ML + "TreeEnsemble"
)
def regressor(node: Node) -> Shape:
    return _samples(node), node.attrs.get("targets") or node.attrs.get("n_targets", 1)


@shape_rule(ML + "Binarizer", ML + "Imputer", ML + "Normalizer", ML + "Scaler")
def elementwise(node: Node) -> Shape:
    return shape_of(node.input(0))


@shape_rule(ML + "ArrayFeatureExtractor")
def extracted(node: Node) -> Shape:
    return *(shape_of(node.input(0))[:-1] or (1,)), dims.product(shape_of(node.input(1)))


@shape_rule(ML + "FeatureVectorizer")
def joined(node: Node) -> Shape:
    return _samples(node), sum(node.attrs["inputdimensions"])


@shape_rule(ML + "OneHotEncoder")
def one_hot(node: Node) -> Shape:
    return *shape_of(node.input(0)), len(listed(node.attrs, "cats"))


@shape_rule("TfIdfVectorizer")
def ngram_counts(node: Node) -> Shape:
    return *shape_of(node.input(0))[:-1], max(node.attrs["ngram_indexes"]) + 1


@type_rule(ML + "LabelEncoder")
def encoded(node: Node) -> list[Type]:
    return [TensorType(listed(node.attrs, "values").dtype, node.input(0).shape)]


@type_rule(ML + "CategoryMapper")
def mapped(node: Node) -> list[Type]:
    return [TensorType(_INT if node.input(0).dtype == STRING else STRING, node.input(0).shape)]


@type_rule(ML + "ZipMap")
def zipped(node: Node) -> list[Type]:
    key = STRING if node.attrs.get("classlabels_strings") else _INT
    return [SequenceType(MapType(key, TensorType(_FLOAT, None)))]


@type_rule(ML + "DictVectorizer")
def vectorized(node: Node) -> list[Type]:
    given, attrs = node.input(0).type, node.attrs
    if not isinstance(given, MapType) or not isinstance(given.element, TensorType):
        return []
    width = len(attrs.get("string_vocabulary") or attrs["int64_vocabulary"])
    return [TensorType(given.element.dtype, (1, width))]


@type_rule(ML + "CastMap")
def cast_map(node: Node) -> list[Type]:
    width = node.attrs["max_map"] if node.attrs["map_form"] == "SPARSE" else dims.fresh()
    return [TensorType(CAST_TARGETS[node.attrs["cast_to"]], (1, width))]


@type_rule("DetectionOutput")
def detections(node: Node) -> list[Type]:
    rows = _samples(node) * node.attrs["keep_top_k"]
    return [TensorType(_FLOAT, (1, 1, rows, 7))]


@type_rule("com.microsoft::Tokenizer")
def tokens(node: Node) -> list[Type]:
    shape = node.input(0).shape
    return [TensorType(STRING, None if shape is None else (*shape, dims.fresh()))]


@type_rule(MURMUR)
def hashes(node: Node) -> list[Type]:
    return [TensorType(hash_dtype(node.attrs.get("positive", 1)), node.input(0).shape)]
