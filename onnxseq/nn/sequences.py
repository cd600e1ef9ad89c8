"""Lets a layer that works along time treat every kind of input as a ragged batch."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.graph import checks
from onnxseq.graph.building import Dim, dims, merge_leading, reshape, shaped, size, vector
from onnxseq.nn.flow import Flow, Refusal
from onnxseq.nn.scope import Scope


class Sequences:
    """A ragged batch, one sequence `[steps, features]`, or a batch `[batch, steps, features]`.

    Each form gets no more nodes than it needs: a streaming step feels every one.
    """

    def __init__(self, scope: Scope, x: Flow) -> None:
        op, shape = scope.op, dims(x.value)
        if x.rank != 2 and (x.lengths is not None or x.rank != 3):
            wanted = "" if x.lengths is not None else " or [batch, steps, features]"
            raise Refusal(f"expected [steps, features]{wanted}, got an input of rank {x.rank}")
        scope.axis(x, -2)
        self._op, self._x, self._label = op, x, scope.label
        self._single = x.lengths is None and len(shape) == 2
        # Inside VariableLength, each sequence's row may hold a batch of its own.
        self._nested = len(shape) > 3
        if x.lengths is not None:
            self.values, self.lengths, self.batch_dims = x.value, x.lengths, dims(x.lengths)
            return
        self.batch_dims, self.steps = shape[:-2], size(op, x.value, -2)
        if self._single:
            self.values, self.lengths = x.value, shaped(self.steps, [1])
            return
        self._batch = op.Shape(x.value, end=-2)
        count = op.ReduceProd(self._batch, keepdims=1) if self._nested else self._batch
        self.lengths = shaped(op.Expand(self.steps, count), [None])
        if isinstance(width := shape[-1], int) and width > 0:
            self.values = shaped(op.Reshape(x.value, [-1, width]), [None, width])
        else:
            self.values = shaped(op.Flatten(x.value, axis=-1), [None, width])

    def like_input(self, y: ir.Value) -> Flow:
        """A result with one row per input step, in the input's form."""
        x = self._x
        if x.lengths is not None:
            return x.holding(shaped(y, [dims(x.value)[0], dims(y)[1]]))
        return self.with_steps(y, self.steps, dims(x.value)[-2])

    def with_steps(self, y: ir.Value, steps: ir.Value, known: Dim | None) -> Flow:
        op, width = self._op, dims(y)[1]
        if self._single:
            return self._x.holding(shaped(y, [known, width]))
        shape = vector(op, self._batch, steps, width if isinstance(width, int) else size(op, y, 1))
        return self._x.holding(reshape(op, y, shape, [*self.batch_dims, known, width]))

    def to_states(self, state: ir.Value) -> ir.Value:
        """Each sequence's `[rows, size]` as the operators take it, `[rows, batch, size]`."""
        op = self._op
        if self._nested:
            wrong = checks.differs(op, op.Shape(state, end=2), self._batch)
            expected = "a state for each sequence"
            state = merge_leading(op, checks.guard_tensor(op, state, wrong, self._label, expected))
        return op.Unsqueeze(state, [1]) if self._single else op.Transpose(state, perm=[1, 0, 2])

    def from_states(self, states: ir.Value) -> Flow:
        op, x, (rows, _, width) = self._op, self._x, dims(states)
        y = op.Squeeze(states, [1]) if self._single else op.Transpose(states, perm=[1, 0, 2])
        if self._nested:
            y = op.Reshape(y, vector(op, self._batch, op.Shape(y, start=1)), allowzero=1)
        y = shaped(y, [*self.batch_dims, rows, width])
        return x.holding(y) if x.lengths is None else Flow(y, stacked=True)
