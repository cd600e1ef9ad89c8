"""Where a portable body puts each sequence in the `[steps, rows]` grid of a standard operator."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxseq.graph import segments
from onnxseq.graph.building import (
    INT64,
    TO_THE_END,
    Op,
    count_to,
    full,
    largest,
    reshape,
    size,
    vector,
)

# onnxruntime's matrix kernels are at full speed from about this many rows, and fewer, longer rows
# fill more evenly.
_ROWS_PER_TILE = 6


@dataclass(frozen=True)
class Grid:
    """Never less than one step and one row: onnxruntime aborts the process on less."""

    steps: ir.Value
    rows: ir.Value
    times: ir.Value  # of each real step
    owners: ir.Value  # the row of each real step

    def slots(self, op: Op) -> ir.Value:
        return op.Add(op.Mul(self.times, self.rows), self.owners)

    def sources(self, op: Op, usable: ir.Value | None = None) -> ir.Value:
        """For each slot, the step that fills it, or -1. Steps that are not `usable` fill none."""
        slots = self.slots(op)
        steps = count_to(op, op.Shape(slots))
        if usable is not None:
            steps = op.Where(usable, steps, -1)
        filled = op.ScatterElements(
            full(op, op.Mul(self.steps, self.rows), -1, INT64), slots, steps
        )
        return reshape(op, filled, vector(op, self.steps, self.rows), [None, None])


def one_row_each(op: Op, lengths: ir.Value, reverse: bool) -> Grid:
    owners = segments.owners_of(op, lengths)
    steps = count_to(op, op.Shape(owners))
    if reverse:
        times = op.Sub(op.Gather(segments.last_steps(op, lengths), owners), steps)
    else:
        times = op.Sub(steps, op.Gather(segments.starts_of(op, lengths), owners))
    return Grid(largest(op, lengths, 1), op.Max(size(op, lengths), 1), times, owners)


def shared_rows(op: Op, lengths: ir.Value, *, gap: int, tiled: bool) -> Grid:
    """Several sequences to a row, `gap` steps apart, without a loop and in O(batch log batch).

    The longest sequences open one row each. The others are poured into the room that is left, in
    two rounds, so that the shortest level out what the first round left uneven.
    """
    batch = size(op, lengths)
    spans = vector(
        op, op.Add(lengths, op.Min(lengths, gap)), 0
    )  # The 0 keeps every vector non-empty.
    count = op.Add(batch, 1)
    spans, order = op.TopK(spans, count, _outputs=2)
    total, longest = segments.total_of(op, spans), op.Max(op.Gather(spans, [0]), 1 + gap)
    rows = op.Max(op.Div(total, longest), 1)
    if tiled:
        several = _flag(op, op.Greater(rows, _ROWS_PER_TILE))
        rows = op.Sub(rows, op.Mul(op.Mod(rows, _ROWS_PER_TILE), several))

    loads = op.Slice(spans, [0], rows)
    row_of, offset_of = [count_to(op, rows)], [full(op, rows, 0, INT64)]
    half = op.Div(op.Add(rows, count), 2)
    level = op.Add(op.Div(total, rows), 1)
    for first, end in ((rows, half), (half, vector(op, TO_THE_END))):
        loads, row, offset = _pour(op, op.Slice(spans, first, end), loads, level)
        row_of.append(row)
        offset_of.append(offset)
    steps = op.Max(op.Sub(op.ReduceMax(loads, keepdims=1), gap), 1)

    # With nearly equal lengths, a row for each is the tighter fit.
    alone_rows, alone_steps = op.Max(batch, 1), op.Sub(longest, gap)
    share = op.Less(op.Mul(steps, rows), op.Mul(alone_steps, alone_rows))
    rank_of = op.Slice(segments.invert(op, order, count), [0], [-1])
    row = op.Where(share, op.Gather(vector(op, *row_of), rank_of), count_to(op, batch))
    offset = op.Mul(op.Gather(vector(op, *offset_of), rank_of), _flag(op, share))

    owners = segments.owners_of(op, lengths)
    shifts = op.Gather(op.Sub(offset, segments.starts_of(op, lengths)), owners)
    return Grid(
        steps=op.Where(share, steps, alone_steps),
        rows=op.Where(share, rows, alone_rows),
        times=op.Add(count_to(op, op.Shape(owners)), shifts),
        owners=op.Gather(row, owners),
    )


def _pour(
    op: Op, spans: ir.Value, loads: ir.Value, level: ir.Value
) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Deals `spans`, in order, to rows in proportion to their room below `level`.

    Returns the new loads, and each span's row and offset.
    """
    amount, starts = segments.total_of(op, spans), segments.starts_of(op, spans)
    room = op.CumSum(op.Max(op.Sub(level, loads), 0), 0)
    limits = op.Div(op.Mul(room, amount), op.Max(op.Gather(room, [-1]), 1))
    # A span goes to the row whose share holds its middle.
    ones = full(op, op.Shape(loads), 1, INT64)
    passed = op.ScatterElements(
        full(op, op.Add(amount, 1), 0, INT64), limits, ones, reduction="add"
    )
    middles = op.Add(starts, op.Div(spans, 2))
    row = op.Min(op.Gather(op.CumSum(passed, 0), middles), op.Sub(op.Shape(loads), 1))
    added = op.ScatterElements(op.Mul(loads, 0), row, spans, reduction="add")
    offset = op.Add(starts, op.Gather(op.Sub(loads, segments.starts_of(op, added)), row))
    return op.Add(loads, added), row, offset


def _flag(op: Op, condition: ir.Value) -> ir.Value:
    return op.Cast(condition, to=INT64)
