import jax
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, assert_matches_ort, parse, random, texts

DOUBLING = """g (int64 most, float[n] x) => (float[] y) <float limit = {100}, bool yes = {1}> {
    y = Loop(most, yes, x) <body = b (int64 i, bool c, float[] v) => (bool again, float[] w) {
        w = Add(v, v) size = ReduceL1<keepdims=0>(w) again = Less(size, limit) }> }"""
COUNTING = """g (float[n,2] x) => (float[] total, float[] partial) {
    n = Size(x) two = Constant<value_int=2>() rows = Div(n, two) yes = Constant<value=bool {1}>()
    start = ReduceMax<keepdims=0>(x)
    total, partial = Loop(rows, yes, start) <body = b (int64 i, bool c, float v)
            => (bool d, float w, float[] p) {
        d = Identity(c) p = Gather(x, i) s = ReduceSum<keepdims=0>(p) w = Add(v, s) }> }"""
GROWING = """g (int64 most, float[1] x) => (float[] y, float[] sums) {
    [grow] y, sums = Loop(most, , x) <body = b (int64 i, bool c, float[] v)
            => (bool d, float[] w, float s) {
        d = Identity(c) s = ReduceSum<keepdims=0>(v) w = Concat<axis=0>(v, x) }> }"""


def primitives(model, *inputs):
    return str(jax.make_jaxpr(onnxjit.compile(model))(*inputs))


@pytest.mark.parametrize("most", [0, 2, 50, -1])
def test_a_loop_that_data_ends_is_a_while_loop(most):
    model, feeds = (
        parse(DOUBLING),
        {"most": np.array(most), "x": random(3)},
    )
    assert_matches_ort(model, feeds)
    assert "while[" in primitives(model, *feeds.values())


def test_a_counted_loop_is_a_scan():
    assert_matches_ort(parse(COUNTING), {"x": random(5, 2)})
    assert "scan[" in primitives(parse(COUNTING), random(5, 2))
    assert str(onnxjit.compile(parse(COUNTING)).outputs[1].type) == "f32[n,2]"


@pytest.mark.parametrize("most", [0, 1, 4])
def test_a_loop_whose_state_grows_is_controlled_by_the_host(most):
    assert_matches_ort(parse(GROWING), {"most": np.array(most), "x": random(1)})
    model = onnxjit.compile(parse(GROWING))
    assert "with host control flow in 'grow'" in str(model.report())
    assert model.report().host_nodes == ()
    with pytest.raises(onnxjit.UnsupportedError, match="node 'grow'"):
        jax.jit(model)(most, random(1))


def test_a_loop_that_fills_a_sequence_compiles_its_body_once():
    text = """g (int64 most, float[2] x) => (float[] y) { none = SequenceEmpty()
        all = Loop(most, , none) <body = b (int64 i, bool c, seq(float[]) s)
                => (bool d, seq(float[]) t) {
            d = Identity(c) f = Cast<to=1>(i) row = Mul(x, f) t = SequenceInsert(s, row) }>
        y = ConcatFromSequence<axis=0, new_axis=1>(all) }"""
    model = onnxjit.compile(parse(text))
    assert_close([model(20, random(2))], [np.arange(20, dtype=np.float32)[:, None] * random(2)])
    assert model.report().compilations <= 3


def test_a_fault_inside_a_loop_names_its_node():
    text = """g (int64 most, float[3] x) => (float y) <float zero = {0}> {
        y = Loop(most, , zero) <body = b (int64 i, bool c, float v) => (bool d, float w) {
            d = Identity(c) [pick] p = Gather(x, i) w = Add(v, p) }> }"""
    model = onnxjit.compile(parse(text))
    assert model(3, [1, 2, 3]) == 6
    with pytest.raises(onnxjit.InputError, match=r"node 'pick'.*out of range"):
        model(2**62, [1, 2, 3])


