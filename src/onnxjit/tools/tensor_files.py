"""Tensors in NumPy's files, and in the test_data_set folders of ONNX's test cases."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from onnxjit.compiler.ir.graph import Value
from onnxjit.compiler.ir.types import (
    STRING,
    UNKNOWN,
    NDArray,
    OptionalType,
    SequenceType,
    Type,
    is_float,
)
from onnxjit.compiler.write.replacing import replacing
from onnxjit.errors import InputError


def is_table(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv", ".parquet")


def read_arrays(path: Path, type: Type = UNKNOWN) -> dict[str, Any]:
    """By name, which is empty where the file has none. Nothing is unpickled."""
    try:
        if path.suffix.lower() == ".pb":
            return _from_proto(path.read_bytes(), type)
        loaded = np.load(path, allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return {"": loaded}
        with loaded:
            return dict(loaded)
    except (OSError, ValueError, TypeError, EOFError, DecodeError, zipfile.BadZipFile) as error:
        reason = "it holds pickled objects" if "pickle" in str(error) else error
        raise InputError(f"cannot read {str(path)!r}: {reason}") from error


def _from_proto(data: bytes, type: Type) -> dict[str, Any]:
    if isinstance(type, SequenceType):
        sequence = onnx.SequenceProto.FromString(data)
        return {sequence.name: numpy_helper.to_list(sequence)}
    if isinstance(type, OptionalType):
        optional = onnx.OptionalProto.FromString(data)
        return {optional.name: numpy_helper.to_optional(optional)}
    tensor = onnx.TensorProto.FromString(data)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data is in another file")
    return {tensor.name: numpy_helper.to_array(tensor)}


def read_data_set(folder: Path, kind: str, values: Sequence[Value]) -> dict[str, Any]:
    """The "input" or "output" files. One that bears no known name goes by its number."""
    names, found = {value.name for value in values}, {}
    for path in sorted(folder.iterdir()):
        if numbered := re.fullmatch(rf"{kind}_(\d+)\.pb", path.name):
            if int(numbered[1]) >= len(values):
                raise InputError(f"the model has no {kind} for {str(path)!r}")
            value = values[int(numbered[1])]
            ((name, item),) = read_arrays(path, value.type).items()
            found[name if name in names else value.name] = item
    return found


def write_data_set(folder: Path, kind: str, arrays: Mapping[str, Any]) -> None:
    for index, (name, item) in enumerate(arrays.items()):
        convert: Any = numpy_helper.from_list if isinstance(item, list) else numpy_helper.from_array
        with replacing(folder / f"{kind}_{index}.pb") as draft:
            draft.write_bytes(convert(item, name).SerializeToString())


def write_npz(path: Path, outputs: Mapping[str, Any]) -> None:
    # np.savez takes names as keywords, and so cannot store one such as "file".
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name, array in flattened(outputs):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, portable(array), allow_pickle=False)


def flattened(items: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, NDArray]]:
    """The elements of sequences and maps come as NAME/KEY."""
    for key, item in items.items():
        if isinstance(item, list | dict):
            inner = item if isinstance(item, dict) else dict(enumerate(item))
            yield from flattened(inner, f"{prefix}{key}/")
        elif item is not None:
            yield f"{prefix}{key}", np.asarray(item)


def portable(array: NDArray) -> NDArray:
    """In a type that NumPy reads back by itself, with the same values."""
    if array.dtype == STRING:
        return array.astype(str)
    if array.dtype.isbuiltin == 2:
        return array.astype(np.float32 if is_float(array.dtype) else np.int8)
    return array
