"""Reads a tensor with an entry for each query and key, to find the rule that it follows.

It goes back through the nodes that make the tensor. What it finds follows from them alone.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import Size, fixed, number
from onnxseq.analysis.dataflow import ARITHMETIC, SHUT
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Axis, Layout, factors
from onnxseq.graph.building import BOOL, FLOAT, INT64
from onnxseq.model.nodes import ELEMENTWISE, RESHAPES, attribute, kind, operands
from onnxseq.ops.attention.body import LOWEST
from onnxseq.packing.match.formulas import Applied, Distance, Formula, Given, Grid
from onnxseq.packing.match.gates import Choice, Flag, Gate, combined

_DEEPEST = 64  # nodes. Whatever lies further back is taken as it is.
_ON_NUMBERS: dict[str, Callable[..., Any]] = {
    **ARITHMETIC,
    "Max": np.maximum,
    "Min": np.minimum,
    "Xor": np.logical_xor,
    "Cast": np.asarray,
}
_HOLD_POSITIONS = (INT64, ir.DataType.INT32, FLOAT, ir.DataType.DOUBLE)
# Each as `sign * (a - b) + margin >= 0`, of whole numbers.
_ORDERS = {"GreaterOrEqual": (1, 0), "Greater": (1, -1), "LessOrEqual": (-1, 0), "Less": (-1, -1)}


class Line(NamedTuple):
    """`query * its position + key * its position + offset`. Positions count a cache's steps too."""

    query: int
    key: int
    offset: Size

    def times(self, factor: int) -> Line:
        return Line(*(factor * part for part in self))

    def plus(self, other: Line) -> Line:
        return Line(*map(operator.add, self, other))

    @property
    def is_distance(self) -> bool:
        return self.query == -self.key and fixed(self.offset) is not None


class Reading(NamedTuple):
    formula: Formula
    line: Line | None = None
    magnitude_of: Line | None = None
    choice: Choice | None = None
    nonzero: Gate | None = None  # of a product of masks
    summands: tuple[Reading, ...] = ()


