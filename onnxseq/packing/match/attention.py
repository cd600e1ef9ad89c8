"""What `pack` knows of one attention, however the model spells it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.algebra import Size, fixed
from onnxseq.analysis.dataflow import SHUT
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Sizes
from onnxseq.errors import Left
from onnxseq.model.nodes import behind
from onnxseq.packing.match.packable import Packable

LOWEST = float(np.finfo(np.float32).min)


class Term(NamedTuple):
    """One thing that is done to the scores. Together they make the operator's bias."""

    how: Literal["add", "fill if", "fill unless", "key mask", "lengths", "clamp"]
    value: ir.Value
    fill: float = 0.0  # what it sets a score to or, for a key mask and lengths, adds


@dataclass
class FoundAttention(Packable):
    sizes: Sizes
    heads: int
    head_size: int
    scale: float
    #: Single numbers that may change, each with the power to which it multiplies the scores.
    factors: Sequence[tuple[ir.Value, int]]
    terms: tuple[Term, ...]
    inner: Sequence[ir.Node] = ()

    def __post_init__(self) -> None:
        self.layouts = [*self.layouts, *[None] * (len(self.node.outputs) - 1)]
        if not self.terms:
            raise Left("it has no mask, so every position counts")

    @property
    def covers(self) -> Sequence[ir.Node]:
        return self.inner

    @property
    def whole_inputs(self) -> Sequence[ir.Value | None]:
        return [factor for factor, _ in self.factors] if self.inner else self.node.inputs

    def ignored_in_run(self, facts: Facts) -> np.ndarray:
        """`bool[batch, steps]`: the keys that no query looked at."""
        batch, steps = (facts.seen(self.sizes[name]) for name in "BT")
        shut = np.zeros((batch, 1, 1, steps), bool)
        for how, value, fill in self.terms:
            array = facts.observed(value)
            assert array is not None
            if how in ("key mask", "lengths") and fill <= SHUT:
                keys = array <= 0 if how == "key mask" else np.arange(steps) >= array[:, None]
                shut = shut | keys[:, None, None]
            elif how in ("add", "fill if", "fill unless"):
                shut = shut | (array <= SHUT if how == "add" else array == (how == "fill if"))
        return np.asarray(shut.all((1, 2)))


def operand(facts: Facts, value: ir.Value, steps: Size) -> ir.Value:
    """A mask or a bias of the scores, not expanded further than it must be."""
    if facts.observed(value) is None:
        raise Left("what it adds to its scores is computed by the network")
    for candidate in (behind(value, "Expand", "Identity"), value):
        if (facts.shape(candidate) or [])[-1:] == [steps]:
            return candidate
    raise Left("what it adds to its scores does not have one entry for each key")


def fixed_size(size: Size) -> int:
    if not (count := fixed(size)):
        raise Left("the number or the size of its heads varies")
    return count
