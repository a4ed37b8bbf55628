"""The formats that `run` reads and writes, and the inputs that it makes up."""

import json

import numpy as np
import onnx
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from scipy.io import wavfile

import onnxjit
from onnxjit.tools.domains import input_domains
from tests.cli.running import cli
from tests.helpers import assert_close, parse, random

X = random(2, 3)
PIXELS = np.arange(4 * 6 * 3, dtype=np.uint8).reshape(4, 6, 3) * 3


@pytest.fixture
def echo(save, tmp_path, monkeypatch):
    """What an input of this type is given by these arguments."""
    monkeypatch.chdir(tmp_path)

    def run(type, *arguments):
        model = save(f"g ({type} x) => (y) {{ y = Identity(x) }}")
        result = cli("run", model, "-i", *arguments, "-o", "y.npy")
        return np.load("y.npy") if result.status == 0 else result.err

    return run


@pytest.mark.parametrize(
    ("suffix", "read"),
    [
        ("npy", np.load),
        ("npz", lambda path: np.load(path)["y"]),
        ("json", lambda path: np.float32(json.loads(path.read_text())["y"])),
        ("pb", lambda path: onnx.numpy_helper.to_array(onnx.load_tensor(path))),
        ("safetensors", lambda path: load_file(path)["y"]),
    ],
)
def test_each_suffix_is_read_back_by_its_own_library(save, tmp_path, suffix, read):
    model, output = save("g (float[2,3] x) => (y) { y = Transpose(x) }"), tmp_path / f"y.{suffix}"
    assert cli("run", model, "-i", f"x={X.tolist()}", "-o", output).status == 0
    assert_close([read(output)], [X.T], rtol=0, atol=0)


@pytest.mark.parametrize(("name", "problem"), [("y.npy", "one tensor"), ("y.bin", ".npz .pb")])
def test_an_output_that_cannot_be_what_it_says_is_refused(save, tmp_path, name, problem):
    result = cli("run", save("g (float x) => (x, y) { y = Neg(x) }"), "-o", tmp_path / name)
    assert (result.status, problem in result.err, (tmp_path / name).exists()) == (2, True, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json(echo, tmp_path, encoding):
    for content in (X.tolist(), {"x": X.tolist()}):
        (tmp_path / "x.json").write_text(json.dumps(content), encoding)
        assert_close([echo("float[2,3]", "x.json")], [X])


def test_safetensors_and_booleans(echo):
    save_file({"x": X, "other": X[0]}, "x.safetensors")
    assert_close([echo("float[2,3]", "x=x.safetensors")], [X])
    assert echo("bool[2]", "x=[true,false]").tolist() == [True, False]
    assert echo("bool", "x=true")


@pytest.mark.parametrize("name", ["x.npy", "x.json", "x.safetensors", "x.png", "x.wav"])
def test_a_file_that_is_not_what_it_says(echo, tmp_path, name):
    (tmp_path / name).write_text("some words, and more of them")
    message = echo("float[1,3,h,w]", name)
    assert (f"cannot read {name!r}" in message, "pickle" in message) == (True, False)


def test_an_unknown_suffix_gets_the_list(echo):
    assert all(".safetensors .csv" in echo("float[2]", given) for given in ("x.mat", "x=x.mat"))


def test_an_image_follows_the_input_and_the_options(echo):
    Image.fromarray(PIXELS).save("x.png")
    first = np.float32(PIXELS / 255).transpose(2, 0, 1)[None]
    assert_close([echo("float[n,3,h,w]", "x.png"), echo("uint8[h,w,3]", "x.png")], [first, PIXELS])
    options = "--bgr", "--scale", "255", "--mean", "1,2,3", "--std", "2"
    expected = np.float32((PIXELS[None, ..., ::-1] - [1, 2, 3]) / 2)
    assert_close([echo("float[1,h,w,3]", "x.png", *options)], [expected])
    assert echo("float[1,1,h,9]", "x.png", "--dim", "h=7").shape == (1, 1, 7, 9)
    assert "--layout" in echo("float[1,c,h,w]", "x.png")
    assert_close([echo("float[1,c,h,w]", "x.png", "--layout", "chw")], [first])


def test_images_as_cameras_and_editors_save_them(echo):
    (exif := Image.Exif())[0x112] = 6
    Image.fromarray(np.rot90(PIXELS)).save("turned.png", exif=exif)
    indexed = Image.fromarray(np.arange(PIXELS.size // 3, dtype=np.uint8).reshape(PIXELS.shape[:2]))
    indexed.putpalette(PIXELS.tobytes())
    indexed.save("palette.png")
    Image.fromarray(PIXELS).convert("RGBA").save("opaque.png")
    for name in ("turned.png", "palette.png", "opaque.png"):
        assert_close([echo("uint8[h,w,3]", name)], [PIXELS])
    Image.fromarray(PIXELS[..., 0].astype(np.uint16) * 257).save("deep.png")
    assert_close([echo("uint8[h,w]", "deep.png")], [PIXELS[..., 0]])
    Image.new("RGBA", (2, 2)).save("clear.png")
    assert (echo("uint8[h,w,3]", "clear.png") == 255).all()


def test_sound(echo):
    wave = np.float32([[0.5, 0], [-0.25, 0.25], [-1, -0.5], [0, 0]])
    for stored in (wave, np.int16(wave * 2**15), np.uint8(wave * 128 + 128)):
        wavfile.write("x.wav", 8000, stored)
        assert_close([echo("float[n,t]", "x.wav")], [wave.mean(1)[None]])
    assert_close([echo("float[1,2,t]", "x.wav")], [wave.T[None]])
    assert echo("float[t]", "x.wav", "--rate", "16000").shape == (8,)


def test_made_up_inputs_are_those_that_the_graph_wants():
    text = """g (int64[n] ids, int64 rate, string[n] city, int64[n] mask) => (a, b, c, d) {
        flat = Cast<to=6>(ids) a = Gather(table, flat) b = Equal(rate, wanted)
        d = Equal(mask, wanted)
        c = ai.onnx.ml.OneHotEncoder<cats_strings=["Oslo", "Rome"]>(city) }"""
    graph = onnxjit.load(parse(text, table=random(3, 2), wanted=np.array(16000)))
    domains = input_domains(onnxjit.passes.infer_shapes(graph))
    expected = {"ids": [0, 1, 2], "rate": [16000], "city": ["Oslo", "Rome"]}
    assert {name: values.tolist() for name, values in domains.items()} == expected


def test_other_sizes_are_tried_and_then_the_input_is_asked_for(save):
    text = "g (float[n,t] x) => (y) { y = Reshape(x, shape) }"
    result = cli("check", save(text, shape=np.array([2, 256])))
    assert (result.status, "f32[1,512]" in result.err) == (0, True)
    result = cli("check", save(text, shape=np.array([7])))
    assert (result.status, "made up 'x' as f32[1,32]; give" in result.err) == (2, True)
