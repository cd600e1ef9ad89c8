"""The `(start, length)` window that Narrow and NarrowTable share."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.graph.building import INT64, TO_THE_END, Dim, Op, constant, size
from onnxseq.graph.checks import guard
from onnxseq.graph.definition import Operator


class Windowed(Operator):
    """A negative `start` counts from the end. `length` -1 runs to the end, -2 stops one short."""

    start: int
    length: int

    def __post_init__(self) -> None:
        self.expect_integers("start", "length")
        end = self.start + self.length if self.length >= 0 else self.length + 1
        fits = self.start >= 0 or self.start <= end <= 0
        self.expect(fits, "a window that ends after its start and not past the end")

    @property
    def needed(self) -> int:
        """The smallest size that holds the window."""
        if self.start < 0:
            return -self.start
        return self.start + (self.length if self.length >= 0 else -self.length - 1)

    def enough(self, unit: str) -> str:
        return f"at least {self.needed} {unit}, or the window runs past the end"

    def bounds(self, count: int, unit: str) -> slice:
        """The window among `count` items, for references and for tables."""
        first = self.start if self.start >= 0 else count + self.start
        end = first + self.length if self.length >= 0 else count + self.length + 1
        self.expect(0 <= first <= end <= count, self.enough(unit), count)
        return slice(first, end)

    def width(self, dim: Dim) -> Dim:
        if self.length >= 0:
            return self.length
        return self.length + 1 - self.start if self.start < 0 else dim - self.needed

    def checked_start(self, op: Op, x: ir.Value, axis: int, unit: str) -> ir.Value:
        """`start` as `int64[1]`, once the window is known to fit an axis of `x`."""
        start = constant(op, [self.start], INT64)
        if x.shape is not None and isinstance(known := x.shape[axis], int):
            self.bounds(known, unit)
        elif self.needed:
            too_short = op.Less(size(op, x, axis), self.needed)
            return guard(op, start, too_short, self.label(), self.enough(unit))
        return start

    @property
    def slice_end(self) -> int:
        """The window's end as ONNX's Slice counts."""
        if self.start >= 0 and self.length >= 0:
            return self.start + self.length
        return (self.start + self.length if self.length >= 0 else self.length + 1) or TO_THE_END