class PairReader:
    def __init__(self, facts: Facts, grid: Grid) -> None:
        self.facts, self.grid, self.sizes = facts, grid, grid.sizes
        self._known: dict[tuple[ir.Value, Layout], Reading] = {}

    def read(self, value: ir.Value, layout: Layout, depth: int = 0) -> Reading:
        if (value, layout) not in self._known:
            given = Given(value, layout)
            found = self._steady(given) or (depth < _DEEPEST and self._made(given, depth + 1))
            found = found or Reading(given)
            if found.choice is None and self.facts.dtype(value) == BOOL:
                found = found._replace(choice=Choice(Gate((Flag(found.formula),)), True, False))
            self._known[value, layout] = found
        return self._known[value, layout]

    def _operand(self, value: ir.Value, result: Layout, depth: int) -> Reading | None:
        layout = layouts.of_operand(self.facts.dims(value), result, self.sizes)
        return None if layout is None else self.read(value, layout, depth)

    def _steady(self, given: Given) -> Reading | None:
        """A single number, or a mask that the model stores."""
        array, entries = self.facts.constant(given.value), self.facts.entries(given.value)
        if given.axes:
            return None if array is None else self._banded(given, array) or Reading(given)
        if array is None:
            is_whole = entries and self.facts.dtype(given.value) != BOOL
            return Reading(given, Line(0, 0, entries[0])) if entries and is_whole else None
        scalar = array.ravel()[0]
        is_whole = self.facts.literal(given.value) is not None and float(scalar).is_integer()
        line = Line(0, 0, number(scalar)) if is_whole else None
        return Reading(given, line, choice=Choice.always(scalar))

    def _made(self, given: Given, depth: int) -> Reading | None:
        facts, layout, node = self.facts, given.layout, given.value.producer()
        if node is None or any(x is not None and facts.shape(x) is None for x in node.inputs):
            return None
        name, x = kind(node), operands(node, 1)[0]
        if name in ("Expand", "Tile") or (name == "Slice" and self._keeps_all(node)):
            return self._operand(x, layout, depth)
        if name in RESHAPES:
            before = layouts.reshaped(layout, facts.dims(x), self.sizes)
            return None if before is None else self.read(x, before, depth)
        if name == "Transpose":
            before = layouts.before_transpose(layout, attribute(node, "perm"))
            return None if before is None else self.read(x, before, depth)
        is_dequantised = name == "DequantizeLinear" and facts.dtype(given.value) == FLOAT
        if name in ELEMENTWISE or (is_dequantised and not facts.dims(operands(node, 2)[1])):
            found = [x and self._operand(x, layout, depth) for x in node.inputs]
            is_read = all(f or x is None for f, x in zip(found, node.inputs, strict=True))
            return self._elementwise(given, node, found) if is_read else None
        makers: dict[str, Callable[[Given, ir.Node, int], Reading | None]] = {
            "Range": self._range,
            "ConstantOfShape": self._filled,
            "Gather": self._lookup,
            "Trilu": self._triangle,
            "Slice": self._corner,
        }
        return makers[name](given, node, depth) if name in makers else None

    def _keeps_all(self, node: ir.Node) -> bool:
        x, steps = operands(node, 5)[::4]
        is_forward = steps is None or np.all(self.facts.constant(steps) == 1)
        return bool(is_forward) and self.facts.dims(x) == self.facts.dims(node.outputs[0])

    def _range(self, given: Given, node: ir.Node, depth: int) -> Reading | None:
        start, _, delta = map(self.facts.entries, operands(node, 3))
        if start is None or delta != [1] or factors(given.layout) not in (["Q"], ["K"]):
            return None
        line = Line(0, 1, start[0]) if "K" in given.axes else Line(1, 0, start[0] - self.grid.past)
        return Reading(given, line)

    def _filled(self, given: Given, node: ir.Node, depth: int) -> Reading | None:
        fill = attribute(node, "value")
        scalar = np.float32(0) if fill is None else fill.numpy().ravel()[0]
        if not float(scalar).is_integer() or abs(scalar) > 2**24:
            return Reading(given, choice=Choice.always(scalar))
        formula = Distance(0, int(scalar), ir.DataType.from_numpy(scalar.dtype))
        return Reading(formula, Line(0, 0, number(int(scalar))), choice=Choice.always(scalar))

    def _lookup(self, given: Given, node: ir.Node, depth: int) -> Reading | None:
        """In a table with a number, or one for each head, in each row."""
        table, indices = operands(node, 2)
        count = len(self.facts.dims(indices))
        is_row = not any(axis.symbols for axis in given.layout[count:])
        if attribute(node, "axis", 0) or not self.facts.is_weight(table) or not is_row:
            return None
        found = self.read(indices, given.layout[:count], depth).formula
        if found.axes != {"D"}:
            return None
        axes = found.axes | Given(table, given.layout[count:]).axes
        return Reading(Applied(node, (Given(table, ()), found), axes))

    def _triangle(self, given: Given, node: ir.Node, depth: int) -> Reading | None:
        x, shift = operands(node, 2)
        entries = [number(0)] if shift is None else self.facts.entries(shift)
        inner, bound = self.read(x, given.layout, depth).choice, None
        if entries and given.layout[-2:] == (Axis("Q"), Axis("K")):
            bound = fixed(entries[0] - self.grid.past)
        if inner is None or bound is None:
            return None
        kept = Gate(low=bound) if attribute(node, "upper", 1) else Gate(high=bound)
        choices = [Choice(kept, True, False), inner]
        return Reading(given, choice=combined(lambda keeps, y: y if keeps else type(y)(0), choices))

    def _corner(self, given: Given, node: ir.Node, depth: int) -> Reading | None:
        """A stored mask for the most steps, cut to these."""
        value, starts = given.value, [number(0)] * len(given.layout)
        while (array := self.facts.constant(value)) is None and kind(value.producer()) == "Slice":
            value, firsts, _, axes, steps = operands(value.producer(), 5)  # type: ignore[arg-type]
            own, along = self.facts.entries(firsts), self.facts.constant(axes)
            if own is None or along is None or (steps and np.any(self.facts.constant(steps) != 1)):
                return None
            for axis, first in zip(along.tolist(), own, strict=True):
                starts[axis] += first
        expected = [self.grid.past if axis == Axis("Q") else 0 for axis in given.layout]
        return self._banded(given, array, is_cut=True) if starts == expected else None

    def _banded(
        self, given: Given, array: np.ndarray | None, is_cut: bool = False
    ) -> Reading | None:
        if array is None or factors(given.layout) != ["Q", "K"] or (self.grid.past and not is_cut):
            return None
        rows, columns = (array.shape[given.layout.index(Axis(axis))] for axis in "QK")
        if array.size != rows * columns:
            return None
        square = array.reshape(rows, columns)
        diagonals, inside = np.concatenate([square[:0:-1, 0], square[0]]), square[0, 0]
        band, others = (
            np.flatnonzero(diagonals == inside),
            np.unique(diagonals[diagonals != inside]),
        )
        is_mask = len(others) == 1 and (
            {inside, others[0]} == {0, 1} or min(inside, others[0]) <= SHUT
        )
        if not is_mask or np.ptp(band) >= len(band) or (square[1:, 1:] != square[:-1, :-1]).any():
            return None
        low = int(band[0]) - rows + 1 if band[0] else -math.inf
        high = int(band[-1]) - rows + 1 if band[-1] < len(diagonals) - 1 else math.inf
        return Reading(given, choice=Choice(Gate((), low, high), inside, others[0]))

    def _elementwise(self, given: Given, node: ir.Node, found: Sequence[Any]) -> Reading:
        name, dtype = kind(node), self.facts.dtype(given.value)
        formulas = tuple(reading and reading.formula for reading in found)
        if None in found:  # A Clip without a bound.
            return Reading(_applied(given, node, formulas))
        lines = [reading.line for reading in found]
        line = _line(name, lines) if dtype in _HOLD_POSITIONS else None
        choice = self._choice(node, found)
        if name in (*_ORDERS, "Equal") and None not in lines:
            difference = lines[0].plus(lines[1].times(-1))
            if difference.is_distance and difference.key:
                formulas = (_distance(difference, INT64), Distance(0, 0, INT64))
        if line and line.is_distance and line.key and dtype:
            return Reading(_distance(line, dtype), line)
        is_same = name == "Cast" and line is None and dtype in _HOLD_POSITIONS
        magnitude_of = lines[0] if name == "Abs" else found[0].magnitude_of if is_same else None
        summands: tuple[Reading, ...] = ()
        if name == "Add" and choice is None and {"Q", "K"} <= given.axes:
            summands = tuple(part for own in found for part in own.summands or (own,))
        elif name == "Where" and choice is None:
            summands = _filled_bias(given, *found)
        elif name == "Cast" and dtype == self.facts.dtype(operands(node, 1)[0]):
            return found[0]
        nonzero = _nonzero(found[0]).both(_nonzero(found[1])) if name == "Mul" else None
        return Reading(
            _applied(given, node, formulas), line, magnitude_of, choice, nonzero, summands
        )

    def _choice(self, node: ir.Node, found: Sequence[Reading]) -> Choice | None:
        name, choices = kind(node), [reading.choice for reading in found]
        if name in _ORDERS and (gate := _window(*_ORDERS[name], *found)) is not None:
            return Choice(gate, True, False) if gate != Gate() else Choice.always(True)
        dtype = self.facts.dtype(node.outputs[0])
        assert dtype is not None
        is_zero_test = name == "Equal" and choices[1] == Choice.always(0)
        if choices[0] is None and (is_zero_test or (name == "Cast" and dtype == BOOL)):
            choices[0] = Choice(_nonzero(found[0]), 1, 0)
        elif name == "Where" and choices[0] == Choice(_nonzero(found[2]), True, False):
            choices[2] = Choice.always(0)  # It is taken only where it is not true.
        function = _ON_NUMBERS.get(name)
        if function is None or None in choices or (len(choices) > 2 and name != "Where"):
            return None

        def typed(*numbers: Any) -> Any:
            with np.errstate(all="ignore"):
                return np.asarray(function(*numbers)).astype(dtype.numpy())[()]

        return combined(typed, list(filter(None, choices)))


