"""Lets a layer that works along time treat every kind of input as a ragged batch."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.nn.flow import Flow, Refusal
from onnxseq.nn.scope import Scope
from onnxseq.ops.graph import Dim, dims, reshape, shaped, size, vector


class Sequences:
    """A ragged batch, one sequence `[steps, features]`, or a batch `[batch, steps, features]`."""

    def __init__(self, scope: Scope, x: Flow) -> None:
        op, shape = scope.op, dims(x.value)
        if x.rank != 2 and (x.lengths is not None or x.rank != 3):
            wanted = "" if x.lengths is not None else " or [batch, steps, features]"
            raise Refusal(f"expected [steps, features]{wanted}, got an input of rank {x.rank}")
        scope.axis(x, -2)
        self._op, self._x = op, x
        if x.lengths is not None:
            self.values, self.lengths = x.value, x.lengths
            self.batch_dims, self.batch_shape = dims(x.lengths), op.Shape(x.lengths)
            return
        self.batch_dims, self.batch_shape = shape[:-2], op.Shape(x.value, end=-2)
        self.steps = size(op, x.value, -2)
        count = op.ReduceProd(vector(op, self.batch_shape, 1), keepdims=1)
        self.lengths = shaped(op.Expand(self.steps, count), [None])
        flat = vector(op, op.Mul(count, self.steps), size(op, x.value, -1))
        self.values = reshape(op, x.value, flat, [None, shape[-1]])

    def like_input(self, y: ir.Value) -> Flow:
        """A result with one row per input step, in the input's form."""
        x = self._x
        if x.lengths is not None:
            return x.holding(shaped(y, [dims(x.value)[0], dims(y)[1]]))
        return self.with_steps(y, self.steps, dims(x.value)[-2])

    def with_steps(self, y: ir.Value, steps: ir.Value, known: Dim | None) -> Flow:
        op, features = self._op, dims(y)[1]
        shape = vector(op, self.batch_shape, steps, size(op, y, 1))
        return self._x.holding(reshape(op, y, shape, [*self.batch_dims, known, features]))

    def per_sequence(self, y: ir.Value) -> Flow:
        """A result with one row per sequence."""
        op, x = self._op, self._x
        known = [*self.batch_dims, *dims(y)[1:]]
        if x.lengths is not None:
            return Flow(shaped(y, known), stacked=True)
        return x.holding(reshape(op, y, vector(op, self.batch_shape, op.Shape(y, start=1)), known))
