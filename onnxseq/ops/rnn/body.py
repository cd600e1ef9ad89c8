"""The recurrences in standard operators.

Sequences share rows, and one more input channel, which is 1 in the gaps, drives the state back to
zero between them. What that cannot express (a given state, a final cell, relu) is padded instead.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.ops import checks, segments
from onnxseq.ops.graph import (
    FLOAT,
    TO_THE_END,
    Op,
    constant,
    count_to,
    dims,
    full,
    reshape,
    shaped,
    size,
    take_or_zero,
    vector,
)
from onnxseq.ops.quarantine import finite_steps, poison
from onnxseq.ops.rnn.common import C_SHAPE, H_SHAPE, Inputs, Recurrent
from onnxseq.ops.rnn.layout import Layout, one_row_each, shared_rows

_SHUT = -1e9  # Saturates a gate, whatever the state and bias add.


class Body:
    def __init__(
        self,
        op: Op,
        layer: Recurrent,
        inputs: Inputs[ir.Value],
        *,
        reset_after: bool = False,
        relu: bool = False,
    ) -> None:
        self.op, self.layer, self.inputs = op, layer, inputs
        self.reset_after, self.relu = reset_after, relu
        self.sizes, self.directions = layer.sizes(inputs), len(layer.reversals)
        self.lengths = checked_batch(op, layer, inputs)
        self.finite = finite_steps(op, inputs.x)

    def lower(self) -> Any:
        op, layer, inputs = self.op, self.layer, self.inputs
        has_state = inputs.initial_h is not None or inputs.initial_c is not None
        if has_state or self.relu or (layer.final_state and layer.cell == "LSTM"):
            y, final_c = self._padded()
        else:
            y, final_c = self._packed(), None
        # A standard operator hides NaN from some gates. Show it, as the other backends do.
        y = shaped(poison(op, y, self.finite), [dims(inputs.x)[0], self.directions, self.sizes.output])
        width = self.directions * self.sizes.output
        flat = reshape(op, y, vector(op, size(op, y), width), [dims(inputs.x)[0], width])
        if not layer.final_state:
            return flat
        final_h = self._or_initial(self._last_outputs(y), inputs.initial_h, self.sizes.output)
        if final_c is None:
            return flat, final_h
        return flat, final_h, self._or_initial(final_c, inputs.initial_c, self.sizes.hidden)

    def _packed(self) -> ir.Value:
        op = self.op
        layout = shared_rows(op, self.lengths)
        sources = layout.sources(op, usable=self.finite)
        gaps = op.Unsqueeze(op.Cast(op.Less(sources, 0), to=FLOAT), [2])
        channels, weights = self._resets(gaps)
        x = op.Concat(take_or_zero(op, self.inputs.x, sources), *channels, axis=2)
        y = self._standard(x, op.Concat(self.inputs.W, *weights, axis=2))[0]
        return self._real_steps(y, layout)

    def _resets(self, gaps: ir.Value) -> tuple[list[ir.Value], list[ir.Value]]:
        """Input channels that leave the state at zero after a gap, and their weights."""
        op, hidden, count, B = self.op, self.sizes.hidden, self.directions, self.inputs.B

        def column(*per_gate: float) -> ir.Value:
            values = np.repeat(per_gate, hidden)[np.newaxis, :, np.newaxis]
            return constant(op, values.repeat(count, 0), FLOAT)

        if self.layer.cell == "LSTM":
            return [gaps], [column(_SHUT, _SHUT, _SHUT, 0)]
        if self.layer.cell == "GRU":
            # With z and r shut, the state becomes tanh of the candidate's bias: cancel that.
            weight = column(_SHUT, _SHUT, 0)
            if B is not None:
                bias = op.Slice(B, [0], [3 * hidden], [1])
                if not self.reset_after:
                    bias = op.Add(bias, op.Slice(B, [3 * hidden], [6 * hidden], [1]))
                weight = op.Sub(weight, op.Mul(op.Unsqueeze(bias, [2]), column(0, 0, 1)))
            return [gaps], [weight]
        # tanh saturates to -1 in a gap, and the step after it adds back what R makes of that.
        channels, weights = [gaps], [column(_SHUT)]
        row_sums = op.ReduceSum(self.inputs.R, [2], keepdims=1)
        for d, reverse in enumerate(self.layer.reversals):
            padded = op.Pad(gaps, [1, 0, 0, 1, 0, 0])
            window = ([2], [TO_THE_END]) if reverse else ([0], [-2])
            channels.append(op.Slice(padded, *window, [0]))
            weights.append(op.Mul(row_sums, self._only(d)))
        return channels, weights

    def _padded(self) -> tuple[ir.Value, ir.Value | None]:
        op, inputs = self.op, self.inputs
        layout = one_row_each(op, self.lengths)
        x, W, initial_h = inputs.x, inputs.W, inputs.initial_h
        if inputs.P is not None and initial_h is not None:
            x, W = self._state_as_input(initial_h)
            initial_h = None
        # An empty batch gets one row, and an empty sequence one step. Neither is read.
        spare = op.Sub(layout.rows, size(op, self.lengths))
        lengths = op.Max(op.Pad(self.lengths, vector(op, 0, spare)), 1)
        states = [
            None if state is None else op.Pad(state, vector(op, 0, 0, 0, 0, spare, 0))
            for state in (initial_h, inputs.initial_c)[: 1 + (self.layer.cell == "LSTM")]
        ]
        x = take_or_zero(op, x, layout.sources(op))
        y, *finals = self._standard(x, W, op.Cast(lengths, to=ir.DataType.INT32), *states)
        final_c = op.Slice(finals[1], [0], size(op, self.lengths), [1]) if finals[1:] else None
        return self._real_steps(y, layout), final_c

    def _state_as_input(self, initial_h: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A projected state has no unprojected form, so it enters with the first step's input."""
        op, x = self.op, self.inputs.x
        columns, weights = [x], [self.inputs.W]
        for d, reverse in enumerate(self.layer.reversals):
            firsts = edge_steps(op, self.lengths, last=reverse)
            owners = segments.invert(op, firsts, op.Add(size(op, x), 1))
            owners = shaped(op.Slice(owners, [0], [-1]), [None])
            columns.append(take_or_zero(op, op.Gather(initial_h, d), owners))
            weights.append(op.Mul(self.inputs.R, self._only(d)))
        return op.Concat(*columns, axis=1), op.Concat(*weights, axis=2)

    def _only(self, direction: int) -> ir.Value:
        return constant(self.op, np.eye(self.directions)[direction].reshape(-1, 1, 1), FLOAT)

    def _standard(self, x: ir.Value, W: ir.Value, *rest: ir.Value | None) -> list[ir.Value]:
        op, layer, inputs = self.op, self.layer, self.inputs
        R = inputs.R if inputs.P is None else op.MatMul(inputs.R, inputs.P)
        attributes: dict[str, Any] = {"hidden_size": self.sizes.hidden, "direction": layer.direction}
        if layer.cell == "GRU":
            attributes["linear_before_reset"] = int(self.reset_after)
        if self.relu:
            attributes["activations"] = ["Relu"] * self.directions
        count = 3 if layer.cell == "LSTM" else 2
        return list(getattr(op, layer.cell)(x, W, R, inputs.B, *rest, _outputs=count, **attributes))

    def _real_steps(self, y: ir.Value, layout: Layout) -> ir.Value:
        """`[total steps, directions, output]` out of a standard operator's result."""
        op, count = self.op, self.directions
        firsts = op.Add(op.Mul(layout.times, op.Mul(layout.rows, count)), layout.owners)
        shifts = op.Mul(count_to(op, vector(op, count)), layout.rows)
        h = op.Reshape(y, [-1, self.sizes.hidden])
        if self.inputs.P is None:
            h = op.Gather(h, op.Add(op.Unsqueeze(firsts, [1]), shifts))
        else:
            h = op.Gather(h, op.Add(op.Unsqueeze(shifts, [1]), firsts))
            h = op.MatMul(h, op.Transpose(self.inputs.P, perm=[0, 2, 1]))
            h = op.Transpose(h, perm=[1, 0, 2])
        return shaped(h, [None, count, self.sizes.output])

    def _last_outputs(self, y: ir.Value) -> ir.Value:
        op, finals = self.op, []
        for d, reverse in enumerate(self.layer.reversals):
            last = take_or_zero(op, y, edge_steps(op, self.lengths, last=not reverse))
            finals.append(op.Unsqueeze(op.Gather(last, d, axis=1), [0]))
        return op.Concat(*finals, axis=0)

    def _or_initial(self, final: ir.Value, initial: ir.Value | None, width: int) -> ir.Value:
        op = self.op
        has_steps = op.Unsqueeze(op.Greater(self.lengths, 0), [1])
        initial = full(op, vector(op, 1), 0, FLOAT) if initial is None else initial
        shape = [self.directions, *dims(self.lengths), width]
        return shaped(op.Where(has_steps, final, initial), shape)


