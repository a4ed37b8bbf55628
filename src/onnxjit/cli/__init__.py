"""The command line."""

from __future__ import annotations

import sys

import typer

from onnxjit.compiler.errors import Error

from .dump import dump
from .options import BAD_INPUT
from .simplify import simplify

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(dump)
app.command()(simplify)


@app.callback()
def describe() -> None:
    """Look inside ONNX models."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="onnxjit")
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(BAD_INPUT)
