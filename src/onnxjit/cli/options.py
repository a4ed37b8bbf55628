"""Arguments and exit statuses that the commands share."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

DIFFERENT, BAD_INPUT = 1, 2

ModelPath = Annotated[Path, typer.Argument(help="An ONNX file.", show_default=False)]
Dims = Annotated[
    list[str] | None, typer.Option("--dim", metavar="NAME=N", help="The size of a named dim.")
]


def parse_dims(assignments: Iterable[str] | None) -> dict[str, int]:
    sizes = {}
    for assignment in assignments or ():
        name, _, size = assignment.rpartition("=")
        if not name or not size.isdecimal():
            raise typer.BadParameter(f"{assignment!r} is not NAME=N", param_hint="--dim")
        sizes[name] = int(size)
    return sizes
