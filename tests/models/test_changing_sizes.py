"""Real models on inputs whose sizes change."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxjit
from benchmarks import networks, runtimes
from benchmarks.workloads import decode, images, listen, phonemes, tokens
from onnxjit.compiler.ir.dims import Expr
from onnxjit.compiler.read.files import open_model
from onnxjit.compiler.write.views.neighbourhood import part
from onnxjit.passes import infer_shapes
from onnxjit.tools.comparison import Tolerance
from onnxjit.tools.peer import Peer
from tests.helpers import assert_close, random, run_ort

PHASES = "/decoder/decoder/generator/Concat_3_output_0"


def report_after(proto, *tasks, tolerance=1e-4):
    model, theirs = onnxjit.compile(proto), runtimes.onnxruntime(proto, optimize=False)
    for task in tasks:
        assert Tolerance().compare(task(runtimes.runner(model)), task(theirs)).share <= tolerance
    return model.report()


def calls(feeds):
    return [lambda run, each=each: run(each) for each in feeds]


@pytest.mark.models
@pytest.mark.parametrize("network", [networks.minilm, networks.piper, networks.kokoro])
def test_every_rank_is_known(network):
    values = list(infer_shapes(onnxjit.load(network())).values())
    assert [value for value in values if value.dtype is not None and value.rank is None] == []
    if network is networks.minilm:
        assert not any(isinstance(d, Expr) and d.anonymous for v in values for d in v.shape)


@pytest.mark.models
def test_minilm():
    report = report_after(networks.minilm(), *calls(tokens(1, n) for n in (9, 50, 1, 253, 61)))
    assert (report.compilations, report.obstacles) == (1, ())


@pytest.mark.models
@pytest.mark.parametrize(
    ("network", "inputs"),
    [
        (networks.fused_minilm, lambda batch: tokens(batch, 12)),
        (networks.quantized_minilm, lambda batch: tokens(batch, 12)),
        (lambda: networks.quantized(networks.mobilenet_v2(), images(1), "QOperator"), images),
    ],
    ids=["fused", "dynamically quantised", "QOperator"],
)
def test_forty_batch_sizes_share_few_executables(network, inputs):
    model = onnxjit.compile(proto := network())
    for batch in range(1, 41):
        outputs = model.run(feeds := inputs(batch))
    assert (model.report().obstacles, model.report().compilations <= 8) == ((), True)
    exact = onnxjit.compile(proto, bucketing=False).run(feeds)
    assert Tolerance().compare([*outputs.values()], [*exact.values()]).share < 1e-5


@pytest.mark.models
def test_minilm_exports_with_both_dims_symbolic():
    model, feeds = onnxjit.compile(networks.minilm()), tokens(3, 11)
    exported = model.export(**tokens(1, 5), platforms=["cpu"])
    assert_close([np.asarray(exported.call(*feeds.values()))], [model(**feeds)], 0, 1e-4)


@pytest.mark.models
def test_piper():
    report = report_after(networks.piper(), *calls(map(phonemes, (10, 20, 21))), tolerance=2e-3)
    assert (len(report.segments), report.obstacles) == (2, ())
    assert report.compilations <= 4


@pytest.mark.models
@pytest.mark.skipif(
    not (networks.EXPORT_FOLDER / "distilgpt2.onnx").exists(), reason="needs tasks.py export-models"
)
def test_distilgpt2():
    assert report_after(networks.exported("distilgpt2"), decode).compilations <= 3


@pytest.mark.models
@pytest.mark.thorough
def test_kokoro():
    """Its waveform's phase is chaotic: onnxruntime's own optimisations move it by a third."""
    proto = networks.kokoro()
    ids = np.array([[0, 50, 83, 54, 156, 57, 135, 16, 65, 156, 87, 158, 54, 46, 4, 0]])
    feeds = {"input_ids": ids, "style": random(1, 256) / 50, "speed": np.float32([1])}
    inner = [node.output[0] for node in proto.graph.node if node.op_type in ("LSTM", "Conv")]
    inner.append(PHASES)
    plain, tuned = (Peer(open_model(proto), optimize=on, inner=inner).run(feeds) for on in (0, 1))
    ours = onnxjit.compile(proto, outputs=list(plain)).run(feeds)

    def error(tensors, name):
        return Tolerance().compare(tensors[name], plain[name]).share

    stable = [name for name in inner if error(tuned, name) < 1e-4]
    assert len(stable) > 30
    assert max(error(ours, name) for name in stable) < 1e-3

    def spectrogram(tensors):
        frames = np.lib.stride_tricks.sliding_window_view(tensors["waveform"][0], 512)[::128]
        return np.log(np.abs(np.fft.rfft(frames * np.hanning(512))) + 1e-3)

    assert ours["waveform"].shape == plain["waveform"].shape
    # Where a bin is real, rounding noise alone gives onnxruntime's phase its sign.
    assert np.corrcoef(spectrogram(ours).ravel(), spectrogram(plain).ravel())[0, 1] > 0.9

    # Given onnxruntime's phases, the rest of the network has to give its waveform too.
    graph = onnxjit.load(proto)
    (phases,) = (value for value in graph.values() if value.name == PHASES)
    rest = part(graph, set(graph.nodes) - {phases.producer}).pruned(graph.outputs)
    waveform = onnxjit.compile(rest).run(feeds | {PHASES: plain[PHASES]})
    assert error(waveform, "waveform") < 2e-3


@pytest.fixture
def case(pytestconfig):
    return lambda name: onnx.load(
        pytestconfig.getoption("--cases") / "public" / name / "model.onnx"
    )


@pytest.mark.cases
def test_silero(case):
    assert report_after(case("silero-vad/default_16k"), listen).compilations == 1


@pytest.mark.cases
@pytest.mark.parametrize("name", ["yunet/n_dynamic", "rapidocrnet/ppocr_v3_det"])
def test_detectors(case, name, pytestconfig):
    sizes = [(96, 128), (160, 192), (192, 160), (160, 160), (320, 224)]
    input = onnxjit.load(proto := case(name)).inputs[0].name
    folder = pytestconfig.getoption("--cases") / "public" / name / "test_data_set_0"
    picture = numpy_helper.to_array(onnx.load_tensor(folder / "input_0.pb"))
    pictures = (np.tile(picture, (4, 4))[..., :height, :width] for height, width in sizes)
    model = onnxjit.compile(proto)
    for feeds in ({input: x} for x in pictures):
        assert_close(model.run(feeds).values(), run_ort(proto, feeds), 1e-3, 1e-5)
    report = model.report()
    assert report.obstacles == ()
