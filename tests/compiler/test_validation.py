"""Graphs that break the rules or the limits, and hints that are wrong."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxjit
from tests.helpers import assert_close, parse, random


@pytest.mark.parametrize(
    ("node", "problem"),
    [
        ("y = Softmax<axis=1.5>(x)", "attribute axis of node 'it'.* INT"),
        ('y = Transpose<perm="10">(x)', "attribute perm of node 'it'.* INTS"),
        ("y, z = Relu(x)", "'it'.* 2 outputs"),
        ("y = Cast<to=999>(x)", "999 is not"),
    ],
)
def test_a_node_that_does_not_fit_its_schema(node, problem):
    with pytest.raises(onnxjit.ModelError, match=problem):
        onnxjit.load(parse(f"g (float[2,2] x) => (y) {{ [it] {node} }}"))


@pytest.mark.parametrize("dims", [[4], [-1], [2**40, 2**40]])
def test_tensor_data_that_does_not_fit_its_dims(dims):
    model = parse("g () => (y) { y = Neg(w) }", w=random(3))
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(onnxjit.ModelError, match="tensor 'w'"):
        onnxjit.load(model)


def test_stale_hints_and_negative_dims_neither_refuse_nor_steer():
    model = parse(
        "g (float[2,3] x) => (float[9] y) { r = Relu(x) s = Shape(r) y = Expand(w, s) }",
        w=np.float32(1),
    )
    model.graph.value_info.append(helper.make_tensor_value_info("r", onnx.TensorProto.INT8, [7]))
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_value = -1
    assert_close([onnxjit.compile(model)(random(4, 5))], [np.ones((4, 5), np.float32)])


@pytest.mark.parametrize(
    "nodes",
    [
        "[it] c = ConstantOfShape(huge) y = Add(x, c)",
        "[it] c = Expand(x, huge) y = ReduceSum(c)",
        "s = Shape(x) z = Mul(s, huge) [it] y = Tile(x, z)",
        "i = Cast<to=7>(x) z = Mul(i, huge) f = Reshape(z, flat) [it] y = ConstantOfShape(f)",
    ],
)
def test_a_small_model_that_asks_for_terabytes(nodes):
    constants = {"huge": np.int64([10**7, 10**7]), "flat": np.int64([-1])}
    with pytest.raises(onnxjit.UnsupportedError, match=r"'it'.* GiB"):
        onnxjit.compile(parse(f"g (float[n,m] x) => (y) {{ {nodes} }}", **constants))([[1]])


def calling_chain(length, calls):
    functions = []
    for level in range(length):
        op, domain = (f"F{level - 1}", "local") if level else ("Neg", "")
        nodes = [
            helper.make_node(op, [f"t{i}"], [f"t{i + 1}"], domain=domain) for i in range(calls)
        ]
        functions.append(
            helper.make_function("local", f"F{level}", ["t0"], [f"t{calls}"], nodes, [])
        )
    model = parse(f"g (float x) => (y) {{ y = local.F{length - 1}(x) }}")
    model.functions.extend(functions)
    return model


@pytest.mark.parametrize(
    ("length", "calls", "problem"), [(20, 10, "500,000 nodes"), (2000, 1, "24 levels")]
)
def test_functions_that_expand_too_far(length, calls, problem):
    with pytest.raises(onnxjit.UnsupportedError, match=problem):
        onnxjit.load(calling_chain(length, calls))


def nested_loops(depth):
    nodes = f"y{depth} = Concat<axis=0>(x{depth}, x{depth})"
    for level in reversed(range(depth)):
        body = f"b (int64 i, bool c, float[] x{level + 1}) => (c, y{level + 1}) {{ {nodes} }}"
        nodes = f'y{level} = Loop(once, "", x{level}) <body = {body}>'
    return parse(f"g (float[1] x0) => (y0) {{ {nodes} }}", once=np.int64(1))


def test_loops_nest_up_to_the_limit():
    assert onnxjit.compile(nested_loops(8))([3]).tolist() == [3, 3]
    with pytest.raises(onnxjit.UnsupportedError, match="8 loops"):
        onnxjit.load(nested_loops(9))


def test_a_long_chain_hits_no_recursion_limit():
    ops = ["Transpose", "Neg", "Flatten", "Relu"] * 1000
    nodes = " ".join(f"t{i + 1} = {op}(t{i})" for i, op in enumerate(ops))
    graph = onnxjit.optimize(onnxjit.load(parse(f"g (float[n,m] t0) => (t4000) {{ {nodes} }}")))
    assert len(graph.to_onnx().graph.node) == len(graph.dag) <= 2001
