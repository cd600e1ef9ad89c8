"""LSTM, GRU and RNN. Weights and gate order are those of the standard operators."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op, transposed
from onnxseq.graph.definition import operator
from onnxseq.ops.rnn import gradient, reference, scan
from onnxseq.ops.rnn.body import Body
from onnxseq.ops.rnn.common import Inputs, Recurrent

Array = np.ndarray


class _Recurrence(Recurrent):
    def lower(self, op: Op, *values: ir.Value) -> Any:
        inputs = Inputs(*values)
        if not self.save:
            return Body(op, self, inputs).lower()
        self.sizes(inputs)
        W, R = (scan.FloatMatrix(transposed(op, weights)) for weights in (inputs.W, inputs.R))
        return scan.forward(op, self, inputs, W, R)

    def for_backward(self: Any) -> Recurrent:
        return dataclasses.replace(self, save=True)

    def vjp(self, op: Op, dy: tuple, *inputs: ir.Value, y: tuple) -> tuple:
        return gradient.vjp(op, self, Inputs(*inputs), y, dy)


@operator("onnxseq.rnn")
class LSTM(_Recurrence):
    """ONNX's LSTM on a ragged batch, without peepholes. Gates are in the order i, o, f, c.

    `x` is `[total steps, input]`, and the result `[total steps, directions * output]`. With a
    projection `P`, `[directions, output, hidden]`, each step's output and fed-back state is
    `P @ h`. `final_state` adds the outputs `final_h` and `final_c`, shaped like `initial_h`
    (`[directions, batch, output]`) and `initial_c` (`[directions, batch, hidden]`). An empty
    sequence passes its initial state through. `save` adds the last two outputs, `saved` and
    `previous`, for the gradient operator.
    """

    direction: str = "forward"
    final_state: bool = False
    save: bool = False

    cell = "LSTM"
    gates = 4

    def reference(
        self,
        x: Array,
        lengths: Array,
        W: Array,
        R: Array,
        B: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        P: Array | None = None,
    ) -> Any:
        inputs = Inputs(x, lengths, W, R, B, initial_h, initial_c, P)
        return reference.run(self, reference.lstm_transition, inputs)


@operator("onnxseq.rnn")
class GRU(_Recurrence):
    """ONNX's GRU on a ragged batch. Gates are in the order z, r, h, and shapes as for LSTM.

    `linear_before_reset` applies the reset gate after the recurrent product, as PyTorch does.
    `final_state` adds the output `final_h`.
    """

    direction: str = "forward"
    linear_before_reset: bool = False
    final_state: bool = False
    save: bool = False

    cell = "GRU"
    gates = 3

    def reference(
        self,
        x: Array,
        lengths: Array,
        W: Array,
        R: Array,
        B: Array | None = None,
        initial_h: Array | None = None,
    ) -> Any:
        transition = reference.gru_transition(self.reset_after)
        return reference.run(self, transition, Inputs(x, lengths, W, R, B, initial_h))


@operator("onnxseq.rnn")
class RNN(_Recurrence):
    """ONNX's RNN on a ragged batch, with `activation` tanh or relu, and shapes as for LSTM.

    `final_state` adds the output `final_h`.
    """

    direction: str = "forward"
    activation: str = "tanh"
    final_state: bool = False
    save: bool = False

    cell = "RNN"
    gates = 1

    def reference(
        self,
        x: Array,
        lengths: Array,
        W: Array,
        R: Array,
        B: Array | None = None,
        initial_h: Array | None = None,
    ) -> Any:
        transition = reference.rnn_transition(self.relu)
        return reference.run(self, transition, Inputs(x, lengths, W, R, B, initial_h))
