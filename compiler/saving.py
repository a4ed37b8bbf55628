"""Writing files so that a reader finds either the old one or the whole new one."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import BinaryIO

import onnx
from onnx import numpy_helper

from .errors import InputError
from .ir import Graph
from .types import STRING, NDArray
from .writer import write_model

# A protobuf message cannot exceed 2 GiB.
_MOST_INLINE_BYTES = 2**31 - 2**27
_LARGEST_INLINE_TENSOR = 1024
_ALIGNMENT = 64


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path in a new folder. What is in that moves next to `path` if the block ends well."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".onnxjit-") as folder:
            draft = Path(folder, path.name)
            yield draft
            for file in sorted(Path(folder).iterdir(), key=draft.__eq__):
                file.replace(path.with_name(file.name))
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from error


@contextmanager
def staged(graph: Graph, path: Path, *, external_data: bool = False) -> Iterator[Path]:
    """Save the model aside and yield where. A model of 2 GB has external data in any case."""
    stored = graph.stored_data()
    with replacing(path) as draft:
        if external_data or sum(data.nbytes for data in stored) > _MOST_INLINE_BYTES:
            with draft.with_name(_free_data_name(path)).open("wb") as file:
                model = write_model(graph, tensor=partial(_external_tensor, file=file))
        else:
            model = write_model(graph)
        onnx.save(model, draft)
        yield draft


def _free_data_name(path: Path) -> str:
    """A data file that is there already may belong to the model being replaced, or to the input."""
    names = (f"{path.name}{f'.{number}' if number else ''}.data" for number in itertools.count())
    return next(name for name in names if not path.with_name(name).exists())


def _external_tensor(data: NDArray, name: str, file: BinaryIO) -> onnx.TensorProto:
    tensor = numpy_helper.from_array(data, name)
    if data.dtype == STRING or data.nbytes <= _LARGEST_INLINE_TENSOR:
        return tensor
    file.write(bytes(-file.tell() % _ALIGNMENT))
    offset, length = file.tell(), file.write(tensor.raw_data)
    entries = {"location": Path(file.name).name, "offset": offset, "length": length}
    return onnx.TensorProto(
        name=name,
        data_type=tensor.data_type,
        dims=tensor.dims,
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[{"key": key, "value": str(value)} for key, value in entries.items()],
    )
