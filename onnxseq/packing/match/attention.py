"""What `pack` knows of one attention, however the model spells it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import Size, fixed
from onnxseq.analysis.dataflow import SHUT
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Layout, Sizes, factors
from onnxseq.errors import Left
from onnxseq.model.for_training import idle_ratio
from onnxseq.packing.match.formulas import Formula, Grid, values_of
from onnxseq.packing.match.masking import Masking, Term
from onnxseq.packing.match.operands import Scale
from onnxseq.packing.match.packable import Packable

UNLIKE = "its queries, keys and values differ in shape"

Read = tuple[ir.Value, Layout]


class Relative(NamedTuple):
    """The product of a query, or of a key, with a row of a table.

    Their distance picks the row, which is `buckets + offset`. Without buckets, the key's position
    does. Heads may share a row.
    """

    table: Read  # whose rows are "N"
    rows: Size
    buckets: Formula | None
    scale: Scale  # of the table
    offset: Size | None = None  # None where a negative row counts from the end
    #: Weights, each with its sign, that the query gets for this product alone.
    biases: Sequence[tuple[ir.Value, int]] = ()


class Cache(NamedTuple):
    """Earlier keys, or values."""

    past: ir.Value | None
    present: ir.Value | None  # with the new ones after them
    layout: Layout  # of both


@dataclass(eq=False, kw_only=True)
class FoundAttention(Packable):
    """It `reads` its queries, and its keys and values too unless they are of another batch."""

    heads: int
    key_heads: int
    head_size: int
    scale: Scale
    terms: Sequence[Term]
    masking: Masking
    cap: float = 0.0
    relative: Sequence[Relative | None] = (None, None)  # of the queries, and of the keys
    crossed: Sequence[Read] = ()  # the keys and values of another batch
    caches: Sequence[Cache] = ()
    inner: Sequence[ir.Node] = ()
    passed: Sequence[ir.Node] = ()  # the views and repeats after what it reads
    weights: Sequence[ir.Value | None] = ()  # with which a fused node projects
    sizes: Sizes = field(init=False)
    #: Whether no mask shuts out the padding, but no query looks at a later step.
    only_looks_back: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.layouts = [*self.layouts, *[None] * (len(self.node.outputs) - 1)]
        self.sizes = {"B": self.grid.batch, "T": self.grid.queries}

    @property
    def grid(self) -> Grid:
        return self.masking.grid

    @property
    def covers(self) -> Sequence[ir.Node]:
        return self.inner

    @property
    def dropout(self) -> float | None:
        """The share of its weights that training drops."""
        return 1 - math.prod(1 - (idle_ratio(node) or 0) for node in self.inner) or None

    @property
    def gains_when_whole(self) -> bool:
        """Whether our operator saves work even if every position is computed."""
        return self.masking.gate.has_window and not isinstance(self, StaysPadded)

    @property
    def givers(self) -> list[ir.Value]:
        """The values that say which positions it looks at."""
        return list(self.masking.values)

    @property
    def whole_inputs(self) -> Sequence[ir.Value | None]:
        values: list[ir.Value | None] = [factor for factor, _ in self.scale.factors]
        values += [cache.past for cache in self.caches]
        for term in filter(None, self.relative):
            values += [term.table[0], *values_of(term.buckets), *(x for x, _ in term.scale.factors)]
            values += [x for x, _ in term.biases]
        return [*values, *self.weights]

    def told_by(self, facts: Facts) -> frozenset[ir.Value]:
        """The inputs from which its masks are made."""
        values = (*(term.value for term in self.terms), *self.weights)
        return frozenset().union(*(facts.sources(x) for x in values if x))

    def ignored_in_run(self, facts: Facts) -> np.ndarray:
        """`bool[batch, keys]`: those that no query looked at."""
        seen = {name: facts.seen(size) for name, size in self.grid.sizes.items()}
        shut = np.zeros((seen["B"], 1, 1, seen["K"]), bool)
        for how, value, layout, number, _ in self.terms:
            if value is None or (array := facts.observed(value)) is None:
                continue
            rows, queries, keys = (seen[s] if s in factors(layout) else 1 for s in "BQK")
            array = array.reshape(rows, -1, queries, keys)
            if how == "add":
                shut = shut | (array.astype(float) * number <= SHUT)
            elif how in ("fill if", "fill unless"):
                shut = shut | (array == (how == "fill if"))
            elif number <= SHUT:
                shut = shut | (array <= (0 if how == "key mask" else np.arange(seen["K"])))
        return np.asarray(shut.all((1, 2)))


@dataclass(eq=False, kw_only=True)
class StaysPadded(FoundAttention):
    """Its own nodes go on running on padded tensors, and everything around them is packed."""

    why: str


def term_of(
    how: Any, value: ir.Value, scores: Layout, number: float, facts: Facts, sizes: Sizes
) -> Term:
    shape = facts.shape(value)
    if shape is None or (layout := layouts.of_operand(shape, scores, sizes)) is None:
        raise Left("what it adds to its scores does not have one entry for each key")
    return Term(how, value, layout, number)


def fixed_size(size: Size) -> int:
    if not (count := fixed(size)):
        raise Left("the number or the size of its heads varies")
    return count
