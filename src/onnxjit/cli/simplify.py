"""`onnxjit simplify`."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxjit.compiler.errors import InputError, ModelError, UnsupportedError
from onnxjit.compiler.files import open_model
from onnxjit.compiler.ir import Graph
from onnxjit.compiler.reader import read_file
from onnxjit.compiler.saving import staged
from onnxjit.compiler.text import quote
from onnxjit.passes import optimize
from onnxjit.runtime.comparison import relative_error
from onnxjit.runtime.entry import compile, narrow
from onnxjit.runtime.samples import seeded_feeds

from .options import DIFFERENT, Dims, ModelPath, parse_dims

# Models have their own ideas of a valid size, so open dims get each of these until one runs.
_SIZES_TO_TRY = (32, 256, 512, 224, 1)


def simplify(
    model: ModelPath,
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    dim: Dims = None,
    outputs: Annotated[
        str | None, typer.Option(metavar="NAMES", help="The tensors to keep, separated by commas.")
    ] = None,
    tolerance: Annotated[
        float, typer.Option(help="The difference allowed, as a share of the largest output.")
    ] = 5e-3,
    verify: Annotated[bool, typer.Option(help="Compare the results before writing.")] = True,
) -> None:
    """Write a model that computes the same with fewer nodes."""
    file = open_model(model)
    source = narrow(
        read_file(file), parse_dims(dim), None if outputs is None else outputs.split(",")
    )
    with staged(optimize(source), output, external_data=file.has_external_data) as draft:
        typer.echo(_table(file.operator_counts(), open_model(draft).operator_counts()))
        if verify:
            _verify(source, draft, tolerance)
    typer.echo(f"wrote {quote(str(output))}")


def _table(before: Counter[str], after: Counter[str]) -> str:
    rows = [(quote(op), before[op], after[op]) for op in sorted(before | after)]
    rows.append(("total", before.total(), after.total()))
    width = max(len("operator"), *(len(name) for name, _, _ in rows))
    lines = [("operator", "before", "after"), *rows]
    return "\n".join(f"{name:<{width}}  {old:>6}  {new:>6}" for name, old, new in lines)


def _verify(source: Graph, draft: Path, tolerance: float) -> None:
    feeds, expected = _sample_run(source)
    actual = compile(draft, optimize=False, seed=0).run(feeds)
    errors = {name: relative_error(actual[name], result) for name, result in expected.items()}
    name = max(errors, key=errors.__getitem__)
    if errors[name] > tolerance:
        problem = f"output {name!r} differs by {errors[name]:.1e} of its largest value"
        typer.echo(f"{problem}, so nothing is written", err=True)
        raise typer.Exit(DIFFERENT)
    typer.echo(f"verified on seeded inputs: within {errors[name]:.1e} of the largest output")


def _sample_run(source: Graph) -> tuple[dict[str, Any], dict[str, Any]]:
    failures: list[Exception] = []
    for size in _SIZES_TO_TRY:
        feeds = seeded_feeds(source.inputs, {}, other_size=size)
        try:
            return feeds, compile(source, optimize=False, seed=0).run(feeds)
        except (InputError, ModelError, UnsupportedError) as error:
            failures.append(error)
    raise InputError(
        f"cannot verify, since the original does not run: {failures[0]}\n--no-verify skips this"
    )
