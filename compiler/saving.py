"""Writing a model so that a reader finds either the old file or the whole new one."""

from __future__ import annotations

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx

from .errors import InputError


@contextmanager
def staged(model: onnx.ModelProto, path: Path, *, external_data: bool) -> Iterator[Path]:
    """Save the model aside and yield where. It moves to `path` if the block ends without error."""
    # A data file that is there already may belong to the model being replaced, or to the input.
    names = (
        f"{path.name}.{number}.data".replace(".0.data", ".data") for number in itertools.count()
    )
    data = next(name for name in names if not path.with_name(name).exists())
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".onnxjit-") as folder:
            draft = Path(folder, path.name)
            onnx.save(model, draft, save_as_external_data=external_data, location=data)
            yield draft
            if draft.with_name(data).exists():
                draft.with_name(data).replace(path.with_name(data))
            draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {str(path)!r}: {error.strerror}") from error
