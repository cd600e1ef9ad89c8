"""The gradient operators, and the rule that uses them.

An operator does only what must run step by step: it carries the gradient back through time to each
step's gates. The products that follow are standard nodes, so those not asked for are dropped.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op, transposed, zeros_like
from onnxseq.graph.definition import operator
from onnxseq.graph.emit import emit
from onnxseq.ops.rnn import reference, scan
from onnxseq.ops.rnn.common import Directed, GradientInputs, Inputs, Recurrent, may_match

Array = np.ndarray


class _Gradient(Directed):
    def reference(
        self,
        saved: Array,
        previous: Array,
        lengths: Array,
        R: Array,
        dy: Array,
        d_final_h: Array | None = None,
    ) -> Any:
        return self._reference(GradientInputs(saved, previous, lengths, R, dy, d_final_h))

    def lower(self, op: Op, *inputs: ir.Value) -> Any:
        return scan.backward(op, self, self._checked(GradientInputs(*inputs)))

    def _reference(self, inputs: GradientInputs[Array]) -> Any:
        return reference.run_backward(self, self._checked(inputs))

    def _checked(self, inputs: GradientInputs[Any]) -> GradientInputs[Any]:
        count, shape = len(self.reversals), list(inputs.R.shape)
        usable = len(shape) == 3 and all(isinstance(n, int) and n > 0 for n in shape)
        self.expect(usable and shape[0] == count and shape[1] % self.gates == 0, _SHAPES)
        hidden, output = shape[1] // self.gates, shape[2]
        total, batch = (next(iter(x.shape), None) for x in (inputs.dy, inputs.lengths))
        self.expect(inputs.P is not None or hidden == output, _SHAPES)
        for tensor, wanted in (
            (inputs.saved, [count, total, self.saved_blocks * hidden]),
            (inputs.previous, [count, total, output]),
            (inputs.dy, [total, count * output]),
            (inputs.d_final_h, [count, batch, output]),
            (inputs.d_final_c, [count, batch, hidden]),
            (inputs.P, [count, output, hidden]),
        ):
            self.expect(tensor is None or may_match(tensor.shape, wanted), _SHAPES)
        return inputs


_SHAPES = "inputs shaped as the forward operator takes and gives them"


@operator("onnxseq.rnn")
class LSTMGrad(_Gradient):
    """Backpropagation through time, from what LSTM saved and the gradients of its outputs.

    `saved` is `[directions, total steps, 5 * hidden]`: the activated gates, then the old cell.
    `previous` is `[directions, total steps, output]`: the state that each step started from. The
    outputs are the gradients of the gates before their activation,
    `[directions, total steps, gates * hidden]`, of `initial_h`, of `initial_c` and, with `P`, of
    each step's projected state.
    """

    direction: str = "forward"

    cell = "LSTM"
    gates = 4

    def reference(
        self,
        saved: Array,
        previous: Array,
        lengths: Array,
        R: Array,
        dy: Array,
        d_final_h: Array | None = None,
        d_final_c: Array | None = None,
        P: Array | None = None,
    ) -> Any:
        return self._reference(
            GradientInputs(saved, previous, lengths, R, dy, d_final_h, d_final_c, P)
        )


@operator("onnxseq.rnn")
class GRUGrad(_Gradient):
    """As LSTMGrad, with two outputs. `saved` holds the gates and the candidate's recurrent term."""

    direction: str = "forward"
    linear_before_reset: bool = False

    cell = "GRU"
    gates = 3


@operator("onnxseq.rnn")
class RNNGrad(_Gradient):
    """As LSTMGrad, with two outputs. `saved` holds each step's output."""

    direction: str = "forward"
    activation: str = "tanh"

    cell = "RNN"
    gates = 1


def of(layer: Recurrent) -> Directed:
    definition: Any = {"LSTM": LSTMGrad, "GRU": GRUGrad, "RNN": RNNGrad}[layer.cell]
    return definition(
        **{k: v for k, v in layer.attributes().items() if k not in ("final_state", "save")}
    )


def vjp(op: Op, layer: Recurrent, inputs: Inputs[ir.Value], y: tuple, dy: tuple) -> tuple:
    saved, previous = y[-2:]
    d_finals = [*dy[1:-2], None, None][:2]
    d_steps = zeros_like(op, y[0]) if dy[0] is None else dy[0]
    operands = (saved, previous, inputs.lengths, inputs.R, d_steps, *d_finals, inputs.P)
    dgates, d_initial_h, *more = emit(op, of(layer), *operands)

    def summed_products(a: ir.Value, b: ir.Value) -> ir.Value:
        return op.MatMul(transposed(op, a), b)

    def blocks(x: ir.Value, first: int, end: int) -> ir.Value:
        hidden = layer.sizes(inputs).hidden
        return op.Slice(x, [first * hidden], [end * hidden], [2])

    dWb = op.ReduceSum(dgates, [1], keepdims=0)
    if layer.cell == "GRU":
        dzr, dn, r = blocks(dgates, 0, 2), blocks(dgates, 2, 3), blocks(saved, 1, 2)
        dq, seen = (op.Mul(dn, r), previous) if layer.reset_after else (dn, op.Mul(previous, r))
        dR = op.Concat(summed_products(dzr, previous), summed_products(dq, seen), axis=1)
        dRb = op.Concat(*(op.ReduceSum(part, [1], keepdims=0) for part in (dzr, dq)), axis=1)
    else:
        dR, dRb = summed_products(dgates, previous), dWb
    dx = op.ReduceSum(op.MatMul(dgates, inputs.W), [0], keepdims=0)
    gradients = [
        dx,
        None,
        summed_products(dgates, inputs.x),
        dR,
        op.Concat(dWb, dRb, axis=1),
        d_initial_h,
    ]
    if inputs.P is None:
        return (*gradients, *more)
    i, o, f, g, old_c = (blocks(saved, k, k + 1) for k in range(5))
    unprojected = op.Mul(o, op.Tanh(op.Add(op.Mul(f, old_c), op.Mul(i, g))))
    return (*gradients, more[0], summed_products(more[1], unprojected))
