"""Rows of kernels that a direct call runs as one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxjit
from onnxjit.lowering.cpu.commands import COMMANDS, Place
from onnxjit.passes.cpu import tune_for_cpu, use_kernels
from onnxjit.passes.cpu.commands import record_commands
from onnxjit.passes.prologue import split_prologue
from onnxjit.passes.weights import mark_weights
from onnxjit.runtime.cpu.results import Results
from tests.helpers import assert_close, needs_kernels, parse, random, run_ort
from tests.kernels.calling import guarded

pytestmark = needs_kernels

# `a` is read much later, `c` is an output, and XLA runs the Trilu and the Gather.
MODEL = parse(
    """g (float[200,64] x, int64[3] rows) => (y, c, picked) {
        a = MatMul(x, w)  b = Softmax(a)
        wide = Reshape(b, two_rows)  c = MatMul(wide, v)
        upper = Trilu(c)  narrow = Reshape(c, one_row)
        d = MatMul(narrow, w)  e = Softmax(d)  f = MatMul(e, w)  g = Add(f, a)
        later = Reshape(upper, one_row)  h = MatMul(later, w)  y = Add(h, g)
        picked = Gather(y, rows)
    }""",
    w=random(64, 64) / 8,
    v=random(128, 128) / 8,
    two_rows=np.int64([100, 128]),
    one_row=np.int64([200, 64]),
)
ROWS = np.int64([0, 5, 199])


def expected(x):
    return run_ort(MODEL, {"x": np.ascontiguousarray(x), "rows": ROWS})


def recorded(proto):
    graph = tune_for_cpu(mark_weights(onnxjit.load(proto)), has_kernels=True)
    prologue, body = split_prologue(use_kernels(graph))
    return record_commands(body, prologue.outputs)


def test_a_row_ends_only_where_a_kernel_needs_what_xla_makes_of_it():
    recording = recorded(MODEL)
    rows = [node for node in recording.rest.nodes if node.op == COMMANDS]
    assert [*map(len, recording.rows)] == [6, 1]
    assert rows[1].operands[-1] is rows[0].results[-1]
    assert recording.lent == [0]
    assert not any(value.is_weight for value in recording.rest.captures)


def test_a_chain_of_any_length_takes_turns_in_two_places():
    chain = " ".join(f"t{i + 1} = MatMul(t{i}, w)" for i in range(9))
    proto = parse(f"g (float[50,64] t0) => (t9) {{ {chain} }}", w=random(64, 64))
    (row,) = recorded(proto).rows
    results = [command.places[-2] for command in row]
    assert all(isinstance(place, Place) for place in results)
    assert len(set(results[:-1])) == 2


@pytest.mark.parametrize(
    "x",
    [random(200, 64), random(64, 200).T, random(200 * 64 + 1)[1:].reshape(200, 64)],
    ids=["plain", "transposed", "unaligned"],
)
def test_the_results_are_those_of_single_kernels(x):
    model, watched, before = onnxjit.compile(MODEL), onnxjit.compile(MODEL), x.copy()
    watched.watch(lambda *_: None)
    for _ in range(2):
        assert_close(model(x, ROWS), watched(x, ROWS), rtol=0, atol=0)
    assert_close(model(x, ROWS), expected(x), atol=1e-4)
    assert np.array_equal(x, before)


def test_callers_have_arenas_of_their_own():
    model, inputs = onnxjit.compile(MODEL), [random(200, 64, seed=seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda x: model(x, ROWS), inputs * 20))
    for result, alone in zip(results, [model(x, ROWS) for x in inputs] * 20, strict=True):
        assert_close(result, alone, rtol=0, atol=0)


def test_bad_data_after_a_row_names_its_node_and_spoils_no_later_call():
    model, x = onnxjit.compile(MODEL), random(200, 64)
    with pytest.raises(onnxjit.InputError, match=r"Gather.*out of range"):
        model(x, ROWS + 1)
    assert_close(model(x, ROWS), expected(x), atol=1e-4)


def random_network(rng):
    """Kernels, reshapes and other nodes, each on any earlier tensors. Some are outputs."""
    forms = [
        "{y} = MatMul({a}, w)",
        "{y}m = MatMul({a}, w) {y} = Add({y}m, {b})",
        "{y} = Softmax({a})",
        "{y} = Mul({a}, {b})",
        "{y} = Trilu({a})",
        "{y} = Gather<axis=1>({a}, order)",
        "{y}h = Reshape({a}, halves) {y}s = Softmax({y}h) {y} = Reshape({y}s, whole)",
        "{y}t = Transpose({a}) {y}s = Softmax({y}t) {y} = Transpose({y}s)",
        "{y}c = Concat<axis=1>({a}, {b}) {y} = MatMul({y}c, v)",
        "{y}l, {y}r = Split<axis=1, num_outputs=2>({a}) {y} = Concat<axis=1>({y}r, {y}l)",
    ]
    names, nodes = ["x", "z"], []
    for number in range(rng.integers(4, 25)):
        a, b = rng.choice(names[-4:]), rng.choice(names)
        names.append(f"t{number}")
        nodes.append(rng.choice(forms).format(y=names[-1], a=a, b=b))
    outputs = ", ".join(dict.fromkeys([names[-1], *rng.choice(names[2:], 2)]))
    return parse(
        f"g (float[n,64] x, float[n,64] z) => ({outputs}) {{ {' '.join(nodes)} }}",
        w=random(64, 64) / 8,
        v=random(128, 64) / 12,
        order=rng.permutation(64),
        halves=np.int64([-1, 32]),
        whole=np.int64([-1, 64]),
    )


@pytest.mark.thorough
def test_random_networks_give_what_single_kernels_give(request):
    for seed in range(request.config.getoption("--graphs") or 8):
        proto = random_network(np.random.default_rng(seed))
        model, watched = onnxjit.compile(proto), onnxjit.compile(proto)
        watched.watch(lambda *_: None)
        for rows in (300, 700, 511):
            feeds = {"x": random(rows, 64), "z": random(rows, 64, seed=1)}
            results = (list(each.run(feeds).values()) for each in (model, watched))
            assert_close(*results, rtol=0, atol=0)


def test_a_bucket_lends_its_kernels_tensors_of_the_true_size(monkeypatch):
    proto = parse(
        """g (float[n,64] past, float[1,64] x) => (present, y) {
            new = MatMul(x, w)  present = Concat<axis=0>(past, new)  y = MatMul(present, w)
        }""",
        w=random(64, 64) / 8,
    )
    model = onnxjit.compile(proto)
    monkeypatch.setattr("onnxjit.runtime.dispatch.buckets.padded", None)
    monkeypatch.setattr(Results, "fresh", lambda _, shape, dtype: guarded(shape, dtype))
    for rows in (50, 37, 61, 2):
        feeds = {"past": guarded((rows, 64), np.float32), "x": random(1, 64)}
        feeds["past"][:] = random(rows, 64)
        assert_close(list(model(**feeds)), run_ort(proto, feeds))
    assert model.report().compilations <= 2
