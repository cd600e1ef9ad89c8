"""A Scan over a ragged batch, for the portable bodies that spell out their steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir import Value

from onnxseq.graph import segments
from onnxseq.graph.building import (
    FLOAT,
    Op,
    dims,
    full,
    merge_leading,
    reshape,
    shaped,
    size,
    subgraph,
    take_or_zero,
    vector,
)
from onnxseq.ops.rnn.grid import shared_rows

# From the states and one round's inputs, to the new states and that round's outputs.
Round = Callable[[Op, list[Value], list[Value]], tuple[list[Value], list[Value]]]


class Lanes:
    """Sequences end to end in lanes, each visited forwards or backwards in each direction.

    A state is replaced, never blended, where a sequence begins, so a NaN stays where it is.
    """

    def __init__(self, op: Op, lengths: Value, reversals: Sequence[bool]) -> None:
        self.op, self.lengths, self.count = op, lengths, len(reversals)
        grid = shared_rows(op, lengths, gap=0, tiled=False)
        self.rows, total, batch = grid.rows, size(op, grid.times), size(op, lengths)
        slots, firsts, lasts = [], [], []
        for d, reverse in enumerate(reversals):
            times = op.Sub(op.Sub(grid.steps, 1), grid.times) if reverse else grid.times
            slots.append(
                op.Add(op.Mul(op.Add(op.Mul(times, self.count), d), grid.rows), grid.owners)
            )
            slot_or_none = vector(op, slots[-1], -1)
            firsts.append(op.Gather(slot_or_none, segments.edge_steps(op, lengths, last=reverse)))
            lasts.append(
                op.Gather(slot_or_none, segments.edge_steps(op, lengths, last=not reverse))
            )
        self.slots = reshape(
            op, vector(op, *slots), vector(op, self.count, total), [self.count, None]
        )
        self.lasts = reshape(
            op, vector(op, *lasts), vector(op, self.count, batch), [self.count, None]
        )
        shape = vector(op, grid.steps, self.count, grid.rows)

        def owners(claims: list[Value]) -> Value:
            """Which of `claims`, end to end, names each slot. Those of -1 go to a spare one."""
            found = segments.invert(
                op, vector(op, *claims), op.Add(op.ReduceProd(shape, keepdims=1), 1)
            )
            return reshape(op, op.Slice(found, [0], [-1]), shape, [None, self.count, None])

        self.sources, self.beginners = owners(slots), owners(firsts)

    def run(
        self,
        one_round: Round,
        per_step: Sequence[Value],
        initial: Sequence[Value | None],
        widths: Sequence[int],
    ) -> tuple[list[Value], list[Value]]:
        """Takes and gives `[directions, total steps, ...]`, and returns the final states too."""
        op, count = self.op, len(initial)
        given = [state for state in initial if state is not None]
        scanned = [
            op.Unsqueeze(op.GreaterOrEqual(self.beginners, 0), [3]),
            *(take_or_zero(op, merge_leading(op, state), self.beginners) for state in given),
            *(take_or_zero(op, merge_leading(op, x), self.sources) for x in per_step),
        ]

        def trace(op: Op, *values: Value) -> list[Value]:
            begins, rest = values[count], list(values[count + 1 :])
            states = [
                op.Where(begins, 0.0 if start is None else rest.pop(0), state)
                for start, state in zip(initial, values, strict=False)
            ]
            states, outputs = one_round(op, states, rest)
            # Each state is recorded too, for the sequences that end in this round.
            return [*states, *(op.Identity(value) for value in (*states, *outputs))]

        starts = [full(op, vector(op, self.count, self.rows, width), 0, FLOAT) for width in widths]
        formals = [ir.val(f"in{i}", x.dtype, [None] * 3) for i, x in enumerate((*starts, *scanned))]
        body = subgraph(op, trace, formals)
        results = op.Scan(
            *starts, *scanned, body=body, num_scan_inputs=len(scanned), _outputs=len(body.outputs)
        )
        flat = [op.Flatten(result, axis=3) for result in results[count:]]
        has_steps = op.Unsqueeze(op.Greater(self.lengths, 0), [1])
        finals = [
            shaped(
                op.Where(has_steps, op.Gather(states, self.lasts), 0.0 if start is None else start),
                [self.count, *dims(self.lengths), width],
            )
            for states, start, width in zip(flat, initial, widths, strict=False)
        ]
        for value in flat:
            value.dtype = FLOAT
        return [op.Gather(value, self.slots) for value in flat], finals
