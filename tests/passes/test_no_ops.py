import numpy as np
import pytest

from onnxjit.passes import remove_no_ops
from onnxjit.passes.simplify.no_ops import merge_transposes
from tests.helpers import assert_rewrites, assert_stays, parse

CONSTANTS = {
    "zero": np.float32(0),
    "minus_zero": np.float32(-0.0),
    "one": np.float32(1),
    "nearly_one": np.float32(1.000005),
    "ones": np.ones(3, np.float32),
    "deep_one": np.ones((1, 1, 1), np.float32),
    "no": np.array(False),
    "no_pads": np.int64([0, 0, 0, 0]),
    "shifting_pads": np.int64([0, 1, 0, -1]),
    "same": np.int64([0, 3]),
    "once": np.int64([1, 1]),
    "deep": np.int64([1, 1, 1]),
    "first": np.int64([0]),
    "last": np.int64([-1]),
    "end": np.int64([2**63 - 1]),
    "start": np.int64([-(2**63)]),
}


def model_of(nodes, type="float[n,3]"):
    return parse(f"g ({type} x) => (float[] y) {{ {nodes} y = Exp(t) }}", **CONSTANTS)


@pytest.mark.parametrize(
    "nodes",
    [
        "a = Identity(x) t = Identity(a)",
        "t = Dropout(x)",
        "t, mask = Dropout(x, zero, no)",
        "t = Cast<to=1>(x)",
        "t = CastLike(x, one)",
        "t = Reshape(x, same)",
        "s = Shape(x) t = Reshape(x, s)",
        "t = Flatten(x)",
        "t = Expand(x, once)",
        "t = Tile(x, once)",
        "t = Slice(x, first, end)",
        "t = Pad(x, no_pads)",
        "t = Transpose<perm=[0,1]>(x)",
        "a = Transpose(x) t = Transpose(a)",
        "t = Concat<axis=0>(x)",
        "t = Split<num_outputs=1>(x)",
        "t = Sum(x)",
        "t = Clip(x)",
        "t = Mul(ones, x)",
        "t = Div(x, one)",
        "t = Pow(x, one)",
        "t = Sub(x, zero)",
        "t = Add(minus_zero, x)",
    ],
)
def test_no_op_goes(nodes):
    assert_rewrites(remove_no_ops, model_of(nodes), "y: f32[n,3] = Exp(x)")


@pytest.mark.parametrize(
    ("nodes", "type"),
    [
        ("a = Cast<to=10>(x) t = Cast<to=1>(a)", "float[n,3]"),
        ("t = Expand(x, deep)", "float[n,3]"),
        ("t = Slice(x, last, start, first, last)", "float[n,3]"),
        ("t = Pad(x, shifting_pads)", "float[n,3]"),
        ("t = Transpose(x)", "float[3,3]"),
        ("t = Flatten(x)", "float[]"),
        ("t = Mul(x, nearly_one)", "float[n,3]"),
        ("t = Mul(x, deep_one)", "float[n,3]"),
        ("t = Mul(x, ones)", "float"),
        ("t = Mul(x, ones)", "float[]"),
        ("t = Div(one, x)", "float[n,3]"),
        ("t = Sub(zero, x)", "float[n,3]"),
        ("t = Add(x, zero)", "float[n,3]"),
    ],
)
def test_look_alike_stays(nodes, type):
    assert_stays(remove_no_ops, model_of(nodes, type))


def test_two_transposes_become_one():
    assert_rewrites(
        merge_transposes,
        """g (float[a,b,c] x) => (float[c,a,b] y) {
             t = Transpose<perm=[1,2,0]>(x)
             y = Transpose<perm=[1,2,0]>(t) }""",
        "y: f32[c,a,b] = Transpose(x, perm=[2,0,1])",
    )


def test_an_output_passes_its_name_to_the_node_before():
    text = "g (float[2] x) => (float[2] y) { t = Neg(x) y = Identity(t) }"
    assert_rewrites(remove_no_ops, text, "y: f32[2] = Neg(x)")


def test_an_input_as_output_keeps_its_identity():
    assert_stays(remove_no_ops, "g (float[2] x) => (float[2] y) { y = Identity(x) }")


def test_old_softmax_needs_its_flatten_only_over_several_axes():
    text = "g (float[n,3,4] x) => (float[] y) {{ y = Softmax<axis={}>(x) }}"
    assert_rewrites(remove_no_ops, parse(text.format(2), opset=11), "y: f32[n,3,4] = Softmax(x)")
    assert_stays(remove_no_ops, parse(text.format(1), opset=11))
