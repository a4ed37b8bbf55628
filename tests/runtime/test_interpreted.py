"""NumPy in place of XLA, for the nodes around the kernels of a direct call."""

import jax
import numpy as np
import pytest

import onnxjit
from onnxjit.runtime import jitted
from tests.helpers import assert_close, needs_kernels, parse, random, run_ort

pytestmark = needs_kernels

EMBEDDING = parse(
    """g (int64[1,t] ids, int64[1,t] mask) => (y, same) {
        rows = Gather(table, ids)  m = MatMul(rows, w)
        counts = CumSum(mask, last)  f = Cast<to=1>(counts)  u = Unsqueeze(f, axes)
        y = Mul(m, u)  same = Identity(mask) }""",
    table=random(50, 256),
    w=random(256, 2048) / 16,
    last=np.int64(-1),
    axes=np.int64([2]),
)


def tokens(length):
    ids = np.random.default_rng(length).integers(-50, 50, (1, length))
    return {"ids": ids, "mask": ids % 2}


@pytest.fixture
def compiled(monkeypatch):
    """The operators of each graph that XLA has compiled for direct calls."""
    graphs, build = [], jitted.Jitted.__init__

    def noting(self, body, *others):
        build(self, body, *others)
        graphs.append({node.op for node in body.nodes})

    monkeypatch.setattr(jitted.Jitted, "__init__", noting)
    return graphs


@pytest.mark.usefixtures("garbage_in_padding")
def test_a_few_nodes_beside_much_work_are_never_compiled(compiled):
    model = onnxjit.compile(EMBEDDING)
    for length in (400, 377, 400):
        feeds = tokens(length)
        outputs = list(model.run(feeds).values())
        assert_close(outputs, run_ort(EMBEDDING, feeds), atol=1e-3)
        assert not np.shares_memory(outputs[1], feeds["mask"])
    assert_close(model(**jax.device_put(feeds))[:1], outputs[:1], rtol=0, atol=0)
    assert compiled == []


def test_bad_data_names_its_node_and_spoils_no_later_call(compiled):
    model, feeds = onnxjit.compile(EMBEDDING), tokens(400)
    with pytest.raises(onnxjit.InputError, match=r"Gather.*out of range"):
        model.run(feeds | {"ids": feeds["ids"] + 9})
    assert_close(model.run(feeds).values(), run_ort(EMBEDDING, feeds), atol=1e-3)
    assert compiled == []


def test_many_nodes_beside_little_work_are_compiled_at_once(compiled):
    onnxjit.compile(long_chain(rows=1, links=30))(random(1, 1024), ORDER)
    assert len(compiled) == 1
    assert "Gather" in compiled[0]


ORDER = np.arange(8)[::-1].copy()


def long_chain(rows, links):
    steps = " ".join(f"o{i + 1} = Gather(o{i}, o0)" for i in range(links))
    return parse(
        f"""g (float[{rows},1024] x, int64[8] o0) => (y, o{links}, noise) {{
            y = MatMul(x, w)  {steps}  noise = RandomNormalLike(x) }}""",
        w=random(1024, 1024),
    )


@pytest.mark.thorough
def test_a_long_compilation_waits_until_it_pays_and_changes_no_result(compiled, monkeypatch):
    monkeypatch.setattr("onnxjit.passes.cpu.interpreting._LONG_WAIT", 0)
    proto, x = long_chain(rows=64, links=60), random(64, 1024)
    model, warmed = (onnxjit.compile(proto, seed=1) for _ in range(2))
    results = [model(x, ORDER) for _ in range(3)]
    assert compiled == []
    results += [model(x, ORDER) for _ in range(600)]
    model._target.background.wait()
    results.append(model(x, ORDER))
    assert (len(compiled), model.report().compilations) == (1, 2)

    warmed.warm({})
    for result in results:
        assert_close(warmed(x, ORDER), result, rtol=0, atol=0)
    assert warmed.report().compilations == 1


@pytest.mark.usefixtures("garbage_in_padding")
def test_what_follows_a_selection_is_not_compiled_for_each_count(compiled):
    text = """g (float[900] x) => (y, best, at) {
        kept = Greater(x, zero)  y = Compress(x, kept)  count = Shape(y)  k = Min(count, most)
        best, at = TopK(y, k) }"""
    proto = parse(text, zero=np.float32(0), most=np.int64([50]))
    model = onnxjit.compile(proto, device="cpu")
    for shift in (0, -2, 3, -9):
        feeds = {"x": np.round(random(900) + shift, 1)}
        assert_close(model.run(feeds).values(), run_ort(proto, feeds))
    assert len(compiled) == 1
