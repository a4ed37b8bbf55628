"""The exceptions that onnxjit raises on purpose."""

import difflib
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager

from onnxjit.text import printable


class Error(Exception):
    """Base of every onnxjit error."""

    # The name of a node whose operands make no sense.
    node_name: str | None = None


class ModelError(Error):
    """The model cannot be read, or breaks the rules of ONNX."""


class UnsupportedError(Error):
    """The model may well be valid, but onnxjit cannot run or write it correctly."""


class InputError(Error):
    """An argument does not fit the model."""


class TooLargeError(UnsupportedError, InputError):
    """A tensor does not fit the limit or the memory, whether the model or an input sizes it."""


class DeviceError(Error):
    """The requested device is not available, or JAX cannot run in this process."""


@contextmanager
def malformed(subject: Callable[[], object]) -> Iterator[None]:
    """Code that takes a model apart assumes the rules of ONNX. Name the part that breaks them."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"{subject()} is malformed: {printable(repr(error))}") from error


def suggestion(name: str, known: Collection[str]) -> str:
    """The end of a message about a name that may be misspelt."""
    spellings = {other.lower(): other for other in known}
    nearest = difflib.get_close_matches(str(name).lower(), spellings, n=1)
    return f"; did you mean {spellings[nearest[0]]!r}?" if nearest else ""


def unknown_name(kind: str, name: str, known: Collection[str]) -> InputError:
    return InputError(f"the model has no {kind} {name!r}{suggestion(name, known)}")
