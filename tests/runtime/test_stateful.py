"""Models that keep their state, against onnxruntime with the state passed by hand."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnxjit
from onnxjit.runtime.state import stacks
from tests.helpers import assert_close, codes, needs_kernels, parse, random, run_ort
from tests.runtime import decoders

DECODERS = {
    "grouped": decoders.grouped,
    "windowed": partial(decoders.grouped, window=5),
    "standard": decoders.standard,
    "multi_head": decoders.multi_head,
    "concatenated": decoders.concatenated,
}
PASTS = "past_key_values.0.key", "past_key_values.0.value"
every_decoder = pytest.mark.parametrize("name", DECODERS)


def conversation(proto, counts, batch=1, seed=0):
    """The feeds of steps that have so many tokens each."""
    has_mask = any(info.name == "mask" for info in proto.graph.input)
    for step, total in enumerate(np.cumsum(counts)):
        ids = np.int64(codes(batch, counts[step], seed=100 * seed + step) % 50)
        yield {"ids": ids} | ({"mask": np.ones((batch, total), np.int64)} if has_mask else {})


def by_hand(run, calls, dtype=np.float32):
    """Each step's result, and then the last state."""
    state, results = [np.zeros((len(calls[0]["ids"]), 2, 0, 16), dtype)] * 2, []
    for feeds in calls:
        y, *state = run(feeds | dict(zip(PASTS, state, strict=True)))
        results.append(y)
    return [*results, *state]


def stepped(step, calls):
    return [*(step.run(feeds)["y"] for feeds in calls), *step.state.values()]


def plainly(model):
    return lambda feeds: model.run(feeds).values()


@every_decoder
def test_steps_equal_calls_that_pass_the_cache(name, either_path):
    calls = list(conversation(proto := DECODERS[name](), [7, 1, 1, 1, 5, 1, 2]))
    model, expected = onnxjit.compile(proto), by_hand(partial(run_ort, proto), calls)
    assert_close(stepped(model.stateful(), calls), expected)
    assert_close(by_hand(plainly(model), calls), expected)


@pytest.mark.parametrize("name", ["grouped", "concatenated"])
def test_a_long_generation_takes_few_compilations(name, either_path):
    calls = list(conversation(proto := DECODERS[name](), [3] + [1] * 300))
    stateful, plain = onnxjit.compile(proto), onnxjit.compile(proto)
    assert_close(stepped(stateful.stateful(), calls), by_hand(plainly(plain), calls))
    assert max(stateful.report().compilations, plain.report().compilations) <= 6
    assert stateful.report().obstacles == plain.report().obstacles == ()


@needs_kernels
@every_decoder
def test_a_step_neither_copies_nor_returns_the_context(name):
    model, executables = onnxjit.compile(proto := DECODERS[name]()), []
    *calls, last = conversation(proto, [2000, 1, 1])
    model.watch(lambda _, compiled: executables.append(compiled))
    step = model.stateful()
    for feeds in calls:
        step.run(feeds)
    buffer = step._stacks[0].buffer
    step.run(last)
    assert step._stacks[0].buffer is buffer
    assert executables[-1].memory_analysis().output_size_in_bytes < 1000
    assert model.report().kernels["attention"] == 1
    assert "append" not in model.report().kernels
    copies = (line for line in executables[-1].as_text().splitlines() if "onnxjit_copy" in line)
    for sizes in (re.search(r"f32\[([\d,]+)]", line)[1] for line in copies):
        assert math.prod(map(int, sizes.split(","))) < 1000


def test_samples_of_different_lengths(either_path):
    calls = list(conversation(proto := decoders.grouped(), [6, 1, 1, 1], batch=3))
    for feeds in calls:
        feeds["mask"][1, 2:6] = feeds["mask"][2, 5:6] = 0
    model = onnxjit.compile(proto)
    results = stepped(model.stateful(), calls)
    assert_close(results, by_hand(plainly(model), calls))
    assert_close(results[1:4], by_hand(partial(run_ort, proto), calls)[1:4])


def test_a_cache_of_16_bits():
    calls = list(conversation(proto := decoders.grouped(kind="float16"), [5, 1, 1, 4]))
    expected = by_hand(partial(run_ort, proto), calls, np.float16)
    assert_close(stepped(onnxjit.compile(proto).stateful(), calls), expected, 4e-3, 4e-3)


def test_a_cache_that_outgrows_its_buffer(monkeypatch, either_path):
    monkeypatch.setattr(stacks, "_AMPLE_BYTES", 0)
    calls = list(conversation(proto := decoders.standard(), [63, 1, 1, 200, 1]))
    expected = by_hand(partial(run_ort, proto), calls)
    assert_close(stepped(onnxjit.compile(proto).stateful(), calls), expected)


