"""Getting a ModelProto and its external data from where the user keeps them."""

from __future__ import annotations

import os
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, TypeAlias

import onnx
from google.protobuf import json_format, message, text_format

from .errors import ModelError
from .protos import read_tensor
from .schemas import qualify
from .text import printable
from .types import NDArray

Source: TypeAlias = str | os.PathLike[str] | bytes | BinaryIO | onnx.ModelProto

_PARSE_ERRORS = (
    message.DecodeError,
    json_format.ParseError,
    text_format.ParseError,
    onnx.parser.ParseError,
    UnicodeDecodeError,
)


@dataclass(frozen=True)
class ModelFile:
    model: onnx.ModelProto
    path: Path | None

    @property
    def has_external_data(self) -> bool:
        graphs = list(_graphs(self.model.graph))
        constants = (a.t for graph in graphs for node in graph.node for a in node.attribute)
        tensors = (*(tensor for graph in graphs for tensor in graph.initializer), *constants)
        return any(tensor.data_location == onnx.TensorProto.EXTERNAL for tensor in tensors)

    def operator_counts(self) -> Counter[str]:
        """The nodes as the file has them, at every depth, but for Constant."""
        nodes = (node for graph in _graphs(self.model.graph) for node in graph.node)
        return Counter(qualify(n.domain, n.op_type) for n in nodes if n.op_type != "Constant")

    def tensor(self, tensor: onnx.TensorProto) -> NDArray:
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return read_tensor(tensor)
        data = self._external_bytes(tensor)
        return read_tensor(
            onnx.TensorProto(
                name=tensor.name, data_type=tensor.data_type, dims=tensor.dims, raw_data=data
            )
        )

    def _external_bytes(self, tensor: onnx.TensorProto) -> bytes:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        problem = f"cannot read tensor {tensor.name!r} from the external file {location!r}"
        if self.path is None:
            raise ModelError(f"{problem}: pass the model's path, so that its folder is known")
        try:
            target = (self.path.parent / location).resolve()
            # In the Hugging Face cache the model and its data are links into another folder.
            linked = target.parent == self.path.resolve().parent
            inside = linked or target.is_relative_to(self.path.parent.resolve())
            if not inside or Path(location).is_absolute() or ".." in Path(location).parts:
                raise ValueError("it lies outside the model's folder")
            size, offset = target.stat().st_size, int(entries.get("offset", 0))
            length = int(entries.get("length", size - offset))
            if not 0 <= offset <= offset + length <= size:
                raise ValueError(f"{length} bytes at offset {offset} do not fit its {size} bytes")
            with target.open("rb") as file:
                file.seek(offset)
                return file.read(length)
        except (OSError, ValueError) as error:
            raise ModelError(f"{problem}: {error}") from error


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _graphs(attribute.g)


def open_model(source: Source) -> ModelFile:
    if isinstance(source, onnx.ModelProto):
        file = ModelFile(source, None)
    elif (surgeon := sys.modules.get("onnx_graphsurgeon")) and isinstance(source, surgeon.Graph):
        from .surgery import from_surgeon

        file = ModelFile(from_surgeon(source), None)
    else:
        name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", None)
        path = Path(name) if isinstance(name, str | os.PathLike) else None
        file = ModelFile(_parse(source, repr(str(path)) if path else "the data"), path)
    if not file.model.HasField("graph"):
        raise ModelError("the model has no graph: the file is empty or is not ONNX")
    return file


def _parse(source: str | os.PathLike[str] | bytes | BinaryIO, label: str) -> onnx.ModelProto:
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            return onnx.load_model_from_string(bytes(source))
        if isinstance(source, str | os.PathLike) or hasattr(source, "read"):
            return onnx.load(source, load_external_data=False)
    except OSError as error:
        raise ModelError(f"cannot read {label}: {error.strerror}") from error
    except _PARSE_ERRORS as error:
        raise ModelError(f"{label} is not an ONNX model: {printable(str(error))}") from error
    raise ModelError(f"expected a path, bytes, a file or a ModelProto, got {type(source).__name__}")
