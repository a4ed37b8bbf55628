import os
from functools import partial
from pathlib import Path

import jax
import pytest

from onnxjit.lowering.cpu.codegen import isa

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.helpers")


def pytest_addoption(parser):
    parser.addoption("--cases", type=Path, help="a folder with public/ and traps/ case folders")
    parser.addoption("--device", choices=["cpu", "gpu", "tpu"], help="where models run by default")
    parser.addoption("--graphs", type=int, help="how many random graphs to try, unseeded")
    parser.addoption("--kernels", type=int, default=10, help="how many of each kind to draw")
    parser.addoption("--isa", choices=["avx2", "none"], help="hold the kernels to this")


def pytest_configure(config):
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
