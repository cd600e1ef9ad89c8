"""Ragged batches to and from a padded tensor, `[batch, steps, ...]`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks, segments
from onnxseq.graph.building import (
    Op,
    count_to,
    dims,
    largest,
    merge_leading,
    rank,
    shaped,
    size,
    take_or_zero,
    vector,
)
from onnxseq.graph.definition import Operator, operator
from onnxseq.graph.emit import emit
from onnxseq.ops.sequences import counts, join, split

_PADDED = "x of shape [batch, steps, ...]"
_WITHIN = "lengths that do not exceed the padded steps"


@operator("onnxseq.variable_length", pools=True)
class ToPadded(Operator):
    """A ragged batch as `[batch, longest, ...]`, with zeros after each sequence."""

    def reference(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        sequences = split(self, x, lengths)
        padded = np.zeros((len(lengths), lengths.max(initial=0), *x.shape[1:]), x.dtype)
        for row, sequence in zip(padded, sequences, strict=True):
            row[: len(sequence)] = sequence
        return padded

    def lower(self, op: Op, x: ir.Value, lengths: ir.Value) -> ir.Value:
        lengths = checks.checked_lengths(op, x, lengths, self.label())
        positions = count_to(op, largest(op, lengths))
        steps = op.Add(op.Unsqueeze(segments.starts_of(op, lengths), [1]), positions)
        sources = op.Where(op.Less(positions, op.Unsqueeze(lengths, [1])), steps, -1)
        return take_or_zero(op, x, shaped(sources, [*dims(lengths), None]))

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, lengths: ir.Value) -> tuple:
        return (emit(op, FromPadded(), dy, lengths),)


@operator("onnxseq.variable_length")
class FromPadded(Operator):
    """The first `lengths[i]` steps of each row of `[batch, steps, ...]`, end to end."""

    def reference(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        sizes = counts(self, lengths)
        self.expect(x.ndim >= 2, _PADDED)
        self.expect(len(x) == len(sizes), "x with one row per sequence")
        self.expect(max(sizes, default=0) <= x.shape[1], _WITHIN)
        sequences = [row[:length] for row, length in zip(x, sizes, strict=True)]
        return join(sequences, like=np.empty((0, *x.shape[2:]), x.dtype))[0]

    def lower(self, op: Op, x: ir.Value, lengths: ir.Value) -> ir.Value:
        self.expect(rank(x) >= 2, _PADDED)
        label, steps = self.label(), size(op, x, 1)
        lengths = checks.one_per_sequence(op, checks.not_negative(op, lengths, label), x, label)
        lengths = checks.guard(op, lengths, op.Greater(lengths, steps), label, _WITHIN)
        firsts = op.Mul(count_to(op, size(op, lengths)), steps)
        return op.Gather(merge_leading(op, x), segments.runs(op, firsts, lengths))

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, lengths: ir.Value) -> tuple:
        padded = emit(op, ToPadded(), dy, lengths)
        return (
            op.Pad(padded, vector(op, 0, op.Sub(size(op, x, 1), size(op, padded, 1))), None, [1]),
        )