def test_each_has_a_state_of_its_own():
    model = onnxjit.compile(proto := decoders.grouped())
    talks = [list(conversation(proto, [4, *[1] * 20], seed=seed)) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda calls: stepped(model.stateful(), calls), talks))
    assert_close(results, [by_hand(plainly(model), calls) for calls in talks])


@pytest.mark.parametrize(
    "fault",
    [
        {"ids": np.int64([[99]])},
        {"ids": np.int64([[1], [2]])},
        {"mask": np.ones((1, 9), np.int64)},
        {PASTS[0]: np.zeros((1, 2, 0, 16), np.float32)},
        {"masks": 1},
    ],
)
def test_a_step_that_fails_leaves_the_state(fault):
    first, second = calls = list(conversation(proto := decoders.grouped(), [4, 1]))
    (step := onnxjit.compile(proto).stateful()).run(first)
    with pytest.raises(onnxjit.InputError):
        step.run(second | fault)
    assert_close(stepped(step, [second]), by_hand(partial(run_ort, proto), calls)[1:])


def test_going_back_to_a_state():
    first, *later = conversation(proto := decoders.concatenated(), [4, 1, 1])
    step = (model := onnxjit.compile(proto)).stateful()
    empty = step.state
    assert [x.shape for x in empty.values()] == [(1, 2, 0, 16)] * 2
    step.run(first)
    saved, expected = step.state, stepped(step, later)
    step.reset(saved)
    saved[PASTS[0]][...] = np.nan
    assert_close(stepped(step, later), expected)
    step.reset(model.run(first | empty))
    assert_close(stepped(step, later), expected)
    step.reset()
    assert_close(stepped(step, [first, *later])[1:], expected)


def test_jax_arrays_in_and_out():
    calls = list(conversation(proto := decoders.grouped(), [4, 1]))
    step = onnxjit.compile(proto).stateful()
    results = [step(*map(jnp.asarray, feeds.values())) for feeds in calls]
    assert all(isinstance(y, jax.Array) for y in results)
    assert_close(list(map(np.asarray, results)), by_hand(partial(run_ort, proto), calls)[:2])
    with pytest.raises(onnxjit.UnsupportedError, match="cannot be traced"):
        jax.jit(step)(*calls[0].values())


@pytest.mark.parametrize("dummy", [0, 1])
def test_a_merged_decoder(dummy, either_path):
    model = onnxjit.compile(proto := decoders.merged())
    step = model.stateful()
    for encoded in (random(2, 9, 64), random(2, 13, 64)):
        state = {v.name: np.zeros((2, 2, dummy, 16), np.float32) for v in model.inputs[2:-1]}
        step.reset()
        for number, feeds in enumerate(conversation(proto, [2, 1, 1], batch=2)):
            feeds["encoded"] = encoded
            whole = feeds | state | {"use_cache_branch": np.array([number > 0])}
            y, *presents = expected = run_ort(proto, whole)
            assert_close([step(**feeds), *model.run(whole).values()], [y, *expected])
            state |= {name: x for name, x in zip(state, presents, strict=True) if x.size}
        assert_close(list(step.state.values()), list(state.values()))


@pytest.mark.parametrize("is_stateful", [False, True])
def test_a_warmed_decoder_compiles_no_more(is_stateful):
    model = onnxjit.compile(proto := decoders.grouped())
    step = model.stateful()
    for sizes in ({"past": range(1, 40)}, {"past": [0], "length": range(2, 9)}):
        (step if is_stateful else model).warm(sizes)
    before, calls = model.report().compilations, list(conversation(proto, [5] + [1] * 30))
    results = stepped(step, calls) if is_stateful else by_hand(plainly(model), calls)
    assert model.report().compilations == before
    assert_close(results[-3:], by_hand(partial(run_ort, proto), calls)[-3:])


RECURRENT = "g (float[?,3] x, float[2,?,3] h) => (y, next) { next = Add(h, x) y = ReduceSum(next) }"


def test_a_state_of_fixed_size_starts_as_zeros():
    step, x = onnxjit.compile(parse(RECURRENT)).stateful({"next": "h"}), random(4, 3)
    assert_close(
        [step(x), step(x), step.state["h"]],
        [2 * x.sum().reshape(1, 1, 1), 4 * x.sum().reshape(1, 1, 1), np.stack([2 * x] * 2)],
    )


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        (None, "name the pairs"),
        ({"nxet": "h"}, "'next'"),
        ({"next": "g"}, "input 'g'"),
        ({"next": "h", "y": "h"}, "two outputs"),
        (["next"], "a dict"),
    ],
)
def test_pairs_that_do_not_fit(pairs, message):
    with pytest.raises(onnxjit.InputError, match=message):
        onnxjit.compile(parse(RECURRENT)).stateful(pairs)
