"""Run a task in a virtual environment of its own, which is set up as needed."""

import argparse
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / f".venv-{sys.version_info.major}.{sys.version_info.minor}"

# Each task has the extra that it installs and its commands. The last gets any further arguments.
TASKS = {
    "quickstart": ("examples", ["python examples/quickstart.py"]),
    "test": ("test", ["pytest -q -n auto --maxprocesses 8 --dist worksteal"]),
    "test-exports": ("export", ["pytest -q -m exports tests/models/test_exports.py"]),
    "export-models": ("export", ["python -m benchmarks.exports"]),
    "export-architectures": ("export", ["python -m benchmarks.architectures"]),
    "export-genai": ("genai", ["python -m benchmarks.export_decoders genai"]),
    "export-optimum": ("optimum", ["python -m benchmarks.export_decoders optimum"]),
    "bench": ("bench", ["python -m benchmarks"]),
    "lint": ("dev", ["ruff check", "ruff format --check", "lint-imports", "mypy"]),
}


def run(scripts: Path, program: str, *arguments: str) -> None:
    if status := subprocess.call([scripts / program, *arguments], cwd=ROOT):
        sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    extra, (*first, last) = TASKS[options.task]

    # Optimum needs an older transformers than the other exports do.
    environment = Path(f"{ENVIRONMENT}-{extra}") if extra == "optimum" else ENVIRONMENT
    scripts = environment / ("Scripts" if os.name == "nt" else "bin")
    if not any(scripts.glob("pip*")):
        venv.create(environment, with_pip=True, symlinks=os.name != "nt")
    print(f"Installing onnxjit[{extra}] in {environment.name}", file=sys.stderr)
    run(scripts, "python", "-m", "pip", "install", "--quiet", "--editable", f".[{extra}]")
    for command in first:
        run(scripts, *command.split())
    run(scripts, *last.split(), *options.arguments)


if __name__ == "__main__":
    main()
