import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, run_ort


def selecting(nodes):
    return parse(
        f"""g (float[n,3] x, float limit) => (y) {{
            mask = Greater(x, limit) found = NonZero(mask) at = Transpose(found)
            picked = GatherND(x, at) {nodes} }}""",
        first=np.int64(0),
    )


def segments_after_checking(proto):
    model = onnxjit.compile(proto)
    for rows, limit in [(4, 0), (4, 9), (4, -9), (7, 0.5), (1, 0), (6, 9)]:
        feeds = {"x": random(rows, 3), "limit": np.array(limit, np.float32)}
        assert_close(model.run(feeds).values(), run_ort(proto, feeds))
    return len(model.report().segments)


def test_a_selection_that_is_written_back_needs_no_cut():
    assert segments_after_checking(selecting("e = Exp(picked) y = ScatterND(x, at, e)")) == 1


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Exp(picked)",
        "c = CumSum(picked, first) y = ScatterND(x, at, c)",
        "s = ReduceSum(picked) d = Sub(picked, s) y = ScatterND(x, at, d)",
        "n = Size(picked) f = Cast<to=1>(n) d = Mul(picked, f) y = ScatterND(x, at, d)",
        'y = ScatterND<reduction="add">(x, at, picked)',
    ],
)
def test_a_selection_whose_count_or_order_matters_stays(nodes):
    assert segments_after_checking(selecting(nodes)) == 2
