"""When a size is padded, and when it gets an executable of its own."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnxjit
from onnxjit.runtime import dispatch
from tests.helpers import assert_close, parse, random, run_ort

TEXT = "g (float[length,64] x) => (y) { m = MatMul(x, w) y = Softmax<axis=0>(m) }"
MODEL = parse(TEXT, w=random(64, 77) / 8)


def compilations_after(model, lengths):
    for length in lengths:
        x = random(length, 64)
        assert_close([model(x)], run_ort(MODEL, {"x": x}))
    model._target.background.wait()
    return model.report().compilations


def test_many_lengths_share_few_executables():
    assert compilations_after(onnxjit.compile(MODEL), range(120)) <= 6


def test_bucketing_can_be_turned_off():
    assert compilations_after(onnxjit.compile(MODEL, bucketing=False), [5, 6, 7, 8, 5]) == 4


def test_a_length_that_keeps_coming_back_is_compiled_exactly():
    model = onnxjit.compile(MODEL)
    assert compilations_after(model, [5, 9, 10, 9, 10]) == 2
    assert compilations_after(model, [9] * 100) == 3


def test_warm_leaves_nothing_to_compile():
    model = onnxjit.compile(MODEL)
    model.warm({"length": range(1, 100)})
    ready = model.report().compilations
    assert compilations_after(model, range(99, 0, -7)) == ready <= 6


@pytest.mark.parametrize(
    ("sizes", "problem"), [({"lenght": [1]}, "length"), ({"length": [-1]}, "-1")]
)
def test_warm_checks_its_sizes(sizes, problem):
    with pytest.raises(onnxjit.InputError, match=problem):
        onnxjit.compile(MODEL).warm(sizes)


def test_jax_arrays_come_back_cut_to_size():
    model = onnxjit.compile(MODEL)
    for length in (5, 9, 10):
        x = random(length, 64)
        y = model(jnp.asarray(x))
        assert isinstance(y, jax.Array)
        assert_close([np.asarray(y)], run_ort(MODEL, {"x": x}))


def test_the_cache_is_bounded_and_holds_one_copy_of_the_weights(monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_EXECUTABLES", 3)
    gc.collect()
    before = sum(array.shape == (64, 77) for array in jax.live_arrays())
    model = onnxjit.compile(MODEL, bucketing=False)
    assert compilations_after(model, [2, 3, 4, 2, 5, 2]) == 4
    assert compilations_after(model, [3]) == 5
    assert sum(array.shape == (64, 77) for array in jax.live_arrays()) <= before + 1


def test_a_cache_that_grows_by_one():
    proto = parse(
        """g (float[past,4] cache, float[1,4] x) => (present, y) {
            present = Concat<axis=0>(cache, x) y = ReduceMean(present) }"""
    )
    model, cache = onnxjit.compile(proto), np.zeros((0, 4), np.float32)
    for step in range(60):
        feeds = {"cache": cache, "x": random(1, 4, seed=step)}
        cache, mean = model(**feeds)
        assert_close([cache, mean], run_ort(proto, feeds))
    assert model.report().compilations <= 5


def test_sizes_that_stop_changing_in_step():
    proto = parse("g (float[n] a, float[m] b) => (y) { y = Add(a, b) }")
    model = onnxjit.compile(proto)
    for n, m in [(4, 4), (6, 6), (7, 7), (7, 1), (1, 7), (0, 1), (5, 5)]:
        feeds = {"a": random(n), "b": random(m, seed=1)}
        assert_close([model(**feeds)], run_ort(proto, feeds))
    with pytest.raises(onnxjit.Error, match="Add"):
        model(random(6), random(7))


BRANCH = """t = ReduceSum<keepdims=0>(x) c = Greater(t, zero)
    y = If(c) <then_branch = a () => (p) { m = ReduceMean(x, first) p = Sub(x, m) },
               else_branch = b () => (q) { q = Softmax<axis=0>(x) }>"""
HALVING = """y = Loop("", go, x) <body = b (int64 i, bool c, s) => (d, t) {
    t = Mul(s, half) a = Abs(t) m = ReduceSum<keepdims=0>(a) d = Greater(m, half) }>"""
STACKING = """z, y = Loop(three, go, x) <body = b (int64 i, bool c, s) => (d, t, u) {
    d = Identity(c) m = ReduceMax(s, first) t = Sub(s, m) u = Exp(t) }>"""


@pytest.mark.parametrize("nodes", [BRANCH, HALVING, STACKING], ids=["If", "while", "for"])
def test_control_flow_serves_many_batches(nodes):
    stored = {"zero": np.float32(0), "half": np.float32(0.5), "first": [0], "go": True, "three": 3}
    proto = parse(f"g (float[n,3] x) => (y) {{ {nodes} }}", **stored)
    model = onnxjit.compile(proto)
    for batch in range(1, 41):
        feeds = {"x": random(batch, 3)}
        assert_close(model.run(feeds).values(), run_ort(proto, feeds))
    assert (model.report().obstacles, model.report().compilations <= 8) == ((), True)
