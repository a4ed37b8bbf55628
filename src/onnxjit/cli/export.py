"""`onnxjit export`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnxjit.compiler.saving import replacing
from onnxjit.runtime.entry import compile, load

from .feeds import Request
from .terminal import progress, say, spare_the_input, table


def export_model(
    path: Path,
    output: Path,
    request: Request,
    platforms: Sequence[str] | None,
    precision: str | None,
) -> None:
    spare_the_input(path, output)
    graph = load(path)
    feeds = request.feeds(graph)
    with progress("Exporting"), replacing(output) as draft:
        model = compile(graph, dims=request.sizes, precision=precision)
        samples = (feeds[value.name] for value in graph.inputs)
        exported = model.export(*samples, platforms=platforms or ("cpu", "cuda", "tpu"))
        draft.write_bytes(exported.serialize())
    rows = zip((value.name for value in graph.inputs), exported.in_avals, strict=True)
    table(["input", "type"], ((name, aval.str_short()) for name, aval in rows), texts=2)
    say(f"wrote {output} for {', '.join(exported.platforms)}")
