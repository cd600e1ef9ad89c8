"""Sorts what is done to an attention's scores into the inputs of our operators."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.dataflow import MASK_FILL, SHUT
from onnxseq.analysis.layout import Layout
from onnxseq.errors import Left
from onnxseq.ops.attention.body import LOWEST
from onnxseq.packing.match.formulas import Formula, Given, Grid, values_of
from onnxseq.packing.match.gates import Flag, Gate
from onnxseq.packing.match.pairs import PairReader, Reading

_ABSORBING = -1e12  # No score changes a sum with it.


class Term(NamedTuple):
    """One thing that the source does to its scores."""

    how: Literal["add", "fill if", "fill unless", "key mask", "lengths", "window", "clamp"]
    value: ir.Value | None = None
    layout: Layout = ()  # of the value
    number: float = 1.0  # the factor of what it adds, or what a mask gives a shut key
    window: Gate = Gate()


class Step(NamedTuple):
    """Adds `number` times a formula; or, where a gate is shut, adds `number` or sets it."""

    how: Literal["add", "shut", "set", "clamp"]
    number: float
    formula: Formula | None = None
    gate: Gate = Gate()

    @property
    def axes(self) -> frozenset[str]:
        own = self.formula.axes if self.formula else frozenset("QK" * self.gate.has_window)
        return own.union(*(flag.axes for flag in self.gate.flags))

    @property
    def is_by_key(self) -> bool:
        return self.axes <= {*"BHK"}

    @property
    def is_by_distance(self) -> bool:
        return self.formula is not None and self.formula.axes - {"H"} == {"D"}


class Masking(NamedTuple):
    grid: Grid
    bias: tuple[Step, ...] = ()  # that make one tensor
    by_distance: tuple[Step, ...] = ()
    gate: Gate = Gate()  # It comes last.
    fill: float = -math.inf
    replaces: bool = False

    @property
    def is_square(self) -> bool:
        """Whether the bias has an entry for each query."""
        return not all(step.is_by_key for step in self.bias)

    @property
    def values(self) -> Iterator[ir.Value]:
        """Those of the model that it reads."""
        for step in (*self.bias, *self.by_distance, Step("shut", self.fill, gate=self.gate)):
            for formula in (step.formula, *(flag.formula for flag in step.gate.flags)):
                yield from values_of(formula)


def masking_of(terms: Sequence[Term], reader: PairReader, heads: int) -> Masking:
    read = [(term, _reading(term, reader, heads)) for term in terms]
    steps = [step for term, reading in read for step in _steps(term, reading)]
    is_coarse = any(_rounds_coarsely(*pair, reader) for pair in read)
    if not is_coarse and (masking := _as_rules(reader.grid, steps)) is not None:
        return masking
    whole = tuple(_whole_step(term, reading) for term, reading in read)
    # Keys at -inf cost nothing, even if the rest has to be a tensor.
    gate = Gate()
    for step in steps:
        if step.formula is None and step.number == -math.inf:
            gate = gate.both(step.gate._replace(flags=()))
        elif step.how in ("set", "clamp"):
            gate = Gate()
    return Masking(reader.grid, whole, gate=gate)


def _rounds_coarsely(term: Term, reading: Reading | None, reader: PairReader) -> bool:
    """A bias that is first added to a mask of -10,000 loses digits, which an empty row shows."""
    if reading is None or term.value is None or not reading.summands:
        return False
    seen = np.asarray(reader.facts.observed(term.value))
    return bool(((seen <= SHUT) & (seen > _ABSORBING)).any())


def _reading(term: Term, reader: PairReader, heads: int) -> Reading | None:
    if term.value is None:
        return None
    if reader.facts.observed(term.value) is None:
        raise Left("what it adds to its scores is computed by the network")
    if math.prod(axis.size for axis in term.layout) not in (1, heads):
        raise Left("what it adds to its scores is shared by some of its heads")
    return reader.read(term.value, term.layout)


def _steps(term: Term, reading: Reading | None) -> Iterator[Step]:
    if reading is None or term.how in ("key mask", "lengths"):
        yield _whole_step(term, reading)
    elif term.how == "add":
        yield from (_added(part, term.number) for part in reading.summands or (reading,))
    else:
        forms = reading.choice.forms() if reading.choice else []
        gates = (
            form.gate for form in forms if form.if_shut != form.if_open == (term.how != "fill if")
        )
        gate = next(gates, None)
        yield _whole_step(term, reading) if gate is None else Step("set", term.number, gate=gate)


def _added(reading: Reading, factor: float) -> Step:
    step = Step("add", factor, reading.formula)
    for form in reading.choice.forms() if reading.choice and not step.is_by_key else ():
        with np.errstate(over="ignore"):
            fill = float(np.float32(factor) * np.float32(form.if_shut))
        if form.if_open == 0 and (fill <= MASK_FILL or form.gate == Gate()):
            return Step("shut", fill, gate=form.gate)
    return step


def _whole_step(term: Term, reading: Reading | None) -> Step:
    """As the source has it, without a search for its rule."""
    if reading is None:
        return Step("clamp" if term.how == "clamp" else "shut", term.number, gate=term.window)
    formula = reading.formula
    if "D" in formula.axes:
        assert term.value is not None
        formula = Given(term.value, term.layout)
    if term.how == "add":
        return Step("add", term.number, formula)
    if term.how in ("key mask", "lengths"):
        flag = Flag(formula, "positive" if term.how == "key mask" else "length")
        return Step("shut", term.number, gate=Gate((flag,)))
    flag = Flag(formula, "zero" if term.how == "fill if" else "nonzero")
    return Step("set", term.number, gate=Gate((flag,)))


def _as_rules(grid: Grid, steps: Sequence[Step]) -> Masking | None:
    """None unless the operator then gives the same, also to a query that has every key shut."""
    steps = [step for step in steps if step.how != "shut" or step.gate != Gate()]
    by_distance = tuple(step for step in steps if step.is_by_distance)
    for place, step in enumerate(steps):
        is_mild = step.how == "set" and step.number > LOWEST
        if is_mild and any(later.is_by_distance for later in steps[place:]):
            return None
    steps = [step for step in steps if not step.is_by_distance]
    if all(step.is_by_key for step in steps):
        return Masking(grid, tuple(steps), by_distance)
    steps = _merged(steps)
    ruled = [place for place, step in enumerate(steps) if not step.is_by_key]
    main, before, after = steps[ruled[0]], steps[: ruled[0]], steps[ruled[0] + 1 :]
    if len(ruled) > 1 or main.formula is not None or not main.gate.is_rule:
        return None
    if any(step.how in ("set", "clamp") for step in after):
        return None
    if main.how == "set" and after and (before or main.number > LOWEST):
        return None
    replaces = main.how == "set" and not after
    return Masking(grid, (*before, *after), by_distance, main.gate, main.number, replaces)


def _merged(steps: Sequence[Step]) -> list[Step]:
    """Masks in a row are one if a key that both shut gets no lower than a key that one does."""
    ruled = [step for step in steps if not step.is_by_key]
    is_lowest = all(step.how == "shut" and step.number <= LOWEST for step in ruled)
    if is_lowest and steps[-1].how == "clamp" and all(step.how != "set" for step in steps):
        # Whatever else is added, the clamp leaves a key that they shut at the lowest float.
        others = [step for step in steps if step.is_by_key]
        steps = others * bool(others[1:]) + [Step("set", LOWEST, gate=step.gate) for step in ruled]
    merged = [steps[0]]
    for step in steps[1:]:
        previous = merged[-1]
        are_masks = {previous.how, step.how} <= {"shut", "set"} and previous.number == step.number
        absorbs = step.how == "set" and (previous.how == "set" or step.number == LOWEST)
        if are_masks and (absorbs or step.number == -math.inf):
            merged[-1] = previous._replace(gate=previous.gate.both(step.gate))
        else:
            merged.append(step)
    return merged
