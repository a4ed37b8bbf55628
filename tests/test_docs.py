import re
import runpy
from pathlib import Path

import jax
import numpy as np
import onnx
import pytest

import onnxjit
from tests.helpers import assert_close, parse, random

ROOT = Path(__file__).parents[1]


def test_the_list_of_operators_is_current_and_complete():
    page = runpy.run_path(str(ROOT / "docs/list_operators.py"))["page"]()
    assert page == (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    assert "| not supported |" not in page


def test_the_custom_operator_example(capsys):
    runpy.run_path(str(ROOT / "examples/custom_operator.py"), run_name="__main__")
    assert capsys.readouterr().out.split()[:2] == ["[1.", "0."]


@pytest.mark.parametrize(
    "page", ["README", "docs/getting-started", "docs/interface", "docs/passes"]
)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = "g (float[batch,8] x) => (float[batch,4] y) { m = MatMul(x, w) y = Tanh(m) }"
    onnx.save(parse(text, w=random(8, 4)), "model.onnx")
    names = {"jax": jax, "onnxjit": onnxjit, "x": random(2, 8)}
    source = (ROOT / f"{page}.md").read_text(encoding="utf-8")
    exec("".join(re.findall(r"```python\n(.*?)```", source, re.DOTALL)), names)
    assert_close([names["model"](names["x"])], [np.tanh(random(2, 8) @ random(8, 4))])
