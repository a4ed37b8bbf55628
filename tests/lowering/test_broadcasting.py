import itertools
from functools import reduce

import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random

SHAPES = [shape for rank in range(6) for shape in itertools.product((1, 3), repeat=rank)]


def check(op, function, groups):
    """One model that applies the operator to each group of shapes."""
    operands = sorted({(place, shape) for group in groups for place, shape in enumerate(group)})
    names = {operand: f"x{index}" for index, operand in enumerate(operands)}
    feeds = {names[place, shape]: random(*shape, seed=[place, *shape]) for place, shape in operands}
    inputs = [f"float{list(x.shape) if x.ndim else ''} {name}" for name, x in feeds.items()]
    calls = [[names[operand] for operand in enumerate(group)] for group in groups]
    outputs = [f"float[] y{i}" for i in range(len(calls))]
    nodes = [f"y{i} = {op}({', '.join(call)})" for i, call in enumerate(calls)]
    text = f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"

    model = onnxjit.compile(parse(text))
    expected = [np.asarray(function(*map(feeds.get, call))) for call in calls]
    assert_close(model.run(feeds).values(), expected, rtol=1e-6, atol=1e-6)
    assert [value.shape for value in model.outputs] == [array.shape for array in expected]
    report = model.report()
    assert (report.host_nodes, len(report.segments), report.compilations) == ((), 1, 1)


@pytest.mark.parametrize("part", range(9))
@pytest.mark.thorough
def test_all_pairs_of_shapes(part):
    assert len(SHAPES) == 1 + 62
    check("Sub", np.subtract, list(itertools.product(SHAPES[part::9], SHAPES)))


@pytest.mark.parametrize(
    ("op", "function"), [("Add", np.add), ("Mul", np.multiply), ("Div", np.divide)]
)
@pytest.mark.thorough
def test_other_operators_on_a_sample_of_pairs(op, function):
    check(op, function, list(itertools.product(SHAPES, SHAPES))[::61])


@pytest.mark.parametrize(
    ("op", "function"),
    [
        ("Sum", lambda *xs: reduce(np.add, xs)),
        ("Max", lambda *xs: reduce(np.maximum, xs)),
        ("Min", lambda *xs: reduce(np.minimum, xs)),
        ("Mean", lambda *xs: reduce(np.add, xs) / len(xs)),
    ],
)
def test_any_number_of_operands(op, function):
    check(op, function, [SHAPES[count::7][:count] for count in (1, 2, 3, 5, 8)] + [[()] * 3])
