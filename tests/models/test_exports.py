"""Networks as both of PyTorch's exporters write them."""

import importlib

import numpy as np
import pytest

from benchmarks.workloads import images
from tests.helpers import assert_network_matches_ort, random

pytestmark = pytest.mark.exports


@pytest.fixture(scope="module")
def exports():
    return importlib.import_module("benchmarks.exports")


@pytest.mark.parametrize("dynamo", [False, True])
def test_vit(exports, dynamo):
    assert_network_matches_ort(exports.vit(dynamo), images(1), images(3))


@pytest.mark.parametrize("dynamo", [False, True])
def test_whisper(exports, dynamo):
    tokens = np.array([[50258, 50259, 50359, 50363, 2425, 11, 1002]])
    assert_network_matches_ort(
        exports.whisper(dynamo), {"features": random(1, 80, 3000), "tokens": tokens}
    )
