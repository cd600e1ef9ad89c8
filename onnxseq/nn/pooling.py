"""Layers that reduce an axis, by default the steps. An empty axis gives zeros."""

from __future__ import annotations

from typing import ClassVar

import onnx_ir as ir

from onnxseq.graph.building import TO_THE_END, Op, constant, dims, dtype_of, shaped, size
from onnxseq.nn.flow import Flow, Flows, one_tensor
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope
from onnxseq.ops.variable_length import Pool


class _Pool(Layer):
    _mode: ClassVar[str]

    def __init__(self, axis: int = 0) -> None:
        super().__init__(axis=(axis, 0))
        self._expect_integers(axis=axis)
        self._axis = axis

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x = one_tensor(x) if self._mode == "last" else scope.floats(x, keep_double=True)
        axis = scope.axis(x, self._axis)
        if x.lengths is not None and axis == 0:
            return Flow(scope.emit(Pool(self._mode), x.value, x.lengths), stacked=True)
        shape = [dim for i, dim in enumerate(dims(x.value)) if i != axis]
        return x.holding(shaped(self._reduce(scope.op, x.value, axis), shape))

    def _reduce(self, op: Op, x: ir.Value, axis: int) -> ir.Value:
        raise NotImplementedError


class Sum(_Pool):
    """The sum along `axis`."""

    _mode = "sum"

    def _reduce(self, op: Op, x: ir.Value, axis: int) -> ir.Value:
        return op.ReduceSum(x, [axis], keepdims=0)


class Mean(_Pool):
    """The mean along `axis`."""

    _mode = "mean"

    def _reduce(self, op: Op, x: ir.Value, axis: int) -> ir.Value:
        count = op.Cast(op.Max(op.Squeeze(size(op, x, axis)), 1), to=dtype_of(x))
        return op.Div(op.ReduceSum(x, [axis], keepdims=0), count)


class Max(_Pool):
    """The maximum along `axis`."""

    _mode = "max"

    def _reduce(self, op: Op, x: ir.Value, axis: int) -> ir.Value:
        has_entries = op.Greater(op.Squeeze(size(op, x, axis)), 0)
        largest = op.ReduceMax(x, [axis], keepdims=0)
        return op.Where(has_entries, largest, constant(op, 0, dtype_of(x)))


class Last(_Pool):
    """The last entry along `axis`."""

    _mode = "last"

    def _reduce(self, op: Op, x: ir.Value, axis: int) -> ir.Value:
        last_if_any = op.Slice(x, [-1], [TO_THE_END], [axis])
        return op.Gather(op.Pad(last_if_any, [1, 0], None, [axis]), -1, axis=axis)
