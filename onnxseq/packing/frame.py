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
    typed,
    vector,
)
from onnxseq.graph.segments import invert


class Rows:
    """Some positions of a padded batch, which packed tensors hold in this order."""

    owners: ir.Value
    positions: ir.Value

    def __init__(self, op: Op, sizes: Mapping[str, ir.Value], symbol: str) -> None:
        self.op, self.sizes, self.symbol = op, sizes, symbol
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
        indices, has_all = self._indices(order)
        y = op.Gather(rows, indices) if has_all else take_or_zero(op, rows, indices)
        return self.declare(y, layout, dtype)

    def _places_in(self, steps: str) -> tuple[ir.Value, ir.Value | None]:
        """The positions among those steps and, if some may not be there, which are."""
        if steps not in SHIFTS:
            return self.positions, None
        op, places = self.op, self.op.Sub(self.positions, SHIFTS[steps])
        return places, op.And(op.GreaterOrEqual(places, 0), op.Less(places, self.sizes[steps]))

    def _new_indices(self, order: str) -> tuple[ir.Value, bool]:
        """Of each position in those axes as one, or else -1, and whether they have them all."""
        op, (places, is_there) = self.op, self._places_in(order.replace("B", ""))
        first, *second = (self.owners if symbol == "B" else places for symbol in order)
        index = op.Add(op.Mul(first, self.sizes[order[1]]), *second) if second else first
        index = index if is_there is None else op.Where(is_there, index, -1)
        return integers(op.Unsqueeze(index, [0]), 1, self.symbol), is_there is None

    def _as(self, x: ir.Value, parts: Sequence[Sequence[str | int]]) -> ir.Value:
        return reshaped(self.op, x, self.sizes, parts)


class Frame(Rows):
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
        super().__init__(op, sizes, symbol)
        self.real, self.kept = real, kept
        flags = op.Cast(kept, to=INT64)
        self.lengths = integers(lengths or op.ReduceSum(flags, [1], keepdims=0), None)
        # Not Compress, whose rank OpenVINO loses.
        self._flat = integers(op.Squeeze(op.NonZero(op.Reshape(kept, [-1])), [0]), symbol)
        self.owners = integers(op.Div(self._flat, op.Max(sizes["T"], 1)), symbol)
        self.positions = integers(op.Sub(self._flat, op.Mul(self.owners, sizes["T"])), symbol)
        before = op.CumSum(op.Reshape(flags, [-1]), 0, exclusive=1)
        self._slots = integers(op.Reshape(before, op.Shape(kept), allowzero=1), None, None)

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


class Part:
    """Some of the rows of `[total steps, ...]`."""

    def __init__(self, op: Op, chosen: ir.Value) -> None:
        self.op, self._rows = op, integers(op.Squeeze(op.NonZero(chosen), [0]), None)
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


def integers(x: ir.Value, *shape: int | str | None) -> ir.Value:
    return typed(x, INT64, *shape)
