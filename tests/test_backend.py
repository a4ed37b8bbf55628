"""`onnxjit.backend`, run by ONNX's own suite on the models that come with it."""

import warnings

import numpy as np
import onnx.backend.test
from onnx import helper

from onnxjit import backend
from tests.helpers import one_node

with warnings.catch_warnings(), np.errstate(all="ignore"):
    warnings.simplefilter("ignore")
    SUITE = onnx.backend.test.BackendTest(backend, __name__).test_cases

# The node cases have their own file, and the real models would be downloaded.
globals().update(
    {name: case for name, case in SUITE.items() if "Node" not in name and "Real" not in name}
)


def test_run_node():
    outputs = backend.run_node(helper.make_node("Neg", ["x"], ["minus:0"]), [np.float32([1])])
    assert outputs[0] == outputs["minus:0"] == -1


def test_what_is_supported():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CPU:99")
    assert backend.is_compatible(one_node("Neg", 1)[0])
    assert not backend.is_compatible(one_node("Mystery", 1)[0])
