"""The loss, its gradient and the alignment in standard operators, in float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxseq.graph import segments
from onnxseq.graph.building import (
    FLOAT,
    INT64,
    TO_THE_END,
    Op,
    count_to,
    dims,
    largest,
    shaped,
    vector,
    zeros_like,
)
from onnxseq.ops.scored import NOTHING
from onnxseq.ops.trellis import (
    DOUBLE,
    NEVER,
    Trellis,
    column,
    double,
    is_possible,
    log_add,
    widened,
    with_infinities,
)

#: From the three ways into each state, to its score and what to keep of the round.
Join = Callable[[Op, list[Value], Value], tuple[Value, Value]]


class Inputs(NamedTuple):
    x: Value
    lengths: Value
    targets: Value
    target_lengths: Value
    blank: Value


class _Sweep(NamedTuple):
    kept: Value  # a grid
    endings: list[Value]  # each sequence's score in its last state, and in the one before


class Lattice:
    """The states are the target's labels, with a blank before, between and after them.

    Every sequence has as many as the longest target needs. No path returns from the spare ones.
    """

    def __init__(self, op: Op, inputs: Inputs) -> None:
        self.op, self.inputs, self.trellis = op, inputs, Trellis(op, inputs.lengths)
        counts = vector(op, inputs.target_lengths, 0)  # Idle slots need a row, in an empty batch.
        self.width = op.Add(op.Mul(largest(op, counts), 2), 1)
        self.states, self.ends = count_to(op, self.width), column(op, op.Mul(counts, 2))
        is_label = op.And(op.Equal(op.Mod(self.states, 2), 1), op.Less(self.states, self.ends))
        places = op.Add(column(op, segments.starts_of(op, counts)), op.Div(self.states, 2))
        labels = vector(op, inputs.targets, inputs.blank)
        self.classes = op.Gather(labels, op.Where(is_label, places, -1))
        earlier = op.Gather(labels, op.Where(is_label, op.Sub(places, 1), -1))
        may_skip = op.And(op.Greater(self.states, 1), op.Not(op.Equal(self.classes, earlier)))
        self.skips = op.Where(may_skip, 0.0, double(op, NEVER))
        self.grids = [self.trellis.spread(x) for x in (self.trellis.owners, widened(op, inputs.x))]

    def loss(self, zero_infinity: bool) -> Value:
        op = self.op
        loss = op.Neg(with_infinities(op, log_add(op, *self._sweep(_summed).endings)))
        if zero_infinity:
            loss = op.Where(op.IsInf(loss), 0.0, loss)
        return shaped(op.Cast(loss, to=FLOAT), dims(self.inputs.lengths))

    def gradient(self, dy: Value, zero_infinity: bool) -> Value:
        op, trellis, sweep = self.op, self.trellis, self._sweep(_summed, keeps=True)

        def one_round(op: Op, later: Value, goes_on: Value, alpha: Value, *given: Value) -> list:
            owner, frame = given
            classes, skips = op.Gather(self.classes, owner), op.Gather(self.skips, owner)
            later = op.Where(goes_on, later, self._only(op, op.Gather(self.ends, owner)))
            ways = later, _shifted(op, later, -1), _shifted(op, op.Add(later, skips), -2)
            beta = log_add(op, *ways)
            shares = op.Softmax(op.Add(alpha, beta), axis=1)
            dx = op.ScatterElements(zeros_like(op, frame), classes, shares, axis=1, reduction="add")
            return [op.Add(beta, op.GatherElements(frame, classes, axis=1)), dx]

        grids = [trellis.goes_on, sweep.kept, *self.grids]
        _, shares = trellis.scan(one_round, [trellis.state(self.width)], grids, backwards=True)
        total, nan = log_add(op, *sweep.endings), double(op, np.nan)
        otherwise = op.Where(op.IsNaN(total), nan, 0.0) if zero_infinity else nan
        factors = op.Where(is_possible(op, total), op.Neg(op.Cast(dy, to=DOUBLE)), otherwise)
        dx = op.Mul(trellis.collect(shares), column(op, trellis.by_step(factors)))
        return shaped(op.Cast(dx, to=FLOAT), dims(self.inputs.x))

    def align(self) -> Value:
        op, trellis = self.op, self.trellis

        def best(op: Op, ways: list[Value], scores: Value) -> tuple[Value, Value]:
            stay, step, skip = ways
            near = op.Max(stay, step)
            moves = op.Where(op.Greater(skip, near), 2, op.Cast(op.Greater(step, stay), to=INT64))
            pointers = op.Cast(op.Max(op.Sub(self.states, moves), 0), to=ir.DataType.INT32)
            return op.Add(op.Max(near, skip), scores), pointers

        pointers, (in_blank, in_label) = self._sweep(best, keeps=True)
        ends = op.Mul(self.inputs.target_lengths, 2)
        finals = op.Max(op.Sub(ends, op.Cast(op.Greater(in_label, in_blank), to=INT64)), 0)
        states = trellis.collect(op.Squeeze(trellis.backtrack(pointers, finals), [2]))
        places = op.Add(op.Mul(trellis.owners, self.width), states)
        labels = op.Gather(op.Reshape(self.classes, [-1]), places)
        fits = op.Or(is_possible(op, in_blank), is_possible(op, in_label))
        return shaped(op.Where(trellis.by_step(fits), labels, NOTHING), dims(self.inputs.x)[:1])

    def _only(self, op: Op, state: Value | int) -> Value:
        return op.Where(op.Equal(self.states, state), 0.0, double(op, NEVER))

    def _sweep(self, join: Join, keeps: bool = False) -> _Sweep:
        op, trellis = self.op, self.trellis
        start = self._only(op, 0)

        def one_round(op: Op, before: Value, follows: Value, owner: Value, frame: Value) -> list:
            before, end = op.Where(follows, before, start), op.Gather(self.ends, owner)
            skipped = op.Add(_shifted(op, before, 2), op.Gather(self.skips, owner))
            scores = op.GatherElements(frame, op.Gather(self.classes, owner), axis=1)
            after, kept = join(op, [before, _shifted(op, before, 1), skipped], scores)
            endings = [op.GatherElements(x, end, axis=1) for x in (after, _shifted(op, after, 1))]
            return [after, op.ReduceSum(scores, [1], keepdims=0), *endings, *[kept] * keeps]

        _, sums, *results = trellis.scan(
            one_round, [trellis.state(self.width)], [trellis.follows, *self.grids]
        )
        sums = trellis.sums(trellis.collect(sums))
        zero_or_nan, has_frames = op.Sub(sums, sums), op.Greater(trellis.lengths, 0)
        never = double(op, NEVER)
        of_no_frames = op.Where(op.Equal(self.inputs.target_lengths, 0), 0.0, never), never
        endings = [
            op.Add(
                op.Where(has_frames, trellis.at_last_steps(op.Squeeze(grid, [2])), empty),
                zero_or_nan,
            )
            for grid, empty in zip(results, of_no_frames, strict=False)
        ]
        return _Sweep(results[-1], endings)


def _summed(op: Op, ways: list[Value], scores: Value) -> tuple[Value, Value]:
    alpha = op.Add(log_add(op, *ways), scores)
    return alpha, alpha


def _shifted(op: Op, scores: Value, by: int) -> Value:
    """Each state gets the score of the one that is `by` before it."""
    padded = op.Pad(scores, [0, max(by, 0), 0, max(-by, 0)], double(op, NEVER))
    return op.Slice(padded, [max(-by, 0)], [-by if by > 0 else TO_THE_END], [1])
