"""The commands and their options. Each imports its work when it runs, so that help is quick."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from .formats import Format, Layout

DIFFERENT, BAD_INPUT = 1, 2

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

ModelPath = Annotated[Path, typer.Argument(help="An ONNX file.", show_default=False)]
Dims = Annotated[
    list[str] | None, Option("--dim", metavar="NAME=N", help="The size of a named dim.")
]
Inputs = Annotated[
    list[str] | None,
    Option(
        "--input",
        "-i",
        metavar="[NAME=]FILE",
        help="A file of arrays, rows, a picture or sound; a test_data_set folder; or a literal.",
    ),
]
Seed = Annotated[int, Option(min=0, help="For the inputs that are made up, and random operators.")]
Device = Annotated[str | None, Option(help="cpu, gpu or tpu.")]
Precision = Annotated[str | None, Option(help="tf32, bfloat16 or float16.")]


def _sizes(assignments: list[str] | None) -> dict[str, int]:
    sizes = {}
    for assignment in assignments or ():
        name, _, size = assignment.rpartition("=")
        if not name or not size.isdecimal():
            raise typer.BadParameter(f"{assignment!r} is not NAME=N", param_hint="--dim")
        sizes[name] = int(size)
    return sizes


def _numbers(text: str, option: str) -> list[float]:
    try:
        return [float(number) for number in text.split(",")]
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not N or N,N,N", param_hint=option) from None


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from .version import show_version

        show_version()
        raise typer.Exit


@app.callback()
def describe(
    debug: Annotated[bool, Option("--debug", help="Show the traceback of an error.")] = False,
    version: Annotated[
        bool,
        Option(
            "--version",
            callback=_show_version,
            is_eager=True,
            help="Show the versions, the devices and the CPU features.",
        ),
    ] = False,
) -> None:
    """Look inside ONNX models, run them, and find what goes wrong or is slow."""


@app.command()
def info(
    model: ModelPath,
    dim: Dims = None,
    json: Annotated[bool, Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Summarise a model, and say how it will run."""
    from .info import show_info

    show_info(model, _sizes(dim), as_json=json)


@app.command()
def dump(
    model: ModelPath,
    after: Annotated[
        str,
        Option(metavar="PASS", help="The last stage to run: load, a pass, optimize or specialize."),
    ] = "infer_shapes",
    final: Annotated[bool, Option("--final", help="The same as --after optimize.")] = False,
    diff: Annotated[bool, Option("--diff", help="Show what each pass changes.")] = False,
    around: Annotated[
        str | None, Option(metavar="NAME", help="Only the nodes near this node or tensor.")
    ] = None,
    depth: Annotated[int, Option(min=0, help="How many steps --around reaches.")] = 2,
    format: Annotated[
        Format | None, Option(help="By default, as the file's extension says.")
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="The file to write.")] = None,
    dim: Dims = None,
) -> None:
    """Show the graph as text, a picture, a page or lowered code."""
    from .dump import Dump

    everything = final or (diff and after == "infer_shapes")
    job = Dump(model, "optimize" if everything else after, around, depth, _sizes(dim))
    job.write("diff" if diff else format, output)


@app.command()
def run(
    model: ModelPath,
    inputs: Inputs = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", help="The file to write, in the format that its suffix says."),
    ] = None,
    delimiter: Annotated[
        str | None, Option(help="What separates the cells of a CSV input.")
    ] = None,
    layout: Annotated[
        Layout | None, Option(help="Of an image, if the input's shape leaves it open.")
    ] = None,
    bgr: Annotated[bool, Option("--bgr", help="Put an image's blue first.")] = False,
    scale: Annotated[
        float | None, Option(help="White, or the loudest sample: 1, or 255 for integers.")
    ] = None,
    mean: Annotated[str, Option(metavar="N,N,N", help="Subtracted from a scaled image.")] = "0",
    std: Annotated[str, Option(metavar="N,N,N", help="What it is then divided by.")] = "1",
    rate: Annotated[int | None, Option(min=1, help="Resample sound to this many Hz.")] = None,
    dim: Dims = None,
    seed: Seed = 0,
    device: Device = None,
    precision: Precision = None,
) -> None:
    """Run a model. Inputs that are not given are made up."""
    from onnxjit.tools.media import Conversion

    from .feeds import Request
    from .run import run_model

    how = Conversion(layout, bgr, scale, _numbers(mean, "--mean"), _numbers(std, "--std"), rate)
    run_model(
        model,
        Request(inputs or [], _sizes(dim), seed, delimiter, how),
        output,
        device=device,
        precision=precision,
    )


