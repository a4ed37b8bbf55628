import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def pytest_addoption(parser):
    parser.addoption("--cases", type=Path, help="a folder with public/ and traps/ case folders")
