import json
import shutil
from xml.etree import ElementTree

import onnx
import pytest
from playwright.sync_api import expect, sync_playwright

import onnxjit
from tests.cli.running import cli
from tests.helpers import parse, random

TEXT = """g (float[n,3] x, float[] u) => (float[] y, float[] z) {
    a = Identity(x) y = MatMul(a, w) z = custom.Foo(u) }"""
GATED = """g (float[n,3] x) => (y) {
    [product] m = MatMul(x, w) [gate] s = Sigmoid(m) [gated] g = Mul(m, s)
    e = Exp(g) y = Neg(e) }"""
NASTY = "\"'</script><img src=x>]]>\\N&\n\x1b[2J\u202e"
ESCAPED = r""""'</script><img src=x>]]>\N&\n\x1b[2J\u202e"""


@pytest.fixture
def gated(save):
    return save(GATED, w=random(3, 4))


@pytest.fixture
def nasty(save):
    model = parse('g (float[n] x) => (float[n] y) { y = custom.F<s="">(x) }')
    graph, node = model.graph, model.graph.node[0]
    graph.name = node.op_type = node.attribute[0].name = node.input[0] = graph.input[0].name = NASTY
    graph.input[0].type.tensor_type.shape.dim[0].dim_param = node.name = NASTY
    node.attribute[0].s = NASTY.encode()
    return save(model)


def test_the_default_is_the_model_as_it_is_with_shapes(save):
    assert cli("dump", save(TEXT, w=random(3, 4))).out.splitlines() == [
        "graph g(x: f32[n,3], u: f32[...]) {",
        "  constant w: f32[3,4]",
        "  a: f32[n,3] = Identity(x)",
        "  y: f32[n,4] = MatMul(a, w)",
        "  z: unknown = custom::Foo(u)",
        "  return y, z",
        "}",
    ]


def test_after(save):
    path = save(TEXT, w=random(3, 4))
    assert "a: f32[...] = Identity(x)" in cli("dump", path, "--after", "load").out
    assert "Identity" in cli("dump", path, "--after", "fold_constants").out
    for stage in ("remove_no_ops", "optimize"):
        assert "y: f32[n,4] = MatMul(x, w)" in cli("dump", path, "--after", stage).out
    assert cli("dump", path, "--after", "nothing").status == 2


def test_rewritten_nodes_name_their_origins(gated):
    lines = cli("dump", gated, "--final").out.splitlines()
    assert [line for line in lines if "#" in line] == [
        "  g: f32[n,4] = Swish(m)  # from 'gate', 'gated'"
    ]


def test_diff(gated):
    lines = [line for line in cli("dump", gated, "--diff").out.splitlines() if line[0] in "=+-"]
    assert lines == [
        "=== recognize_layers",
        "-  s: f32[n,4] = Sigmoid(m)",
        "-  g: f32[n,4] = Mul(m, s)",
        "+  g: f32[n,4] = Swish(m)",
    ]


@pytest.mark.parametrize(
    ("options", "ops"),
    [
        ("--around gate --depth 1", "MatMul Sigmoid Mul"),
        ("--around e --depth 0", "Exp"),
        ("--around gate --depth 1 --final", "MatMul Swish Exp"),
    ],
)
def test_around(gated, options, ops):
    nodes = json.loads(cli("dump", gated, "--format", "json", *options.split()).out)["nodes"]
    assert [node["op"] for node in nodes] == ops.split()


def test_around_a_name_that_is_not_there(gated):
    assert "did you mean 'product'" in cli("dump", gated, "--around", "produkt").err


def test_json_keeps_scalars_vectors_and_unknown_ranks_apart(save):
    path = save("g (float a, float[1] b, float[] c) => (y) { y = Sum(a, b, c) }")
    inputs = json.loads(cli("dump", path, "--format", "json").out)["inputs"]
    assert [value["shape"] for value in inputs] == [[], [1], None]


