"""`run` on CSV and Parquet files."""

import csv

import numpy as np
import onnx
import pandas as pd
import pytest

import onnxjit
from benchmarks import estimators
from onnxjit.passes.tables.rows import scores_each_row_alone
from onnxjit.tools import tables
from tests.cli.running import cli

COLUMNS = (
    "g (float[n,1] price, string[n,1] code) => (y, name) { y = Neg(price) name = Identity(code) }"
)
MATRIX = "g (float[n,2] x) => (y) { y = Neg(x) }"


@pytest.fixture
def score(save, tmp_path):
    def run(model, content, *options):
        (tmp_path / "in.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        result = cli(
            "run", save(model), "-i", tmp_path / "in.csv", "-o", tmp_path / "out.csv", *options
        )
        if result.status:
            assert not (tmp_path / "out.csv").exists()
            return result.err
        with (tmp_path / "out.csv").open(newline="") as file:
            return list(csv.reader(file))

    return run


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("code,price\n007,1.5\nNA,\n", []),
        ('\ufeff"price", code ,note\r\n 1.5 ,"007","a\nb"\r\n\r\n#N/A,NA,', []),
        ("Price, Code\n1.5, 007\n  \n, NA\n", []),
        ("code;price\n007;15E-1\nNA;NaN\n", ["--delimiter", ";"]),
    ],
)
def test_spellings(score, content, options):
    assert score(COLUMNS, content, *options) == [["y", "name"], ["-1.5", "007"], ["nan", "NA"]]


def test_all_the_columns_for_the_only_input(score):
    assert score(MATRIX, "a,b\n2,TRUE\n3,false\n") == [["y_0", "y_1"], ["-2", "-1"], ["-3", "-0"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a;b\n1;2\n", "--delimiter"),
        ("1,2\n3,4\n", "must name the columns"),
        ('a,b\n1,2\n3,"1,5"\n', "row 2 of column 'b' is '1,5'"),
        (",a,b\n0,1,2\n", "takes 2 columns, but there are 3"),
        ("a,b\n1,2\n3\n", "Expected 2 columns"),
        ("a,a\n1,2\n", "two columns named 'a'"),
        ("a,b\n", "no rows"),
        ("", "in.csv"),
        ("a,b\n1,2\n".encode("utf-16"), "in.csv"),
    ],
)
def test_a_file_that_does_not_fit_says_why(score, content, message):
    assert message in score(MATRIX, content)


def test_text_stays_text_in_a_spreadsheet(score):
    _, *rows = score(COLUMNS, "price,code\n1,=1+1\n1,@a\n1,-b\n1,+c\n1,a=b\n")
    assert rows == [["-1", text] for text in ("'=1+1", "'@a", "'-b", "'+c", "a=b")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet"])
def test_a_pipeline_a_block_at_a_time(suffix, tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_ROWS", 64)
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 4096)
    trained, options = estimators.column_pipeline(), {"sep": "\t" if suffix == ".tsv" else ","}
    frame, (source, output) = trained.table(300), (tmp_path / f"{name}{suffix}" for name in "io")
    onnx.save(trained.proto, tmp_path / "m.onnx")
    frame.to_parquet(source) if suffix == ".parquet" else frame.to_csv(source, **options)
    assert "wrote 300 rows" in cli("run", tmp_path / "m.onnx", "-i", source, "-o", output).out
    scores = pd.read_parquet(output) if suffix == ".parquet" else pd.read_csv(output, **options)
    assert list(scores) == ["label", "probabilities_0", "probabilities_1"]
    np.testing.assert_allclose(
        scores.iloc[:, 1:], trained.estimator.predict_proba(frame), atol=1e-5
    )


def test_a_model_that_mixes_rows_gets_them_all_at_once(score, monkeypatch):
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 64)
    text = "g (float[n] x) => (y) <int64 axis = {0}> { y = CumSum(x, axis) }"
    assert score(text, "x\n" + "1\n" * 200)[-1] == ["200"]


@pytest.mark.filterwarnings("ignore")
def test_text_goes_a_block_at_a_time():
    assert scores_each_row_alone(onnxjit.compile(estimators.text_pipeline().proto).graph)


def test_a_map_has_a_column_for_each_key(score):
    text = 'g (float[n,2] x) => (p) { p = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(x) }'
    assert score(text, "a,b\n1,2\n") == [["p_no", "p_yes"], ["1", "2"]]
