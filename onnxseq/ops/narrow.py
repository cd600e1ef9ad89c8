"""The domain `onnxseq.narrow`."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph import segments
from onnxseq.graph.building import INT64, Op, dims, full, rank, shaped, size, take_or_zero, vector
from onnxseq.graph.checks import checked_lengths, guard
from onnxseq.graph.definition import operator
from onnxseq.ops.sequences import join, split
from onnxseq.ops.window import Windowed

_STEPS = "steps in every sequence"


@operator("onnxseq.narrow")
class Narrow(Windowed):
    """A window on one axis of `x`.

    A negative `start` counts from the end. `length` -1 runs to the end and -2 stops one short. A
    window that does not fit is an error. With `lengths`, `x` is a ragged batch, `axis` is 0, the
    window is cut from each sequence, and the new lengths are a second output.
    """

    axis: int
    start: int
    length: int = 1

    def __post_init__(self) -> None:
        self.expect_integers("axis")
        super().__post_init__()

    def reference(self, x: np.ndarray, lengths: np.ndarray | None = None) -> Any:
        axis = self.resolve_axis(self.axis, x.ndim)
        if lengths is None:
            return x[(slice(None),) * axis + (self.bounds(x.shape[axis], self._unit),)]
        self.expect(axis == 0, "axis 0 on a ragged batch")
        return join([s[self.bounds(len(s), _STEPS)] for s in split(self, x, lengths)], like=x)

    def lower(self, op: Op, x: ir.Value, lengths: ir.Value | None = None) -> Any:
        axis = self.resolve_axis(self.axis, rank(x))
        if lengths is None:
            start = self.checked_start(op, x, axis, self._unit)
            shape = dims(x)
            shape[axis] = self.width(shape[axis])
            return shaped(op.Slice(x, start, [self.slice_end], [axis]), shape)
        self.expect(axis == 0, "axis 0 on a ragged batch")
        firsts, kept = self._windows(op, x, lengths)
        y = op.Gather(x, segments.runs(op, firsts, kept))
        return shaped(y, [None, *dims(x)[1:]]), kept

    def vjp(self, op: Op, dy: Any, x: ir.Value, lengths: ir.Value | None = None) -> tuple:
        """Entries outside the window never reached the output, so their gradient is zero."""
        if lengths is not None:
            kept = segments.runs(op, *self._windows(op, x, lengths))
            return (take_or_zero(op, dy[0], segments.invert(op, kept, size(op, x))),)
        axis = self.resolve_axis(self.axis, rank(x))
        count = size(op, x, axis)
        before = op.Add(count, self.start) if self.start < 0 else vector(op, self.start)
        after = op.Sub(op.Sub(count, before), size(op, dy, axis))
        return (op.Pad(dy, vector(op, before, after), None, [axis]),)

    @property
    def _unit(self) -> str:
        return f"entries on axis {self.axis}"

    def _windows(self, op: Op, x: ir.Value, lengths: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Where each sequence's window starts in `x`, and its length."""
        lengths = checked_lengths(op, x, lengths, self.label())
        too_short = op.Less(lengths, self.needed)
        lengths = guard(op, lengths, too_short, self.label(), self.enough(_STEPS))
        origins = op.CumSum(lengths, 0, exclusive=int(self.start >= 0))
        if self.start >= 0 and self.length < 0:
            kept = op.Sub(lengths, self.needed)
        else:
            kept = full(op, op.Shape(lengths), self.width(0), INT64)
        return op.Add(origins, self.start), shaped(kept, dims(lengths))
