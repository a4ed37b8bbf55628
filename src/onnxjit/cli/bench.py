"""`onnxjit bench`."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.compiler.ir.graph import Graph
from onnxjit.compiler.read.files import open_model
from onnxjit.compiler.read.reader import read_file
from onnxjit.errors import UnsupportedError
from onnxjit.runtime.entry import compile
from onnxjit.tools import peer
from onnxjit.tools.timing import interleaved, kernels_by_node, node_times

from .feeds import Request
from .terminal import note, progress, say, table

_PERCENTILES = (50, 90, 99)
_MOST_PROFILED_CALLS = 50


def bench_model(
    path: Path, request: Request, seconds: float, profile: bool, **options: Any
) -> None:
    graph = read_file(file := open_model(path))
    feeds, executables = request.feeds(graph), []

    def ours() -> Any:
        model = compile(graph, seed=request.seed, **options)
        model.watch(lambda _, compiled: executables.append(compiled))
        return model

    runtimes, setups = {}, []
    with progress("Compiling and timing"):
        starts: dict[str, Callable[[], Any]] = {
            "onnxjit": ours,
            "ONNX Runtime": partial(peer.Peer, file, optimize=True),
        }
        for name, start in list(starts.items())[: 1 + peer.is_installed()]:
            began = time.perf_counter()
            try:
                (runtime := start()).run(feeds)
            except UnsupportedError as error:
                if start is ours:
                    raise
                note(str(error))
                continue
            runtimes[name] = runtime
            setups.append(time.perf_counter() - began)
        calls = [partial(runtime.run, feeds) for runtime in runtimes.values()]
        times = interleaved(calls, seconds)

    rows = [
        (name, f"{setup:.2f}", *(f"{t * 1e3:.3f}" for t in np.percentile(record, _PERCENTILES)))
        for name, setup, record in zip(runtimes, setups, times, strict=True)
    ]
    table(["", "compile, s", *(f"p{share}, ms" for share in _PERCENTILES)], rows)
    if len(times) > 1:
        say(f"onnxjit takes {np.median(times[0]) / np.median(times[1]):.2f} of ONNX Runtime's time")
    if profile:
        with progress("Profiling"):
            spent = node_times(calls[0], executables, min(len(times[0]), _MOST_PROFILED_CALLS))
        _show_profile(spent, kernels_by_node(executables), graph, runtimes["onnxjit"].graph)


def _show_profile(
    spent: Mapping[str, float], kernels: Mapping[str, list[str]], *graphs: Graph
) -> None:
    nodes = {node.name: node for graph in graphs for node in graph.walk() if node.results}
    total, rows, by_operator = sum(spent.values()), [], Counter[str]()

    def figures(seconds: float) -> tuple[str, str]:
        return f"{seconds * 1e3:.3f}", f"{seconds / (total or 1):.1%}"

    for name, seconds in sorted(spent.items(), key=lambda item: -item[1]):
        op, type = (nodes[name].op, nodes[name].results[0].type) if name in nodes else ("", "")
        kinds = ", ".join(dict.fromkeys(kernels.get(name, ())))
        rows.append((name or "(added by XLA)", op, kinds, type, *figures(seconds)))
        by_operator[op or "(added by XLA)"] += round(seconds * 1e9)
    say()
    table(
        ["operator", "ms", "share"],
        ((op, *figures(t / 1e9)) for op, t in by_operator.most_common()),
    )
    say()
    table(["node", "operator", "kernel", "result", "ms", "share"], rows, texts=4)
