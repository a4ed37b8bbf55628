"""No command loses a file, or changes what kind of file it writes to."""

import io
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnxjit
from tests.cli.running import cli
from tests.helpers import assert_close, parse, random

W, X = random(32, 32), random(1, 32)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With a model, its external data and inputs."""
    monkeypatch.chdir(tmp_path)
    proto = parse("g (float[1,32] x) => (float[1,32] y) { y = MatMul(x, w) }", w=W)
    onnx.save(proto, "m.onnx", save_as_external_data=True, location="w.txt")
    np.savez("x.npz", x=X)
    (tmp_path / "set").mkdir()
    onnx.save_tensor(onnx.numpy_helper.from_array(X), "set/input_0.pb")
    (tmp_path / "link.txt").symlink_to("w.txt")
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_runs(path):
    assert_close([onnxjit.compile(path)(X)], [X @ W])


@pytest.mark.parametrize(
    "words",
    [
        *(
            f"{name} -o {file}"
            for name in ("run", "export", "dump")
            for file in ("m.onnx", "w.txt")
        ),
        "simplify -o w.txt",
        "simplify -o link.txt",
        "run -o set/../link.txt",
        *(
            f"{name} -i {given} -o x.npz"
            for name in ("run", "export")
            for given in ("x.npz", "x=x.npz")
        ),
        "run -i set -o set/input_0.pb",
    ],
)
def test_nothing_that_is_read_is_written_over(words, folder):
    before, (command, *options) = contents(folder), words.split()
    result = cli(command, "m.onnx", *options)
    assert (result.status, contents(folder)) == (2, before)
    assert "the command reads" in result.err


def test_simplifying_in_place_keeps_one_copy_of_the_weights_and_the_mode(folder):
    (folder / "m.onnx").chmod(0o600)
    for _ in range(3):
        assert cli("simplify", "m.onnx", "-o", "m.onnx").status == 0
        (data,) = (path for path in contents(folder) if path.stat().st_size >= W.nbytes)
        assert {stat.S_IMODE(path.stat().st_mode) for path in (data, folder / "m.onnx")} == {0o600}
        assert_runs("m.onnx")


def test_weights_that_another_model_uses_stay(folder):
    shutil.copy("m.onnx", "backup")
    assert cli("simplify", "m.onnx", "-o", "m.onnx").status == 0
    assert_runs("backup")


def test_writing_another_model_twice_leaves_one_data_file(folder):
    before = contents(folder)
    for _ in range(2):
        assert cli("simplify", "m.onnx", "-o", "out.onnx").status == 0
    assert (
        len(contents(folder).items() - before.items()) == len(contents(folder)) - len(before) == 2
    )
    assert_runs("out.onnx")


def test_a_link_stays_and_its_target_is_replaced(folder):
    (link := folder / "out.onnx").symlink_to("set/real.onnx")
    for _ in range(2):
        assert cli("simplify", "m.onnx", "-o", link).status == 0
    assert link.is_symlink()
    assert len(list(folder.rglob("*.data"))) == 2, "one file, and one link to it"
    assert_runs(link)
    assert_runs("set/real.onnx")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
@pytest.mark.parametrize("command", ["run", "simplify"])
def test_a_pipe_stays_a_pipe(command, folder):
    os.mkfifo(pipe := folder / "pipe")
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(pipe.read_bytes)
        inputs = ["-i", "x.npz"] if command == "run" else []
        assert cli(command, "m.onnx", "-o", pipe, *inputs).status == 0
        data = reading.result(timeout=60)
    assert pipe.is_fifo()
    y = np.load(io.BytesIO(data))["y"] if command == "run" else onnxjit.compile(data)(X)
    assert_close([y], [X @ W])


def test_a_model_saves_to_a_binary_file(folder):
    model, file = onnxjit.compile("m.onnx"), io.BytesIO()
    model.save(file)
    assert_runs(file.getvalue())
    for other in (io.StringIO(), None):
        with pytest.raises(onnxjit.InputError, match="a path or a binary file"):
            model.save(other)


def test_a_model_cannot_get_a_file_deleted_by_reading_a_part_of_it(folder):
    with (folder / "w.txt").open("ab") as file:
        file.write(bytes(W.nbytes))
    assert cli("simplify", "m.onnx", "-o", "m.onnx").status == 0
    assert (folder / "w.txt").exists()
