"""Builds an attention's masks and biases from their rules, for the padded batch."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.dataflow import SHUT
from onnxseq.analysis.facts import Facts
from onnxseq.graph import checks
from onnxseq.graph.building import (
    BOOL,
    FLOAT,
    INT64,
    Op,
    constant,
    count_to,
    full,
    typed,
    vector,
)
from onnxseq.model.editor import copy_of
from onnxseq.model.nodes import kind
from onnxseq.ops.attention.body import LOWEST
from onnxseq.packing.frame import arranged
from onnxseq.packing.match.formulas import Distance, Formula, Given, Grid, values_of
from onnxseq.packing.match.gates import Flag, Gate
from onnxseq.packing.match.masking import Masking, Step
from onnxseq.packing.measures import Measures

_FAR = 2**30  # steps. OpenVINO adds in 32 bits.
_OPEN = SHUT / 2  # A query sees no shut key if it has one with a bias above this.


class Masks:
    """Tensors are `[batch, heads, queries, keys]`, with 1 for what they do not vary along.

    A table has its distances, the query's position less the key's, in place of the keys. Layers
    with the same masks share their nodes.
    """

    def __init__(self, op: Op, facts: Facts, measure: Measures, grid: Grid) -> None:
        self.op, self.facts, self.measure, self.grid = op, facts, measure, grid
        self.sizes = {name: measure(size) for name, size in grid.sizes.items()}
        self.value, self.bias = functools.cache(self._value), functools.cache(self._bias)
        self.flags, self.table = functools.cache(self._flags), functools.cache(self._table)

    def by_step(self, gate: Gate, axis: str) -> ir.Value | None:
        """The flags of the queries, "Q", or of the keys, "K", as `bool[batch, steps]`."""
        if not (own := gate.along(axis)).flags:
            return None
        return self._spread(self.op.Squeeze(self.flags(own), [1, 3 if axis == "Q" else 2]), axis)

    def window(self, gate: Gate, positions: ir.Value) -> list[ir.Value]:
        """The first key that it leaves open to queries at `positions`, and the end of those."""
        op, keys = self.op, self.op.Squeeze(self.sizes["K"])
        own = op.Add(positions, op.Squeeze(self.measure(self.grid.past)))
        bounds = (np.clip(bound, -_FAR, _FAR) for bound in (gate.low, gate.high + 1))
        first, end = (op.Max(op.Min(op.Add(own, int(bound)), keys), 0) for bound in bounds)
        return [first, op.Max(first, end)]

    def seen(self, masking: Masking) -> ir.Value:
        """`bool[batch, keys]`: those that some query may look at."""
        op, flags = self.op, self.by_step(masking.gate, "K")
        if (bias := self.bias(masking.bias)) is None:
            return flags or self._spread(constant(op, True), "K")
        # Not Greater, since a NaN spoils its row in the source too.
        seen = op.Not(op.LessOrEqual(op.ReduceMax(bias, [1, 2], keepdims=0), SHUT))
        return self._spread(seen if flags is None else op.And(seen, flags), "K")

    def blind_rows(self, masking: Masking, asking: ir.Value | None) -> ir.Value:
        """`bool[batch, 1]`: whether a query has every key shut, and so looks at the padding too.

        `asking`, `bool[batch, queries]`, says which queries count.
        """
        op, blind = self.op, self._spread(self._blind(masking), "Q")
        blind = blind if asking is None else op.And(blind, asking)
        steps = masking.bias
        mild = [step.how == "set" and step.number > LOWEST for step in steps]
        if any(mild) and len({(step.how, step.number) for step in steps[np.argmax(mild) :]}) > 1:
            # Such a query weighs replaced scores against others, which no bias can express.
            expected = "an open key for each query that is not padding"
            blind = checks.zeros_unless(op, blind, "Attention", expected)
        return op.Cast(op.ReduceSum(op.Cast(blind, to=INT64), [1]), to=BOOL)

    def _blind(self, masking: Masking) -> ir.Value:
        op, gate, bias = self.op, masking.gate, self.bias(masking.bias)
        if bias is not None and masking.is_square:
            return op.Less(
                op.ReduceMin(op.ReduceMax(bias, [3], keepdims=0), [1], keepdims=0), _OPEN
            )
        good = flags = self.by_step(gate, "K") or self._spread(constant(op, True), "K")
        if bias is not None:
            good = op.And(good, op.Not(op.Less(op.ReduceMin(bias, [1, 2], keepdims=0), _OPEN)))
        sees = self._has_any(gate, good)
        if (table := self.table(masking.by_distance)) is not None:
            # If a distance can shut a key, a query can count only on the one at its own position.
            own = op.Gather(table, op.Squeeze(self._reach), axis=1)
            is_mild, is_own_open = (
                op.Greater(op.ReduceMin(x, keepdims=0), _OPEN) for x in (table, own)
            )
            sees_itself = op.And(self._has_any(gate.both(Gate((), 0, 0)), good), is_own_open)
            sees = op.Or(op.And(sees, is_mild), sees_itself)
        if masking.fill == -math.inf and gate != Gate():  # With every key at -inf, none counts.
            return op.And(op.Not(sees), self._has_any(gate, flags))
        return op.Not(sees)

    def _has_any(self, gate: Gate, keys: ir.Value) -> ir.Value:
        """For each query, whether the gate lets it look at one of `keys`."""
        op, counts = self.op, self.op.Cast(keys, to=INT64)
        if gate.has_window:
            before = counts_before(op, counts)
            bounds = self.window(gate, count_to(op, self.sizes["Q"]))
            found = op.Less(*(op.Gather(before, bound, axis=1) for bound in bounds))
        else:
            found = op.Greater(op.ReduceSum(counts, [1]), 0)
        return found if (own := self.by_step(gate, "Q")) is None else op.And(found, own)

    def _spread(self, flags: ir.Value, axis: str) -> ir.Value:
        y = self.op.Expand(flags, vector(self.op, self.sizes["B"], self.sizes[axis]))
        return typed(y, BOOL, None, None)

    def _bias(self, steps: tuple[Step, ...]) -> ir.Value | None:
        if not steps:
            return None
        op, (how, number, formula, gate), before = self.op, steps[-1], self.bias(steps[:-1])
        zero = constant(op, 0, FLOAT)
        if how == "clamp":
            y = op.Max(before, constant(op, number, FLOAT))
        elif how == "set":
            # Scores that were all replaced tie, as they do once the lowest float is added.
            y = op.Where(self.flags(gate), before or zero, constant(op, min(number, LOWEST), FLOAT))
        else:
            y = (
                self._added(steps[-1])
                if formula
                else op.Where(self.flags(gate), zero, constant(op, number, FLOAT))
            )
            y = y if before is None else op.Add(before, y)
        axes = frozenset().union(*(step.axes for step in steps))
        if "K" not in axes:
            y = op.Expand(y, vector(op, 1, 1, 1, self.sizes["K"]))
        return typed(y, FLOAT, *(None if axis in axes else 1 for axis in "BHQ"), None)

    def _added(self, step: Step) -> ir.Value:
        y = self.value(step.formula)
        return y if step.number == 1 else self.op.Mul(y, constant(self.op, step.number, FLOAT))

    def _table(self, steps: Sequence[Step]) -> ir.Value | None:
        """`float32[heads or 1, distances]`"""
        if not steps:
            return None
        y = self.op.Squeeze(functools.reduce(self.op.Add, map(self._added, steps)), [0, 2])
        return typed(y, FLOAT, None, None)

    def _flags(self, gate: Gate) -> ir.Value:
        op, flags = self.op, list(map(self._flag, gate.flags))
        if gate.has_window:
            positions = op.Unsqueeze(count_to(op, self.sizes["Q"]), [0, 1, 3])
            (first, end), keys = self.window(gate, positions), count_to(op, self.sizes["K"])
            flags += [op.GreaterOrEqual(keys, first), op.Less(keys, end)]
        return functools.reduce(op.And, flags or [full(op, vector(op, 1, 1, 1, 1), True, BOOL)])

    def _flag(self, flag: Flag) -> ir.Value:
        op, x = self.op, self.value(flag.formula)
        if flag.test in ("positive", "length"):
            least = count_to(op, self.sizes["K"]) if flag.test == "length" else 0
            return op.Greater(op.Cast(x, to=INT64), least)
        return op.Cast(x, to=BOOL) if flag.test == "nonzero" else op.Not(op.Cast(x, to=BOOL))

    def _value(self, formula: Formula) -> ir.Value:
        op = self.op
        if isinstance(formula, Given):
            x = self.facts.view(op, formula.value)
            return arranged(op, x, formula.layout, self.sizes, ("B", "", "Q", "K"))
        if isinstance(formula, Distance):
            x = (
                op.Mul(self._distances, -formula.slope)
                if formula.slope
                else constant(op, [[[[0]]]], INT64)
            )
            return op.Cast(op.Add(x, formula.offset), to=formula.dtype)
        if kind(formula.node) != "Gather":
            given = [None if x is None else self.value(x) for x in formula.operands]
            if kind(formula.node) == "DequantizeLinear":  # A copy aborts onnxruntime's optimiser.
                x, scale, *zero = (op.Cast(x, to=FLOAT) for x in given if x)
                return op.Mul(op.Sub(x, *zero) if zero else x, scale)
            if kind(formula.node) == "Clip":
                given[1:] = [x and op.Squeeze(x) for x in given[1:]]
            return copy_of(op, formula.node, given)[0]
        table, indices = formula.operands
        rows = op.Flatten(self.facts.view(op, values_of(table)[0]), axis=1)
        return op.Unsqueeze(
            op.Transpose(op.Gather(rows, op.Reshape(self.value(indices), [-1]))), [0, 2]
        )

    @functools.cached_property
    def _reach(self) -> ir.Value:
        return self.op.Max(self.sizes["Q"], self.sizes["K"])

    @functools.cached_property
    def _distances(self) -> ir.Value:
        """The spare ones repeat the outermost that occur, beyond which the source may fail."""
        op, reach, past = self.op, self.op.Squeeze(self._reach), self.measure(self.grid.past)
        every = op.Range(op.Neg(reach), op.Add(reach, 1), 1)
        lowest = op.Min(op.Sub(op.Add(past, 1), self.sizes["K"]), 0)
        highest = op.Max(op.Add(past, op.Sub(self.sizes["Q"], 1)), 0)
        return op.Unsqueeze(op.Min(op.Max(every, lowest), highest), [0, 1, 2])


def counts_before(op: Op, counts: ir.Value) -> ir.Value:
    """Of `int64[batch, steps]`: the sum before each step, and before the end."""
    return op.CumSum(op.Pad(counts, [0, 1, 0, 0]), 1)
