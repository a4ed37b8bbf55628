import networkx as nx
import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnxjit
from tests.helpers import assert_close, assert_matches_ort, body, parse, run


def test_the_dag_has_the_nodes_and_their_dependencies():
    graph = onnxjit.load(
        parse("""g (float[2] x, bool c) => (float[2] y) {
            a = Relu(x)
            b = Neg(a)
            y = If(c) <then_branch = t () => (float[2] p) { p = Add(a, b) },
                       else_branch = e () => (float[2] q) { q = Abs(x) }> }""")
    )
    assert isinstance(graph.dag, nx.DiGraph)
    assert list(graph.dag) == list(graph.nodes)
    edges = {(a.op, b.op) for a, b in graph.dag.edges}
    assert edges == {("Relu", "Neg"), ("Relu", "If"), ("Neg", "If")}
    assert {value.name for value in graph.nodes[-1].operands} == {"c", "a", "b", "x"}


def test_every_value_has_a_type():
    model = parse("g (float[n] x) => (bool[n] y) { a = Cast<to=7>(x) b = Abs(a) y = Less(a, b) }")
    assert body(onnxjit.load(model)) == [
        "a: i64[...] = Cast(x, to=7)",
        "b: i64[...] = Abs(a)",
        "y: bool[n] = Less(a, b)",
    ]


def test_unsorted_nodes():
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] p) { p = Neg(o) o = Exp(b) },
                   else_branch = e () => (float[2] q) { q = Abs(x) }>
        b = Neg(a)
        a = Relu(x) }""")
    assert [node.op for node in onnxjit.load(model).walk()] == [
        "Relu",
        "Neg",
        "Exp",
        "Neg",
        "Abs",
        "If",
    ]
    x = np.float32([-1, 2])
    assert_close(run(model, {"x": x, "c": True}), [-np.exp(-np.maximum(x, 0))])


def test_omitted_operands_and_outputs_are_none():
    model = parse("""g (float[2,4] x) => (float[2,4] y, float[2,1] d)
        <float high = {0.5}, float[4] s = {1, 2, 3, 4}> {
        c = Clip(x, "", high)
        y, "", d = LayerNormalization(c, s, "") }""")
    clip, norm = onnxjit.load(model).nodes
    assert (clip.inputs[1], norm.outputs[1]) == (None, None)
    assert_matches_ort(model, rtol=1e-4)


def test_constant_nodes_become_stored_values():
    graph = onnxjit.load(
        parse("""g () => (int64[2] a, float b, float[2] c) {
            a = Constant<value_ints=[1, 2]>()
            b = Constant<value_float=0.5>()
            c = Constant<value=float[2] {3, 4}>() }""")
    )
    assert not graph.nodes
    assert_close(run(graph, {}), [np.int64([1, 2]), np.float32(0.5), np.float32([3, 4])])


def test_sparse_initializer():
    model = parse("g (float[2,2] x) => (float[2,2] y) { y = Add(x, s) }")
    values, at = (
        numpy_helper.from_array(np.float32([5]), "s"),
        numpy_helper.from_array(np.int64([2])),
    )
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, at, [2, 2]))
    assert_close(run(model, {"x": [[1, 1], [1, 1]]}), [np.float32([[1, 1], [6, 1]])])


def test_local_functions_are_inlined():
    model = parse("""g (float[4] x) => (float[4] y, float[4] same) {
            t = local.Outer(x)
            y, same = local.Outer<slope=0.5>(t) }
        <domain: "local", opset_import: ["" : 18, "local" : 1]>
        Outer <slope: float = 0.25> (x) => (y, z) {
            t = Neg(x)
            y = local.Inner<a: float = @slope>(t)
            z = Identity(x) }
        <domain: "local", opset_import: ["" : 18]>
        Inner <a> (t) => (x) { x = LeakyRelu<alpha: float = @a>(t) }""")
    graph = onnxjit.load(model)
    assert [node.attrs["alpha"] for node in graph.nodes if node.op == "LeakyRelu"] == [0.25, 0.5]
    assert [value.name for value in graph.outputs] == ["y", "same"]
    outputs = run(model, {"x": [-4, 0, 4, 8]})
    assert_close(outputs, np.float32([[-2, 0, 1, 2], [4, 0, -1, -2]]))


def test_sibling_subgraphs_may_reuse_a_name():
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] r) { r = Neg(x) },
                   else_branch = e () => (float[2] r) { r = Abs(x) }> }""")
    names = [value.name for value in onnxjit.load(model).values()]
    assert len(names) == len(set(names))
    assert_matches_ort(model)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[one] a = Neg(y) [two] y = Neg(a)", "cycle: 'one' -> 'two' -> 'one'|cycle: 'two'"),
        ("[n] y = Add(x, z)", r"node 'n' \(Add\) reads 'z', which nothing defines"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("z = Neg(x)", "reads 'y', which nothing defines"),
        ("[n] y = Add(x)", "node 'n' .* lacks its input B"),
        ("[n] y = Neg(x, x)", "node 'n' .* cannot have 2 inputs"),
        ("[n] y = Cast(x)", "node 'n' .* lacks its attribute to"),
        ("[n] y = onnxjit.Conv(x)", "reserves"),
    ],
)
def test_malformed_graphs(nodes, message):
    with pytest.raises(onnxjit.ModelError, match=message):
        onnxjit.load(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }}"))


def test_recursive_function():
    model = parse("""g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local" : 1]> F (x) => (y) { y = local.F(x) }""")
    with pytest.raises(onnxjit.ModelError, match="recursively"):
        onnxjit.load(model)


def test_an_opset_from_the_future():
    with pytest.raises(onnxjit.UnsupportedError, match="opset 99"):
        onnxjit.load(parse("g (float x) => (float y) { y = Neg(x) }", opset=99))


def test_placeholder_dims_are_unrelated():
    model = parse("g (float[a,b,c,d] x) => (float[] y) { y = Neg(x) }")
    first, second, third, fourth = model.graph.input[0].type.tensor_type.shape.dim
    first.dim_param = second.dim_param = "?"
    third.dim_value = fourth.dim_value = -1
    assert onnxjit.compile(model)(np.zeros((1, 2, 3, 4))).shape == (1, 2, 3, 4)