@app.command()
def check(
    model: ModelPath,
    data: Annotated[
        Path | None, Option(metavar="DIR", help="A test_data_set folder, or a folder of those.")
    ] = None,
    inputs: Inputs = None,
    rtol: Annotated[float, Option(min=0, help="The relative difference allowed.")] = 1e-3,
    atol: Annotated[
        float | None,
        Option(min=0, help="The absolute one. By default, 1e-4 of a tensor's largest value."),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="DIR", help="Where to write the smallest failing model."),
    ] = None,
    dim: Dims = None,
    seed: Seed = 0,
    device: Device = None,
) -> None:
    """Compare with expected outputs or ONNX Runtime, and find the node that goes wrong."""
    from onnxjit.tools.comparison import Tolerance

    from .check import check_model
    from .feeds import Request

    request = Request(inputs or [], _sizes(dim), seed)
    if not check_model(model, data, request, Tolerance(rtol, atol), output, device):
        raise typer.Exit(DIFFERENT)


@app.command()
def bench(
    model: ModelPath,
    inputs: Inputs = None,
    seconds: Annotated[float, Option(min=0, help="How long to time each runtime for.")] = 2,
    profile: Annotated[bool, Option("--profile", help="Give the time of each node.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", help="An .svg file to draw the profile in.")
    ] = None,
    dim: Dims = None,
    seed: Seed = 0,
    device: Device = None,
    precision: Precision = None,
) -> None:
    """Time a model, beside ONNX Runtime if that is installed."""
    from .bench import bench_model
    from .feeds import Request

    request = Request(inputs or [], _sizes(dim), seed)
    bench_model(model, request, seconds, profile, output, device=device, precision=precision)


@app.command()
def simplify(
    model: ModelPath,
    output: Annotated[Path, Option("--output", "-o", help="The ONNX file to write.")],
    dim: Dims = None,
    outputs: Annotated[
        str | None, Option(metavar="NAMES", help="The tensors to keep, separated by commas.")
    ] = None,
    tolerance: Annotated[
        float, Option(help="The difference allowed, as a share of the largest output.")
    ] = 5e-3,
    verify: Annotated[bool, Option(help="Compare the results before writing.")] = True,
) -> None:
    """Write a model that computes the same with fewer nodes."""
    from .simplify import Different, simplify_model

    names = None if outputs is None else outputs.split(",")
    try:
        simplify_model(model, output, _sizes(dim), names, tolerance if verify else None)
    except Different as difference:
        typer.echo(f"{difference}, so nothing is written", err=True)
        raise typer.Exit(DIFFERENT) from None


@app.command()
def export(
    model: ModelPath,
    output: Annotated[Path, Option("--output", "-o", help="The file to write.")],
    platform: Annotated[
        list[str] | None, Option(help="cpu, cuda, rocm or tpu. By default, cpu, cuda and tpu.")
    ] = None,
    inputs: Inputs = None,
    dim: Dims = None,
    precision: Precision = None,
) -> None:
    """Write a jax.export artifact, which runs with JAX alone."""
    from .export import export_model
    from .feeds import Request

    export_model(model, output, Request(inputs or [], _sizes(dim), 0), platform, precision)
