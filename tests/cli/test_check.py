from dataclasses import replace

import numpy as np
import onnx
import pytest

from onnxjit.lowering.registry import RULES
from onnxjit.passes import PASSES, rewrite
from onnxjit.tools.tensor_files import write_data_set
from tests.cli.running import cli
from tests.helpers import needs_kernels, random

CHAIN = """g (float[n,3] x) => (y) {
    a = MatMul(x, w) b = Atan(a) [first] c = Neg(b)
    [second] d = Softsign(c) e = Exp(d) y = Add(e, a) }"""


@pytest.fixture
def chain(save):
    return save(CHAIN, w=random(3, 4))


def failing_part(folder):
    assert cli("check", folder / "model.onnx", "--data", folder).status == 1
    return [node.name for node in onnx.load(folder / "model.onnx").graph.node]


def test_all_is_well(chain):
    result = cli("check", chain)
    assert result.status == 0
    assert result.out.splitlines()[2].split()[:3] == ["y", "f32[1,4]", "ok"]


def test_a_wrong_operator_rule_is_named(chain, tmp_path, monkeypatch):
    # No kernel has either function, so none that is cached sees the change.
    monkeypatch.setitem(RULES, "Atan", replace(RULES["Atan"], function=lambda xp, x: xp.sinh(x)))
    result = cli("check", chain, "-o", tmp_path / "case")
    assert result.status == 1
    assert "first diverging node: node 'Atan_0', Atan(f32[n,4])" in result.out
    assert "no pass is to blame" in result.out
    assert len(failing_part(tmp_path / "case")) == 1


@needs_kernels
def test_a_peer_whose_byte_products_saturate_is_named(save):
    text = "g (uint8[2,8] x) => (y) { m = Max(x, most) y = MatMulInteger(m, w) }"
    result = cli("check", save(text, most=np.uint8(255), w=np.full((8, 4), 127, np.int8)))
    assert ("ONNX Runtime's own sums saturate" in result.out) == (result.status == 1)


def test_a_wrong_rewrite_is_named(chain, tmp_path, monkeypatch):
    @rewrite("Softsign")
    def drop_negation(node, build):
        inner = node.input(0).producer
        return build(node.op, inner.input(0)) if inner and inner.op == "Neg" else None

    monkeypatch.setitem(PASSES, "drop_negation", drop_negation)
    result = cli("check", chain, "-o", tmp_path / "case")
    assert result.status == 1
    assert "first diverging node: node 'second'" in result.out
    assert "to blame: drop_negation" in result.out
    assert failing_part(tmp_path / "case") == ["first", "second"]


def test_a_wrong_rewrite_for_the_device_is_named(chain, monkeypatch):
    wrong = rewrite("Atan")(lambda node, build: build("Cos", *node.inputs))
    monkeypatch.setattr("onnxjit.passes.targets.tune_for_cpu", lambda graph, **_: wrong(graph))
    out = cli("check", chain, "--device", "cpu").out
    assert "node 'Atan_0'" in out
    assert "to blame: the rewrites for the device" in out


@pytest.mark.parametrize(
    ("options", "status"), [([], 1), (["--atol", "0.2"], 0), (["--rtol", "0.2"], 0)]
)
def test_expected_outputs_from_a_folder(save, tmp_path, options, status):
    (folder := tmp_path / "test_data_set_0").mkdir()
    write_data_set(folder, "input", {"": np.float32([1, 2])})
    write_data_set(folder, "output", {"": np.float32([-1, -2.1])})
    result = cli("check", save("g (float[n] x) => (y) { y = Neg(x) }"), "--data", folder, *options)
    assert (result.status, "the expected outputs" in result.out) == (status, status)
    assert result.out.splitlines()[2].split()[-2:] == ["5.0e-02", "1.0e-01"]


def test_the_first_nan_is_found_past_a_harmless_infinity(save):
    path = save("""g (float[2] x) => (y) {
        zero = Sub(x, x) mask = Log(zero) e = Exp(mask)
        n = Sub(e, x) [root] r = Sqrt(n) y = Neg(r) }""")
    result = cli("check", path)
    assert result.status == 1
    assert "first NaN or inf: node 'root', Sqrt(f32[2])" in result.out
