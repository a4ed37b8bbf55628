import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_list_of_operators_is_current_and_complete():
    page = runpy.run_path(str(ROOT / "docs/list_operators.py"))["page"]()
    assert page == (ROOT / "docs/operators.md").read_text(encoding="utf-8")
    assert "| not supported |" not in page


def test_the_custom_operator_example(capsys):
    runpy.run_path(str(ROOT / "examples/custom_operator.py"), run_name="__main__")
    assert capsys.readouterr().out.split()[:2] == ["[1.", "0."]


def test_the_surgery_example(capsys):
    runpy.run_path(str(ROOT / "examples/surgery.py"), run_name="__main__")
    assert capsys.readouterr().out
