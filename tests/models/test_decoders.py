"""Decoders as their own tools export them. The `export-` tasks write the files."""

import numpy as np
import pytest

import onnxjit
from benchmarks import generation
from benchmarks.generation import SENTENCE, greedy
from benchmarks.networks import EXPORT_FOLDER
from onnxjit.compiler.read.files import open_model
from onnxjit.tools.peer import Peer

pytestmark = pytest.mark.decoders


def peer(path):
    return Peer(open_model(path), optimize=False)


@pytest.mark.parametrize("name", ["smol_fp32", "smol_optimum"])
def test_greedy_text(name):
    model = onnxjit.compile(path := EXPORT_FOLDER / name / "model.onnx")
    expected = greedy(generation.plain(peer(path).run, model), SENTENCE, 64)
    for read in (generation.stateful(model.stateful()), generation.plain(model.run, model)):
        assert greedy(read, SENTENCE, 64) == expected
        assert model.report().kernels["attention"] == 30
    assert model.report().obstacles == ()


@pytest.mark.parametrize(
    ("name", "exact"), [("smol_int4", "smol_int4"), ("smol_fp16", "smol_fp32")]
)
def test_logits_are_as_near_to_the_exact_ones_as_onnxruntimes(name, exact):
    """Over a prompt, and then token by token."""
    reference = open_model(exact_path := EXPORT_FOLDER / exact / "model.onnx")
    for attribute in (a for node in reference.model.graph.node for a in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    model = onnxjit.compile(path := EXPORT_FOLDER / name / "model.onnx")
    shapes, truth = onnxjit.compile(exact_path), Peer(reference, optimize=False).run
    text = SENTENCE + greedy(generation.plain(truth, shapes), SENTENCE, 64)
    readers = (
        generation.plain(truth, shapes),
        generation.stateful(model.stateful()),
        generation.plain(peer(path).run, model),
    )
    for pieces in ([text[:48]], [[token] for token in text[48:]]):
        wanted, ours, theirs = (
            np.concatenate([read(x) for x in pieces], 1, dtype=float) for read in readers
        )
        own, other = (np.sqrt(np.mean((y - wanted) ** 2)) for y in (ours, theirs))
        print(f"errors of {own:.4f} and {other:.4f}")
        assert own <= other * (1 if name == exact else 1.5)


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_an_encoder_and_its_decoder(name):
    folder, (feeds, start) = EXPORT_FOLDER / name, generation.translation_task(name)
    paths = [folder / f"{part}_model.onnx" for part in ("encoder", "decoder", "decoder_with_past")]
    expected = greedy(generation.through_split(*map(peer, paths), feeds), start, 32)
    encoder, first, later = map(onnxjit.compile, paths)
    assert greedy(generation.through_split(encoder, first, later, feeds), start, 32) == expected
    merged = onnxjit.compile(folder / "decoder_model_merged.onnx")
    assert (
        greedy(generation.through_merged(encoder, merged.stateful(), feeds), start, 32) == expected
    )
    assert merged.report().obstacles == later.report().obstacles == ()
