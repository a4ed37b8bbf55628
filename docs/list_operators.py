"""Rewrite the tables of operators.md from the registries: `python docs/list_operators.py`."""

from collections import defaultdict
from pathlib import Path

import onnx

from onnxjit.compiler.ir.graph import INTERNAL
from onnxjit.compiler.ir.schemas import find_schema, qualify, unqualify
from onnxjit.compiler.read.dialects.decoders import generation
from onnxjit.compiler.read.expansions import EXPANSIONS
from onnxjit.compiler.read.upgrades import upgraded_operators
from onnxjit.lowering.registry import DATA_SIZED, RULES, operators
from onnxjit.passes.dynamic.buckets.padder import PADDING_RULES

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- The rest of this page is written by list_operators.py. -->"


def treatment(op: str) -> str:
    if op in DATA_SIZED:
        return "compiled, with a cut for the result's size"
    if op in RULES:
        return "on the host" if RULES[op].host else "compiled"
    if EXPANSIONS.get(op) is generation:
        return "refused: export the decoder by itself"
    if op in EXPANSIONS or op in upgraded_operators() or op == "Constant":
        return "replaced when the model is read"
    return "not supported"


UNBUCKETED = {
    "Sequence Optional SplitToSequence ConcatFromSequence": "a bucket holds only tensors",
    "BlackmanWindow HammingWindow HannWindow MelWeightMatrix": "each element depends on the size",
    "DetectionOutput": "it joins the boxes of all its images",
    "DequantizePacked RandomNormal RandomUniform": "an attribute fixes the shape",
    "FlexAttention Gradient": "its subgraph would see the padding",
}


def unbucketed() -> list[str]:
    """A table. An operator that reads only a shape needs no rule: true sizes come from the host."""
    needing = operators(lambda rule: not (rule.host or rule.axes or rule.shape_only))
    rows = defaultdict(list)
    for op in sorted(set(needing) - PADDING_RULES.keys()):
        if not op.startswith(INTERNAL):
            name = unqualify(op)[1].partition("-")[0]
            (why,) = (
                why for starts, why in UNBUCKETED.items() if name.startswith((*starts.split(),))
            )
            rows[why].append(name)
    return [
        "| operators | why |",
        "|---|---|",
        *(f"| {', '.join(v)} | {k} |" for k, v in rows.items()),
    ]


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
    return "\n".join([*lines, *unbucketed(), ""])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
