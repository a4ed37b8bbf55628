import onnx
import pytest

from tests.helpers import parse


@pytest.fixture
def save(tmp_path):
    """Writes a model, or one parsed from text, and gives its path."""

    def write(model, **initializers):
        onnx.save(
            parse(model, **initializers) if isinstance(model, str) else model, tmp_path / "m.onnx"
        )
        return tmp_path / "m.onnx"

    return write