@pytest.mark.parametrize("condition", [True, False])
@pytest.mark.parametrize("other", ["Neg(x)", "Concat<axis=0>(x, x)", "Compress(x, positive)"])
def test_branches_of_any_shape(condition, other):
    text = f"""g (bool c, float[n] x) => (float[] y) <float zero = {{0}}> {{
        positive = Greater(x, zero)
        z = If(c) <then_branch = t () => (float[] p) {{ p = Relu(x) }},
                   else_branch = e () => (float[] q) {{ q = {other} }}>
        y = Exp(z) }}"""
    assert_matches_ort(parse(text), {"c": np.array(condition), "x": random(5)})
    assert (len(onnxjit.compile(parse(text)).report().segments) == 1) == (other == "Neg(x)")


def test_a_branch_that_cannot_run_matters_only_when_it_is_taken():
    text = """g (bool c, float[n] x) => (float y) <int64[2] square = {2, 2}> {
        y = If(c) <then_branch = t () => (float p) { [fold] m = Reshape(x, square) p = Det(m) },
                   else_branch = e () => (float q) { q = ReduceSum<keepdims=0>(x) }> }"""
    model = onnxjit.compile(parse(text))
    assert model(False, [1, 2, 3]) == 6
    with pytest.raises(onnxjit.Error, match="node 'fold'"):
        model(True, [1, 2, 3])


SUMS = "body = b (float[] s, float[] e) => (float[] t, float[] u) { t = Add(s, e) u = Mul(t, e) }"


def test_scan_axes_and_directions():
    text = f"""g (float[2] s0, float[2,n] x) => (float[] s, float[] y) {{
        s, y = Scan(s0, x) <num_scan_inputs=1, scan_input_axes=[-1], scan_input_directions=[1],
            scan_output_axes=[1], scan_output_directions=[1], {SUMS}> }}"""
    assert_matches_ort(parse(text), {"s0": random(2), "x": random(2, 5)})


def test_a_scan_with_a_cut_in_its_body():
    text = """g (float[n,4] x) => (int64[] y) { y = Scan(x) <num_scan_inputs=1,
        body = b (float[] e) => (int64 k) { p = Relu(e) z = NonZero(p) k = Size(z) }> }"""
    assert_matches_ort(parse(text), {"x": random(5, 4)})


@pytest.mark.parametrize("lengths", ["", "lengths"])
def test_scan_8(lengths):
    text = f"""g (int64[2] lengths, float[2,3] s0, float[2,4,3] x)
            => (float[2,3] s, float[2,4,3] y) {{
        s, y = Scan("{lengths}", s0, x) <num_scan_inputs=1, directions=[1],
            {SUMS.replace("[]", "[3]")}> }}"""
    feeds = {"lengths": np.array([4, 2]), "s0": random(2, 3), "x": random(2, 4, 3)}
    assert_matches_ort(parse(text, opset=8), feeds)


def test_strings_through_a_branch():
    text = """g (bool c, string[n] x) => (string[] y) {
        y = If(c) <then_branch = t () => (string[] p) { [twice] p = StringConcat(x, x) },
                   else_branch = e () => (string[] q) { q = Identity(x) }> }"""
    model = onnxjit.compile(parse(text, opset=20))
    assert_close(
        [model(True, ["a", "é"]), model(False, ["a"])], [texts(["aa", "éé"]), texts(["a"])]
    )
    assert "twice" in model.report().host_nodes


def test_gradient_of_a_named_part_of_the_graph():
    text = """g (float[3] a, float[3] b, float[3] c) => (float[3] da, float[3] dda) {
        da = ai.onnx.preview.training.Gradient<xs=["a"], zs=["b"], y="y">(a, b)
        dda = ai.onnx.preview.training.Gradient<xs=["a"], zs=["b"], y="da">(c, b)
        s = Sin(a) y = Mul(s, b) }"""
    a, b, c = (random(3, seed=seed) for seed in range(3))
    assert_close(onnxjit.compile(parse(text))(a, b, c), [np.cos(a) * b, -np.sin(c) * b])
