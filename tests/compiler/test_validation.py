"""Graphs that break the rules or the limits, and hints that are wrong."""

import numpy as np
import onnx
import pytest
from onnx import helper

import onnxjit
from tests.helpers import assert_close, one_node, parse, random, run, run_ort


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


@pytest.mark.parametrize(
    ("op", "whole", "floats"),
    [
        ("LeakyRelu", {"alpha": 2}, {"alpha": 2.0}),
        ("ai.onnx.ml::Scaler", {"offset": [1], "scale": [2]}, {"offset": [1.0], "scale": [2.0]}),
    ],
)
def test_integers_in_float_attributes_run_and_are_saved_as_floats(op, whole, floats):
    model, feeds = one_node(op, random(2, 3), **whole)
    expected = run_ort(one_node(op, random(2, 3), **floats)[0], feeds)
    assert_close(run(model, feeds), expected)
    assert_close(run_ort(onnxjit.load(model).to_onnx(), feeds), expected)


IMAGE, BOXES = random(1, 3, 4, 4), (np.float32([[0, 0, 2, 2]]), np.int64([0]))


@pytest.mark.parametrize(
    ("op", "operands", "attrs", "problem"),
    [
        ("Split", [IMAGE], {"num_outputs": 2**40}, "num_outputs"),
        ("Tile", [IMAGE, np.int64([1, 1, 1, -3])], {}, "negative"),
        ("LRN", [IMAGE], {"size": 0}, "positive"),
        ("RoiAlign", [IMAGE, *BOXES], {"sampling_ratio": 10**7}, "sampling_ratio"),
        ("RoiAlign", [IMAGE, *BOXES], {"sampling_ratio": -3}, "sampling_ratio"),
    ],
)
def test_a_count_out_of_range_names_its_node(op, operands, attrs, problem):
    with pytest.raises(onnxjit.Error, match=f"'it'.*{problem}"):
        run(*one_node(op, *operands, **attrs))


@pytest.mark.parametrize("size", [7, 8, 2**40])
def test_lrn_over_more_channels_than_there_are(size):
    expected = IMAGE / (1 + (IMAGE**2).sum(1, keepdims=True))
    assert_close(run(*one_node("LRN", IMAGE, size=size, alpha=float(size), beta=1.0)), [expected])


def test_ngrams_that_may_skip_more_tokens_than_there_are():
    attrs = {"min_gram_length": 2, "max_gram_length": 2, "max_skip_count": 2**40, "mode": "TF"}
    pool = {"pool_int64s": [1, 2], "ngram_counts": [0, 0], "ngram_indexes": [0]}
    counts = run(*one_node("TfIdfVectorizer", np.int64([1, 2, 1, 2]), **attrs, **pool))
    assert_close(counts, [np.float32([3])])


def test_a_size_beyond_64_bits_is_saved_as_unknown():
    model = parse("g (float[4294967296,4294967296] x) => (y) { y = Flatten<axis=0>(x) }")
    (output,) = onnxjit.optimize(onnxjit.load(model)).to_onnx().graph.output
    assert [dim.HasField("dim_value") for dim in output.type.tensor_type.shape.dim] == [True, False]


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
