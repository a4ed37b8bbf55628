import numpy as np

import onnxjit
from onnxjit.passes import fold_constants
from tests.helpers import assert_rewrites, assert_stays, parse


def test_constant_arithmetic():
    assert_rewrites(
        fold_constants,
        """g (float[2] x) => (float[2] y) <float[2] a = {-1, 4}, float b = {2}> {
            c = Mul(a, b)
            d = Relu(c)
            y = Add(x, d) }""",
        "y: f32[2] = Add(x, [0.0,8.0])",
    )


def test_the_static_part_of_a_shape():
    assert_rewrites(
        fold_constants,
        """g (float[n,6] x) => (float[] y) <int64[1] one = {1}, int64[1] any = {-1}> {
            shape = Shape(x)
            width = Gather(shape, one)
            target = Concat<axis=0>(width, any)
            y = Reshape(x, target) }""",
        "y: f32[6,n] = Reshape(x, [6,-1])",
    )


def test_dynamic_dims_stay_dynamic():
    assert_stays(fold_constants, "g (float[n,6] x) => (int64[2] y) { y = Shape(x) }")


def test_a_large_result_stays_a_node():
    text = "g () => (float[] y) <int64[2] s = {500, 500}> { y = ConstantOfShape(s) }"
    assert_stays(fold_constants, text)


def test_an_overridable_initializer_is_not_a_constant():
    assert_stays(fold_constants, "g (float[2] k = {1, 2}) => (float[2] y) { y = Neg(k) }")


def test_a_random_operator_is_not_frozen():
    graph = onnxjit.load(parse("g () => (float[2] y) { y = RandomNormal<shape=[2]>() }"))
    assert [node.op for node in onnxjit.optimize(graph).nodes] == ["RandomNormal"]


def test_a_folded_output_keeps_its_name_and_rank():
    text = "g (float[2,3] x) => (int64 y, int64 z) { y = Size(x) z = Identity(y) }"
    graph = assert_rewrites(fold_constants, text, "")
    assert [(value.shape, value.data) for value in graph.outputs] == [((), 6), ((), 6)]


def test_a_known_branch_is_inlined():
    assert_rewrites(
        fold_constants,
        """g (float[2] x) => (float[2] y) <int64 two = {2}> {
            n = Size(x)
            c = Equal(n, two)
            y = If(c) <then_branch = t () => (float[2] p) { p = Neg(x) },
                       else_branch = e () => (float[2] q) { q = Abs(x) }> }""",
        "y: f32[2] = Neg(x)",
    )


def test_folding_inside_a_branch_leaves_a_bad_node_alone():
    assert_rewrites(
        fold_constants,
        """g (bool c) => (float y) <float[2] k = {1, 2}, int64 one = {1}, int64 far = {9}> {
            y = If(c) <then_branch = t () => (float p) { p = Gather(k, one) },
                       else_branch = e () => (float q) { q = Gather(k, far) }> }""",
        """
        y: f32[] = If(c)
          then_branch() {
            return 2.0
          }
          else_branch() {
            q: f32[] = Gather([1.0,2.0], 9)
            return q
          }
        """,
        feeds={"c": np.array(True)},
    )
