"""info, run, bench and export, and what all the commands share."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import jax
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxjit.lowering.cpu.codegen.isa import runnable
from onnxjit.tools import peer
from tests.cli.running import cli
from tests.helpers import assert_close, parse, random

LINEAR = "g (float[n,3] x, int64 k) => (file, k) { [product] m = MatMul(x, w) file = Tanh(m) }"
W, X = random(3, 4), random(2, 3)


@pytest.fixture
def linear(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save(LINEAR, w=W)


def test_info(linear):
    facts = json.loads(cli("info", linear, "--json").out)
    assert (facts["parameters"], facts["flops"], facts["opsets"]["ai.onnx"]) == (12, "24*n", 18)
    assert facts["operators"] == {"MatMul": 1, "Tanh": 1}
    assert ["FLOPs", "2,400"] in map(
        str.split, cli("info", linear, "--dim", "n=100").out.split("\n")
    )


@pytest.mark.parametrize(
    ("node", "line"),
    [
        ("y = custom.Foo(x)", "unsupported operator custom::Foo, in 'it'"),
        ("y = NonZero(x)", "cut for the size of 'it'"),
        ("y = Cast<to=8>(x)", "on the host: 'it'"),
    ],
)
def test_info_says_how_the_model_will_run(save, node, line):
    assert line in cli("info", save(f"g (float[n] x) => (y) {{ [it] {node} }}")).out


@pytest.mark.parametrize(
    "given", ["x=x.npy", "x=x.pb", "all.npz", "x=all.npz", "set", f"x={X.tolist()}"]
)
def test_run_reads_every_kind_of_input(linear, tmp_path, given):
    np.save("x.npy", X)
    np.savez("all.npz", x=X, k=1)
    (tmp_path / "set").mkdir()
    for name in ("x.pb", "set/input_0.pb"):
        onnx.save_tensor(numpy_helper.from_array(X), name)
    result = cli("run", linear, "-i", given, "-i", "k=16000", "-o", "out.npz")
    assert (result.status, result.err) == (0, "")
    assert_close(np.load("out.npz").values(), [np.tanh(X @ W), np.int64(16000)])


def test_run_makes_up_missing_inputs_and_says_so(linear):
    result = cli("run", linear, "--dim", "n=5", "--seed", "3")
    assert "made up input 'x' as f32[5,3] from seed 3" in result.err
    assert result == cli("run", linear, "--dim", "n=5", "--seed", "3")


def test_names_with_odd_characters(save, tmp_path):
    model = parse("g (float a, float b) => (y) { y = Sub(a, b) }")
    graph, names = model.graph, ["in/a:0", "in/a:0=x y"]
    graph.node[0].input[:] = graph.input[0].name, graph.input[1].name = names
    graph.node[0].output[0] = graph.output[0].name = "out/[b]y = 1"
    result = cli(
        "run", save(model), "-i", f"{names[0]}=5", "-i", f"{names[1]}=2", "-o", tmp_path / "o.npz"
    )
    assert "out/[b]y = 1" in result.out
    assert dict(np.load(tmp_path / "o.npz")) == {"out/[b]y = 1": 3}


@pytest.mark.parametrize(
    ("given", "problem"),
    [
        ("x=objects.npy", "pickled"),
        ("x=absent.npy", "cannot read 'absent.npy'"),
        ("x=some words", "nor a literal"),
        ("xx=1", "did you mean 'x'"),
        ("k=1.5", "must be i64"),
    ],
)
def test_bad_inputs(linear, given, problem):
    np.save("objects.npy", np.array([{}], object))
    result = cli("run", linear, "-i", given)
    assert (result.status, problem in result.err) == (2, True)


def test_bench(linear, tmp_path):
    options = "--seconds", "0", "--dim", "n=5000", "--profile", "-o", "profile.svg"
    lines = cli("bench", linear, *options).out.splitlines()
    assert [line.split()[0] for line in lines[1:3]] == ["onnxjit", "ONNX"]
    (row,) = (line.split() for line in lines if line.startswith("product"))
    assert row[1] == "MatMul"
    if runnable():
        assert row[2:4] == ["dense", "f32[n,4]"]
        milliseconds, _, gigaflops, _ = row[4:]
        assert float(gigaflops) * float(milliseconds) == pytest.approx(2 * 5000 * 12 / 1e6, rel=0.3)
    texts = ElementTree.parse(tmp_path / "profile.svg").getroot().itertext()
    assert any(text.startswith("product") for text in texts)


def test_version():
    result = cli("--version")
    assert result.status == 0
    assert all(text in result.out for text in (jax.__version__, onnx.__version__, "cpu"))


@pytest.mark.skipif(not runnable(), reason="no kernels on this CPU")
def test_dump_shows_kernels_and_their_code(linear):
    graph = cli("dump", linear, "--after", "specialize", "--dim", "n=5000").out
    assert all(text in graph for text in ("f32[5000,4]", "kernel=Dense(", "[Tanh]"))
    for format, text in (("llvm", "define "), ("asm", ".p2align")):
        code = cli("dump", linear, "--format", format, "--dim", "n=5000").out
        assert (text in code, "onnxjit_dense" in code.splitlines()[0]) == (True, True)


def test_without_onnxruntime(linear, monkeypatch):
    monkeypatch.setattr(peer, "is_installed", lambda: False)
    assert "ONNX Runtime" not in cli("bench", linear, "--seconds", "0").out
    assert "pip install onnxruntime" in cli("check", linear).err


def test_export(linear, tmp_path):
    printed = cli("export", linear, "-o", "model.jax").out
    assert ("for cpu, cuda, tpu" in printed, "jax.enable_x64" in printed) == (True, True)
    exported = jax.export.deserialize(bytearray((tmp_path / "model.jax").read_bytes()))
    with jax.enable_x64(True):
        assert_close([np.asarray(exported.call(X, 1)[0])], [np.tanh(X @ W)])


def test_an_export_takes_the_types_of_the_given_files(save, tmp_path):
    np.save(tmp_path / "ids.npy", ids := np.int32([1, 2]))
    path, written = save("g (int64[n] x) => (y) { y = Neg(x) }"), tmp_path / "model.jax"
    assert "x64" not in cli("export", path, "-i", tmp_path / "ids.npy", "-o", written).out
    assert jax.export.deserialize(bytearray(written.read_bytes())).call(ids).tolist() == [-1, -2]


def shell(command):
    line = command.replace("onnxjit", f"'{sys.executable}' -m onnxjit", 1)
    return subprocess.run(line, shell=True, capture_output=True, text=True)


def test_an_error_is_one_line_and_a_traceback_only_on_request():
    result = shell("onnxjit dump absent.onnx")
    assert (result.returncode, result.stderr.count("\n")) == (2, 1)
    assert result.stderr.startswith("error: cannot read")
    assert "Traceback" in shell("onnxjit dump absent.onnx --debug").stderr


def test_pipes_get_no_colour_and_may_close(save):
    nodes = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(5000))
    path = save(f"g (float[n] t0) => (t5000) {{ {nodes} }}")
    result = shell(f"onnxjit dump '{path}' | head -n 1")
    assert (result.stdout, result.stderr) == ("graph g(t0: f32[n]) {\n", "")
    assert "\x1b" not in cli("info", path).out


def test_help_imports_nothing_heavy():
    script = "import sys, onnxjit.cli; print({'jax', 'onnx', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
