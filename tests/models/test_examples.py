import re
import runpy
import subprocess
import sys
import wave
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from benchmarks import networks
from onnxjit.lowering.cpu.codegen.isa import runnable
from tests.helpers import assert_close, run_ort

pytestmark = pytest.mark.models

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda name, *arguments: runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](*arguments)


def test_quickstart(example, capsys):
    example("quickstart")
    _, *ranking, _, kernels = capsys.readouterr().out.splitlines()
    assert "compiler" in ranking[0]
    assert len(ranking) == 4
    assert ("'dense': 36" in kernels and "'attention': 6" in kernels) == bool(runnable())


def test_fine_tune(example, capsys):
    batch, states = example("fine_tune")
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()]
    assert losses[-1] < losses[0] / 2
    assert_close([np.asarray(states)], run_ort(onnx.load("tuned.onnx"), batch), 0, 1e-4)


def test_saliency(example):
    onnx.save(networks.resnet18(), "classifier.onnx")
    Image.effect_mandelbrot((300, 240), (-2, -1.2, 1, 1.2), 50).save("photo.png")
    example("saliency", "classifier.onnx", "photo.png")
    heat = np.asarray(Image.open("saliency.png"))[:, 224:].sum(axis=2)
    assert heat[56:168, 56:168].mean() > heat[:30, :30].mean()


def test_speak(example):
    example("speak")
    with wave.open("speech.wav") as file:
        assert 2 < file.getnframes() / file.getframerate() < 8


def test_data_parallel():
    printed = subprocess.check_output([sys.executable, EXAMPLES / "data_parallel.py"], text=True)
    assert printed.startswith("10 embeddings of 384 numbers")
    assert "on a mesh of" in printed


def needs_export(name, task):
    is_missing = not (networks.EXPORT_FOLDER / name).exists()
    return pytest.mark.skipif(is_missing, reason=f"needs tasks.py {task}")


@needs_export("smol_fp32", "export-genai")
def test_generate(example, capsys):
    questions = "What is the capital of France?", "And of Italy?"
    example("generate", networks.EXPORT_FOLDER / "smol_fp32", questions)
    assert re.search("Paris.*Rome", capsys.readouterr().out, re.DOTALL)


@needs_export("whisper", "export-optimum")
def test_transcribe(example, capsys):
    example("speak")
    example("transcribe", "speech.wav")
    assert "first sentence takes a while" in capsys.readouterr().out


def test_surgery(example, capsys):
    example("surgery")
    assert capsys.readouterr().out == "embedding: f32[batch_size,384], of length 1.000\n"


def test_tables(example, capsys):
    example("tables")
    rows = capsys.readouterr().out.splitlines()[1:4]
    assert [row.split()[3] for row in rows] == ["leaves", "stays", "stays"]
