"""Matching a caller's arguments to a model's inputs, and converting them."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from onnxjit.compiler.dims import Expr
from onnxjit.compiler.errors import InputError
from onnxjit.compiler.ir import Value
from onnxjit.compiler.types import DType, TensorType, is_float


def by_name(
    inputs: Sequence[Value], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    if len(args) > len(inputs):
        names = ", ".join(repr(value.name) for value in inputs)
        raise InputError(f"got {len(args)} arguments for {len(inputs)} inputs ({names})")
    feeds = {value.name: arg for value, arg in zip(inputs, args, strict=False)}
    if twice := feeds.keys() & kwargs.keys():
        raise InputError(f"input {min(twice)!r} is given both by position and by name")
    return {**feeds, **kwargs}


def unknown_name(kind: str, name: str, known: Collection[str]) -> InputError:
    nearest = difflib.get_close_matches(str(name), known, n=1)
    hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
    return InputError(f"the model has no {kind} {name!r}{hint}")


def convert_feeds(inputs: Mapping[str, Value], feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Each feed as an array of its input's dtype, with its shape checked."""
    converted: dict[str, Any] = {}
    sizes: dict[Expr, tuple[int, str]] = {}
    for name, feed in feeds.items():
        if name not in inputs:
            raise unknown_name("input", name, inputs)
        converted[name] = _convert(inputs[name], feed)
        _check_shape(inputs[name], converted[name], sizes)
    return converted


def _mismatch(value: Value, array: Any, reason: str = "") -> InputError:
    given = TensorType(array.dtype, array.shape)
    return InputError(f"input {value.name!r} must be {value.type}, but is {given}{reason}")


def _convert(value: Value, feed: Any) -> Any:
    try:
        array = feed if isinstance(feed, jax.Array) else np.asarray(feed)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"input {value.name!r} must be {value.type}: {error}") from error
    wanted = array.dtype if value.dtype is None else value.dtype
    if array.dtype == wanted:
        return array
    literal = isinstance(feed, list | tuple | int | float) and not isinstance(feed, np.generic)
    if not (literal and array.size == 0) and not _is_expected(array.dtype, wanted, literal):
        raise _mismatch(value, array)
    if wanted.kind in "iu" and not np.can_cast(array.dtype, wanted) and array.size:
        # Under the caller's trace, there are no values to look at.
        if isinstance(array, jax.core.Tracer):
            raise _mismatch(value, array, ", which may not fit")
        if not np.iinfo(wanted).min <= int(array.min()) <= int(array.max()) <= np.iinfo(wanted).max:
            raise _mismatch(value, array, ", with values that do not fit")
    return array.astype(wanted)


def _is_expected(given: DType, wanted: DType, literal: bool) -> bool:
    """Whether a person would expect this conversion. Python's own numbers have no width."""
    if wanted.kind in "iu":
        return given.kind in "iu"
    if not is_float(wanted):
        return False
    if not is_float(given):
        return literal and given.kind in "iu"
    return literal or wanted.itemsize >= 4


def _check_shape(value: Value, array: Any, sizes: dict[Expr, tuple[int, str]]) -> None:
    if value.shape is None:
        return
    if len(value.shape) != array.ndim:
        raise _mismatch(value, array)
    for dim, size in zip(value.shape, array.shape, strict=True):
        if isinstance(dim, int):
            if dim != size:
                raise _mismatch(value, array)
            continue
        first, owner = sizes.setdefault(dim, (size, value.name))
        if first != size:
            raise _mismatch(value, array, f", and {dim} is {first} in input {owner!r}")
