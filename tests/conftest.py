import os
from pathlib import Path

import jax
import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.helpers")


def pytest_addoption(parser):
    parser.addoption("--cases", type=Path, help="a folder with public/ and traps/ case folders")
    parser.addoption("--device", choices=["cpu", "gpu", "tpu"], help="where models run by default")
    parser.addoption("--graphs", type=int, help="how many random graphs to try, unseeded")


def pytest_configure(config):
    if device := config.getoption("--device"):
        # Several workers share the device, and each would take most of its memory.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        jax.config.update("jax_default_device", jax.devices(device)[0])
