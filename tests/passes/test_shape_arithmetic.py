import numpy as np

from onnxjit.passes import infer_shapes, merge_constants, shorten_shape_arithmetic
from tests.helpers import assert_rewrites, assert_stays, random

PICKED = """g (float[a,b,c] x) => (y) <int64 i = {%d}, int64 j = {%d}, int64[1] axes = {0}> {
    s = Shape(x) p = Gather(s, i) q = Gather(s, j) u = Unsqueeze(p, axes) v = Unsqueeze(q, axes)
    y = Concat<axis=0>(u, v) }"""


def test_neighbouring_sizes_come_from_one_shape_node():
    assert_rewrites(shorten_shape_arithmetic, PICKED % (1, 2), "y: i64[2] = Shape(x, start=1)")


def test_sizes_that_data_decides_stay():
    assert_stays(
        shorten_shape_arithmetic,
        "g (float[a,b] x, int64[2] i) => (y) { s = Shape(x) y = Gather(s, i) }",
    )


def test_equal_tensors_are_stored_once():
    text = "g (float[2000] x) => (y) { a = Mul(x, v) y = Sub(a, w) }"
    expected = "a: f32[2000] = Mul(x, v)\ny: f32[2000] = Sub(a, v)"
    assert_rewrites(merge_constants, text, expected, v=random(2000), w=random(2000))
    nearly = np.append(random(2000)[:-1], random(1))
    assert_stays(lambda graph: merge_constants(infer_shapes(graph)), text, v=random(2000), w=nearly)
