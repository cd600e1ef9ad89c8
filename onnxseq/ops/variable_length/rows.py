"""Ragged batches to and from packed rows, `[longest, rows, ...]`, under a plan."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks, segments
from onnxseq.graph.building import (
    BOOL,
    Op,
    along_rows,
    constant,
    dims,
    dtype_of,
    largest,
    merge_leading,
    rank,
    reshape,
    shaped,
    size,
    take_or_zero,
    vector,
)
from onnxseq.graph.definition import Operator, operator
from onnxseq.graph.emit import emit
from onnxseq.ops.sequences import counts, join, split

DOMAIN = "onnxseq.variable_length"
_FITS = "a plan that fits the lengths"
_COVERS = "a bool mask shaped like the leading axes of x"
_PACKED = "x of shape [longest, rows, ...]"


class _Planned(Operator):
    """An operator whose last three inputs are the lengths and their plan."""

    def places(
        self, lengths: np.ndarray, rows: np.ndarray, offsets: np.ndarray
    ) -> tuple[tuple[int, int], list[tuple[slice, slice]]]:
        """The shape of the packed rows, and each sequence's index into them."""
        sizes = counts(self, lengths)
        self.expect(rows.shape == offsets.shape == lengths.shape, _FITS)
        longest, places = max(sizes, default=0), []
        for length, row, offset in zip(sizes, rows.tolist(), offsets.tolist(), strict=True):
            self.expect(0 <= offset <= longest - length and (row >= 0 or length == 0), _FITS)
            places.append((slice(offset, offset + length), slice(row, row + 1)))
        return (longest, int(rows.max(initial=-1)) + 1), places

    def unpacked(
        self, x: np.ndarray, lengths: np.ndarray, rows: np.ndarray, offsets: np.ndarray
    ) -> list[np.ndarray]:
        shape, places = self.places(lengths, rows, offsets)
        self.expect(x.shape[:2] == shape, _PACKED)
        return [x[at].reshape(n, *x.shape[2:]) for at, n in zip(places, lengths, strict=True)]


class _Grid:
    """The slots of the packed rows in a body, numbered by step and then by row."""

    def __init__(self, op: Op, label: str, lengths: ir.Value, rows: ir.Value, offsets: ir.Value):
        self.op, self.label = op, label
        lengths = checks.not_negative(op, lengths, label)
        for part in (rows, offsets):
            wrong = checks.differs(op, size(op, part), size(op, lengths))
            lengths = checks.guard(op, lengths, wrong, label, _FITS)
        longest = largest(op, lengths)
        outside = op.Or(op.Less(offsets, 0), op.Greater(offsets, op.Sub(longest, lengths)))
        unplaced = op.And(op.Less(rows, 0), op.Greater(lengths, 0))
        self.lengths = checks.guard(op, lengths, op.Or(outside, unplaced), label, _FITS)
        self.width = op.Add(largest(op, rows, -1), 1)
        self.shape = vector(op, longest, self.width)
        self.count = op.Mul(longest, self.width)
        self.firsts = op.Add(op.Mul(offsets, self.width), rows)

    def steps(self) -> ir.Value:
        return segments.runs(self.op, self.firsts, self.lengths, self.width)

    def finals(self) -> ir.Value:
        op = self.op
        last = op.Add(self.firsts, op.Mul(op.Sub(self.lengths, 1), self.width))
        return segments.unless_empty(op, last, self.lengths)

    def as_rows(self, per_slot: ir.Value) -> ir.Value:
        return reshape(self.op, per_slot, self.shape, [None, None])

    def as_slots(self, x: ir.Value) -> ir.Value:
        op = self.op
        wrong = checks.differs(op, op.Shape(x, end=2), self.shape)
        return merge_leading(op, checks.guard_tensor(op, x, wrong, self.label, _PACKED))


