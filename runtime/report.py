"""What `model.report()` returns."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class SegmentReport:
    device: str
    nodes: int
    # The nodes whose sizes depend on the data of the segment before: the reason for the cut.
    cut_before: tuple[str, ...]

    def __str__(self) -> str:
        reason = f", cut for the size of {', '.join(map(repr, self.cut_before))}"
        return f"{self.nodes} nodes on {self.device}{reason if self.cut_before else ''}"


@dataclass(frozen=True)
class Report:
    segments: tuple[SegmentReport, ...]
    # Nodes that run outside XLA on every call.
    host_nodes: tuple[str, ...]
    # XLA executables built so far, the prologue aside.
    compilations: int

    def __str__(self) -> str:
        return "\n".join(
            [
                *(f"segment {index}: {segment}" for index, segment in enumerate(self.segments)),
                f"host nodes: {', '.join(map(repr, self.host_nodes)) or 'none'}",
                f"compilations: {self.compilations}",
            ]
        )
