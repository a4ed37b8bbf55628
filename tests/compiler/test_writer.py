import numpy as np
import onnx
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, run_ort


def opset_of(model):
    return {entry.domain: entry.version for entry in model.opset_import}[""]


@pytest.mark.parametrize(
    ("text", "source", "lowest"),
    [
        ("(float[2] x) => (float[2] y) { y = Relu(x) }", 7, 18),
        ("(float[2] x) => (int64[2] y) { a = Identity(x) y = Cast<to=7>(a) }", 25, 18),
        ("(float[2] x) => (float[2] y) { y = Gelu(x) }", 23, 20),
        ("(bool[2] x) => (bool[1] y) { y = ReduceMax(x) }", 23, 20),
        ("(bfloat16[2] x) => (bfloat16[2] y) { y = Sin(x) }", 23, 22),
        ('(float[2] x, int64[2] p) => (float[n] y) { y = Pad<mode="wrap">(x, p) }', 23, 19),
        ("(float[2] x) => (float[2] y) { y = Mod(x, x) }", 28, 28),
        ("(float[2,3,4] x, float[4,4] w) => (float[2,3,4] y) { y = Gemm(x, w) }", 29, 29),
        (
            """(float[1,1,4] x) => (float[1,1,2] y) {
                y = AveragePool<kernel_shape=[2], dilations=[2]>(x) }""",
            22,
            19,
        ),
    ],
)
def test_lowest_opset(text, source, lowest):
    graph = onnxjit.load(parse(f"g {text}", opset=source))
    model = graph.to_onnx()
    assert opset_of(model) == lowest
    onnx.checker.check_model(model, full_check=True)
    assert opset_of(graph.to_onnx(opset=29)) == 29
    with pytest.raises(onnxjit.UnsupportedError, match="opset"):
        graph.to_onnx(opset=lowest - 1)


@pytest.mark.parametrize("opset", [None, 20])
@pytest.mark.parametrize("nodes", ['y = GridSample<mode="bicubic">(x, x)', "y = DFT(x)"])
def test_upgrades_past_18_have_an_inverse(nodes, opset):
    model = parse(f"g (float[1,3,4,2] x) => (float[] y) {{ {nodes} }}", opset=17)
    written, feeds = onnxjit.load(model).to_onnx(opset), {"x": random(1, 3, 4, 2)}
    assert opset_of(written) == (opset or 18)
    assert_close(run_ort(written, feeds), run_ort(model, feeds))


def test_metadata_and_unknown_operators_survive():
    model = parse('g (float[n] x) => (int32[n,2] y) { y = custom.Foo<k=[1,2], s="é">(x) }')
    model.doc_string, model.producer_name = "about", "someone"
    onnx.helper.set_model_props(model, {"labels": "cat,dog"})
    written = onnxjit.optimize(onnxjit.load(model)).to_onnx()
    assert (written.doc_string, written.producer_name) == ("about", "someone")
    assert written.metadata_props == model.metadata_props
    assert written.graph.node[0].attribute == model.graph.node[0].attribute
    assert written.graph.output == model.graph.output
    onnx.checker.check_model(written)


def test_subgraph_outputs_get_nodes_of_their_own():
    model = parse("""g (float[2] x, bool c) => (float[2] y, float[2] z) {
        y, z = If(c) <
            then_branch = t () => (float[2] p, float[2] q) { p = Identity(x) q = Identity(x) },
            else_branch = e () => (float[2] r, float[2] s) {
                r = Constant<value=float[2] {1, 2}>()
                s = Neg(r) }> }""")
    written = onnxjit.optimize(onnxjit.load(model)).to_onnx()
    onnx.checker.check_model(written, full_check=True)
    for condition in (True, False):
        feeds = {"x": random(2), "c": np.array(condition)}
        assert_close(run_ort(written, feeds), run_ort(model, feeds))