def checked_batch(op: Op, layer: Recurrent, inputs: Inputs[ir.Value]) -> ir.Value:
    """The lengths, once the sizes that only a run knows have been checked."""
    label, sizes, count = layer.label(), layer.sizes(inputs), len(layer.reversals)
    lengths = inputs.lengths
    if not isinstance(dims(inputs.x)[1], int):
        wrong = checks.differs(op, size(op, inputs.x, 1), vector(op, sizes.input))
        lengths = checks.guard(op, lengths, wrong, label, f"steps of {sizes.input} features")
    lengths = checks.checked_lengths(op, inputs.x, lengths, label)
    for state, width, expected in (
        (inputs.initial_h, sizes.output, H_SHAPE),
        (inputs.initial_c, sizes.hidden, C_SHAPE),
    ):
        if state is not None:
            wrong = checks.differs(op, op.Shape(state), vector(op, count, size(op, lengths), width))
            lengths = checks.guard(op, lengths, wrong, label, expected)
    return lengths


def edge_steps(op: Op, lengths: ir.Value, *, last: bool) -> ir.Value:
    """Each sequence's first or last step, or -1 if it has none."""
    if last:
        return segments.last_steps(op, lengths)
    return segments.unless_empty(op, segments.starts_of(op, lengths), lengths)
