"""Masks as rules: flags of keys, flags of queries, and a window of distances."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

if TYPE_CHECKING:
    from onnxseq.packing.match.formulas import Formula

_OPPOSITES: dict[str, Any] = {"nonzero": "zero", "zero": "nonzero"}


class Flag(NamedTuple):
    """With `length`, the formula counts the keys that pass."""

    formula: Formula
    test: Literal["nonzero", "zero", "positive", "length"] = "nonzero"

    @property
    def axes(self) -> frozenset[str]:
        return self.formula.axes | ({"K"} if self.test == "length" else set())


class Gate(NamedTuple):
    """Open where every flag holds, and the key is from `low` to `high` steps after the query."""

    flags: tuple[Flag, ...] = ()
    low: float = -math.inf
    high: float = math.inf

    @property
    def has_window(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    @property
    def is_rule(self) -> bool:
        """Whether it needs no flag for each pair, or for each head."""
        return all(flag.axes <= {*"BK"} or flag.axes <= {*"BQ"} for flag in self.flags)

    def along(self, axis: str) -> Gate:
        """The flags of the queries, "Q", or the others."""
        return Gate(tuple(flag for flag in self.flags if ("Q" in flag.axes) == (axis == "Q")))

    def both(self, other: Gate) -> Gate:
        flags = tuple(dict.fromkeys((*self.flags, *other.flags)))
        return Gate(flags, max(self.low, other.low), min(self.high, other.high))

    def opposite(self) -> Gate | None:
        if len(self.flags) == 1 and not self.has_window and self.flags[0].test in _OPPOSITES:
            return Gate((Flag(self.flags[0].formula, _OPPOSITES[self.flags[0].test]),))
        if self.flags or math.isinf(self.low) == math.isinf(self.high):
            return None
        return Gate(low=self.high + 1) if math.isinf(self.low) else Gate(high=self.low - 1)


class Choice(NamedTuple):
    """A tensor that is one number where a gate is open, and another elsewhere."""

    gate: Gate
    if_open: Any
    if_shut: Any

    @classmethod
    def always(cls, number: Any) -> Choice:
        return cls(Gate(), number, number)

    def forms(self) -> list[Choice]:
        opposite = self.gate.opposite()
        return [self, *([Choice(opposite, self.if_shut, self.if_open)] if opposite else [])]


def combined(function: Callable[..., Any], choices: Sequence[Choice]) -> Choice | None:
    """The function of each entry, if that too depends only on whether all gates are open."""
    for forms in itertools.product(*(choice.forms() for choice in choices)):
        gates = list(dict.fromkeys(form.gate for form in forms if form.gate != Gate()))
        results = []
        for states in itertools.product((True, False), repeat=len(gates)):
            is_open = dict(zip(gates, states, strict=True))
            results.append(
                function(*(f.if_open if is_open.get(f.gate) else f.if_shut for f in forms))
            )
        if_open, *others = results
        if all(other == if_open for other in results):
            return Choice.always(if_open)
        if others and all(other == others[0] for other in others):
            gate = Gate()
            for own in gates:
                gate = gate.both(own)
            return Choice(gate, if_open, others[0])
    return None
