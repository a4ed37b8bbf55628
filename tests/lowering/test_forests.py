"""Every kind of test in a tree, on and beside its threshold, against the comparison itself."""

import operator

import numpy as np
import pytest
from onnx import numpy_helper

import onnxjit
from benchmarks.estimators import full_forest, numbers
from tests.helpers import assert_close, needs_kernels, one_node, run, run_ort

TESTS = [operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne]
THRESHOLDS = np.array([0.1, -2.5, 0.0, -0.0, 1e-42, 1e-50, 1e300, np.inf, -np.inf, np.nan])


def around(numbers, dtype):
    with np.errstate(over="ignore"):
        x = np.asarray(numbers).astype(dtype)
        return np.concatenate([x, *(np.nextafter(x, dtype(end)) for end in (-np.inf, np.inf))])[
            :, None
        ]


def stumps(x, modes, thresholds, missing, **attrs):
    """A tree for each test, which gives a target of its own 1 if the test holds."""
    count = len(modes)
    return one_node(
        "ai.onnx.ml::TreeEnsemble",
        x,
        n_targets=count,
        tree_roots=range(count),
        nodes_modes=numpy_helper.from_array(np.uint8(modes)),
        nodes_featureids=[0] * count,
        nodes_splits=numpy_helper.from_array(thresholds),
        nodes_missing_value_tracks_true=[missing] * count,
        **{f"nodes_{side}leafs": [1] * count for side in ("true", "false")},
        nodes_truenodeids=range(count),
        nodes_falsenodeids=[count] * count,
        leaf_targetids=[*range(count), 0],
        leaf_weights=numpy_helper.from_array(np.array([1] * count + [0], x.dtype)),
        **attrs,
    )


def results(model, feeds):
    next(each for each in model.opset_import if each.domain == "ai.onnx.ml").version = 5
    return [run(model, feeds, optimize=flag)[0] == 1 for flag in (True, False)]


@pytest.mark.parametrize("missing", [0, 1])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_comparisons(dtype, missing):
    x, modes = around(THRESHOLDS, dtype), np.arange(6).repeat(len(THRESHOLDS))
    holds = np.hstack([test(np.float64(x), THRESHOLDS) for test in TESTS]) | (
        np.isnan(x) & bool(missing)
    )
    assert_close(results(*stumps(x, modes, np.tile(THRESHOLDS, 6), missing)), [holds] * 2)


@pytest.mark.parametrize("missing", [0, 1])
def test_sets(missing):
    sets = [[3.0], [], [-0.0, 7, 1, 2, 1, np.inf, -np.inf], [*range(0, 90, 3)]]
    members = np.float32([number for each in sets for number in (*each, np.nan)])
    x, values = around([*members, 0, 4], np.float32), numpy_helper.from_array(members)
    holds = np.hstack([np.isin(x, each) for each in sets]) | (np.isnan(x) & bool(missing))
    model = stumps(x, [6] * 4, np.zeros(4, np.float32), missing, membership_values=values)
    assert_close(results(*model), [holds] * 2)


@needs_kernels
def test_the_trees_are_operands_of_one_kernel():
    model, sizes = onnxjit.compile(proto := full_forest(50, 8)), []
    model.watch(lambda traced, _: sizes.append(len(traced.lower().as_text())))
    for count in range(1, 400, 10):
        x = numbers(count, missing=0.1)
        assert_close([model(x)], run_ort(proto, {"x": x}))
    assert model.report().kernels["forest"] == 1
    assert len(sizes) <= 4
    assert max(sizes) < 50_000


@pytest.mark.parametrize("name", ["nodes_truenodeids", "nodes_featureids", "target_ids"])
@pytest.mark.parametrize("number", [-1, 99])
def test_a_number_that_is_out_of_range_is_refused(name, number):
    proto = full_forest(3, 2)
    next(each for each in proto.graph.node[0].attribute if each.name == name).ints[0] = number
    with pytest.raises(onnxjit.ModelError, match="TreeEnsembleRegressor"):
        onnxjit.compile(proto)(numbers(4))
