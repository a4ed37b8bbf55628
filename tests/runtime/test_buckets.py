"""When a size is padded, and when it gets an executable of its own."""

import gc
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnxjit
from onnxjit.passes import cost
from onnxjit.runtime.dispatch import cache
from tests.helpers import assert_close, needs_kernels, parse, random, run_ort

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
    monkeypatch.setattr(cache, "MOST_EXECUTABLES", 3)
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


WIDE = parse(
    """g (float[batch,length,512] x) => (y) {
        m = MatMul(x, w) t = Transpose<perm=[1,0,2]>(m) r = Relu(t) y = MatMul(r, w) }""",
    w=random(512, 512) / 23,
)


def assert_right(model, proto, *shape):
    x = random(*shape)
    assert_close([model(x)], run_ort(proto, {"x": x}), 1e-4, 1e-4)


@needs_kernels
def test_open_dims_are_ready_from_the_first_call():
    model = onnxjit.compile(WIDE, device="cpu")
    for batch, length in [(8, 50), (1, 1), (3, 70), (9, 2), (1, 64)]:
        assert_right(model, WIDE, batch, length, 512)
    assert model.report().compilations == 1


@needs_kernels
def test_buckets_do_not_multiply_when_two_dims_vary():
    model = onnxjit.compile(WIDE, device="cpu")
    for batch, length in np.random.default_rng(0).integers(1, (17, 129), (40, 2)):
        assert_right(model, WIDE, batch, length, 512)
    assert model.report().compilations <= 3


@needs_kernels
def test_a_batch_beyond_the_bucket_goes_in_tiles():
    proto = parse("g (float[n,512] x) => (y) { y = MatMul(x, w) }", w=random(512, 512) / 23)
    model = onnxjit.compile(proto, device="cpu")
    for rows in (400, 20_011, 3):
        assert_right(model, proto, rows, 512)
    assert model.report().compilations == 1


def test_tiles_keep_to_what_the_whole_batch_means():
    text = "g (float[n,512] x) => (y) { s = Slice(x, first, last) y = MatMul(s, w) }"
    proto = parse(text, w=random(512, 512) / 23, first=[0], last=[5000])
    model = onnxjit.compile(proto)
    for rows in (400, 500, 6000):
        assert_right(model, proto, rows, 512)


def held_up(model):
    """Events for when the model's next compilation has begun to end, and to let it."""
    reached, go_on = threading.Event(), threading.Event()
    model.watch(lambda *_: (reached.set(), go_on.wait(60)))
    return reached, go_on


def test_no_call_waits_for_a_better_executable():
    model = onnxjit.compile(MODEL)
    assert compilations_after(model, [5, 9]) == 2
    reached, go_on = held_up(model)
    for _ in range(100):
        assert_right(model, MODEL, 9, 64)
    assert reached.wait(60)
    for length in (9, 5, 10):
        assert_right(model, MODEL, length, 64)
    assert model.report().compilations == 2
    go_on.set()
    assert compilations_after(model, [9]) == 3


@pytest.mark.parametrize("bucketing", [True, False])
def test_threads_compile_once_and_hold_up_no_other_size(bucketing):
    model = onnxjit.compile(MODEL, bucketing=bucketing)
    assert compilations_after(model, [5]) == 1
    reached, go_on = held_up(model)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(assert_right, model, MODEL, 300, 64) for _ in range(4)]
        assert reached.wait(60)
        assert_right(model, MODEL, 5, 64)
        assert not any(call.done() for call in calls)
        go_on.set()
    assert [call.result() for call in calls] == [None] * 4
    assert model.report().compilations == 2


@pytest.mark.usefixtures("either_path")
def test_a_bucket_that_is_far_too_large_gives_way(monkeypatch):
    monkeypatch.setattr(cost, "_PER_COMPILATION", 10**8)
    proto = parse("g (float[n,m] x) => (y) { s = Atan(x) y = ReduceSum(s, first) }", first=[0])
    model = onnxjit.compile(proto)
    for shape in [(2, 2), (900, 1000)]:
        assert_right(model, proto, *shape)
    for shape in itertools.product(range(3, 20), repeat=2):
        model(random(*shape))
    model._target.background.wait()
    assert 2 < model.report().compilations <= 5


@pytest.mark.usefixtures("either_path")
def test_warm_covers_two_dims_for_good(monkeypatch):
    monkeypatch.setattr(cache, "MOST_EXECUTABLES", 1)
    model = onnxjit.compile(WIDE)
    model.warm({"batch": range(1, 9), "length": range(1, 33)})
    ready = model.report().compilations
    for batch, length in itertools.product((1, 2, 5, 8), (1, 3, 17, 32)):
        assert_right(model, WIDE, batch, length, 512)
    for _ in range(100):
        model(random(2, 3, 512))
    model._target.background.wait()
    assert model.report().compilations == ready <= 10


UNNAMED = parse("g (float[?,3] a, float[?,3] b) => (y) { s = Add(a, b) y = Softmax<axis=0>(s) }")


def test_unnamed_dims_go_by_input_and_axis():
    model = onnxjit.compile(UNNAMED)
    model.warm({(("a", 0), ("b", 0)): range(1, 50)})
    ready = model.report().compilations
    for rows in (1, 2, 30, 49):
        feeds = {"a": random(rows, 3), "b": random(rows, 3, seed=1)}
        assert_close([model(**feeds)], run_ort(UNNAMED, feeds))
    assert model.report().compilations == ready
    pinned = onnxjit.compile(UNNAMED, dims={("a", 0): 5, ("b", -2): 1})
    assert [value.shape for value in pinned.inputs] == [(5, 3), (1, 3)]


@pytest.mark.parametrize(
    ("key", "problem"),
    [(("c", 0), "no input 'c'"), (("a", 1), "no open dim"), (("a", 2), "axis 2")],
)
def test_a_dim_that_is_not_open_is_refused(key, problem):
    with pytest.raises(onnxjit.InputError, match=problem):
        onnxjit.compile(UNNAMED, dims={key: 1})


@pytest.mark.usefixtures("either_path")
def test_warm_reaches_behind_a_cut():
    text = "g (float[n] x) => (y) { b = Greater(x, half) c = Compress(x, b) y = Softmax(c) }"
    model = onnxjit.compile(proto := parse(text, half=np.float32(0.5)))
    model.warm({"n": range(1, 41)})
    ready = model.report().compilations
    for size in range(1, 41, 3):
        assert_right(model, proto, size)
    assert model.report().compilations == ready


@pytest.mark.usefixtures("either_path")
def test_a_bucket_draws_what_an_exact_executable_does():
    proto = parse("g (float[n,m] x) => (y) { r = RandomNormalLike(x) y = Add(x, r) }")
    bucketed, exact = (onnxjit.compile(proto, seed=1, bucketing=flag) for flag in (True, False))
    for shape in [(3, 20), (5, 17), (4, 18), (1, 5)]:
        assert_close([bucketed(random(*shape))], [exact(random(*shape))])
    assert bucketed.report().compilations == 2
