"""`bounds=`: fixed sizes where data would decide them."""

import pickle

import jax
import numpy as np
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random, run_ort

# As torchvision writes it: a threshold, suppression, and the best few.
DETECTOR = parse(
    """g (float[40,6] x) => (found, best) <float least = {0.5}, float overlap = {0.3}> {
    corner, extent, logit, rest = Split<axis=1>(x, parts)
    side = Abs(extent) far = Add(corner, side) boxes = Concat<axis=1>(corner, far)
    column = Sigmoid(logit) scores = Squeeze(column, second) likely = Greater(scores, least)
    [threshold] where = NonZero(likely) rows = Squeeze(where, first)
    b = Gather(boxes, rows) s = Gather(scores, rows)
    b3 = Unsqueeze(b, first) s3 = Unsqueeze(s, both)
    [nms] picked = NonMaxSuppression(b3, s3, many, overlap)
    kept = Gather<axis=1>(picked, two) ks = Gather(s, kept) n = Shape(ks) k = Min(n, few)
    best, order = TopK(ks, k) kb = Gather(b, kept) found = Gather(kb, order) }""",
    parts=np.array([2, 2, 1, 1]),
    first=np.array([0]),
    second=np.array([1]),
    both=np.array([0, 1]),
    many=np.array([2**62]),
    two=np.array(2),
    few=np.array([5]),
)
BOUNDS = {"threshold": 40, "nms": 30}


def scenes():
    """With many boxes, a few and none."""
    x = random(4, 40, 6, seed=1)
    x[:, :, 4] += np.array([1, -1.5, -2, -100])[:, None]
    return x


def assert_padded(actual, expected):
    for got, want in zip(map(np.asarray, actual), expected, strict=True):
        margins = [(0, whole - true) for whole, true in zip(got.shape, want.shape, strict=True)]
        assert_close([got.astype(want.dtype)], [np.pad(want, margins) if margins else want])


@pytest.mark.thorough
def test_a_detector_runs_under_jit_and_vmap_and_exports():
    model, xs = onnxjit.compile(DETECTOR, bounds={"threshold": 40, "nms": 40}), scenes()
    batched, exported = jax.jit(jax.vmap(model))(xs), model.export(xs[0])
    exported, sizes = jax.export.deserialize(exported.serialize()), []
    for index, x in enumerate(xs):
        expected = run_ort(DETECTOR, {"x": x})
        with jax.enable_x64(True):
            artifact = exported.call(x)
        for found, best, likely, kept in (model(x), [y[index] for y in batched], artifact):
            assert (found.shape, best.shape) == ((5, 4), (5,))
            assert (int(likely), min(int(kept), 5)) == ((x[:, 4] > 0).sum(), len(expected[1]))
            assert_padded([found, best], expected)
        sizes.append(len(expected[1]))
    assert {0, 5} < set(sizes)


def test_passing_a_bound_raises_or_shows_in_the_count():
    model, x = onnxjit.compile(DETECTOR, bounds=BOUNDS | {"nms": 3}), scenes()[0]
    with pytest.raises(onnxjit.InputError, match=r"'nms'.*bound of 3"):
        model(x)
    assert jax.jit(model)(x)[3] > 3
    assert list(pickle.loads(pickle.dumps(model)).run({"x": x - 100}))[2:] == [
        "threshold/count",
        "nms/count",
    ]


@pytest.mark.parametrize(
    "rest",
    [
        "y = Identity(c)",
        "y = ReduceSum(c)",
        "y = ReduceMean(c)",
        "y = Concat<axis=0>(c, x, c)",
        "t = Transpose(c) y = MatMul(t, c)",
        "t = Transpose(c) y = Reshape(t, flat)",
        "y = Softmax<axis=0>(c)",
        "y = Tile(c, twice)",
        "y = Shape(c)",
        "y = Slice(c, last, before, first, last)",
        "i = Cast<to=7>(c) z = Mul(i, zero) y = GatherElements(c, z)",
    ],
)
@pytest.mark.thorough
def test_padding_changes_no_result(rest):
    numbers = {"flat": [-1], "twice": [2, 1], "last": [-1], "before": [-(2**62)], "first": [0]}
    proto = parse(
        f"g (float[n,3] x, bool[n] keep) => (y) {{ [it] c = Compress<axis=0>(x, keep) {rest} }}",
        zero=np.array(0),
        **{name: np.array(items) for name, items in numbers.items()},
    )
    model, plain = onnxjit.compile(proto, bounds={"it": 5}), onnxjit.compile(proto)
    for keep in ([1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0], [1, 1, 1, 0, 1, 1]):
        x, keep = random(len(keep), 3), np.array(keep, bool)
        x[~keep] = np.nan if "x, c" not in rest else 1
        y, count = model(x, keep)
        assert count == keep.sum()
        assert_padded([y], [plain(x, keep)])


def test_unique():
    proto = parse("g (int64[6] x) => (y, i, inverse, c) { [it] y, i, inverse, c = Unique(x) }")
    x = np.array([5, 1, 5, 7, 1, 5])
    *results, count = jax.jit(onnxjit.compile(proto, bounds={"it": 4}))(x)
    assert (count, [len(y) for y in results]) == (3, [4, 4, 6, 4])
    assert_padded(results, run_ort(proto, {"x": x}))


def test_errors_say_which_bound_to_give():
    x = scenes()[0]
    with pytest.raises(onnxjit.UnsupportedError, match=r"bounds=\{'threshold': N\}"):
        jax.jit(onnxjit.compile(DETECTOR))(x)
    with pytest.raises(onnxjit.InputError, match="too: 'threshold'"):
        onnxjit.compile(DETECTOR, bounds={"nms": 9})(x)
    with pytest.raises(onnxjit.InputError, match="did you mean 'nms'"):
        onnxjit.compile(DETECTOR, bounds={"nns": 9})
    with pytest.raises(onnxjit.InputError, match="1 or more"):
        onnxjit.compile(DETECTOR, bounds={"nms": 0})


def test_what_padding_would_change_is_refused():
    with pytest.raises(onnxjit.UnsupportedError, match="bounds: node 'next'"):
        onnxjit.compile(
            parse("g (float[6] x) => (y) { [it] c = Unique(x) [next] y = Unique(c) }"),
            bounds={"it": 6, "next": 6},
        )(random(6))
