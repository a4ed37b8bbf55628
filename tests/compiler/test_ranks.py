"""A scalar, a vector of one and a tensor of unknown rank are three different things."""

import numpy as np
import pytest

import onnxjit
from onnxjit.passes import PASSES
from tests.helpers import assert_close, parse, random

MODEL = """g (float s, float[1] v, float[] u, bool c, int64 n)
    => (float s2, float[1] v2, float[] u2, float s3, float[] u3, float s4, float[] u4) {
    s2 = Neg(s)
    v2 = Neg(v)
    u2 = Neg(u)
    s3, u3 = If(c) <
        then_branch = t () => (float s_t, float[] u_t) { s_t = Abs(s) u_t = Abs(u) },
        else_branch = e () => (float s_e, float[] u_e) { s_e = Exp(s) u_e = Exp(u) }>
    s4, u4 = Loop(n, c, s, u) <
        body = b (int64 i, bool go, float s_in, float[] u_in)
            => (bool on, float s_out, float[] u_out) {
            on = Not(go) s_out = Neg(s_in) u_out = Neg(u_in) }> }"""

SHAPES = {"s": (), "v": (1,), "u": None}
TEXTS = {"s": "f32[]", "v": "f32[1]", "u": "f32[...]"}
STEPS = {"load": onnxjit.load, "optimize": onnxjit.optimize, **PASSES}


def declarations(graph):
    yield from (*graph.input, *graph.output)
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from declarations(attribute.g)


@pytest.mark.parametrize("step", STEPS)
def test_ranks_stay_apart(step):
    graph = STEPS[step](onnxjit.load(parse(MODEL)))
    values = [value for value in graph.values() if value.name[0] in SHAPES]
    assert len(values) == 18
    for value in values:
        assert value.type.shape == SHAPES[value.name[0]]
        assert f"{value.name}: {TEXTS[value.name[0]]}" in str(graph)

    written = [info for info in declarations(graph.to_onnx().graph) if info.name[0] in SHAPES]
    assert len(written) == 18
    for info in written:
        tensor = info.type.tensor_type
        shape = tuple(d.dim_value for d in tensor.shape.dim) if tensor.HasField("shape") else None
        assert shape == SHAPES[info.name[0]]


def test_a_shapeless_hint_does_not_erase_a_scalar():
    model = parse("g (float x) => (float y) <float[] x, float[] y> { y = Neg(x) }")
    graph = onnxjit.load(model)
    assert (graph.inputs[0].shape, graph.outputs[0].shape) == ((), ())


def test_unknown_rank_accepts_any_rank_and_a_scalar_does_not():
    model = onnxjit.compile(parse("g (float[] u, float s) => (float[] y) { y = Add(u, s) }"))
    for shape in [(), (1,), (0,), (2, 3), (2, 1, 3, 1, 2)]:
        assert_close([model(random(*shape), 1)], [random(*shape) + np.float32(1)])
    with pytest.raises(onnxjit.InputError, match=r"'s' must be f32\[\], but is f32\[1\]"):
        model(random(2), random(1))


@pytest.mark.parametrize("rank", range(9))
@pytest.mark.parametrize("optimize", [True, False])
def test_identity_keeps_shape_and_values(rank, optimize):
    shape = (2, 3, 5, 7, 11, 13, 17, 19)[:rank]
    type = f"float{list(shape) if rank else ''}"
    model = parse(f"g ({type} x) => ({type} y) {{ y = Identity(x) }}")
    compiled, x = onnxjit.compile(model, optimize=optimize), random(*shape)
    assert compiled.outputs[0].type.shape == shape
    np.testing.assert_array_equal(compiled(x), x, strict=True)
