"""Models in other processes: forked, pickled and copied."""

import copy
import os
import pickle
import subprocess
import sys

import jax
import numpy as np
import onnx
import pytest
from jax.sharding import Mesh

import onnxjit
from onnxjit.passes import infer_shapes, verify
from tests.helpers import assert_close, parse, random

W = random(256, 256) / 16
PROTO = parse(
    """g (float[n,256] x) => (y) { r = Relu(k) p = Pow(r, k) m = MatMul(x, w) y = Mul(m, p) }""",
    w=W,
    k=np.float32(1),
)

FORK = """
import multiprocessing, sys, numpy, onnxjit
x = numpy.ones((2048, 256), "f")
{before}
def work():
    try:
        print({call}.shape, flush=True)
    except onnxjit.DeviceError as error:
        print(error, flush=True)
child = multiprocessing.get_context("fork").Process(target=work)
child.start(); child.join(120); child.kill()
"""
COMPILE = "model = onnxjit.compile(sys.argv[1])"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("before", "call", "printed"),
    [
        (COMPILE, "model(x)", "(2048, 256)"),
        (f"{COMPILE}; model(x)", "model(x)", "fork before the first call"),
        ("import jax; jax.numpy.ones(3)", "onnxjit.compile(sys.argv[1])(x)", "spawn"),
    ],
)
@pytest.mark.thorough
def test_a_forked_child_runs_or_says_why_not(before, call, printed, tmp_path):
    onnx.save(PROTO, tmp_path / "m.onnx")
    script = FORK.format(before=before, call=call)
    assert printed in subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "m.onnx"], text=True
    )


CLONES = [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))]


@pytest.mark.parametrize("clone", CLONES)
@pytest.mark.parametrize("placed", ["nowhere", "on a device", "on a mesh"])
def test_a_copy_has_the_options_and_the_weights(clone, placed):
    device = jax.devices()[0]
    options = {"on a device": {"device": device}, "on a mesh": {"mesh": Mesh([device], "i")}}
    model = onnxjit.compile(PROTO, dims={"n": 2}, outputs=["m"], **options.get(placed, {}))
    x = random(2, 256)
    model(x)
    twin = clone(model)
    assert (repr(twin), twin.report().segments) == (repr(model), model.report().segments)
    assert_close([twin(x), np.asarray(twin.params["w"])], [x @ W, W], atol=1e-4)


@pytest.mark.parametrize("clone", CLONES)
def test_a_deep_graph_with_a_subgraph_can_be_copied(clone):
    chain = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(3000))
    proto = parse(f"""g (float[?] x0, bool c) => (y) {{ {chain}
        y = If(c) <then_branch = t () => (p) {{ p = Abs(x3000) }},
                   else_branch = e () => (q) {{ q = Neg(x3000) }}> }}""")
    graph = infer_shapes(onnxjit.load(proto))
    verify(twin := clone(graph))
    assert (str(twin), len(twin.dag.edges)) == (str(graph), len(graph.dag.edges))


def test_another_process_does_not_confuse_unnamed_dims():
    graphs = [onnxjit.load(parse("g (float[?,?] x) => (y) { y = Neg(x) }")) for _ in range(2)]
    script = """if True:
        import pickle, sys
        from onnxjit.compiler.ir import dims
        (x,) = pickle.load(sys.stdin.buffer).inputs
        print(int(str(dims.fresh())[1:]) > max(int(str(dim)[1:]) for dim in x.shape))"""
    printed = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(graphs[1]))
    assert printed.strip() == b"True"
