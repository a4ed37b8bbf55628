"""`onnxjit dump`."""

from __future__ import annotations

from typing import Annotated

import typer

from onnxjit.passes import PASSES, optimize
from onnxjit.runtime.entry import load

from .options import ModelPath

_STAGES = ("load", *PASSES, "optimize")


def dump(
    model: ModelPath,
    after: Annotated[
        str, typer.Option(metavar="PASS", help=f"The last stage to run: {', '.join(_STAGES)}.")
    ] = "infer_shapes",
) -> None:
    """Print the IR of a model."""
    if after not in _STAGES:
        raise typer.BadParameter(f"choose from {', '.join(_STAGES)}", param_hint="--after")
    passes = None if after == "optimize" else _STAGES[1 : _STAGES.index(after) + 1]
    typer.echo(optimize(load(model), passes))
