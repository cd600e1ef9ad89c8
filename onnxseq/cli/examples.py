"""An example input for `export`, from an .npz file or from shapes."""

from __future__ import annotations

import math
import re
from typing import Any

import numpy as np

from onnxseq.analysis.inputs import MAX_ELEMENTS
from onnxseq.errors import Error
from onnxseq.files import read_arrays
from onnxseq.model.signature import LENGTHS_SUFFIX, MAX_TABLE_DEPTH
from onnxseq.ragged import Ragged

_SHAPE = re.compile(r"(?:(float32|float64|int32|int64):)?(\d{1,9}(?:x\d{1,9}){0,15})")
_FORM = "a shape such as 2x5 or int64:2x5, or a table of them such as {7x3,4x3}"


def from_shapes(texts: list[str]) -> Any:
    """Filled with ones, which are valid ids too."""
    # Outside braces, 2,5 is a shape too.
    text = ",".join(part if "{" in part else part.replace(",", "x") for part in texts)
    text = re.sub(r"\s", "", text).lower()
    tables: list[list[Any]] = [[]]
    room, previous = MAX_ELEMENTS, ","
    for token in re.findall(r"[{},]|[^{},]+", text):
        starts_entry = token not in ("}", ",")
        if starts_entry != (previous in ("{", ",")):
            raise Error(f"expected {_FORM}, got {text!r}")
        if token == "{" and len(tables) < MAX_TABLE_DEPTH:
            tables.append([])
        elif token == "}" and len(tables) > 1:
            tables[-2].append(tables.pop())
        elif match := _SHAPE.fullmatch(token):
            shape = [int(size) for size in match[2].split("x")]
            if (room := room - math.prod(max(size, 1) for size in shape)) < 0:
                raise Error(f"an example of shape {token} is too large. A small one will do")
            tables[-1].append(np.ones(shape, match[1] or "float32"))
        elif token != ",":
            raise Error(f"expected {_FORM}, got {token!r}")
        previous = token
    if len(tables) > 1 or previous == "," or len(tables[0]) != len(texts):
        raise Error(f"expected {_FORM}, got {text!r}")
    return tables[0] if len(texts) > 1 else tables[0][0]


def from_npz(path: str) -> Any:
    """The array `input`, or the table `input.0`, `input.1.0` and so on. Failing that, all arrays
    in their order, where `x` and `x_lengths` are one ragged batch."""
    arrays = read_arrays(path)
    named = {
        tuple(map(int, name.split(".")[1:])): array
        for name, array in arrays.items()
        if re.fullmatch(rf"input(\.\d{{1,9}}){{0,{MAX_TABLE_DEPTH}}}", name)
    }
    if named and "input" + LENGTHS_SUFFIX not in arrays:
        return _nested(named, path)
    entries = [
        Ragged(array, arrays[name + LENGTHS_SUFFIX]) if name + LENGTHS_SUFFIX in arrays else array
        for name, array in arrays.items()
        if not (name.endswith(LENGTHS_SUFFIX) and name.removesuffix(LENGTHS_SUFFIX) in arrays)
    ]
    if not entries:
        raise Error(f"{path} holds no arrays")
    return entries if len(entries) > 1 else entries[0]


def _nested(arrays: dict[tuple[int, ...], np.ndarray], path: str) -> Any:
    if list(arrays) == [()]:
        return arrays[()]
    entries: dict[int, dict[tuple[int, ...], np.ndarray]] = {}
    for place, array in arrays.items():
        entries.setdefault(place[0] if place else -1, {})[place[1:]] = array
    if sorted(entries) != list(range(len(entries))):
        raise Error(f"{path}: expected a table's entries to be numbered from 0, without gaps")
    return [_nested(entries[index], path) for index in range(len(entries))]
