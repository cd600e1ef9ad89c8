"""Activations."""

from __future__ import annotations

from typing import ClassVar

import onnx_ir as ir

from onnxseq.graph.building import dims, shaped
from onnxseq.nn.flow import Flows
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import Scope
from onnxseq.ops.replicate import Replicate
from onnxseq.ops.variable_length import Pool


class _Pointwise(Layer):
    _op_type: ClassVar[str]
    _has_double_kernel: ClassVar[bool] = True

    def __init__(self) -> None:
        super().__init__()

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x = scope.floats(x, keep_double=self._has_double_kernel)
        return x.holding(getattr(scope.op, self._op_type)(x.value))


class Tanh(_Pointwise):
    """The hyperbolic tangent."""

    _op_type = "Tanh"


class Sigmoid(_Pointwise):
    """The logistic function."""

    _op_type = "Sigmoid"


class ReLU(_Pointwise):
    """`max(x, 0)`."""

    _op_type = "Relu"


class GELU(_Pointwise):
    """The exact form, with the error function, in float32."""

    _op_type = "Gelu"
    _has_double_kernel = False


class _Normalising(Layer):
    _op_type: ClassVar[str]

    def __init__(self, axis: int = -1) -> None:
        super().__init__(axis=(axis, -1))
        self._expect_integers(axis=axis)
        self._axis = axis

    def _build(self, scope: Scope, x: Flows) -> Flows:
        x, op = scope.floats(x, keep_double=True), scope.op
        axis = scope.axis(x, self._axis)
        if x.lengths is None or axis > 0:
            return x.holding(getattr(op, self._op_type)(x.value, axis=axis))

        def at_each_step(mode: str, value: ir.Value) -> ir.Value:
            pooled = scope.emit(Pool(mode), value, x.lengths)
            return shaped(scope.emit(Replicate(), pooled, x.lengths), dims(value))

        shifted = op.Sub(x.value, at_each_step("max", x.value))
        powers = op.Exp(shifted)
        totals = at_each_step("sum", powers)
        y = (
            op.Div(powers, totals)
            if self._op_type == "Softmax"
            else op.Sub(shifted, op.Log(totals))
        )
        return x.holding(shaped(y, dims(x.value)))


class Softmax(_Normalising):
    """Softmax along `axis`. Inside VariableLength, axis 0 is each sequence's own steps."""

    _op_type = "Softmax"


class LogSoftmax(_Normalising):
    """The logarithm of Softmax."""

    _op_type = "LogSoftmax"
