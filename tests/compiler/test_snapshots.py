"""The weights of a large model lie in a file of their own."""

import pickle
import shutil
import tempfile

import jax
import numpy as np
import onnx
import pytest

import onnxjit
from onnxjit.compiler.ir import storage
from onnxjit.compiler.read import files
from tests.helpers import assert_close, parse, random

W, TABLE = random(256, 301) / 16, random(999, 256)
MODEL = parse("g (int64[n] ids) => (y) { x = Gather(t, ids) y = MatMul(x, w) }", t=TABLE, w=W)


@pytest.fixture(params=[False, True], ids=["one file", "external data"])
def path(request, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LEAST_SNAPSHOT", 1)
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    (folder := tmp_path / "model").mkdir()
    proto = onnx.load_from_string(MODEL.SerializeToString())
    onnx.save(proto, folder / "model.onnx", save_as_external_data=request.param)
    return folder / "model.onnx"


def are_in_a_snapshot(graph):
    return {isinstance(storage._owner(data), storage._Pages) for data in graph.stored_data()}


def test_a_model_outlives_what_happens_to_its_files(path):
    model = onnxjit.compile(path)
    assert are_in_a_snapshot(model.graph) == {True}
    for file in path.parent.iterdir():
        file.write_bytes(b"")
    for ids in np.int64([3]), np.arange(999):
        assert_close([model(ids)], [TABLE[ids] @ W], atol=1e-4)
    assert np.array_equal(model.params["w"], W)
    assert not list(path.parent.parent.glob("scratch/*"))


def test_weights_may_be_donated_and_the_model_pickled(path):
    model = onnxjit.compile(path)
    doubled = jax.jit(lambda params: jax.tree.map(lambda w: 2 * w, params), donate_argnums=0)
    assert np.array_equal(doubled(model.params)["w"], 2 * W)
    for each in model, pickle.loads(pickle.dumps(model)):
        assert_close([each([3])], [TABLE[3:4] @ W], atol=1e-4)


def test_without_room_on_the_disk_the_weights_stay_in_memory(path, monkeypatch):
    usage = shutil.disk_usage(path)._replace(free=W.nbytes)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    model = onnxjit.compile(path)
    assert are_in_a_snapshot(model.graph) == {False}
    assert_close([model([3])], [TABLE[3:4] @ W], atol=1e-4)
