"""Index arithmetic on ragged batches in standard operators, in time linear in the steps."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.graph.building import INT64, Op, count_to, dims, full, shaped


def total_of(op: Op, lengths: ir.Value) -> ir.Value:
    return op.ReduceSum(lengths, keepdims=1)


def starts_of(op: Op, lengths: ir.Value) -> ir.Value:
    """The index of each sequence's first step."""
    return op.CumSum(lengths, 0, exclusive=1)


def owners_of(op: Op, lengths: ir.Value) -> ir.Value:
    """For each step, the index of its sequence: a count of the sequences that have ended."""
    slots = full(op, op.Add(total_of(op, lengths), 1), 0, INT64)
    ones = full(op, op.Shape(lengths), 1, INT64)
    ends = op.ScatterElements(slots, op.CumSum(lengths, 0), ones, reduction="add")
    return shaped(op.Slice(op.CumSum(ends, 0), [0], [-1]), [None])


def runs(op: Op, firsts: ir.Value, lengths: ir.Value, stride: ir.Value | int = 1) -> ir.Value:
    """For each sequence, `lengths[i]` indices from `firsts[i]` on, all end to end."""
    steps, starts = count_to(op, total_of(op, lengths)), starts_of(op, lengths)
    if not (isinstance(stride, int) and stride == 1):
        steps, starts = op.Mul(steps, stride), op.Mul(starts, stride)
    shifts = op.Gather(op.Sub(firsts, starts), owners_of(op, lengths))
    return shaped(op.Add(steps, shifts), [None])


def positions_of(op: Op, lengths: ir.Value) -> ir.Value:
    """For each step, its index in its own sequence."""
    return runs(op, full(op, op.Shape(lengths), 0, INT64), lengths)


def invert(op: Op, slots: ir.Value, count: ir.Value) -> ir.Value:
    """For each of `count` slots, the index at which `slots` names it, or -1."""
    empty = full(op, count, -1, INT64)
    return shaped(op.ScatterElements(empty, slots, count_to(op, op.Shape(slots))), [None])


def last_steps(op: Op, lengths: ir.Value) -> ir.Value:
    """The index of each sequence's last step, or -1 if it has none."""
    return unless_empty(op, op.Sub(op.CumSum(lengths, 0), 1), lengths)


def unless_empty(op: Op, indices: ir.Value, lengths: ir.Value) -> ir.Value:
    return shaped(op.Where(op.Greater(lengths, 0), indices, -1), dims(lengths))


def edge_steps(op: Op, lengths: ir.Value, *, last: bool) -> ir.Value:
    """Each sequence's first or last step, or -1 if it has none."""
    return last_steps(op, lengths) if last else unless_empty(op, starts_of(op, lengths), lengths)
