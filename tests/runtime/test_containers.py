"""Sequences, optionals and strings as arguments and results."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, one_node, parse, random, texts

LISTS = """g (seq(float[n]) s, float[2] x) => (seq(float[]) t, int64 count) <int64 first = {0}> {
    r = SequenceErase(s) t = SequenceInsert(r, x, first) count = SequenceLength(t) }"""


def test_sequences_are_lists_whose_elements_may_differ_in_shape():
    model, items = onnxjit.compile(parse(LISTS)), [random(3), random(1), random(4)]
    expected = [[random(2), *items[:2]], np.int64(3)]
    assert_close(model(items, random(2)), expected)
    assert not np.shares_memory(model(items, random(2))[0][1], items[0])
    for call in (model, jax.jit(model)):
        assert all(
            isinstance(x, jax.Array) for x in call(list(map(jnp.asarray, items)), random(2))[0]
        )
    with pytest.raises(onnxjit.InputError, match="input 's' must be seq"):
        model(random(3), random(2))
    with pytest.raises(onnxjit.InputError, match="position -1 is not in a sequence of 0"):
        model([], random(2))


def test_an_empty_optional_is_none_and_may_be_left_out():
    text = """g (optional(float[2]) x) => (float[2] y, optional(float[2]) same)
            <float[2] zeros = {0, 0}> {
        there = OptionalHasElement(x) same = Identity(x)
        y = If(there) <then_branch = t () => (float[2] p) { p = OptionalGetElement(x) },
                       else_branch = e () => (float[2] q) { q = Identity(zeros) }> }"""
    model = onnxjit.compile(parse(text))
    assert_close(
        [*model(None), *model(), *model([1, 2])],
        [*[np.zeros(2, np.float32), None] * 2, *[np.float32([1, 2])] * 2],
    )


@pytest.mark.parametrize("given", [["é"], np.array(["é"]), texts(["é".encode()])])
def test_strings_come_in_any_form_and_leave_as_objects(given):
    model, _ = one_node("StringConcat", texts(["a"]), texts(["!"]), stored=[1])
    assert_close([onnxjit.compile(model)(given)], [texts(["é!"])])


def test_numbers_are_not_strings():
    with pytest.raises(onnxjit.InputError, match="input 'in0' must be str"):
        onnxjit.compile(one_node("Identity", texts(["a"]))[0])([1])
