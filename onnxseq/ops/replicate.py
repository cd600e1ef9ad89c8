"""The domain `onnxseq.replicate`."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op, dims, rank, shaped
from onnxseq.graph.checks import not_negative, one_per_sequence
from onnxseq.graph.definition import Operator, operator
from onnxseq.graph.emit import emit
from onnxseq.graph.segments import owners_of
from onnxseq.ops.sequences import counts, join
from onnxseq.ops.variable_length import Pool


@operator("onnxseq.replicate")
class Replicate(Operator):
    """Inserts an axis of `count` copies.

    An input of higher rank than `sample_rank` is a batch, and an `axis` that is not negative then
    moves right by one. The ragged form has `lengths` in place of `count`, and repeats row `i` of
    `x` `lengths[i]` times.
    """

    count: int | None = None
    axis: int = 0
    sample_rank: int | None = None

    def __post_init__(self) -> None:
        self.expect_integers("axis")
        given = [name for name in ("count", "sample_rank") if getattr(self, name) is not None]
        self.expect_integers(*given, least=0)

    def new_axis(self, input_rank: int) -> int:
        batched = self.sample_rank is not None and input_rank > self.sample_rank
        return self.resolve_axis(self.axis + (batched and self.axis >= 0), input_rank + 1)

    def reference(self, x: np.ndarray, lengths: np.ndarray | None = None) -> np.ndarray:
        self.expect((self.count is None) != (lengths is None), "either count or lengths")
        if lengths is not None:
            sizes = counts(self, lengths)
            self.expect(x.shape[:1] == lengths.shape, "x with one row per sequence")
            return join([x[i : i + 1].repeat(n, 0) for i, n in enumerate(sizes)], like=x)[0]
        axis = self.new_axis(x.ndim)
        shape = (*x.shape[:axis], self.count or 0, *x.shape[axis:])
        return np.broadcast_to(np.expand_dims(x, axis), shape)

    def lower(self, op: Op, x: ir.Value, lengths: ir.Value | None = None) -> ir.Value:
        self.expect((self.count is None) != (lengths is None), "either count or lengths")
        if lengths is not None:
            lengths = one_per_sequence(op, not_negative(op, lengths, self.label()), x, self.label())
            return shaped(op.Gather(x, owners_of(op, lengths)), [None, *dims(x)[1:]])
        axis = self.new_axis(rank(x))
        y = op.Unsqueeze(x, [axis])
        if self.count != 1:
            y = op.Expand(y, [self.count if i == axis else 1 for i in range(rank(x) + 1)])
        return shaped(y, [*dims(x)[:axis], self.count, *dims(x)[axis:]])

    def vjp(self, op: Op, dy: ir.Value, x: ir.Value, lengths: ir.Value | None = None) -> tuple:
        if lengths is not None:
            return (emit(op, Pool("sum"), dy, lengths),)
        return (op.ReduceSum(dy, [self.new_axis(rank(x))], keepdims=0),)
