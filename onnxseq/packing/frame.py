"""The indices that take one batch's tensors from padded to packed and back, at run time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxseq.analysis.layout import Layout, factors, features
from onnxseq.graph.building import (
    INT64,
    Op,
    dims,
    dtype_of,
    full,
    rank,
    shaped,
    take_or_zero,
    vector,
)
from onnxseq.graph.segments import invert


class Frame:
    """`real` and `kept` are `bool[batch, steps]`: the sequences, and all that is computed."""

    def __init__(
        self,
        op: Op,
        sizes: Mapping[str, ir.Value],
        real: ir.Value,
        kept: ir.Value,
        lengths: ir.Value | None,
        symbol: str,
    ) -> None:
        self.op, self.sizes, self.real, self.kept, self.symbol = op, sizes, real, kept, symbol
        batch, steps = sizes["B"], sizes["T"]
        flags = op.Cast(kept, to=INT64)
        self.lengths = _integers(lengths or op.ReduceSum(flags, [1], keepdims=0), None)
        # Not Compress, whose rank OpenVINO loses.
        flat = op.Squeeze(op.NonZero(op.Reshape(kept, [-1])), [0])
        owners = op.Div(_integers(flat, symbol), op.Max(steps, 1))
        self.positions = _integers(op.Sub(flat, op.Mul(owners, steps)), symbol)
        time_major = op.Add(op.Mul(self.positions, batch), owners)
        by_order = {"BT": flat, "TB": time_major, "B": owners, "T": self.positions}
        self._flat = flat
        self._indices = {
            order: _integers(op.Unsqueeze(index, [0]), 1, symbol)
            for order, index in by_order.items()
        }
        before = op.CumSum(op.Reshape(flags, [-1]), 0, exclusive=1)
        self._slots = _integers(op.Reshape(before, op.Shape(kept), allowzero=1), None, None)
        self._reshaped: dict[ir.Value, ir.Value] = {}

    def declare(self, x: ir.Value, layout: Layout, dtype: ir.DataType | None) -> ir.Value:
        x.dtype = dtype  # type: ignore[assignment]
        x.shape = ir.Shape([1, self.symbol, *features(layout)])
        return x

    def reshape(self, x: ir.Value, sizes: Sequence[int], lead: Sequence[int] = (1,)) -> ir.Value:
        """A packed tensor as `[*lead, total steps, *sizes]`. A chain of these is one node."""
        shape = ir.Shape([*lead, self.symbol, *sizes])
        if x.shape == shape or (x := self._reshaped.get(x, x)).shape == shape:
            return x
        y = self.op.Reshape(x, [*lead, -1, *sizes])
        y.type, y.shape, self._reshaped[y] = x.type, shape, x
        return y

    def shape(self, parts: Sequence[Sequence[str | int]]) -> ir.Value:
        """A shape, given the factors of each axis."""
        return shape_from(self.op, self.sizes, parts)

    def enter(self, x: ir.Value, layout: Layout) -> ir.Value:
        op, parts, dtype = self.op, factors(layout), dtype_of(x)
        order = "".join(part for part in parts if isinstance(part, str))
        if not order:
            return op.Reshape(x, [1, 1, *features(layout)])
        if (perm := _symbols_first(parts)) != sorted(perm):
            x = op.Transpose(self._as(x, [[part] for part in parts]), perm=perm)
        rows = self._as(x, [order, *([size] for size in features(layout))])
        return self.declare(op.Gather(rows, self._indices[order]), layout, dtype)

    def leave(self, x: ir.Value, layout: Layout, where: ir.Value) -> ir.Value:
        """The padded tensor, with zeros wherever `where` is false."""
        op, parts = self.op, factors(layout)
        sizes = [part for part in parts if isinstance(part, int)]
        slots = op.Where(where, self._slots, -1)
        slots = slots if parts.index("B") < parts.index("T") else op.Transpose(slots)
        zeros = full(op, vector(op, 1, *sizes), 0, dtype_of(x))
        y = op.Gather(op.Concat(self.reshape(x, sizes, ()), zeros, axis=0), slots)
        if (perm := _symbols_first(parts)) != sorted(perm):
            y = op.Transpose(y, perm=[perm.index(axis) for axis in range(len(perm))])
        if len(parts) == len(layout) and all(len(factors((axis,))) == 1 for axis in layout):
            return y
        return self._as(y, [factors((axis,)) for axis in layout])

    def pick(self, x: ir.Value, position: ir.Value) -> ir.Value:
        """One position of each sequence, which must have been kept, as `[batch, ...]`."""
        assert x.shape is not None and rank(x) >= 2
        rows = self.reshape(x, [size for size in x.shape[2:] if isinstance(size, int)], ())
        return self.op.Gather(rows, self.op.Gather(self._slots, position, axis=1))

    def part(self, flags: ir.Value) -> Part:
        """Those of the kept positions that `flags`, `bool[batch, steps]`, selects."""
        return Part(self.op, self.op.Gather(self.op.Reshape(flags, [-1]), self._flat))

    def _as(self, x: ir.Value, parts: Sequence[Sequence[str | int]]) -> ir.Value:
        y = self.op.Reshape(x, self.shape(parts), allowzero=1)
        known = [p[0] if len(p) == 1 and isinstance(p[0], int) else None if p else 1 for p in parts]
        return shaped(y, known)


class Part:
    """Some of the rows of `[total steps, ...]`."""

    def __init__(self, op: Op, chosen: ir.Value) -> None:
        self.op, self._rows = op, _integers(op.Squeeze(op.NonZero(chosen), [0]), None)
        self._slots = invert(op, self._rows, op.Shape(chosen))

    def take(self, x: ir.Value) -> ir.Value:
        return shaped(self.op.Gather(x, self._rows), [None, *dims(x)[1:]])

    def put_back(self, y: ir.Value) -> ir.Value:
        """With zeros in the other rows."""
        return take_or_zero(self.op, y, self._slots)


def shape_from(
    op: Op, sizes: Mapping[str, ir.Value], parts: Sequence[Sequence[str | int]]
) -> ir.Value:
    axes: list[ir.Value | int] = []
    for first, *others in (axis or [1] for axis in parts):
        size = sizes[first] if isinstance(first, str) else first
        for other in others:
            size = op.Mul(size, sizes[other] if isinstance(other, str) else other)
        axes.append(size)
    return vector(op, *axes)


def _symbols_first(parts: Sequence[str | int]) -> list[int]:
    return sorted(range(len(parts)), key=lambda axis: isinstance(parts[axis], int))


def _integers(x: ir.Value, *shape: int | str | None) -> ir.Value:
    x.dtype, x.shape = INT64, ir.Shape(shape)
    return x
