"""How to compute a mask or a bias again, for fewer entries than the model does.

The axes that a formula varies along are of "B", the batch, "H", the heads, "Q", the queries, "K",
the keys, and "D", the distance from a query to a key.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from onnxseq.analysis.algebra import Size
from onnxseq.analysis.layout import Layout, factors


class Grid(NamedTuple):
    """The sizes of an attention's scores."""

    batch: Size
    queries: Size
    keys: Size
    past: Size  # how many of the keys come from a cache, before those of the queries' own steps

    @property
    def sizes(self) -> dict[str, Size]:
        return {"B": self.batch, "Q": self.queries, "K": self.keys}


class Given(NamedTuple):
    """A value of the model, as it is."""

    value: ir.Value
    layout: Layout

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(part if isinstance(part, str) else "H" for part in factors(self.layout))


class Distance(NamedTuple):
    """`slope * (key position - query position) + offset`"""

    slope: int
    offset: int
    dtype: ir.DataType

    @property
    def axes(self) -> frozenset[str]:
        return frozenset("D" * bool(self.slope))


@dataclass(frozen=True, eq=False)
class Applied:
    """A node that works entry by entry, or a lookup in a table of weights, on other operands."""

    node: ir.Node
    operands: tuple[Formula | None, ...]
    axes: frozenset[str]

    @cached_property
    def values(self) -> tuple[ir.Value, ...]:
        return tuple(dict.fromkeys(x for operand in self.operands for x in values_of(operand)))


Formula = Given | Distance | Applied


def values_of(formula: Formula | None) -> tuple[ir.Value, ...]:
    """Those of the model that it reads."""
    if isinstance(formula, Applied):
        return formula.values
    return (formula.value,) if isinstance(formula, Given) else ()
