"""The recurrences in standard operators.

Sequences share rows, and one more input channel, which is 1 in the gaps, drives the state back to
zero between them. What that cannot express (a given state, a final cell, relu) is padded instead,
in groups of sequences of similar lengths.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks, segments
from onnxseq.graph.building import (
    FLOAT,
    TO_THE_END,
    Op,
    constant,
    count_to,
    dims,
    full,
    largest,
    reshape,
    shaped,
    shortcut,
    size,
    take_or_zero,
    vector,
)
from onnxseq.graph.quarantine import finite_steps, poison
from onnxseq.ops.rnn.common import C_SHAPE, H_SHAPE, Inputs, Recurrent
from onnxseq.ops.rnn.grid import Grid, one_row_each, shared_rows
from onnxseq.ops.rnn.groups import Group, for_each_group, pads_cheaply

_SHUT = -1e9  # Saturates a gate, whatever the state and bias add.


class Body:
    def __init__(self, op: Op, layer: Recurrent, inputs: Inputs[ir.Value]) -> None:
        self.op, self.layer, self.inputs = op, layer, inputs
        self.sizes, self.directions = layer.sizes(inputs), len(layer.reversals)
        self.lengths = checked_batch(op, layer, inputs)

    def lower(self) -> Any:
        op, layer, inputs, sizes = self.op, self.layer, self.inputs, self.sizes
        total, longest = size(op, inputs.x), largest(op, self.lengths, 1)
        is_full = op.Equal(op.Mul(op.Max(size(op, self.lengths), 1), longest), total)
        y, *final_c = shortcut(
            op,
            is_full,
            lambda op: self._within(op)._full(longest),
            lambda op: self._within(op)._ragged(),
        )
        y = shaped(y, [dims(inputs.x)[0], self.directions, sizes.output])
        width = self.directions * sizes.output
        flat = reshape(op, y, vector(op, total, width), [dims(inputs.x)[0], width])
        if not layer.final_state:
            return flat
        final_h = self._or_initial(self._last_outputs(y), inputs.initial_h, sizes.output)
        return (
            flat,
            final_h,
            *(self._or_initial(c, inputs.initial_c, sizes.hidden) for c in final_c),
        )

    def _within(self, op: Op) -> Body:
        branch = copy.copy(self)
        branch.op = op
        return branch

    def _full(self, steps: ir.Value) -> list[ir.Value]:
        """Equal lengths, and so a batch of one, need neither a grid nor a gather."""
        op = self.op
        x, W, states = self._operands()
        x = op.Reshape(x, vector(op, -1, steps, size(op, x, 1)))
        y, final_c = self._standard(op.Transpose(x, perm=[1, 0, 2]), W, states)
        h = op.Reshape(op.Transpose(y, perm=[2, 0, 1, 3]), [-1, self.directions, self.sizes.hidden])
        return [self._project(h), *final_c]

    def _ragged(self) -> list[ir.Value]:
        op, inputs = self.op, self.inputs
        finite = finite_steps(op, inputs.x, self.lengths)
        has_state = inputs.initial_h is not None or inputs.initial_c is not None
        padded = has_state or self.layer.relu or self._wants_cell
        y, *final_c = self._with_padding() if padded else [self._packed(finite)]
        return [poison(op, y, finite), *final_c]

    @property
    def _wants_cell(self) -> bool:
        return self.layer.final_state and self.layer.cell == "LSTM"

    def _packed(self, finite: ir.Value) -> ir.Value:
        op = self.op
        grid = shared_rows(op, self.lengths, gap=1, tiled=True)
        sources = grid.sources(op, usable=finite)
        channels, weights = self._resets(_gaps(op, sources))
        x = op.Concat(take_or_zero(op, self.inputs.x, sources), *channels, axis=2)
        y, _ = self._standard(x, op.Concat(self.inputs.W, *weights, axis=2))
        return self._real_steps(y, grid)

    def _resets(self, gaps: ir.Value) -> tuple[list[ir.Value], list[ir.Value]]:
        """Input channels that leave the state at zero after a gap, and their weights."""
        op, hidden, column, B = self.op, self.sizes.hidden, self._column, self.inputs.B
        if self.layer.cell == "LSTM":
            return [gaps], [column(_SHUT, _SHUT, _SHUT, 0)]
        if self.layer.cell == "GRU":
            # With z and r shut, the state becomes tanh of the candidate's bias: cancel that.
            weight = column(_SHUT, _SHUT, 0)
            if B is not None:
                bias = op.Slice(B, [0], [3 * hidden], [1])
                if not self.layer.reset_after:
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

    def _with_padding(self) -> list[ir.Value]:
        op, lengths = self.op, self.lengths
        y, *final_c = shortcut(
            op,
            pads_cheaply(op, size(op, lengths), lengths, self.sizes.hidden),
            lambda op: self._within(op)._padded(),
            lambda op: self._within(op)._in_groups(),
        )
        return [shaped(y, [None, self.directions, self.sizes.output]), *final_c]

    def _in_groups(self) -> list[ir.Value]:
        op, inputs, count = self.op, self.inputs, self.directions
        results = [full(op, vector(op, size(op, inputs.x), count, self.sizes.output), 0, FLOAT)]
        if self._wants_cell:
            shape = vector(op, size(op, self.lengths), count, self.sizes.hidden)
            results.append(full(op, shape, 0, FLOAT))

        def fill_in(op: Op, group: Group, results: Sequence[ir.Value]) -> list[ir.Value]:
            part, states = self._within(op), (inputs.initial_h, inputs.initial_c)
            h, c = (state and op.Gather(state, group.members, axis=1) for state in states)
            x = shaped(op.Gather(inputs.x, group.steps), [None, dims(inputs.x)[1]])
            part.inputs, part.lengths = (
                inputs._replace(x=x, initial_h=h, initial_c=c),
                group.lengths,
            )
            y, *final_c = part._padded()
            rows = [y, *(op.Transpose(c, perm=[1, 0, 2]) for c in final_c)]
            return [
                op.ScatterND(whole, op.Unsqueeze(places, [1]), own)
                for whole, places, own in zip(
                    results, (group.steps, group.members), rows, strict=False
                )
            ]

        y, *final_c = for_each_group(op, self.lengths, self.sizes.hidden, fill_in, results)
        return [y, *(op.Transpose(c, perm=[1, 0, 2]) for c in final_c)]

    def _padded(self) -> list[ir.Value]:
        """Each direction runs forward on its own order of steps, with the padding after them.

        That needs no `sequence_lens`, which OpenVINO ignores.
        """
        op, batch, hidden = self.op, size(self.op, self.lengths), self.sizes.hidden
        x, W, states = self._operands()
        if self._wants_cell:  # In the padding, one more channel holds the cell as it is.
            W = op.Concat(W, self._column(_SHUT, 0, -_SHUT, 0), axis=2)
        outputs, cells = [], []
        for d, reverse in enumerate(self.layer.reversals):
            grid = one_row_each(op, self.lengths, reverse)
            sources = grid.sources(op)
            steps = take_or_zero(op, x, sources)
            if self._wants_cell:
                steps = op.Concat(steps, _gaps(op, sources), axis=2)
            spare = vector(op, 0, 0, 0, 0, op.Sub(grid.rows, batch), 0)  # of an empty batch
            padded = [state and op.Pad(state, spare) for state in states]
            y, final_c = self._standard(steps, W, padded, only=d)
            outputs.append(op.Gather(op.Reshape(y, [-1, 1, hidden]), grid.slots(op)))
            cells += [op.Slice(c, [0], batch, [1]) for c in final_c]
        y = self._project(op.Concat(*outputs, axis=1))
        return [y, op.Concat(*cells, axis=0)] if cells else [y]

    def _operands(self) -> tuple[ir.Value, ir.Value, list[ir.Value | None]]:
        """The input, its weights and the initial states for a standard operator."""
        x, _, W, _, _, initial_h, initial_c, P = self.inputs
        if P is not None and initial_h is not None:
            (x, W), initial_h = self._state_as_input(initial_h), None
        return x, W, [initial_h, initial_c] if self.layer.cell == "LSTM" else [initial_h]

    def _state_as_input(self, initial_h: ir.Value) -> tuple[ir.Value, ir.Value]:
        """A projected state has no unprojected form, so it enters with the first step's input."""
        op, x = self.op, self.inputs.x
        columns, weights = [x], [self.inputs.W]
        for d, reverse in enumerate(self.layer.reversals):
            firsts = segments.edge_steps(op, self.lengths, last=reverse)
            owners = segments.invert(op, firsts, op.Add(size(op, x), 1))
            owners = shaped(op.Slice(owners, [0], [-1]), [None])
            columns.append(take_or_zero(op, op.Gather(initial_h, d), owners))
            weights.append(op.Mul(self.inputs.R, self._only(d)))
        return op.Concat(*columns, axis=1), op.Concat(*weights, axis=2)

    def _only(self, direction: int) -> ir.Value:
        return constant(self.op, np.eye(self.directions)[direction].reshape(-1, 1, 1), FLOAT)

    def _column(self, *per_gate: float) -> ir.Value:
        """The weights of one more input channel."""
        values = np.repeat(per_gate, self.sizes.hidden)[np.newaxis, :, np.newaxis]
        return constant(self.op, values.repeat(self.directions, 0), FLOAT)

    def _standard(
        self,
        x: ir.Value,
        W: ir.Value,
        states: Sequence[ir.Value | None] = (),
        only: int | None = None,
    ) -> tuple[ir.Value, list[ir.Value]]:
        """Every step's output, and the final cell if wanted. `only` runs one direction, forward."""
        op, layer, inputs = self.op, self.layer, self.inputs
        R = inputs.R if inputs.P is None else op.MatMul(inputs.R, inputs.P)
        operands = [W, R, inputs.B, None, *states]
        if only is not None and self.directions > 1:
            operands = [a and op.Slice(a, [only], [only + 1], [0]) for a in operands]
        attributes: dict[str, Any] = {
            "hidden_size": self.sizes.hidden,
            "direction": layer.direction if only is None else "forward",
        }
        if layer.cell == "GRU":
            attributes["linear_before_reset"] = int(self.layer.reset_after)
        if self.layer.relu:
            attributes["activations"] = ["Relu"] * (self.directions if only is None else 1)
        node = getattr(op, layer.cell)
        if not self._wants_cell:
            return node(x, *operands, **attributes), []
        y, _, final_c = node(x, *operands, _outputs=3, **attributes)
        return y, [final_c]

    def _real_steps(self, y: ir.Value, grid: Grid) -> ir.Value:
        """`[total steps, directions, output]` out of a standard operator's result."""
        op, count = self.op, self.directions
        firsts = op.Add(op.Mul(grid.times, op.Mul(grid.rows, count)), grid.owners)
        shifts = op.Mul(count_to(op, vector(op, count)), grid.rows)
        h = op.Reshape(y, [-1, self.sizes.hidden])
        return self._project(op.Gather(h, op.Add(op.Unsqueeze(firsts, [1]), shifts)))

    def _project(self, h: ir.Value) -> ir.Value:
        op = self.op
        if self.inputs.P is not None:
            # One plain product per direction: a batched one crashes older onnxruntimes when empty.
            parts = [
                op.MatMul(op.Gather(h, [d], axis=1), op.Transpose(op.Gather(self.inputs.P, d)))
                for d in range(self.directions)
            ]
            h = op.Concat(*parts, axis=1)
        return shaped(h, [None, self.directions, self.sizes.output])

    def _last_outputs(self, y: ir.Value) -> ir.Value:
        op, finals = self.op, []
        for d, reverse in enumerate(self.layer.reversals):
            last = take_or_zero(op, y, segments.edge_steps(op, self.lengths, last=not reverse))
            finals.append(op.Unsqueeze(op.Gather(last, d, axis=1), [0]))
        return op.Concat(*finals, axis=0)

    def _or_initial(self, final: ir.Value, initial: ir.Value | None, width: int) -> ir.Value:
        op = self.op
        has_steps = op.Unsqueeze(op.Greater(self.lengths, 0), [1])
        initial = full(op, vector(op, 1), 0, FLOAT) if initial is None else initial
        shape = [self.directions, *dims(self.lengths), width]
        return shaped(op.Where(has_steps, final, initial), shape)


def _gaps(op: Op, sources: ir.Value) -> ir.Value:
    return op.Unsqueeze(op.Cast(op.Less(sources, 0), to=FLOAT), [2])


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
