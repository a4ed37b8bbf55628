"""`onnxjit run`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnxjit.compiler.ir.types import NDArray, TensorType
from onnxjit.compiler.write.views.description import statistics
from onnxjit.runtime.entry import compile
from onnxjit.tools.tensor_files import flattened, write_npz

from .feeds import Request
from .outputs import read_sparing
from .terminal import progress, say, table

_MOST_LISTED = 10


def run_model(path: Path, request: Request, output: Path | None, **options: Any) -> None:
    with progress("Reading"):
        graph = read_sparing(path, output, request.paths)
    feeds = request.feeds(graph)
    with progress("Compiling and running"):
        outputs = compile(graph, seed=request.seed, **options).run(feeds)
    rows = ((name, TensorType.of(array), _values(array)) for name, array in flattened(outputs))
    table(["output", "type", "values"], rows, texts=3)
    if output is not None:
        write_npz(output, outputs)
        say(f"wrote {output}")


def _values(array: NDArray) -> str:
    return " ".join(map(str, array.flat)) if array.size <= _MOST_LISTED else statistics(array)
