"""Loops as tf2onnx writes a recurrent layer of Keras."""

import jax
import numpy as np
import pytest

import onnxjit
from onnxjit.passes import simplify_loops, verify
from tests.helpers import assert_close, assert_matches_ort, parse, random, run_ort

AGAINST_THE_LENGTH = (
    "f = Cast<to=1>(next) a = Less(f, length) h = Cast<to=1>(i) b = Less(h, length)"
)


def recurrent(test=f"{AGAINST_THE_LENGTH} again = And(a, b)", most="steps", going="starts"):
    return parse(
        f"""g (float[t,n,3] x) => (float[] last, float[] all) {{
        shape = Shape(x) steps = Gather(shape, zero) length = Cast<to=1>(steps)
        none = Cast<to=1>(zero) starts = Less(none, length) first = Cast<to=6>(zero)
        unit = Cast<to=6>(one) blank = ReduceSum<keepdims=0>(x, axes)
        count, last, same, all = Loop({most}, {going}, first, blank, u) <body = b (
                int64 i, bool c, int32 at, float[] state, float[] v
            ) => (bool again, int32 next, float[] new, float[] kept, float[] out) {{
            next = Add(at, unit) row = Gather(x, at) p = MatMul(row, w) q = MatMul(state, v)
            s = Add(p, q) new = Tanh(s) kept = Identity(v) out = Neg(new) {test} }}> }}""",
        w=random(3, 3),
        u=random(3, 3, seed=1),
        axes=np.int64([0]),
        yes=np.array(True),
        **{name: np.int64(n) for name, n in {"zero": 0, "one": 1, "endless": 2**63 - 1}.items()},
        **{name: np.float32(n) for name, n in {"three": 3, "half": 2.5, "nought": 0}.items()},
    )


def check(proto, lengths):
    model = onnxjit.compile(proto)
    for feeds in ({"x": random(length, 2, 3)} for length in lengths):
        assert_close(model.run(feeds).values(), run_ort(proto, feeds))
    return model.report()


@pytest.mark.usefixtures("garbage_in_padding")
@pytest.mark.parametrize("most", ["steps", "endless"])
def test_it_is_one_segment_for_every_length(most):
    report = check(recurrent(most=most), (9, 6, 2, 1, 7, 5))
    assert (len(report.segments), report.obstacles) == (1, ())
    assert report.compilations <= 2


def test_its_weights_leave_the_state_and_its_input_is_multiplied_once():
    graph = onnxjit.optimize(onnxjit.load(proto := recurrent()))
    verify(graph)
    (loop,) = (node for node in graph.nodes if node.op == "Loop")
    assert [node.op for node in loop.attrs["body"].nodes].count("MatMul") == 1
    assert (len(loop.inputs), str(graph.outputs[1].type)) == (4, "f32[t,n,3]")
    feeds = {"x": random(4, 2, 3)}
    assert_close(run_ort(graph.to_onnx(), feeds), run_ort(proto, feeds))


def test_it_has_a_gradient():
    model, x = onnxjit.compile(recurrent()), random(4, 2, 3)
    slopes = jax.grad(lambda params: model.apply(params, x)[0].sum())(model.params)
    nudge = 1e-2 * random(3, 3, seed=2)
    up, down = (
        model.apply({**model.params, "u": model.params["u"] + d}, x)[0] for d in (nudge, -nudge)
    )
    assert float((slopes["u"] * nudge).sum()) == pytest.approx(
        float((up - down).sum()) / 2, rel=0.02
    )


@pytest.mark.parametrize(
    ("test", "most", "going", "rows"),
    [
        ("f = Cast<to=1>(next) again = Less(f, three)", "endless", "yes", 3),
        ("f = Cast<to=1>(i) again = Greater(three, f)", "endless", "yes", 4),
        ("f = Cast<to=1>(next) again = Less(f, nought)", "endless", "yes", None),
        ("f = Cast<to=1>(next) again = Less(f, half)", "endless", "yes", None),
        ("f = Cast<to=1>(next) again = Less(f, three)", "steps", "starts", None),
        ("f = Cast<to=1>(next) again = Less(f, length)", "endless", "yes", None),
        ("f = ReduceMax<keepdims=0>(new) again = Less(f, nought)", "steps", "yes", None),
    ],
)
def test_only_a_count_that_is_certain_is_taken(test, most, going, rows):
    proto = recurrent(test, most, going)
    graph = simplify_loops(
        onnxjit.optimize(onnxjit.load(proto), ["fold_constants", "remove_no_ops"])
    )
    first = graph.outputs[1].shape[0]
    assert first == rows if rows else first.anonymous
    assert_matches_ort(proto, {"x": random(5, 2, 3)})


@pytest.mark.usefixtures("garbage_in_padding")
def test_a_backward_layer_reverses_any_length_in_one_bucket():
    proto = parse("g (float[t,n,3] x, int64[n] l) => (y) { y = ReverseSequence(x, l) }")
    model = onnxjit.compile(proto)
    for steps, lengths in ((9, [9, 2, 1]), (7, [7, 3]), (5, [4, 5]), (6, [6, 1])):
        feeds = {"x": random(steps, len(lengths), 3), "l": np.int64(lengths)}
        assert_close([model(**feeds)], run_ort(proto, feeds))
    assert model.report().compilations == 2
    with pytest.raises(onnxjit.InputError, match="length is out of range"):
        model(random(5, 2, 3), np.int64([6, 1]))
