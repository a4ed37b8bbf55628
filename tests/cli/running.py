"""Running the command line in this process."""

import contextlib
import io
from typing import NamedTuple

import pytest

from onnxjit.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


def cli(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with (
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
        pytest.raises(SystemExit) as stop,
    ):
        main(list(map(str, arguments)))
    return Result(stop.value.code, out.getvalue(), err.getvalue())
