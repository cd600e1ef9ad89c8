"""The indices that take one batch's tensors from padded to packed and back, at run time."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxseq.analysis.layout import SHIFTS, Layout, factors, features, steps_in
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
        flags = op.Cast(kept, to=INT64)
        self.lengths = _integers(lengths or op.ReduceSum(flags, [1], keepdims=0), None)
        # Not Compress, whose rank OpenVINO loses.
        self._flat = _integers(op.Squeeze(op.NonZero(op.Reshape(kept, [-1])), [0]), symbol)
        self.owners = _integers(op.Div(self._flat, op.Max(sizes["T"], 1)), symbol)
        self.positions = _integers(op.Sub(self._flat, op.Mul(self.owners, sizes["T"])), symbol)
        before = op.CumSum(op.Reshape(flags, [-1]), 0, exclusive=1)
        self._slots = _integers(op.Reshape(before, op.Shape(kept), allowzero=1), None, None)
        self._reshaped: dict[ir.Value, ir.Value] = {}
        self._indices = functools.cache(self._new_indices)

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

    def enter(self, x: ir.Value, layout: Layout) -> ir.Value:
        op, parts, dtype = self.op, factors(layout), dtype_of(x)
        order = "".join(part for part in parts if isinstance(part, str))
        if not order:
            return op.Reshape(x, [1, 1, *features(layout)])
        if (perm := _symbols_first(parts)) != sorted(perm):
            x = op.Transpose(self._as(x, [[part] for part in parts]), perm=perm)
        rows = self._as(x, [order, *([size] for size in features(layout))])
        if steps_in(layout) in SHIFTS:
            rows.dtype = dtype
            return self.declare(take_or_zero(op, rows, self._indices(order)), layout, dtype)
        return self.declare(op.Gather(rows, self._indices(order)), layout, dtype)

    def leave(self, x: ir.Value, layout: Layout, where: ir.Value) -> ir.Value:
        """The padded tensor, with zeros wherever `where` is false."""
        op, parts = self.op, factors(layout)
        sizes = [part for part in parts if isinstance(part, int)]
        slots = op.Where(where, self._slots, -1)
        if (steps := steps_in(layout)) in SHIFTS:
            slots = op.Slice(slots, [SHIFTS[steps]], op.Add(self.sizes[steps], SHIFTS[steps]), [1])
        slots = slots if parts.index("B") < parts.index(steps) else op.Transpose(slots)
        zeros = full(op, vector(op, 1, *sizes), 0, dtype_of(x))
        y = op.Gather(op.Concat(self.reshape(x, sizes, ()), zeros, axis=0), slots)
        if (perm := _symbols_first(parts)) != sorted(perm):
            y = op.Transpose(y, perm=[perm.index(axis) for axis in range(len(perm))])
        if len(parts) == len(layout) and all(len(factors((axis,))) == 1 for axis in layout):
            return y
        return self._as(y, [factors((axis,)) for axis in layout])

    def pick(self, x: ir.Value, chosen: ir.Value) -> ir.Value:
        """Positions that were kept, by their numbers in `[batch * steps]`."""
        assert x.shape is not None and rank(x) >= 2
        rows = self.reshape(x, [size for size in x.shape[2:] if isinstance(size, int)], ())
        return self.op.Gather(rows, self.op.Gather(self.op.Reshape(self._slots, [-1]), chosen))

    def at_kept(self, x: ir.Value) -> ir.Value:
        """Of `[batch, steps]`."""
        y = self.op.Gather(self.op.Reshape(x, [-1]), self._flat)
        y.dtype = x.dtype
        return shaped(y, [self.symbol])

    def part(self, flags: ir.Value) -> Part:
        """Those of the kept positions that `flags`, `bool[batch, steps]`, selects."""
        return Part(self.op, self.at_kept(flags))

    def _new_indices(self, order: str) -> ir.Value:
        """Of each kept position in those axes as one, or -1 if a shift has dropped it."""
        op, shift = self.op, SHIFTS.get(steps := order.replace("B", ""))
        places = self.positions if shift is None else op.Sub(self.positions, shift)
        first, *second = (self.owners if symbol == "B" else places for symbol in order)
        index = op.Add(op.Mul(first, self.sizes[order[1]]), *second) if second else first
        if shift is not None:
            index = op.Where(
                op.And(op.GreaterOrEqual(places, 0), op.Less(places, self.sizes[steps])), index, -1
            )
        return _integers(op.Unsqueeze(index, [0]), 1, self.symbol)

    def _as(self, x: ir.Value, parts: Sequence[Sequence[str | int]]) -> ir.Value:
        return reshaped(self.op, x, self.sizes, parts)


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


def reshaped(
    op: Op, x: ir.Value, sizes: Mapping[str, ir.Value | int], parts: Sequence[Sequence[str | int]]
) -> ir.Value:
    """`parts` are the factors of each axis."""
    axes: list[ir.Value | int] = []
    for first, *others in (axis or [1] for axis in parts):
        size = sizes[first] if isinstance(first, str) else first
        for other in others:
            factor = sizes[other] if isinstance(other, str) else other
            size = (
                size * factor
                if isinstance(size, int) and isinstance(factor, int)
                else op.Mul(size, factor)
            )
        axes.append(size)
    y = op.Reshape(x, vector(op, *axes), allowzero=1)
    y.type = x.type
    return shaped(y, [size if isinstance(size, int) else None for size in axes])


def arranged(
    op: Op, x: ir.Value, layout: Layout, sizes: Mapping[str, ir.Value | int], order: Sequence[str]
) -> ir.Value:
    """With an axis for each symbol of `order`, where "" is all features, and 1 for one it lacks."""
    parts = factors(layout)
    groups = [
        [i for i, p in enumerate(parts) if (p if isinstance(p, str) else "") == s] for s in order
    ]
    if (perm := [place for group in groups for place in group]) != sorted(perm):
        x = op.Transpose(reshaped(op, x, sizes, [[part] for part in parts]), perm=perm)
    return reshaped(op, x, sizes, [[parts[place] for place in group] for group in groups])


def _symbols_first(parts: Sequence[str | int]) -> list[int]:
    return sorted(range(len(parts)), key=lambda axis: isinstance(parts[axis], int))


def _integers(x: ir.Value, *shape: int | str | None) -> ir.Value:
    x.dtype, x.shape = INT64, ir.Shape(shape)
    return x
