"""Which row each sequence goes into, and where."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph import segments
from onnxseq.graph.building import (
    BOOL,
    INT64,
    TO_THE_END,
    Op,
    count_to,
    dims,
    full,
    largest,
    shaped,
    size,
    vector,
)
from onnxseq.graph.checks import NOT_NEGATIVE, guard
from onnxseq.graph.definition import LARGEST, Operator, operator

_IN_RANGE = f"{NOT_NEGATIVE}, and at most {LARGEST}"


@operator("onnxseq.variable_length")
class Plan(Operator):
    """Lays sequences end to end in rows as long as the longest, with `gap` steps between them.

    The outputs are each sequence's row and its offset in that row. The packing is
    first-fit-decreasing, and of equal lengths the later goes first, as in Torch7. An empty
    sequence takes no room: its row is -1.
    """

    gap: int = 1

    dtypes = ("int64",)

    def __post_init__(self) -> None:
        self.expect_integers("gap", least=0)

    def label(self) -> str:
        return "Plan"

    def reference(self, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.expect(lengths.ndim == 1, "int64 lengths of rank 1")
        self.expect(((lengths >= 0) & (lengths <= LARGEST)).all(), _IN_RANGE)
        rows, offsets = np.full_like(lengths, -1), np.zeros_like(lengths)
        used = np.zeros_like(lengths)
        for i in np.argsort(lengths, kind="stable")[::-1]:
            if lengths[i] > 0:
                rows[i] = np.argmax(used + lengths[i] <= lengths.max())
                offsets[i] = used[rows[i]]
                used[rows[i]] += lengths[i] + self.gap
        return rows, offsets

    def lower(self, op: Op, lengths: ir.Value) -> tuple[ir.Value, ir.Value]:
        wrong = op.Or(op.Less(lengths, 0), op.Greater(lengths, LARGEST))
        lengths = guard(op, lengths, wrong, self.label(), _IN_RANGE)
        batch = size(op, lengths)
        ties_last_first = op.Add(op.Mul(lengths, batch), count_to(op, batch))
        _, order = op.TopK(ties_last_first, batch, _outputs=2)
        # The results start with a dummy entry, since OpenVINO cannot start a Loop on nothing.
        queue = vector(op, 0, op.Gather(lengths, order), 0)
        capacity = op.Add(largest(op, lengths), self.gap)

        def place_next_length(op: Op, _turn: ir.Value, _go: ir.Value, *state: ir.Value) -> tuple:
            """Places all sequences of one length at once, so a large batch takes few turns."""
            used, rows, offsets = state
            length = op.Gather(queue, size(op, rows))
            count = segments.total_of(op, op.Cast(op.Equal(queue, length), to=INT64))
            span = op.Add(length, self.gap)
            room = op.Div(op.Sub(capacity, used), span)
            taken = op.Min(op.Max(op.Sub(count, segments.starts_of(op, room)), 0), room)
            rows = vector(op, rows, segments.owners_of(op, taken))
            offsets = vector(op, offsets, segments.runs(op, used, taken, span))
            used = op.Add(used, op.Mul(taken, span))
            return _more_waiting(op, queue, size(op, rows)), used, rows, offsets

        def state() -> list[ir.Value]:
            return [ir.val(name, INT64, [None]) for name in ("used", "rows", "offsets")]

        body = op.builder.subgraph(
            place_next_length,
            [ir.val("turn", INT64, []), ir.val("go", BOOL, []), *state()],
            [ir.Value() for _ in range(4)],
        )
        dummy = vector(op, 0)
        start = (full(op, batch, 0, INT64), dummy, dummy)
        go = _more_waiting(op, queue, vector(op, 1))
        _, rows, offsets = op.Loop(None, go, *start, body=body, _outputs=3)

        rows, offsets = (op.Slice(result, [1], [TO_THE_END]) for result in (rows, offsets))
        placed = op.Slice(order, [0], op.Shape(rows))
        rows = op.ScatterElements(full(op, batch, -1, INT64), placed, rows)
        offsets = op.ScatterElements(full(op, batch, 0, INT64), placed, offsets)
        return shaped(rows, dims(lengths)), shaped(offsets, dims(lengths))


def _more_waiting(op: Op, queue: ir.Value, placed: ir.Value) -> ir.Value:
    return op.Greater(op.Gather(queue, op.Gather(placed, 0)), 0)
