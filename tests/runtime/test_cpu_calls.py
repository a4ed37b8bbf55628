"""What makes a call on the CPU brief, and that it runs without XLA's private levers too."""

import os

import jax
import numpy as np
import pytest
from jaxlib import xla_client

import onnxjit
from onnxjit.lowering import xla
from onnxjit.lowering.cpu import clients
from tests.helpers import assert_close, needs_kernels, parse, random

W, B = random(256, 256) / 16, random(256)
MODEL = parse(
    "g (float[n,256] x, float[256,256] v) => (y)"
    "{ m = MatMul(x, w) t = Tanh(m) a = Add(t, b) s = MatMul(a, w) y = MatMul(s, v) }",
    w=W,
    b=B,
)


def expected(x, v):
    return (np.tanh(x @ W) + B) @ W @ v


@pytest.fixture
def new_clients():
    clients._device.cache_clear()
    yield
    clients._device.cache_clear()


def watched():
    model, executables = onnxjit.compile(MODEL, device="cpu"), []
    model.watch(lambda _, compiled: executables.append(compiled))
    return model, executables


@needs_kernels
def test_small_weights_are_not_arguments():
    (model, executables), x = watched(), random(8, 256)
    assert_close([model(x, W)], [expected(x, W)], atol=1e-4)
    sizes = {np.prod(arg.shape) for arg in jax.tree.leaves(executables[0].args_info)}
    # A packed weight may be larger than it was.
    assert {size for size in sizes if size < W.size} == {x.size}


@needs_kernels
def test_large_intermediates_lie_in_memory_that_is_kept():
    (model, executables), x = watched(), random(3000, 256)
    results = [model(x, v) for v in (W, -W, W)]
    assert_close(results, [expected(x, v) for v in (W, -W, W)], atol=1e-4)
    assert executables[0].memory_analysis().temp_size_in_bytes < x.nbytes


@pytest.mark.usefixtures("new_clients")
@pytest.mark.parametrize("before", [None, "3"])
def test_a_brief_call_leaves_no_trace_of_its_own_client(before, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PJRT_NPROC": before} if before else {})
    device, x = jax.devices("cpu")[0], random(2, 256)
    y = onnxjit.compile(MODEL, device=device)(jax.device_put(x, device), W)
    assert (y.devices(), os.environ.get("PJRT_NPROC")) == ({device}, before)
    assert_close([y + jax.device_put(x, device)], [expected(x, W) + x], atol=1e-4)


@pytest.mark.usefixtures("new_clients")
@pytest.mark.parametrize("rows", [2, 3000])
def test_a_lever_that_is_gone_costs_only_speed(rows, monkeypatch):
    jax.devices("cpu")
    monkeypatch.setattr(xla, "_WIDE_VECTORS", ("xla_cpu_renamed", 512))
    monkeypatch.delattr(xla_client, "make_cpu_client")
    x = random(rows, 256)
    assert_close([onnxjit.compile(MODEL, device="cpu")(x, W)], [expected(x, W)], atol=1e-4)
    assert not xla.runs_here_on_one_device(object())


def test_large_results_are_the_callers_own():
    text = "g (float[n] x) => (same, a, b, w) { same = Identity(x) a = Neg(x) b = Identity(a) }"
    model = onnxjit.compile(parse(text, w=np.ones(2**16, np.float32)))
    for size in (2**16, 2**16, 2**16 - 5, 2**16 - 9):
        x = model(random(size))[1]
        results = model(x), model(x)
        for result in results[0]:
            result[...] = 0
        assert_close([x, *results[1]], [-random(size), x, -x, -x, np.ones(2**16, np.float32)])