@operator(DOMAIN)
class FromSamples(_Planned):
    """A ragged batch as packed rows with zeros in the gaps, and a mask that is true there."""

    def reference(
        self, x: np.ndarray, lengths: np.ndarray, rows: np.ndarray, offsets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        sequences = split(self, x, lengths)
        shape, places = self.places(lengths, rows, offsets)
        packed, mask = np.zeros(shape + x.shape[1:], x.dtype), np.ones(shape, bool)
        for sequence, place in zip(sequences, places, strict=True):
            packed[place], mask[place] = sequence[:, np.newaxis], False
        return packed, mask

    def lower(
        self, op: Op, x: ir.Value, lengths: ir.Value, rows: ir.Value, offsets: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        lengths = checks.checked_lengths(op, x, lengths, self.label())
        grid = _Grid(op, self.label(), lengths, rows, offsets)
        sources = grid.as_rows(segments.invert(op, grid.steps(), grid.count))
        return take_or_zero(op, x, sources), op.Less(sources, 0)

    def vjp(self, op: Op, dy: tuple, x: ir.Value, *plan: ir.Value) -> tuple:
        return (emit(op, ToSamples(), dy[0], *plan),)


@operator(DOMAIN)
class ToSamples(_Planned):
    """Cuts packed rows apart again, into the steps of a ragged batch."""

    def reference(
        self, x: np.ndarray, lengths: np.ndarray, rows: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        sequences = self.unpacked(x, lengths, rows, offsets)
        return join(sequences, like=np.empty((0, *x.shape[2:]), x.dtype))[0]

    def lower(
        self, op: Op, x: ir.Value, lengths: ir.Value, rows: ir.Value, offsets: ir.Value
    ) -> ir.Value:
        self.expect(rank(x) >= 2, _PACKED)
        grid = _Grid(op, self.label(), lengths, rows, offsets)
        return op.Gather(grid.as_slots(x), grid.steps())

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, *plan: ir.Value) -> tuple:
        return (emit(op, FromSamples(), dy, *plan)[0],)


@operator(DOMAIN, pools=True)
class ToFinal(_Planned):
    """Each sequence's last step out of packed rows, `[batch, ...]`. An empty one gives zeros."""

    def reference(
        self, x: np.ndarray, lengths: np.ndarray, rows: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        sequences = self.unpacked(x, lengths, rows, offsets)
        finals = np.zeros((len(sequences), *x.shape[2:]), x.dtype)
        for i, sequence in enumerate(sequences):
            if len(sequence):
                finals[i] = sequence[-1]
        return finals

    def lower(
        self, op: Op, x: ir.Value, lengths: ir.Value, rows: ir.Value, offsets: ir.Value
    ) -> ir.Value:
        self.expect(rank(x) >= 2, _PACKED)
        grid = _Grid(op, self.label(), lengths, rows, offsets)
        return take_or_zero(op, grid.as_slots(x), grid.finals())

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, *plan: ir.Value) -> tuple:
        return (emit(op, FromFinal(), dy, *plan),)


@operator(DOMAIN)
class FromFinal(_Planned):
    """Packed rows of zeros, with row `i` of `x` at the last step of sequence `i`."""

    def reference(
        self, x: np.ndarray, lengths: np.ndarray, rows: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        shape, places = self.places(lengths, rows, offsets)
        self.expect(x.shape[:1] == lengths.shape, "x with one row per sequence")
        packed = np.zeros(shape + x.shape[1:], x.dtype)
        for final, place in zip(x, places, strict=True):
            packed[place][-1:] = final
        return packed

    def lower(
        self, op: Op, x: ir.Value, lengths: ir.Value, rows: ir.Value, offsets: ir.Value
    ) -> ir.Value:
        lengths = checks.one_per_sequence(op, lengths, x, self.label())
        grid = _Grid(op, self.label(), lengths, rows, offsets)
        # Empty sequences all land in one spare slot at the end.
        sources = segments.invert(op, grid.finals(), op.Add(grid.count, 1))
        return take_or_zero(op, x, grid.as_rows(op.Slice(sources, [0], [-1])))

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, *plan: ir.Value) -> tuple:
        return (emit(op, ToFinal(), dy, *plan),)


@operator(DOMAIN)
class ZeroMask(Operator):
    """Zeros wherever `mask` is true, even in place of a NaN. `mask` covers the leading axes."""

    def reference(self, x: np.ndarray, mask: np.ndarray) -> np.ndarray:
        self.expect(mask.dtype == bool and mask.shape == x.shape[: mask.ndim], _COVERS)
        y = x.copy()
        y[mask] = 0
        return y

    def lower(self, op: Op, x: ir.Value, mask: ir.Value) -> ir.Value:
        self.expect(mask.dtype == BOOL and rank(mask) <= rank(x), _COVERS)
        wrong = checks.differs(op, op.Shape(mask), op.Shape(x, end=rank(mask)))
        mask = along_rows(op, checks.guard_tensor(op, mask, wrong, self.label(), _COVERS), like=x)
        if x.dtype == BOOL:
            return shaped(op.And(x, op.Not(mask)), dims(x))
        return shaped(op.Where(mask, constant(op, 0, dtype_of(x)), x), dims(x))

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, mask: ir.Value) -> tuple:
        return (emit(op, self, dy, mask),)
