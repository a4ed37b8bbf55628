import numpy as np
import onnx
import pytest

import onnxjit
from onnxjit.passes import PASSES, rewrite
from tests.cli.running import cli
from tests.helpers import assert_close, parse, random, run_ort

TEXT = """g (float[n,512] x) => (float[n,512] y) {
    i = Identity(x) s = Sigmoid(i) gated = Mul(s, i) y = Add(gated, w) }"""


@pytest.fixture
def source(tmp_path):
    model = parse(TEXT, w=random(512))
    onnx.helper.set_model_props(model, {"author": "me"})
    onnx.save(model, tmp_path / "in.onnx")
    return tmp_path / "in.onnx"


def test_it_writes_a_smaller_model_with_the_same_names_and_metadata(source, tmp_path):
    result = cli("simplify", source, "-o", tmp_path / "out.onnx")
    assert result.status == 0
    assert ["total", "4", "2"] in [line.split() for line in result.out.splitlines()]
    written, feeds = onnx.load(tmp_path / "out.onnx"), {"x": random(3, 512)}
    onnx.checker.check_model(written, full_check=True)
    assert_close(run_ort(written, feeds), run_ort(onnx.load(source), feeds))
    assert (written.graph.output[0].name, written.metadata_props[0].value) == ("y", "me")


def test_dims_and_outputs(source, tmp_path):
    cli("simplify", source, "-o", tmp_path / "out.onnx", "--dim", "n=3", "--outputs", "gated,s")
    graph = onnxjit.load(tmp_path / "out.onnx")
    assert list(map(str, graph.outputs)) == ["gated: f32[3,512]", "s: f32[3,512]"]


def test_external_data_stays_external_even_in_place(source):
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="in.onnx.data")
    assert cli("simplify", source, "-o", source).status == 0
    assert source.stat().st_size < 1000
    assert_close([onnxjit.compile(source)(np.zeros((1, 512)))[0]], [random(512)])


def test_a_wrong_rewrite_writes_nothing(source, tmp_path, monkeypatch):
    wrong = rewrite("Add")(lambda node, build: build("Sub", *node.inputs))
    monkeypatch.setitem(PASSES, "wrong", wrong)
    result = cli("simplify", source, "-o", tmp_path / "out.onnx")
    assert (result.status, "nothing is written" in result.err) == (1, True)
    assert list(tmp_path.iterdir()) == [source]


def test_a_folder_that_is_not_there(source, tmp_path):
    result = cli("simplify", source, "-o", tmp_path / "no" / "out.onnx")
    assert (result.status, "cannot write" in result.err) == (2, True)
