"""The rewrites that depend on the device and the precision. They run once shapes are known."""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.compiler.errors import InputError
from onnxjit.compiler.ir import Graph
from onnxjit.compiler.limits import check_tensor_sizes

from .cpu import tune_for_cpu
from .cpu.halves import widen_halves
from .precision import NARROW_TYPES, narrow_products
from .rounding import protect_divisions

_PRECISIONS = (None, "tf32", *NARROW_TYPES)


@dataclass(frozen=True)
class Tuning:
    # None for code that has to run on any platform.
    platform: str | None
    precision: str | None = None
    optimize: bool = True

    def __post_init__(self) -> None:
        if self.precision not in _PRECISIONS:
            raise InputError(f"precision must be one of {_PRECISIONS}, not {self.precision!r}")

    @property
    def float32_products(self) -> str:
        """JAX's name for it. Left alone, JAX takes TF32 on a GPU and bfloat16 on a TPU."""
        return "highest" if self.precision is None or self.platform == "cpu" else "tensorfloat32"

    def apply(self, graph: Graph, *, feeds_sizes: bool = False) -> Graph:
        """`feeds_sizes` says that a later segment may take a size from the outputs."""
        check_tensor_sizes(graph)
        graph = protect_divisions(graph, outputs=feeds_sizes)
        if self.optimize and self.platform == "cpu":
            graph = tune_for_cpu(graph if self.precision in NARROW_TYPES else widen_halves(graph))
        if self.precision in NARROW_TYPES:
            graph = narrow_products(graph, NARROW_TYPES[self.precision], self.platform)
        return graph
