"""The values of a model for one row, each stacked for a batch of rows.

A stack has the batch first. It is `[batch, *shape]`, or, where the graph shows that the first size
is 1, has the batch in its place. So `shift`, by which the axes of a value move, is 1 or 0.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.analysis.facts import Facts
from onnxseq.errors import Left
from onnxseq.graph.building import Op, vector


class Stacks:
    def __init__(self, op: Op, facts: Facts, batch: ir.Value) -> None:
        self.op, self.facts, self._batch = op, facts, batch
        #: The axis of 1 that stands for the batch, unless the exporter has merged it with another.
        self.axes: dict[ir.Value, int | None] = {}
        self._forms: dict[tuple[ir.Value, int], ir.Value] = {}
        self._placed: dict[tuple[ir.Value, int], ir.Value] = {}

    def __contains__(self, value: ir.Value | None) -> bool:
        """Whether it depends on what the row holds. The others are the same for every row."""
        return value in self.axes

    def rank(self, value: ir.Value) -> int:
        return len(self.facts.dims(value))

    def ones(self, value: ir.Value) -> list[int]:
        """The axes whose size is always 1."""
        return [axis for axis, size in enumerate(self.facts.dims(value)) if size == 1]

    def shift(self, *values: ir.Value) -> int:
        """The least that suits them all."""
        return int(any(0 not in self.ones(value) for value in values))

    def get(self, value: ir.Value, shift: int) -> ir.Value:
        op, forms = self.op, self._forms
        if (value, shift) not in forms:
            if value not in self:
                forms[value, shift] = self._repeated(
                    op.Unsqueeze(value, [0]) if shift else value, 0, self.rank(value) + shift
                )
            else:
                forms[value, shift] = (op.Unsqueeze if shift else op.Squeeze)(
                    forms[value, 1 - shift], [1]
                )
        return forms[value, shift]

    def put(self, value: ir.Value, stack: ir.Value, shift: int, axis: int | None) -> None:
        self._forms[value, shift] = stack
        self.axes[value] = axis if axis in self.ones(value) else None

    def broadcast(self, value: ir.Value, rank: int) -> ir.Value:
        """As an operand of a stack that has this rank."""
        if value not in self:
            return value
        shift = max(self.shift(value), rank > self.rank(value) and (value, 1) in self._forms)
        stack, missing = self.get(value, int(shift)), rank - self.rank(value) - shift
        return self.op.Unsqueeze(stack, list(range(1, 1 + missing))) if missing else stack

    def get_at(self, value: ir.Value, axis: int) -> ir.Value:
        """With the batch in place of that axis."""
        if axis not in self.ones(value):
            raise Left("takes a batch of its own")
        if value not in self:
            return self._repeated(value, axis, self.rank(value))
        if not axis or (value, axis) in self._placed:
            return self._placed.get((value, axis)) or self.get(value, 0)
        order = [*range(1, axis + 1), 0, *range(axis + 1, self.rank(value))]
        return self.op.Transpose(self.op.Squeeze(self.get(value, 1), [axis + 1]), perm=order)

    def put_at(self, value: ir.Value, placed: ir.Value, axis: int) -> None:
        self._placed[value, axis] = placed
        if axis:
            order = [axis, *(other for other in range(self.rank(value)) if other != axis)]
            placed = self.op.Unsqueeze(self.op.Transpose(placed, perm=order), [axis + 1])
        self.put(value, placed, int(axis > 0), axis)

    def shape(self, value: ir.Value) -> ir.Value:
        """Of one row's, and read from the stack that exists, which may be inside an attention."""
        shift = int((value, 0) not in self._forms)
        rest = self.op.Shape(self._forms[value, shift], start=1)
        return rest if shift else vector(self.op, 1, rest)

    def _repeated(self, value: ir.Value, axis: int, rank: int) -> ir.Value:
        sizes = (self._batch if own == axis else 1 for own in range(rank))
        return self.op.Expand(value, vector(self.op, *sizes))
