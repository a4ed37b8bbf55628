import ml_dtypes
import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, texts


def there_and_back(model):
    return onnxjit.load(onnxjit.load(model).to_graphsurgeon())


def test_an_edited_graph_compiles_and_is_left_as_it_is():
    graph = gs.import_onnx(parse("g (float[n] x) => (float[n] y) { y = Add(x, w) }", w=random(3)))
    graph.nodes[0].op = "Mul"
    before = str(graph)
    assert_close([onnxjit.compile(graph)(random(3))], [random(3) ** 2])
    assert str(graph) == before


@pytest.mark.parametrize(
    "data",
    [
        np.array([1, -2, 0.5], ml_dtypes.float8_e4m3fnuz),
        np.array([1, -2, 7], ml_dtypes.int4),
        texts(["a", "é"]),
    ],
)
def test_element_types_that_graphsurgeon_would_damage(data):
    model = parse("g () => (y) { y = Identity(w) }", 21, w=data)
    assert_close([onnxjit.compile(there_and_back(model))()], [data])


@pytest.mark.parametrize("type", ["float", "float[]", "seq(float[2,3])", "optional(float[2])"])
def test_input_types_survive(type):
    model = parse(f"g ({type} x) => (y) {{ y = Identity(x) }}")
    assert there_and_back(model).inputs[0].type == onnxjit.load(model).inputs[0].type


def test_metadata_and_overridable_initializers_survive():
    model = parse("g (float[3] x, float[3] w) => (y) { y = Add(x, w) }", w=random(3))
    onnx.helper.set_model_props(model, {"author": "me"})
    graph = there_and_back(model)
    assert [value.name for value in graph.defaults] == ["w"]
    assert graph.to_onnx().metadata_props[0].value == "me"


def test_subgraphs_read_the_constants_around_them():
    model = parse(
        """g (bool c) => (y) {
            y = If(c) <then_branch = a () => (p) { p = Neg(w) },
                       else_branch = b () => (q) { q = Abs(w) }> }""",
        w=random(3),
    )
    compiled = onnxjit.compile(there_and_back(model))
    assert_close([compiled(True), compiled(False)], [-random(3), abs(random(3))])
