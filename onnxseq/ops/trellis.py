"""Dynamic programming over a ragged batch, for the portable bodies of CTC and the CRF."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx_ir as ir
from onnx_ir import Value

from onnxseq.graph import segments
from onnxseq.graph.building import (
    INT64,
    TO_THE_END,
    Op,
    cast,
    constant,
    count_to,
    dims,
    dtype_of,
    full,
    merge_leading,
    rank,
    shaped,
    subgraph,
    take_or_zero,
    vector,
)
from onnxseq.ops.rnn.grid import shared_rows

DOUBLE = ir.DataType.DOUBLE
#: Stands in for -inf, so that no difference is NaN. No sum of float32 scores comes near it.
NEVER = -1e200

#: From the states and one round's inputs, to the new states and that round's outputs.
Round = Callable[..., Sequence[Value]]


def double(op: Op, number: float) -> Value:
    return constant(op, number, DOUBLE)


def widened(op: Op, scores: Value) -> Value:
    """In float64, with `NEVER` for -inf and NaN for +inf."""
    x, never = op.Cast(scores, to=DOUBLE), double(op, NEVER)
    return op.Where(op.Less(x, never), never, op.Add(x, op.Sub(x, x)))


def with_infinities(op: Op, scores: Value) -> Value:
    return op.Where(op.Less(scores, double(op, NEVER / 2)), double(op, -np.inf), scores)


def is_possible(op: Op, scores: Value) -> Value:
    """False for NaN too."""
    return op.Greater(scores, double(op, NEVER / 2))


def log_add(op: Op, *terms: Value) -> Value:
    top = op.Max(*terms)
    return op.Add(top, op.Log(op.Sum(*(op.Exp(op.Sub(term, top)) for term in terms))))


def column(op: Op, x: Value) -> Value:
    return op.Unsqueeze(x, [-1])


def picked(op: Op, table: Value, indices: Value) -> Value:
    """One entry from the last axis of each row."""
    return op.Squeeze(op.GatherElements(table, column(op, indices), axis=-1), [-1])


class Trellis:
    """Sequences end to end in the rows of a grid, `[rounds, rows, ...]`, so that few slots idle.

    An idle slot holds zeros, so it has no step before or after it. A round replaces its state where
    a sequence begins, and never blends it, so a NaN stays in its own sequence.
    """

    def __init__(self, op: Op, lengths: Value) -> None:
        grid = shared_rows(op, lengths, gap=0, tiled=False)
        self.op, self.lengths, self.rows = op, lengths, grid.rows
        self._sources, self._slots = grid.sources(op), shaped(grid.slots(op), [None])
        self.owners = segments.owners_of(op, lengths)
        self.lasts = segments.last_steps(op, lengths)
        steps = count_to(op, op.Shape(self.owners))
        self.has_previous = op.Greater(steps, self.by_step(segments.starts_of(op, lengths)))
        self.has_next = op.Less(steps, self.by_step(self.lasts))
        self.follows, self.goes_on = (
            self.spread(column(op, flags)) for flags in (self.has_previous, self.has_next)
        )

    def by_step(self, per_sequence: Value) -> Value:
        return self.op.Gather(per_sequence, self.owners)

    def sums(self, per_step: Value) -> Value:
        """Of one number for each step, in each sequence."""
        zeros = full(self.op, self.op.Shape(self.lengths), 0, dtype_of(per_step))
        sums = self.op.ScatterElements(zeros, self.owners, per_step, reduction="add")
        return shaped(sums, dims(self.lengths))

    def holds_throughout(self, flags: Value) -> Value:
        return self.op.Equal(self.sums(self.op.Cast(flags, to=INT64)), self.lengths)

    def spread(self, per_step: Value) -> Value:
        return take_or_zero(self.op, per_step, self._sources)

    def collect(self, grid: Value) -> Value:
        return self.op.Gather(merge_leading(self.op, grid), self._slots)

    def at_last_steps(self, grid: Value) -> Value:
        """Zeros for an empty sequence."""
        slots = self.op.Gather(vector(self.op, self._slots, -1), self.lasts)
        return take_or_zero(self.op, merge_leading(self.op, grid), shaped(slots, [None]))

    def state(self, width: Value | int, dtype: ir.DataType = DOUBLE) -> Value:
        return shaped(full(self.op, vector(self.op, self.rows, width), 0, dtype), [None, None])

    def scan(
        self,
        one_round: Round,
        states: Sequence[Value],
        grids: Sequence[Value],
        *,
        backwards: bool = False,
    ) -> list[Value]:
        """The final states, then a grid for each further result of `one_round`."""
        op, count = self.op, len(states)

        def in_order(grid: Value) -> Value:
            if not backwards:
                return grid
            return shaped(op.Slice(grid, [-1], [-TO_THE_END], [0], [-1]), [None] * rank(grid))

        def trace(op: Op, *values: Value) -> list[Value]:
            results = [op.Identity(result) for result in one_round(op, *values)]
            return [shaped(result, [None] * rank(result)) for result in results]

        formals = [
            ir.val(f"in{i}", x.dtype, [None] * (rank(x) - (i >= count)))
            for i, x in enumerate((*states, *grids))
        ]
        body = subgraph(op, trace, formals)
        results = op.Scan(
            *states,
            *map(in_order, grids),
            body=body,
            num_scan_inputs=len(grids),
            _outputs=len(body.outputs),
        )
        for i, (result, each) in enumerate(zip(results, body.outputs, strict=True)):
            result.type = each.type
            shaped(result, [None] * (rank(each) + (i >= count)))
        return [*results[:count], *map(in_order, results[count:])]

    def backtrack(self, pointers: Value, finals: Value) -> Value:
        """The grid of states on the paths that end in `finals`, one for each sequence.

        `pointers` has, for each state, the state of the step before.
        """

        def one_round(op: Op, later: Value, goes_on: Value, final: Value, back: Value) -> list:
            state = op.Where(goes_on, later, final)
            return [cast(op, op.GatherElements(back, state, axis=1), INT64), state]

        grids = [self.goes_on, self.spread(column(self.op, self.by_step(finals))), pointers]
        return self.scan(one_round, [self.state(1, INT64)], grids, backwards=True)[1]
