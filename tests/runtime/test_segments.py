import jax
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random

COUNTED = """g (float[n] x) => (float[] y, float[n] early) <int64 zero = {0}, int64 one = {1}> {
    early = Neg(w)
    whole = Cast<to=7>(x)
    count = ReduceSum<keepdims=0>(whole)
    [range] steps = Range(zero, count, one)
    y = Gather(early, steps) }"""


@pytest.mark.parametrize("optimize", [True, False])
def test_the_graph_is_cut_where_data_decides_a_size(optimize):
    model = onnxjit.compile(parse(COUNTED, w=random(9)), optimize=optimize)
    for x, count in [([1, 2], 3), ([0, 0], 0), ([2, 1], 3)]:
        assert_close(model(x), [-random(9)[:count], -random(9)])
    report = model.report()
    assert [segment.cut_before for segment in report.segments] == [(), ("range",)]
    assert report.compilations == 3
    assert "cut for the size of 'range'" in str(report)


def test_a_cut_cannot_be_traced():
    with pytest.raises(onnxjit.UnsupportedError, match="node 'range'"):
        jax.jit(onnxjit.compile(parse(COUNTED, w=random(9))))(np.float32([1, 2]))


def test_a_shape_given_as_an_input_is_part_of_the_signature():
    text = "g (float[6] x, int64[n] s) => (float[] y) { y = Reshape(x, s) }"
    model = onnxjit.compile(parse(text))
    assert [model(random(6), s).shape for s in ([2, 3], [3, -1], [6])] == [(2, 3), (3, 2), (6,)]
    assert len(model.report().segments) == 1


@pytest.mark.parametrize("optimize", [True, False])
def test_sizes_that_follow_from_shapes_need_no_cut(optimize):
    text = """g (float[n] x) => (float[] y) {
        s = Shape(x) f = Cast<to=1>(s) r = Sqrt(f) p = Relu(r) side = Cast<to=7>(p)
        both = Concat<axis=0>(side, side) y = Reshape(x, both) }"""
    model = onnxjit.compile(parse(text), optimize=optimize)
    assert np.asarray(jax.jit(model)(random(9))).shape == model(random(9)).shape == (3, 3)
    assert len(model.report().segments) == 1


@pytest.mark.parametrize("optimize", [True, False])
def test_a_branch_that_the_shapes_rule_out_is_not_traced(optimize):
    text = """g (float[n] x) => (float[] y) <int64 one = {1}, int64[1] first = {0}> {
        n = Size(x) c = Equal(n, one)
        y = If(c) <then_branch = t () => (float[] p) { p = Squeeze(x, first) },
                   else_branch = e () => (float[] q) { q = Neg(x) }> }"""
    model = onnxjit.compile(parse(text), optimize=optimize)
    assert_close([model([4]), model([4, 5])], [np.float32(4), np.float32([-4, -5])])


def test_an_input_that_picks_a_branch_leaves_one_function_for_each():
    model = onnxjit.compile(
        parse("""g (float[n] x, int64 rate) => (y) <int64 limit = {8000}> {
            a = Exp(x) high = Greater(rate, limit)
            b = If(high) <then_branch = t () => (p) { p = Concat<axis=0>(a, x) },
                          else_branch = e () => (q) { q = Neg(a) }>
            y = Abs(b) }""")
    )
    zero = np.zeros(1, np.float32)
    results = [model(zero, np.array(rate)).tolist() for rate in (16000, 8000, 16000, 44100, 0)]
    assert results == [[1, 0], [1], [1, 0], [1, 0], [1]]
    assert model.report().compilations == 2
    assert jax.jit(lambda x: model(x, 16000))(zero).tolist() == [1, 0]


def test_branches_of_one_shape_are_both_warmed_and_can_be_traced():
    model = onnxjit.compile(
        parse("""g (float[n] x, int64 rate) => (y) <int64 limit = {8000}> {
            high = Greater(rate, limit)
            y = If(high) <then_branch = t () => (p) { p = Abs(x) },
                          else_branch = e () => (q) { q = Neg(x) }> }""")
    )
    model.warm({"n": [2]})
    warmed, x = model.report().compilations, np.float32([1, -2])
    assert [model(x, np.array(rate)).tolist() for rate in (16000, 8000)] == [[1, 2], [-1, 2]]
    assert model.report().compilations == warmed == 2
    assert jax.jit(model)(x, 16000).tolist() == [1, 2]
