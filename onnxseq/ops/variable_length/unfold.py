"""Sliding windows within each sequence, which turn a convolution into one matrix product."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph import segments
from onnxseq.graph.building import (
    Op,
    count_to,
    dims,
    merge_leading,
    shaped,
    size,
    take_or_zero,
    vector,
)
from onnxseq.graph.checks import checked_lengths, guard
from onnxseq.graph.definition import Operator, operator
from onnxseq.ops.sequences import join, split


@operator("onnxseq.variable_length")
class Unfold(Operator):
    """The windows that a 1-D convolution sees, `[windows, kernel, ...]`, and their number.

    Each sequence is padded with zeros by itself. An empty sequence has no windows, and any other
    that is too short for one is an error.
    """

    kernel: int
    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0

    def __post_init__(self) -> None:
        self.expect_integers("kernel", "stride", "dilation", least=1)
        self.expect_integers("pad_before", "pad_after", least=0)

    def label(self) -> str:
        return f"Conv1d (Unfold, kernel {self.kernel})"

    @property
    def needed(self) -> int:
        return self.dilation * (self.kernel - 1) + 1 - self.pad_before - self.pad_after

    @property
    def _enough(self) -> str:
        return f"at least {self.needed} steps in every sequence that is not empty"

    def reference(self, x: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        span = self.dilation * (self.kernel - 1) + 1
        nothing = np.empty((0, self.kernel, *x.shape[1:]), x.dtype)
        results = []
        for sequence in split(self, x, lengths):
            padded = np.pad(sequence, [(self.pad_before, self.pad_after)] + [(0, 0)] * (x.ndim - 1))
            self.expect(len(padded) >= span or not len(sequence), self._enough, len(sequence))
            starts = range(0, len(padded) - span + 1, self.stride)
            windows = [padded[start : start + span : self.dilation] for start in starts]
            results.append(np.stack(windows) if len(sequence) else nothing)
        return join(results, like=nothing)

    def lower(self, op: Op, x: ir.Value, lengths: ir.Value) -> tuple[ir.Value, ir.Value]:
        sources, windows = self._sources(op, x, lengths)
        return take_or_zero(op, x, sources), windows

    def vjp(self, op: Op, dy: tuple, x: ir.Value, lengths: ir.Value) -> tuple:
        """At one place of the kernel, no two windows see the same step."""
        sources, _ = self._sources(op, x, lengths)
        places, slots = count_to(op, vector(op, self.kernel)), op.Add(size(op, x), 1)
        # Padding lands in a spare slot for each place.
        steps = op.Where(op.Less(sources, 0), size(op, x), sources)
        targets = op.Reshape(op.Add(op.Mul(steps, self.kernel), places), [-1])
        seen_by = op.Reshape(
            segments.invert(op, targets, op.Mul(slots, self.kernel)), [-1, self.kernel]
        )
        seen_by = shaped(op.Slice(seen_by, [0], [-1], [0]), [None, self.kernel])
        return (op.ReduceSum(take_or_zero(op, merge_leading(op, dy[0]), seen_by), [1], keepdims=0),)

    def count_windows(self, op: Op, lengths: ir.Value) -> ir.Value:
        has_steps = op.Greater(lengths, 0)
        if self.needed > 1:
            too_short = op.And(has_steps, op.Less(lengths, self.needed))
            lengths = guard(op, lengths, too_short, self.label(), self._enough)
        windows = op.Add(op.Div(op.Sub(lengths, self.needed), self.stride), 1)
        return shaped(op.Where(has_steps, windows, 0), dims(lengths))

    def _sources(self, op: Op, x: ir.Value, lengths: ir.Value) -> tuple[ir.Value, ir.Value]:
        """The step at each place of each window, -1 for padding, and the windows' number."""
        lengths = checked_lengths(op, x, lengths, self.label())
        windows = self.count_windows(op, lengths)
        starts, owners = segments.starts_of(op, lengths), segments.owners_of(op, windows)
        firsts = segments.runs(op, op.Sub(starts, self.pad_before), windows, self.stride)
        taps = op.Mul(count_to(op, vector(op, self.kernel)), self.dilation)
        steps = op.Add(op.Unsqueeze(firsts, [1]), taps)
        low = op.Unsqueeze(op.Gather(starts, owners), [1])
        high = op.Unsqueeze(op.Gather(op.Add(starts, lengths), owners), [1])
        inside = op.And(op.GreaterOrEqual(steps, low), op.Less(steps, high))
        return shaped(op.Where(inside, steps, -1), [None, self.kernel]), windows
