"""ONNX's own test cases, for every operator that has a rule."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests

import onnxjit
from onnxjit.passes import infer_shapes
from tests.helpers import assert_close, assert_types_hold

with warnings.catch_warnings(), np.errstate(all="ignore"):
    warnings.simplefilter("ignore")
    CASES = {case.name: case for case in load_model_tests(kind="node")}


def as_array(item):
    return numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item


@pytest.mark.parametrize("name", sorted(CASES))
def test_node_case(name):
    case = CASES[name]
    try:
        graph = infer_shapes(onnxjit.load(case.model))
        model = onnxjit.compile(graph)
        for inputs, outputs in case.data_sets:
            names = (info.name for info in case.model.graph.input)
            feeds = dict(zip(names, map(as_array, inputs), strict=False))
            expected = list(map(as_array, outputs))
            assert_close(model.run(feeds).values(), expected, case.rtol, case.atol)
            assert_types_hold(graph, feeds, expected)
    except onnxjit.UnsupportedError as error:
        pytest.skip(str(error))
