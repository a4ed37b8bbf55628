import os
from pathlib import Path

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
pytest.register_assert_rewrite("tests.helpers")


def pytest_addoption(parser):
    parser.addoption("--cases", type=Path, help="a folder with public/ and traps/ case folders")
    parser.addoption("--graphs", type=int, help="how many random graphs to try, unseeded")
