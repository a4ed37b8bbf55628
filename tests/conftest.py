import gc
import os
import random
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import jax
import numpy as np
import pytest

from onnxjit.lowering.cpu.codegen import isa
from onnxjit.passes.dynamic.buckets.compact import CompactPadder
from onnxjit.passes.targets import Tuning
from onnxjit.runtime.cpu.recorded import Recorded
from onnxjit.runtime.cpu.results import Results
from onnxjit.runtime.dispatch import buckets
from tests.kernels.calling import guarded

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.helpers")


def pytest_addoption(parser):
    parser.addoption("--cases", type=Path, help="a folder with public/ and traps/ case folders")
    parser.addoption("--device", choices=["cpu", "gpu", "tpu"], help="where models run by default")
    parser.addoption("--graphs", type=int, help="how many random graphs to try, unseeded")
    parser.addoption("--kernels", type=int, default=4, help="how many of each kind to draw")
    parser.addoption("--isa", choices=["avx2", "none"], help="hold the kernels to this")
    parser.addoption("--sample", metavar="SEED", help="draw a third of each long series")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if seed := config.getoption("--sample"):
        sizes = Counter(item.function for item in items)
        items[:] = [
            item
            for item in items
            if sizes[item.function] < 50
            or item.get_closest_marker("cases")
            or random.Random(seed + item.nodeid).random() < 1 / 3
        ]


def share_executables(config):
    """Many tests lower to the same program, which XLA or LLVM then compiles once in a run."""
    if not hasattr(config, "workerinput"):
        folder = TemporaryDirectory()
        config.add_cleanup(folder.cleanup)
        os.environ["ONNXJIT_TEST_CACHE"] = folder.name
    jax.config.update("jax_compilation_cache_dir", os.environ["ONNXJIT_TEST_CACHE"])
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_configure(config):
    share_executables(config)
    if name := config.getoption("--isa"):
        isa.runnable = partial(tuple, [each for each in isa.runnable() if each.name == name])
    if device := config.getoption("--device"):
        # Several workers share the device, and each would take most of its memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        jax.config.update("jax_default_device", jax.devices(device)[0])


@pytest.fixture
def cpu_with_kernels():
    if isa.host_isa() is None:
        pytest.skip("this CPU has no kernels")


@pytest.fixture
def garbage_in_padding(monkeypatch):
    """Both in the inputs of a bucket, and in what its kernels hand to XLA.

    What needs no padding ends at a guard page.
    """
    pad, spread, run = buckets.padded, CompactPadder._spread, Recorded.__call__

    def fenced(array):
        (copy := guarded(array.shape, array.dtype))[...] = array
        return copy

    def run_fenced(self, inputs, *others):
        return run(self, [fenced(x) if type(x) is np.ndarray else x for x in inputs], *others)

    def padded(array, shape, is_compact):
        junk = [np.nan, np.inf, -1e30, 1e30] if array.dtype.kind == "f" else [10**9, -(10**9), 0]
        garbage = np.resize(np.array(junk).astype(array.dtype), shape)
        is_true = np.zeros(shape, bool)
        buckets._cut(is_true, array.shape, is_compact)[...] = True
        return np.where(is_true, pad(array, shape, is_compact), garbage)

    def spoilt(self, buffer, shape):
        junk = np.nan if buffer.dtype.kind == "f" else 99
        return self.mask(spread(self, buffer, shape), shape, range(len(shape)), junk)

    monkeypatch.setattr(buckets, "padded", padded)
    monkeypatch.setattr(Recorded, "__call__", run_fenced)
    monkeypatch.setattr(Results, "fresh", lambda _, shape, dtype: guarded(shape, dtype))
    monkeypatch.setattr(CompactPadder, "_spread", spoilt)


@pytest.fixture(params=["kernels", pytest.param("masks", marks=pytest.mark.thorough)])
def either_path(request, monkeypatch):
    """Without kernels, buckets are made as for a GPU."""
    if request.param == "masks":
        monkeypatch.setattr(Tuning, "uses_kernels", False)


@pytest.fixture(params=[True, False], ids=["as it is", "without dot products"])
def either_cpu(request, monkeypatch):
    if not request.param:
        plain = [replace(each, features=frozenset()) for each in isa.runnable()]
        monkeypatch.setattr(isa, "runnable", lambda: plain)


def pytest_collection_finish():
    """The cases stay to the end, so no garbage collection needs to go through them again."""
    gc.freeze()
