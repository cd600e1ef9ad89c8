"""One row out of each sequence."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph import segments
from onnxseq.graph.building import (
    Op,
    along_rows,
    constant,
    count_to,
    dims,
    dtype_of,
    full,
    shaped,
    size,
    take_or_zero,
    vector,
)
from onnxseq.graph.checks import checked_lengths
from onnxseq.graph.definition import Operator, operator
from onnxseq.graph.emit import emit
from onnxseq.ops.sequences import split

_CHUNK = 8


@operator("onnxseq.variable_length", pools=True)
class Pool(Operator):
    """The `sum`, `mean`, `max` or `last` of each sequence's steps. An empty one gives zeros.

    `last` takes any type, and the others float32 or float64.
    """

    mode: str

    def __post_init__(self) -> None:
        self.expect(self.mode in ("sum", "mean", "max", "last"), "mode sum, mean, max or last")

    def reference(self, x: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        self._expect_floats(x.dtype)
        pooled = np.zeros((len(lengths), *x.shape[1:]), x.dtype)
        for i, sequence in enumerate(split(self, x, lengths)):
            if len(sequence) and self.mode == "last":
                pooled[i] = sequence[-1]
            elif len(sequence):
                pooled[i] = getattr(np, self.mode)(sequence.astype(np.float64), axis=0)
        return pooled

    def lower(self, op: Op, x: ir.Value, lengths: ir.Value) -> ir.Value:
        dtype = dtype_of(x)
        self._expect_floats(dtype.numpy())
        lengths = checked_lengths(op, x, lengths, self.label())
        if self.mode == "last":
            return take_or_zero(op, x, segments.last_steps(op, lengths))
        pooled = self._reduce(op, x, lengths)
        if self.mode == "mean":
            pooled = op.Div(pooled, along_rows(op, op.Cast(op.Max(lengths, 1), to=dtype), x))
        elif self.mode == "max":
            has_steps = along_rows(op, op.Greater(lengths, 0), x)
            pooled = op.Where(has_steps, pooled, constant(op, 0, dtype))
        return shaped(pooled, [*dims(lengths), *dims(x)[1:]])

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, lengths: ir.Value, *, y: ir.Value) -> tuple:
        """Steps that tie for the maximum share its gradient evenly."""
        if self.mode == "last":
            # Empty sequences all land in one spare slot at the end.
            owners = segments.invert(op, segments.last_steps(op, lengths), op.Add(size(op, x), 1))
            return (take_or_zero(op, dy, shaped(op.Slice(owners, [0], [-1]), [None])),)
        owners = segments.owners_of(op, lengths)
        if self.mode == "max":
            wins = shaped(op.Cast(op.Equal(x, op.Gather(y, owners)), to=x.dtype), dims(x))
            ties = emit(op, Pool("sum"), wins, lengths)
            return (op.Mul(wins, op.Gather(op.Div(dy, ties), owners)),)
        if self.mode == "mean":
            dy = op.Div(dy, along_rows(op, op.Cast(lengths, to=x.dtype), x))
        return (op.Gather(dy, owners),)

    def _expect_floats(self, dtype: np.dtype) -> None:
        self.expect(self.mode == "last" or dtype.kind == "f", "x of type float32 or float64", dtype)

    def _reduce(self, op: Op, x: ir.Value, lengths: ir.Value) -> ir.Value:
        """Reduces chunks of steps with a fast kernel, then scatters the few that are left."""
        is_max = self.mode == "max"
        chunks = op.Div(op.Add(lengths, _CHUNK - 1), _CHUNK)
        owners = segments.owners_of(op, chunks)
        firsts = segments.runs(op, segments.starts_of(op, lengths), chunks, _CHUNK)
        steps = op.Add(op.Unsqueeze(firsts, [1]), count_to(op, vector(op, _CHUNK)))
        lasts = op.Unsqueeze(op.Gather(segments.last_steps(op, lengths), owners), [1])
        if is_max:
            partial = op.ReduceMax(op.Gather(x, op.Min(steps, lasts)), [1], keepdims=0)
        else:
            sources = shaped(op.Where(op.Greater(steps, lasts), -1, steps), [None, _CHUNK])
            partial = op.ReduceSum(take_or_zero(op, x, sources), [1], keepdims=0)
        shape = vector(op, size(op, lengths), op.Shape(x, start=1))
        return op.ScatterElements(
            full(op, shape, -np.inf if is_max else 0, dtype_of(x)),
            op.Expand(along_rows(op, owners, x), op.Shape(partial)),
            partial,
            reduction="max" if is_max else "add",
        )
