"""Run a task in a virtual environment of its own, which is set up as needed."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"
SCRIPTS = ENVIRONMENT / ("Scripts" if os.name == "nt" else "bin")

# Each task has the extra that it installs and its commands. The last gets any further arguments.
TASKS = {
    "quickstart": ("examples", ["python examples/quickstart.py"]),
    "test": ("test", ["pytest -q -n auto --maxprocesses 8"]),
    "test-exports": ("export", ["pytest -q -m exports tests/models/test_exports.py"]),
    "export-models": ("export", ["python -m benchmarks.exports"]),
    "bench": ("bench", ["python -m benchmarks"]),
    "lint": ("dev", ["ruff check", "ruff format --check", "lint-imports", "mypy"]),
}


def run(program: str, *arguments: str) -> None:
    if status := subprocess.call([SCRIPTS / program, *arguments], cwd=ROOT):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    extra, (*first, last) = TASKS[options.task]

    if not any(SCRIPTS.glob("pip*")):
        venv.create(ENVIRONMENT, with_pip=True, symlinks=os.name != "nt")
    print(f"Installing onnxjit[{extra}] in {ENVIRONMENT.name}", file=sys.stderr)
    run("python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    for command in first:
        run(*command.split())
    run(*last.split(), *options.arguments)


if __name__ == "__main__":
    main()
