"""Rewrite the tables of operators.md from the registries: `python docs/list_operators.py`."""

from collections import defaultdict
from pathlib import Path

import onnx

from onnxjit.compiler.ir.graph import INTERNAL
from onnxjit.compiler.ir.schemas import find_schema, qualify, unqualify
from onnxjit.compiler.read.expansions import EXPANSIONS
from onnxjit.compiler.read.upgrades import upgraded_operators
from onnxjit.lowering.registry import DATA_SIZED, RULES
from onnxjit.passes.dynamic.buckets.padder import PADDING_RULES

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest of this page is written by list_operators.py. -->"


def treatment(op: str) -> str:
    if op in DATA_SIZED:
        return "compiled, with a cut for the result's size"
    if op in RULES:
        return "on the host" if RULES[op].host else "compiled"
    if op in EXPANSIONS or op in upgraded_operators() or op == "Constant":
        return "replaced when the model is read"
    return "not supported"


def unbucketed() -> list[str]:
    """Shape and Size need no rule, since the true sizes come from the host."""
    rules = ((op, rule) for op, rule in RULES.items() if not op.startswith(INTERNAL))
    plain = {op for op, rule in rules if not (rule.host or rule.axes)} - {"Shape", "Size"}
    return sorted(unqualify(op)[1].partition("-")[0] for op in plain - PADDING_RULES.keys())


def page() -> str:
    standard = {qualify(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    groups = defaultdict(lambda: defaultdict(set))
    for op in {*standard, *RULES, *EXPANSIONS}:
        # Gradient has its rule under a longer name.
        if not op.startswith(INTERNAL) and not any(name.startswith(f"{op}-") for name in RULES):
            domain, name = unqualify(op)
            title = (
                f"`{domain}`"
                if domain
                else "Default domain"
                if find_schema(op)
                else "Dropped and unofficial"
            )
            groups[title][treatment(op)].add(name.partition("-")[0])
    lines = [PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + MARKER]
    for title, rows in sorted(groups.items()):
        lines += ["", f"## {title}", "", "| how | operators |", "|---|---|"]
        lines += [f"| {how} | {', '.join(sorted(names))} |" for how, names in sorted(rows.items())]
    lines += ["", "## Compiled for each size", ""]
    lines += ["These have neither an axis map nor a padding rule, so they take no bucket.", ""]
    return "\n".join([*lines, ", ".join(unbucketed()), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
