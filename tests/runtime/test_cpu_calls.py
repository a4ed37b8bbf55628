"""What makes a call on the CPU brief: packed and bundled weights, and no other thread."""

import os
import re

import jax
import numpy as np
import pytest

import onnxjit
from onnxjit.runtime import inline, packing
from tests.helpers import assert_close, parse, random

W, B, S = random(256, 256) / 16, random(256), random(1, 256)
MODEL = parse(
    "g (float[n,256] x, float[256,256] v) => (y)"
    "{ m = MatMul(x, w) t = Tanh(m) a = Add(t, b) s = Mul(a, s0) y = MatMul(s, v) }",
    w=W,
    b=B,
    s0=S,
)


def expected(x, v):
    return (np.tanh(x @ W) + B) * S @ v


def watched(**options):
    """A model, and the parameters of each executable that it compiles."""
    model, parameters = onnxjit.compile(MODEL, device="cpu", **options), []

    def note(_, compiled):
        parameters.append(re.findall(r".* parameter\(.*", compiled.as_text().split("ENTRY")[1]))

    model.watch(note)
    return model, parameters


@pytest.mark.parametrize("rows", [8, 4000])
def test_a_weight_is_packed_but_an_input_never_is(rows):
    (model, parameters), x = watched(), random(rows, 256)
    for v in (random(256, 256, seed=seed) / 16 for seed in range(3)):
        assert_close([model(x, v)], [expected(x, v)], atol=1e-4)
    (packed,) = (line for line in parameters[0] if "is_constant" in line)
    assert "weights" in packed
    # The matrix, one bundle of the two vectors, and the inputs.
    assert len(parameters[0]) == 4


def test_later_executables_pack_nothing_once_the_budget_is_spent(monkeypatch):
    monkeypatch.setattr(packing, "_SPARE_BYTES", 0)
    model, parameters = watched(bucketing=False)
    for x in (random(8, 256), random(9, 256)):
        assert_close([model(x, W)], [expected(x, W)], atol=1e-4)
    assert ["is_constant" in str(lines) for lines in parameters] == [True, False]


@pytest.mark.parametrize("before", [None, "3"])
def test_a_brief_call_leaves_no_trace_of_its_own_client(before, monkeypatch):
    monkeypatch.setattr(os, "environ", {"PJRT_NPROC": before} if before else {})
    inline._placement.cache_clear()
    device, x = jax.devices("cpu")[0], random(2, 256)
    y = onnxjit.compile(MODEL, device=device)(jax.device_put(x, device), W)
    assert (y.devices(), os.environ.get("PJRT_NPROC")) == ({device}, before)
    assert_close([y + jax.device_put(x, device)], [expected(x, W) + x], atol=1e-4)
