import itertools
import operator
import random

import pytest

from onnxjit.compiler.ir import dims

a, b = dims.symbol("a"), dims.symbol("b")


@pytest.mark.parametrize(
    ("dim", "text"),
    [
        ((a + 1) * (a - 1), "a*a-1"),
        (2 * a - 1 + b, "2*a+b-1"),
        ((4 * a * b) // (2 * a), "2*b"),
        ((a - 1) // 2 + 1, "floordiv(a+1,2)"),
        (dims.minimum(a, a + 2), "a"),
        (dims.broadcast(dims.broadcast(a, b), a), "broadcast(a,b)"),
        (dims.broadcast(a, dims.minimum(a, 512)), "a"),
        (dims.symbol("a + b") + 1, "'a + b'+1"),
    ],
)
def test_canonical_form(dim, text):
    assert str(dim) == text


def test_what_cancels_is_an_int():
    assert type(a + 3 - a) is int


def test_a_named_dim_equals_its_name():
    assert (a, 3) == ("a", 3)
    assert {a: 1}["a"] == 1
    assert a + 1 != "a"


def test_fresh_dims_are_unrelated():
    assert dims.fresh() != dims.fresh()


def test_a_symbol_may_be_zero():
    assert dims.maximum(a, 1) != a
    assert dims.first_nonzero(a, 3) != a
    assert dims.first_nonzero(a + 1, 3) == a + 1


def test_simplification_never_changes_a_value():
    rng = random.Random(0)
    functions = [
        *((f, f) for f in (operator.add, operator.sub, operator.mul)),
        (dims.minimum, min),
        (dims.maximum, max),
        *((lambda x, y, n=n: (x + y) // n,) * 2 for n in (2, 6, -3)),
    ]

    def expression(depth):
        if depth == 0:
            leaf = rng.choice([a, b, -2, 1, 3, 4])
            return leaf, lambda sizes: sizes.get(leaf, leaf)
        (x, f), (y, g) = expression(depth - 1), expression(rng.randrange(depth))
        symbolic, numeric = rng.choice(functions)
        return symbolic(x, y), lambda sizes: numeric(f(sizes), g(sizes))

    for dim, evaluate in (expression(3) for _ in range(300)):
        for sizes in ({"a": i, "b": j} for i, j in itertools.product((0, 1, 2, 7), repeat=2)):
            assert dims.substitute(dim, sizes) == evaluate(sizes), dim
            assert evaluate(sizes) >= 0 or not dims.is_nonnegative(dim)


def test_a_sum_of_many_sizes_does_not_grow_without_bound():
    total = sum(dims.symbol(f"n{index}") for index in range(1000))
    assert len(total.terms) <= 32
    assert dims.is_nonnegative(total)
