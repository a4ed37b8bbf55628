"""The inputs of a run, from files, literals and a seed."""

from __future__ import annotations

import ast
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxjit.compiler.ir.graph import Graph, Value
from onnxjit.compiler.ir.open_dims import size_combinations
from onnxjit.compiler.ir.types import STRING, TensorType
from onnxjit.errors import InputError, unknown_name
from onnxjit.runtime.arguments import convert_feeds
from onnxjit.tools.samples import seeded_feeds
from onnxjit.tools.tensor_files import is_table, read_arrays, read_data_set

from .terminal import note

_OPEN_SIZE = 32


@dataclass(frozen=True)
class Request:
    arguments: Sequence[str]
    sizes: Mapping[str, int]
    seed: int
    delimiter: str | None = None

    @property
    def paths(self) -> Iterator[Path]:
        """Every file that an argument may name."""
        for argument in self.arguments:
            parts = argument.split("=")
            yield from (Path("=".join(parts[first:])) for first in range(len(parts)))
            if os.path.isdir(argument):  # noqa: PTH112, since a literal may be too long for a path
                yield from Path(argument).glob("*put_*.pb")

    def feeds(
        self, graph: Graph, known: Mapping[str, Any] | None = None, *, as_given: bool = False
    ) -> dict[str, Any]:
        """With `as_given`, arrays from files keep their types."""
        inputs = {value.name: value for value in (*graph.inputs, *graph.defaults)}
        size_combinations(graph.inputs, self.sizes)
        given = dict(known or {})
        for argument in self.arguments:
            given |= self._whole_table(argument, graph) or _read(argument, graph, inputs)
        converted = convert_feeds(inputs, given)
        given = converted | {
            k: x for k, x in given.items() if as_given and isinstance(x, np.ndarray)
        }
        sizes: dict[Any, int] = dict(self.sizes)
        for name, item in given.items():
            sizes.update(zip(inputs[name].shape or (), getattr(item, "shape", ()), strict=False))

        missing = [value for value in graph.inputs if value.name not in given]
        made = seeded_feeds(missing, sizes, other_size=_OPEN_SIZE, seed=self.seed)
        for name, item in made.items():
            type = TensorType.of(item) if isinstance(item, np.ndarray) else inputs[name].type
            note(f"made up input {name!r} as {type} from seed {self.seed}")
        return given | made

    @property
    def table(self) -> Path | None:
        """The one file of rows that gives all the inputs."""
        paths = list(map(Path, self.arguments))
        return paths[0] if len(paths) == 1 and is_table(paths[0]) and paths[0].exists() else None

    def _whole_table(self, argument: str, graph: Graph) -> dict[str, Any]:
        """It gives the input that it is assigned to, or those that no other argument is."""
        named = {
            v: a[len(v.name) + 1 :]
            for v in graph.inputs
            for a in self.arguments
            if a.startswith(f"{v.name}=")
        }
        own = [value for value in named if argument == f"{value.name}={named[value]}"]
        if not is_table(path := Path(named[own[0]] if own else argument)):
            return {}
        from onnxjit.tools.tables import read_table

        inputs = own or [value for value in graph.inputs if value not in named]
        if not (blocks := [feeds for feeds, _ in read_table(path, inputs, self.delimiter)]):
            raise InputError(f"{str(path)!r} has no rows")
        return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def _read(argument: str, graph: Graph, inputs: Mapping[str, Value]) -> dict[str, Any]:
    # A name may hold "=" too, so the longest one that fits is meant.
    name = max((n for n in inputs if argument.startswith(f"{n}=")), key=len, default=None)
    if name is not None:
        return {name: _value(argument[len(name) + 1 :], inputs[name])}
    path = Path(argument)
    if path.is_dir():
        return read_data_set(path, "input", [*graph.inputs, *graph.defaults])
    if "=" in argument and not path.exists():
        raise unknown_name("input", argument.rpartition("=")[0], inputs)
    arrays = read_arrays(path)
    if len(arrays) == len(graph.inputs) == 1:
        return dict(zip([graph.inputs[0].name], arrays.values(), strict=True))
    if "" in arrays:
        raise InputError(f"say which input {argument!r} is for, as NAME=FILE")
    return arrays


def _value(text: str, input: Value) -> Any:
    if Path(text).suffix.lower() in (".npy", ".npz", ".pb"):
        arrays = read_arrays(Path(text), input.type)
        if len(arrays) != 1 and input.name not in arrays:
            raise InputError(f"{text!r} has several arrays, and none is named {input.name!r}")
        return arrays.get(input.name, next(iter(arrays.values())))
    try:
        literal = text if input.dtype == STRING and text[:1] != "[" else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise InputError(f"{text!r} is not an .npy, .npz or .pb file, nor a literal") from None
    if isinstance(literal, int | float | str):
        for _ in range(input.rank or 0):
            literal = [literal]
    return literal
