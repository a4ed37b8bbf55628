"""DataFrames as inputs, and the models of many columns that take them."""

from decimal import Decimal

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import onnxjit
from benchmarks import estimators
from tests.helpers import assert_close, parse, random, run_ort, texts

COLUMNS = onnxjit.compile(
    parse(
        """g (float[n,1] unit_price, int64[n,1] _2nd, string[n,1] city) => (a, b, c)
        { a = Identity(unit_price) b = Identity(_2nd) c = Identity(city) }"""
    )
)
MATRIX = onnxjit.compile(parse("g (float[n,2] x) => (y) { y = Identity(x) }"))
TABLE = {"city": ["Oslo", "Bern"], "id": ["a", "b"], "2nd": [4, 2**40], "unit price": [1.5, None]}


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(TABLE),
        pd.DataFrame(TABLE, index=[7, 3], dtype=object),
        pd.DataFrame(TABLE).astype("category"),
        pd.DataFrame(TABLE).convert_dtypes(),
        pd.DataFrame(TABLE).convert_dtypes(dtype_backend="pyarrow"),
        pl.DataFrame(TABLE),
        pl.DataFrame(TABLE, schema_overrides={"city": pl.Categorical}),
        pa.table(TABLE),
    ],
)
def test_a_column_for_each_input(frame):
    expected = [
        np.float32([[1.5], [np.nan]]),
        np.int64([[4], [2**40]]),
        texts([["Oslo"], ["Bern"]]),
    ]
    assert_close(COLUMNS.run(frame).values(), expected)
    assert_close(COLUMNS(frame), expected)


@pytest.mark.parametrize(
    "column", [[True, False, None], [1, 0, None], [Decimal(1), Decimal(0), None]]
)
@pytest.mark.parametrize(
    "make", [pd.DataFrame, lambda x: pd.DataFrame(x).convert_dtypes(), pl.DataFrame, pa.table]
)
def test_all_the_columns_for_the_only_input(make, column):
    frame = make({"b": column, "a": [False, True, True]})
    assert_close([MATRIX(frame)], [np.float32([[1, 0], [0, 1], [np.nan, 1]])])


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"city": None}, r"no column 'city'; the columns are 'id', '2nd', 'unit price'"),
        ({"unit-price": [1, 2]}, "could be any of the columns"),
        ({"2nd": [1, None]}, "'2nd' has nan"),
        ({"2nd": [1.0, 2.5]}, r"'2nd' has 2\.5"),
        ({"unit price": ["1", "2"]}, "'unit price' holds strings"),
        ({"unit price": np.array([1, 2], "M8[ms]")}, "'unit price' holds datetime"),
        ({"city": ["Oslo", None]}, "'city' has a missing string"),
        ({"city": [1, 2]}, "'city' holds numbers"),
    ],
)
def test_a_column_that_does_not_fit_is_named(changes, message, make):
    with pytest.raises(onnxjit.InputError, match=message):
        COLUMNS.run(make({name: x for name, x in (TABLE | changes).items() if x is not None}))


def test_too_many_columns_are_listed():
    with pytest.raises(
        onnxjit.InputError, match="takes 2 columns, but there are 3: 'id', 'a', 'b'"
    ):
        MATRIX(pd.DataFrame({"id": [1], "a": [1], "b": [1]}))


def test_many_columns_are_one_argument():
    names, x, counts = [f"x{index}" for index in range(100)], random(5, 100), []
    inputs = ", ".join(f"float[?,1] {name}" for name in names)
    model = onnxjit.compile(
        parse(f"g ({inputs}) => (y) {{ c = Concat<axis=1>({', '.join(names)}) y = Neg(c) }}")
    )
    model.watch(lambda traced, _: counts.append(len(jax.tree.leaves(traced.args_info))))
    columns = np.split(x, 100, 1)
    assert_close([model(*columns), model(*columns), np.asarray(jax.jit(model)(*columns))], [-x] * 3)
    assert counts == [1]
    with pytest.raises(onnxjit.Error, match="Concat"):
        model(columns[0][:1], *columns[1:])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["column_transformer", "tf_idf"])
def test_a_pipeline_with_strings(name):
    trained = estimators.MODELS[name]()
    model, feeds = onnxjit.compile(trained.proto), trained.feeds(trained.table(300))
    feeds[last] = words = feeds[last := next(reversed(feeds))].copy()
    words[2], words[3] = "", "Ünknown words, İ"
    for count in (1, 1, 300, 300, 41, 7):
        part = {key: x[:count] for key, x in feeds.items()}
        assert_close(model.run(part).values(), run_ort(trained.proto, part))
    words[5] = None
    with pytest.raises(onnxjit.InputError, match="None is not a string"):
        model.run(feeds)