@pytest.mark.parametrize(
    ("suffix", "mark"),
    [
        ("txt", b"Sigmoid(m)"),
        ("json", b'"op": "Sigmoid"'),
        ("dot", b"digraph"),
        ("svg", b"f32[n,4]"),
        ("png", b"\x89PNG"),
        ("onnx", b"Sigmoid"),
        ("jaxpr", b"lambda a:f32["),
        ("mlir", b"func.func public @main"),
    ],
)
def test_the_extension_picks_the_format(gated, tmp_path, suffix, mark):
    assert cli("dump", gated, "-o", tmp_path / f"out.{suffix}").status == 0
    assert mark in (tmp_path / f"out.{suffix}").read_bytes()


def test_the_model_is_never_overwritten(gated):
    assert cli("dump", gated, "--around", "e", "-o", gated).status == 2
    assert len(onnx.load(gated).graph.node) == 5


def test_inconsistent_shapes_and_subgraphs_can_be_drawn(save, tmp_path):
    path = save("""g (float[2] a, float[3] b, bool c) => (y) {
        y = If(c) <then_branch = t () => (p) { p = Add(a, b) }, else_branch = e () => (a) {}> }""")
    assert cli("dump", path, "--final", "-o", tmp_path / "out.svg").status == 0
    assert "then_branch of If_0" in (tmp_path / "out.svg").read_text()


def test_a_notebook_shows_a_picture(gated):
    assert "Sigmoid" in onnxjit.load(gated)._repr_svg_()


@pytest.mark.parametrize("command", ["dump", "info", "run", "dump --format dot"])
def test_text_from_the_model_cannot_reach_the_terminal(nasty, command):
    result = cli(*command.split(), nasty)
    assert r"\x1b[2J" in (result.out + result.err).replace("\\\\", "\\")
    assert all(line.isprintable() for line in (result.out + result.err).split("\n"))


def test_text_from_the_model_stays_text_in_a_picture(nasty, tmp_path):
    cli("dump", nasty, "-o", tmp_path / "out.svg")
    elements = list(ElementTree.parse(tmp_path / "out.svg").iter())
    assert [element.text for element in elements].count(ESCAPED) == 3
    assert not any(element.tag.endswith(("img", "script", "}a")) for element in elements)


@pytest.fixture
def open_page(tmp_path):
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("needs chromium on the PATH")
    problems = []
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        page = playwright.chromium.launch(executable_path=chromium, args=offline).new_page()
        page.on("pageerror", problems.append)
        page.on("request", lambda sent: sent.url.startswith("file:") or problems.append(sent))

        def visit(model):
            assert cli("dump", model, "-o", tmp_path / "out.html").status == 0
            page.goto((tmp_path / "out.html").as_uri())
            return page

        yield visit
    assert problems == []


def test_the_page(open_page, gated):
    page = open_page(gated)
    page.click("#n0")
    expect(page.locator("aside")).to_contain_text(f"max {random(3, 4).max():.4g}")

    before = page.locator("#n0").bounding_box()
    page.mouse.move(100, 300)
    page.mouse.down()
    page.mouse.move(160, 320, steps=3)
    page.mouse.up()
    assert page.locator("#n0").bounding_box()["x"] == pytest.approx(before["x"] + 60, abs=2)
    page.mouse.wheel(0, -300)
    page.wait_for_function(f"() => n0.getBoundingClientRect().width > {1.5 * before['width']}")

    page.fill("input", "sigmoid")
    expect(page.locator("#count")).to_have_text("1 of 1")
    page.get_by_role("button", name="after").click()
    expect(page.locator("h2")).to_have_text("Swish")


def test_the_page_lays_out_only_the_text_in_view(open_page, gated):
    page = open_page(gated)
    label = page.locator("#n0 text").first
    expect(label).not_to_have_css("display", "none")
    page.evaluate("look(1e5, 1e5, 1)")
    expect(label).to_have_css("display", "none")
    page.click("#fit")
    expect(label).to_be_visible()


def test_text_from_the_model_stays_text_in_the_page(open_page, nasty):
    page = open_page(nasty)
    page.click("#n0")
    expect(page.locator("aside")).to_contain_text("</script><img src=x>")
    assert page.locator("img").count() == 0
