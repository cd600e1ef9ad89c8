"""The rows of a batch end to end, with gaps between them, for windows to slide over.

Each row has a slot, which starts at its step 0. Before a stride, every slot is that many times as
long. So a convolution of the whole tape gives the next tape, and a chain of them copies nothing.
"""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxseq.analysis.layout import Layout, features
from onnxseq.graph import segments
from onnxseq.graph.building import (
    FLOAT,
    INT64,
    Op,
    count_to,
    full,
    shaped,
    size,
    take_or_zero,
    vector,
)
from onnxseq.packing.frame import Frame, Rows, integers


class Tape:
    """Of a frame's steps. Whatever the frame does not keep is a blank."""

    def __init__(self, frame: Frame, gap: int) -> None:
        self.frame, self.gap, op = frame, gap, frame.op
        ends = op.Where(frame.kept, op.Add(count_to(op, frame.sizes["T"]), 1), 0)
        ends = op.ReduceMax(op.Pad(ends, [0, 1, 0, 0]), [1], keepdims=0)
        slots = op.Where(op.Greater(ends, 0), op.Add(ends, gap), 0)
        # A convolution takes no empty input, so an empty tape has a step, of a row beyond the last.
        spare = op.Cast(op.Equal(segments.total_of(op, vector(op, slots, 0)), 0), to=INT64)
        self.ends, self.slots = (
            integers(vector(op, *x), None) for x in ((ends, 0), (slots, spare))
        )
        starts = op.Gather(segments.starts_of(op, self.slots), frame.owners)
        self._places = integers(op.Add(starts, frame.positions), frame.symbol)
        self._sources = segments.invert(op, self._places, segments.total_of(op, self.slots))

    def spread(self, x: ir.Value, layout: Layout) -> ir.Value:
        """A packed tensor as `[1, the tape's steps, ...]`, with zeros at the blanks."""
        rows = self.frame.reshape(x, features(layout), ())
        return self.frame.op.Unsqueeze(take_or_zero(self.frame.op, rows, self._sources), [0])

    def collect(self, x: ir.Value) -> ir.Value:
        return self.frame.op.Gather(x, self._places, axis=1)

    @functools.cached_property
    def blanks(self) -> ir.Value:
        return _where(self.frame.op, self.frame.op.Less(self._sources, 0))


class EarlierTape(Rows):
    """Of steps that are `stride` times as many. It holds `margin` more after each row's own."""

    def __init__(self, tape: Tape, name: str, steps: ir.Value, stride: int, margin: int) -> None:
        frame, op = tape.frame, tape.frame.op
        super().__init__(op, {"B": frame.sizes["B"], name: steps}, f"{frame.symbol}{name}")
        slots = op.Mul(tape.slots, stride)
        self.owners = integers(segments.owners_of(op, slots), self.symbol)
        starts = op.Gather(segments.starts_of(op, slots), self.owners)
        self._counted = op.Sub(count_to(op, size(op, self.owners)), starts)
        ends = op.Min(op.Add(op.Mul(tape.ends, stride), margin), steps)
        self._ends = op.Gather(op.Where(op.Greater(tape.ends, 0), ends, 0), self.owners)
        # A blank repeats its row's last step, where a zero could make an infinity.
        self.positions = integers(op.Min(self._counted, op.Sub(self._ends, 1)), self.symbol)

    @functools.cached_property
    def blanks(self) -> ir.Value:
        return _where(self.op, self.op.GreaterOrEqual(self._counted, self._ends))

    def _places_in(self, steps: str) -> tuple[ir.Value, ir.Value | None]:
        return self.positions, self.op.Greater(self._ends, 0)


def blanked(op: Op, x: ir.Value, rank: int, axis: int, blanks: ir.Value, fill: float) -> ir.Value:
    """A scatter works in place, where a Where would copy the tensor three times."""
    shape = vector(op, op.Shape(x, end=axis), op.Shape(blanks), op.Shape(x, start=axis + 1))
    places = op.Expand(op.Reshape(blanks, [-1, *[1] * (rank - axis - 1)]), shape)
    return op.ScatterElements(x, places, full(op, shape, fill, FLOAT), axis=axis)


def _where(op: Op, flags: ir.Value) -> ir.Value:
    return shaped(op.Squeeze(op.NonZero(flags), [0]), [None])
