import subprocess
import sys

import onnx
import pytest
from typer.testing import CliRunner

from onnxjit.cli import app
from tests.helpers import parse, random

TEXT = """g (float[n,3] x, float[] u) => (float[] y, float[] z) {
    a = Identity(x) y = MatMul(a, w) z = custom.Foo(u) }"""


@pytest.fixture
def path(tmp_path):
    onnx.save(parse(TEXT, w=random(3, 4)), tmp_path / "m.onnx")
    return str(tmp_path / "m.onnx")


def dump(*arguments):
    return CliRunner().invoke(app, ["dump", *arguments])


def test_the_default_is_the_model_as_it_is_with_shapes(path):
    assert dump(path).output.splitlines() == [
        "graph g(x: f32[n,3], u: f32[...]) {",
        "  constant w: f32[3,4]",
        "  a: f32[n,3] = Identity(x)",
        "  y: f32[n,4] = MatMul(a, w)",
        "  z: unknown = custom::Foo(u)",
        "  return y, z",
        "}",
    ]


def test_after(path):
    assert "a: f32[...] = Identity(x)" in dump(path, "--after", "load").output
    assert "Identity" in dump(path, "--after", "fold_constants").output
    for stage in ("remove_no_ops", "optimize"):
        assert "y: f32[n,4] = MatMul(x, w)" in dump(path, "--after", stage).output
    assert dump(path, "--after", "nothing").exit_code == 2


def test_text_from_the_model_cannot_reach_the_terminal(tmp_path):
    model, nasty = (
        parse('g (float[n] x) => (float[n] y) { y = custom.F<s="">(x) }'),
        "\x1b[2J\n\u202e",
    )
    graph, node = model.graph, model.graph.node[0]
    graph.name = node.op_type = node.attribute[0].name = node.input[0] = graph.input[0].name = nasty
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = nasty
    node.attribute[0].s = nasty.encode()
    onnx.save(model, tmp_path / "m.onnx")
    lines = dump(str(tmp_path / "m.onnx")).output.splitlines()
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)
    assert "".join(lines).count(r"\x1b[2J\n\u202e") == 7


def test_a_bad_file_is_one_line_and_status_2(tmp_path):
    command = [sys.executable, "-m", "onnxjit", "dump", tmp_path / "absent.onnx"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2
    assert result.stderr.startswith("error: cannot read")
    assert result.stderr.count("\n") == 1
