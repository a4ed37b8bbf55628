import io

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxjit
from onnxjit.compiler.ir.storage import is_aligned
from tests.helpers import assert_close, parse, random

W, X = random(3, 400), random(2, 3)


def model():
    return parse("g (float[2,3] x) => (float[2,400] y) { y = MatMul(x, w) }", w=W)


def save_external(folder):
    folder.mkdir(exist_ok=True)
    onnx.save(model(), folder / "m.onnx", save_as_external_data=True, location="m.data")
    return folder / "m.onnx"


def assert_runs(source):
    assert_close([onnxjit.compile(source)(X)], [X @ W])


def test_every_kind_of_source(tmp_path):
    path = tmp_path / "a modèl 模型.onnx"
    onnx.save(model(), path)
    data = path.read_bytes()
    with path.open("rb") as file:
        for source in (path, str(path), data, io.BytesIO(data), file, model(), onnxjit.load(path)):
            assert_runs(source)


def test_the_callers_proto_is_left_alone():
    proto = model()
    onnxjit.optimize(onnxjit.load(proto)).to_onnx()
    assert_runs(proto)
    assert proto == model()


def test_external_data(tmp_path):
    path = save_external(tmp_path)
    assert_runs(path)
    with path.open("rb") as file:
        assert_runs(file)
    with pytest.raises(onnxjit.ModelError, match="pass the model's path"):
        onnxjit.load(path.read_bytes())


def test_external_data_in_a_cache_of_links(tmp_path):
    save_external(tmp_path / "blobs")
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "m.data"):
        blob = (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / name[2:])
        (tmp_path / "snapshot" / name).symlink_to(blob)
    assert_runs(tmp_path / "snapshot" / "m.onnx")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../secret", "outside"),
        ("location", "{folder}/secret", "outside"),
        ("location", "link", "outside"),
        ("location", "absent", "No such file"),
        ("offset", "8", "do not fit"),
        ("length", "-1", "do not fit"),
    ],
)
def test_bad_external_data(tmp_path, key, value, message):
    path = save_external(tmp_path / "model")
    (tmp_path / "secret").write_bytes(W.tobytes())
    (path.parent / "link").symlink_to(tmp_path / "secret")
    proto = onnx.load(path, load_external_data=False)
    (entry,) = (entry for entry in proto.graph.initializer[0].external_data if entry.key == key)
    entry.value = value.format(folder=tmp_path)
    path.write_bytes(proto.SerializeToString())
    with pytest.raises(onnxjit.ModelError, match=message):
        onnxjit.load(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "no graph"), (b"<html>", "not an ONNX model"), (None, "No such file")],
)
def test_not_a_model(tmp_path, content, message):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(onnxjit.ModelError, match=message):
        onnxjit.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "Git LFS"),
        (b"\n<!DOCTYPE html><html><body>Not found</body></html>", "web page"),
        (b"PK\x03\x04\x00\x00\x08\x08archive/data.pkl", "PyTorch checkpoint"),
        (b"\x80\x02\x8a\nl\xfc\x9cF\xf9 j\xa8P\x19.", "PyTorch checkpoint"),
    ],
)
def test_what_people_download_in_place_of_a_model(content, cause):
    with pytest.raises(onnxjit.ModelError, match=cause):
        onnxjit.load(content)


def test_a_model_cut_off_at_any_byte():
    model = parse("g (float[2] x) => (y) { y = Softmax(x) }")
    del model.opset_import[1:]
    data = model.SerializeToString()
    for length in range(len(data)):
        with pytest.raises(onnxjit.ModelError):
            onnxjit.load(data[:length])


def test_a_folder(tmp_path):
    with pytest.raises(onnxjit.ModelError, match="cannot read"):
        onnxjit.load(tmp_path)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".json", ".textproto", ".onnxtxt"])
def test_text_forms_as_an_editor_on_windows_saves_them(tmp_path, suffix):
    path = tmp_path / f"мой модель 模型{suffix}"
    onnx.save(parse("g (float[2] x) => (float[2] y) { y = Neg(x) }"), path)
    path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert onnxjit.compile(path)([1, 2]).tolist() == [-1, -2]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.int4, ml_dtypes.uint2, bool])
def test_external_data_needs_no_length(dtype, tmp_path):
    w = np.ones(4099, dtype)
    proto = parse("g () => (y) { a = Cast<to=1>(v) b = Cast<to=1>(w) y = Add(a, b) }", v=w, w=w)
    onnx.save(proto, path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    for tensor in proto.graph.initializer:
        kept = [(e.key, e.value) for e in tensor.external_data if e.key != "length"]
        del tensor.external_data[:]
        tensor.external_data.extend(onnx.StringStringEntryProto(key=k, value=v) for k, v in kept)
    path.write_bytes(proto.SerializeToString())
    assert onnxjit.compile(path)().tolist() == [2] * 4099


def test_large_weights_are_read_from_where_they_lie(tmp_path):
    w, b = random(200, 100), np.int8(random(300, 300) * 9)
    proto = parse("g (float[1,200] x) => (y, z) { y = MatMul(x, w) z = Neg(b) }", w=w, b=b)
    proto.graph.doc_string = "after the weights"
    onnx.save(proto, path := tmp_path / "model.onnx")
    graph = onnxjit.load(path)
    assert graph.to_onnx() == onnxjit.load(proto).to_onnx()
    assert all(is_aligned(data) for data in graph.stored_data())
    # Nothing stays mapped, so the file may be written over.
    model, x = onnxjit.compile(path), random(1, 200)
    path.write_bytes(path.read_bytes()[:-50_000])
    assert_close(model(x), [x @ w, -b], atol=1e-4)
    with pytest.raises(onnxjit.ModelError, match="truncated"):
        onnxjit.load(path)
