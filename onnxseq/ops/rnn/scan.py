"""Portable bodies for training. The standard operators hide their gates, so these are Scans."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from onnxseq.ops import checks, segments
from onnxseq.ops.graph import (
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
    transposed,
    vector,
)
from onnxseq.ops.rnn.body import checked_batch
from onnxseq.ops.rnn.common import Directed, GradientInputs, Inputs, Recurrent
from onnxseq.ops.rnn.layout import shared_rows

# From the states and one round's inputs, to the new states and that round's outputs.
Round = Callable[[Op, list[Value], list[Value]], tuple[list[Value], list[Value]]]


class _Lanes:
    """Sequences end to end in lanes, each visited forwards or backwards in each direction.

    A state is replaced, never blended, where a sequence begins, so a NaN stays where it is.
    """

    def __init__(self, op: Op, lengths: Value, reversals: Sequence[bool]) -> None:
        self.op, self.lengths, self.count = op, lengths, len(reversals)
        layout = shared_rows(op, lengths, gap=0, tiled=False)
        self.rows, total, batch = layout.rows, size(op, layout.times), size(op, lengths)
        slots, firsts, lasts = [], [], []
        for d, reverse in enumerate(reversals):
            times = op.Sub(op.Sub(layout.steps, 1), layout.times) if reverse else layout.times
            slots.append(
                op.Add(op.Mul(op.Add(op.Mul(times, self.count), d), layout.rows), layout.owners)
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
        grid = vector(op, layout.steps, self.count, layout.rows)

        def owners(claims: list[Value]) -> Value:
            """Which of `claims`, end to end, names each slot. Those of -1 go to a spare one."""
            found = segments.invert(
                op, vector(op, *claims), op.Add(op.ReduceProd(grid, keepdims=1), 1)
            )
            return reshape(op, op.Slice(found, [0], [-1]), grid, [None, self.count, None])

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


def forward(op: Op, layer: Recurrent, inputs: Inputs[Value]) -> tuple[Value, ...]:
    (_, hidden, output), count = layer.sizes(inputs), len(layer.reversals)
    lanes = _Lanes(op, checked_batch(op, layer, inputs), layer.reversals)
    rows, total = layer.gates * hidden, dims(inputs.x)[0]
    from_input = op.MatMul(inputs.x, transposed(op, inputs.W))
    bias = full(op, vector(op, count, 2 * rows), 0, FLOAT) if inputs.B is None else inputs.B
    Wb, Rb = op.Split(op.Unsqueeze(bias, [1]), [rows, rows], axis=2, _outputs=2)
    R, P = transposed(op, inputs.R), inputs.P and transposed(op, inputs.P)

    def lstm(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        h, c = states
        gates, g = op.Split(
            op.Add(given[0], op.MatMul(h, R)), [3 * hidden, hidden], axis=2, _outputs=2
        )
        gates, g = op.Sigmoid(gates), op.Tanh(g)
        i, o, f = op.Split(gates, axis=2, num_outputs=3, _outputs=3)
        new_c = op.Add(op.Mul(f, c), op.Mul(i, g))
        new_h = op.Mul(o, op.Tanh(new_c))
        return [new_h if P is None else op.MatMul(new_h, P), new_c], [
            op.Concat(gates, g, c, axis=2),
            h,
        ]

    def gru(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        (h,), (xzr, xn) = states, op.Split(given[0], parts, axis=2, _outputs=2)
        zr = op.Sigmoid(op.Add(op.Add(xzr, op.MatMul(h, Rzr)), bzr))
        z, r = op.Split(zr, axis=2, num_outputs=2, _outputs=2)
        q = op.Add(op.MatMul(h if layer.reset_after else op.Mul(r, h), Rn), bn)
        n = op.Tanh(op.Add(xn, op.Mul(r, q) if layer.reset_after else q))
        return [op.Add(n, op.Mul(z, op.Sub(h, n)))], [op.Concat(zr, n, q, axis=2), h]

    def plain(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        h = (op.Relu if layer.relu else op.Tanh)(op.Add(given[0], op.MatMul(states[0], R)))
        return [h], [h, states[0]]

    if layer.cell == "GRU":
        parts = [2 * hidden, hidden]
        (Rzr, Rn), (bzr, bn) = (op.Split(x, parts, axis=2, _outputs=2) for x in (R, Rb))
    from_input = op.Add(from_input, Wb if layer.cell == "GRU" else op.Add(Wb, Rb))
    initial = [inputs.initial_h, inputs.initial_c][: 1 + (layer.cell == "LSTM")]
    (y, *_, saved, previous), finals = lanes.run(
        {"LSTM": lstm, "GRU": gru, "RNN": plain}[layer.cell],
        [shaped(from_input, [count, total, rows])],
        initial,
        [output, hidden][: len(initial)],
    )
    flat = vector(op, size(op, inputs.x), count * output)
    return (
        reshape(op, op.Transpose(y, perm=[1, 0, 2]), flat, [total, count * output]),
        *(finals if layer.final_state else []),
        shaped(saved, [count, total, layer.saved_blocks * hidden]),
        shaped(previous, [count, total, output]),
    )


def backward(op: Op, layer: Directed, inputs: GradientInputs[Value]) -> tuple[Value, ...]:
    shape: Any = dims(inputs.R)
    (count, rows, output), R, P, total = shape, inputs.R, inputs.P, dims(inputs.dy)[0]
    hidden = rows // layer.gates
    lengths = checks.checked_lengths(op, inputs.dy, inputs.lengths, layer.label())
    lanes = _Lanes(op, lengths, [not reverse for reverse in layer.reversals])
    dy = op.Reshape(inputs.dy, vector(op, size(op, inputs.dy), count, output), allowzero=1)
    dy = shaped(op.Transpose(dy, perm=[1, 0, 2]), [count, total, output])

    def through_sigmoid(op: Op, d: Value, s: Value) -> Value:
        return op.Mul(d, op.Sub(s, op.Mul(s, s)))

    def through_tanh(op: Op, d: Value, t: Value) -> Value:
        return op.Mul(d, op.Sub(1.0, op.Mul(t, t)))

    def lstm(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        gates, g, c = op.Split(given[1], [3 * hidden, hidden, hidden], axis=2, _outputs=3)
        i, o, f = op.Split(gates, axis=2, num_outputs=3, _outputs=3)
        dh = op.Add(states[0], given[0])
        dm = dh if P is None else op.MatMul(dh, P)
        squashed = op.Tanh(op.Add(op.Mul(f, c), op.Mul(i, g)))
        dc = op.Add(states[1], through_tanh(op, op.Mul(dm, o), squashed))
        outer = op.Concat(op.Mul(dc, g), op.Mul(dm, squashed), op.Mul(dc, c), axis=2)
        dgates = op.Concat(
            through_sigmoid(op, outer, gates), through_tanh(op, op.Mul(dc, i), g), axis=2
        )
        return [op.MatMul(dgates, R), op.Mul(dc, f)], [dgates] if P is None else [dgates, dh]

    def gru(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        (z, r, n, q), h = op.Split(given[1], axis=2, num_outputs=4, _outputs=4), given[2]
        dh = op.Add(states[0], given[0])
        kept = op.Mul(dh, z)
        dz, dn = (
            through_sigmoid(op, op.Mul(dh, op.Sub(h, n)), z),
            through_tanh(op, op.Sub(dh, kept), n),
        )
        if layer.reset_after:
            dr, through_n = op.Mul(dn, q), op.MatMul(op.Mul(dn, r), Rn)
        else:
            d_reset_state = op.MatMul(dn, Rn)
            dr, through_n = op.Mul(d_reset_state, h), op.Mul(d_reset_state, r)
        dzr = op.Concat(dz, through_sigmoid(op, dr, r), axis=2)
        return [op.Add(op.Add(kept, through_n), op.MatMul(dzr, Rzr))], [op.Concat(dzr, dn, axis=2)]

    def plain(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        dh, h = op.Add(states[0], given[0]), given[1]
        dgates = op.Where(op.Greater(h, 0.0), dh, 0.0) if layer.relu else through_tanh(op, dh, h)
        return [op.MatMul(dgates, R)], [dgates]

    per_step = [dy, inputs.saved]
    if layer.cell == "GRU":
        Rzr, Rn = op.Split(R, [2 * hidden, hidden], axis=1, _outputs=2)
        per_step.append(inputs.previous)
    initial = [inputs.d_final_h, inputs.d_final_c][: 1 + (layer.cell == "LSTM")]
    one_round = {"LSTM": lstm, "GRU": gru, "RNN": plain}[layer.cell]
    steps, finals = lanes.run(one_round, per_step, initial, [output, hidden][: len(initial)])
    dgates, *dh = steps[len(initial) :]
    return (
        shaped(dgates, [count, total, rows]),
        *finals,
        *(shaped(d, [count, total, output]) for d in dh),
    )