def _applied(given: Given, node: ir.Node, formulas: tuple[Formula | None, ...]) -> Formula:
    """The value itself, unless the node can make less of it."""
    axes = frozenset[str]().union(*(formula.axes for formula in formulas if formula))
    is_smaller = axes - {"H"} == {"D"} or axes < given.axes
    return Applied(node, formulas, axes) if is_smaller else given


def _filled_bias(given: Given, mask: Reading, *sides: Reading) -> tuple[Reading, ...]:
    """A bias by distance, replaced by the lowest float where masked, is the sum of the two."""
    for is_kept, (bias, fill) in ((True, sides), (False, sides[::-1])):
        is_lowest = fill.choice and fill.choice.gate == Gate() and fill.choice.if_open <= LOWEST
        for form in mask.choice.forms() if mask.choice and is_lowest else ():
            if fill.choice and form[1:] == (is_kept, not is_kept) and "D" in bias.formula.axes:
                return bias, Reading(given, choice=Choice(form.gate, 0, fill.choice.if_open))
    return ()


def _distance(line: Line, dtype: ir.DataType) -> Distance:
    return Distance(line.key, int(line.offset), dtype)


def _nonzero(reading: Reading) -> Gate:
    return reading.nonzero or Gate((Flag(reading.formula),))


def _line(name: str, lines: Sequence[Any]) -> Line | None:
    if None in lines:
        return None
    if name in ("Cast", "Neg"):
        return lines[0].times(-1 if name == "Neg" else 1)
    if name in ("Add", "Sub"):
        return lines[0].plus(lines[1].times(-1 if name == "Sub" else 1))
    for line, other in (lines, lines[::-1]) if name == "Mul" else ():
        if not other.query and not other.key and (factor := fixed(other.offset)) is not None:
            return line.times(factor)
    return None


def _window(sign: int, margin: int, a: Reading, b: Reading) -> Gate | None:
    """Where `sign * (a - b) + margin >= 0`."""
    large, small = (a, b) if sign > 0 else (b, a)
    if large.line is None:
        return None
    # A magnitude is small enough where both of its signs are.
    sides = (
        [small.magnitude_of, small.magnitude_of.times(-1)] if small.magnitude_of else [small.line]
    )
    gate = Gate()
    for side in sides:
        if side is None:
            return None
        line = large.line.plus(side.times(-1)).plus(Line(0, 0, number(margin)))
        if line.is_distance and line.key:
            bound = -int(line.offset) / line.key
            gate = gate.both(
                Gate(low=math.ceil(bound)) if line.key > 0 else Gate(high=math.floor(bound))
            )
        elif not (line.query >= 0 and line.key >= 0 and line.offset.is_nonnegative):
            return None
    return gate
