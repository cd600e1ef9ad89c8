"""A saved layer, in the form that both readers give."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxseq.errors import Error, printable
from onnxseq.nn.flow import Refusal

MAX_NESTING = 64
MAX_LAYERS = 20_000  # counting a layer each time that it is used
MAX_RANK = 16
GRAPH_INPUT = -1

_REQUIRED: Any = object()
_SHOWN = (
    *("nfeatures", "dimension", "dim", "pos", "index", "offset", "length", "size", "ndim"),
    *("nInputDims", "kW", "kH", "dW", "dH", "padW", "padH", "p", "lastOnly", "maskZero"),
)


class Damaged(Error):
    """What is wrong inside a file. Whoever opened it adds its name."""


class Wire(NamedTuple):
    """The output of an earlier node of a graph, or one entry of it, counted from 0."""

    node: int
    entry: int | None = None


class Node(NamedTuple):
    child: int | None  # None passes the input on
    inputs: list[Wire]  # several make a table


@dataclass(eq=False)
class Module:
    """Options go by Torch7's names. Weights are views of the file, in its own layout and type."""

    kind: str
    options: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    children: list[Module] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # of a graph, in running order

    def __str__(self) -> str:
        shown = []
        for name in _SHOWN:
            value = self.options.get(name)
            if isinstance(value, int | float):
                shown.append(f"{name}={value if isinstance(value, bool) else format(value, 'g')}")
            elif isinstance(value, np.ndarray) and value.ndim == 1 and len(value) <= MAX_RANK:
                shown.append(f"{name}={value.tolist()}")
        return printable(self.kind[:200]) + (f"({', '.join(shown)})" if shown else "")

    def walk(self, place: str = "") -> Iterator[tuple[str, Module]]:
        yield place, self
        for index, child in enumerate(self.children):
            yield from child.walk(f"{place}.{index}" if place else str(index))

    def number(self, name: str, default: Any = _REQUIRED) -> Any:
        value = self.options.get(name)
        if value is None and default is not _REQUIRED:
            return default
        if isinstance(value, bool) or not isinstance(value, int | float) or math.isnan(value):
            raise Refusal(f"expected the file to give {name} as a number")
        return value

    def integer(
        self, name: str, default: Any = _REQUIRED, least: int = -(2**31), most: int = 2**31
    ) -> Any:
        if (value := self.number(name, default)) is None:
            return None
        if not least <= value <= most or value % 1:
            raise Refusal(f"expected {name} to be an integer from {least} to {most}, got {value:g}")
        return int(value)

    def integers(self, name: str) -> list[int]:
        value = self.options.get(name)
        is_list = isinstance(value, np.ndarray) and value.ndim == 1 and value.dtype.kind == "i"
        if value is None or not is_list or not 0 < len(value) <= MAX_RANK:
            raise Refusal(f"expected the file to give {name} as 1 to {MAX_RANK} integers")
        return value.tolist()

    def flag(self, name: str, default: bool = False) -> bool:
        value = self.options.get(name)
        return default if value is None else value is not False


@dataclass
class Saved:
    """The content of a file."""

    framework: str
    format: str
    size: int  # in bytes
    model: Module | None
    model_key: str | None = None
    entries: dict[str, str] = field(default_factory=dict)  # a checkpoint's others, summarised
    problem: str = ""  # why there is no model


class Budget:
    """Shared references let a small file describe a tree without end."""

    def __init__(self) -> None:
        self._layers = 0

    def spend(self, depth: int) -> None:
        self._layers += 1
        if depth > MAX_NESTING:
            raise Damaged(f"layers contain themselves, or nest more than {MAX_NESTING} deep")
        if self._layers > MAX_LAYERS:
            raise Damaged(f"it has more than {MAX_LAYERS:,} layers")


def view(
    storage: np.ndarray, offset: int, sizes: Sequence[int], strides: Sequence[int]
) -> np.ndarray:
    """A tensor on a storage, without a copy. `offset` counts from 1, as in both formats."""
    if len(sizes) != len(strides) or len(sizes) > MAX_RANK or min([*sizes, *strides, 0]) < 0:
        raise Damaged("a tensor has impossible sizes or strides")
    if 0 in sizes:
        return storage[:0]
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    if offset < 1 or last > len(storage) or math.prod(sizes) >= 2**48:
        raise Damaged(f"a tensor of shape {list(sizes)} does not fit its storage of {len(storage)}")
    steps = [s * storage.itemsize if n > 1 else 0 for n, s in zip(sizes, strides, strict=True)]
    return np.lib.stride_tricks.as_strided(storage[offset - 1 :], sizes, steps, writeable=False)
