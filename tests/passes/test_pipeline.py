import numpy as np
import pytest

import onnxjit
from onnxjit.passes import rewrite, to_fixed_point
from onnxjit.passes.weights import mark_weights
from tests.helpers import assert_rewrites, body, parse, random

TEXT = """g (float[n,3] x) => (float[] y) <float half = {0.5}> {
    one = Add(half, half)
    a = Mul(x, one)
    b = Exp(a)
    c = Exp(x)
    y = Add(b, c) }"""


def test_passes_feed_each_other_until_nothing_changes():
    expected = """
        b: f32[n,3] = Exp(x)
        y: f32[n,3] = Add(b, b)
    """
    graph = assert_rewrites(onnxjit.optimize, TEXT, expected)
    assert str(onnxjit.optimize(graph)) == str(graph)


def test_chosen_passes_by_name_or_as_rewrites():
    @rewrite("Add")
    def add_as_sum(node, build):
        return build("Sum", *node.inputs)

    assert_rewrites(
        lambda graph: onnxjit.optimize(graph, passes=["fold_constants", add_as_sum]),
        TEXT,
        """
        a: f32[n,3] = Mul(x, 1.0)
        b: f32[n,3] = Exp(a)
        c: f32[n,3] = Exp(x)
        y: f32[n,3] = Sum(b, c)
        """,
    )


def test_an_unknown_pass():
    with pytest.raises(onnxjit.InputError, match="fold_constants"):
        onnxjit.optimize(onnxjit.load(parse(TEXT)), passes=["fold"])


def test_compile_never_drops_or_merges_weights_by_value():
    ones = np.ones(3, np.float32)
    text = "g (float[3] x) => (float[3] y) { a = Mul(x, v) b = Mul(x, w) y = Add(a, b) }"
    model = parse(text, v=ones, w=ones)
    assert len(onnxjit.compile(model).graph.nodes) == 3
    assert body(onnxjit.optimize(onnxjit.load(model))) == ["y: f32[3] = Add(x, x)"]


def test_what_counts_as_a_weight():
    model = parse(
        """g (float[1,1,4] x) => (float[] y) {
            c = Conv(x, filter)
            n = Mul(c, number)
            scales = Mul(sizing, number)
            r = Resize(n, "", scales)
            y = Add(r, table) }""",
        filter=random(1, 1, 1),
        number=np.float32(2),
        sizing=np.float32([0.5, 0.5, 1]),
        table=random(8),
    )
    graph = mark_weights(onnxjit.load(model))
    assert {value.name for value in graph.captures if value.is_weight} == {"filter", "table"}


def test_two_outputs_that_are_the_same_input():
    text = "g (float[n] x) => (a, b) { a = Cast<to=1>(x) b = Cast<to=1>(a) }"
    assert_rewrites(onnxjit.optimize, text, "a: f32[n] = Identity(x)\nb: f32[n] = Identity(x)")


def test_passes_that_undo_each_other_come_to_an_end():
    there = rewrite("Add")(lambda node, build: build("Sum", *node.inputs))
    back = rewrite("Sum")(lambda node, build: build("Add", *node.inputs))
    text = "g (float[n] x) => (y) { y = Add(x, x) }"
    assert_rewrites(to_fixed_point(there, back), text, "y: f32[n] = Add(x, x)")


def test_a_long_chain_of_concats_is_merged_in_pieces():
    chain = " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, x)" for i in range(310))
    graph = onnxjit.optimize(
        onnxjit.load(parse(f"g (float[n] c0, float[m] x) => (c310) {{ {chain} }}"))
    )
    assert [len(node.inputs) for node in graph.nodes] == [32] * 10
