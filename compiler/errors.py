"""The exceptions that onnxjit raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager

from .text import printable


class Error(Exception):
    """Base of every onnxjit error."""


class ModelError(Error):
    """The model cannot be read, or breaks the rules of ONNX."""


class UnsupportedError(Error):
    """The model may well be valid, but onnxjit cannot run or write it correctly."""


class InputError(Error):
    """An argument does not fit the model."""


class DeviceError(Error):
    """The requested device is not available."""


@contextmanager
def malformed(subject: object) -> Iterator[None]:
    """Code that takes a model apart assumes the rules of ONNX. Name the part that breaks them."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise ModelError(f"{subject} is malformed: {printable(repr(error))}") from error
