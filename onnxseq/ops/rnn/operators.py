"""LSTM, GRU and RNN. Weights and gate order are those of the standard operators."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.ops.definition import operator
from onnxseq.ops.graph import Op
from onnxseq.ops.rnn import reference
from onnxseq.ops.rnn.body import Body
from onnxseq.ops.rnn.common import Inputs, Recurrent

Array = np.ndarray


@operator("onnxseq.rnn")
class LSTM(Recurrent):
    """ONNX's LSTM on a ragged batch, without peepholes. Gates are in the order i, o, f, c.

    `x` is `[total steps, input]`, and the result `[total steps, directions * output]`. With a
    projection `P`, `[directions, output, hidden]`, each step's output and fed-back state is
    `P @ h`. `final_state` adds the outputs `final_h` and `final_c`, shaped like `initial_h`
    (`[directions, batch, output]`) and `initial_c` (`[directions, batch, hidden]`). An empty
    sequence passes its initial state through.
    """

    direction: str = "forward"
    final_state: bool = False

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
        return reference.run(self, reference.lstm_step, inputs)

    def lower(self, op: Op, *inputs: ir.Value) -> Any:
        return Body(op, self, Inputs(*inputs)).lower()


@operator("onnxseq.rnn")
class GRU(Recurrent):
    """ONNX's GRU on a ragged batch. Gates are in the order z, r, h, and shapes as for LSTM.

    `linear_before_reset` applies the reset gate after the recurrent product, as PyTorch does.
    `final_state` adds the output `final_h`.
    """

    direction: str = "forward"
    linear_before_reset: bool = False
    final_state: bool = False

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
        step = reference.gru_step(self.linear_before_reset)
        return reference.run(self, step, Inputs(x, lengths, W, R, B, initial_h))

    def lower(self, op: Op, *inputs: ir.Value) -> Any:
        return Body(op, self, Inputs(*inputs), reset_after=self.linear_before_reset).lower()


@operator("onnxseq.rnn")
class RNN(Recurrent):
    """ONNX's RNN on a ragged batch, with `activation` tanh or relu, and shapes as for LSTM.

    `final_state` adds the output `final_h`.
    """

    direction: str = "forward"
    activation: str = "tanh"
    final_state: bool = False

    cell = "RNN"
    gates = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        known = self.activation in ("tanh", "relu")
        self.expect(known, "activation tanh or relu", repr(self.activation))

    def reference(
        self,
        x: Array,
        lengths: Array,
        W: Array,
        R: Array,
        B: Array | None = None,
        initial_h: Array | None = None,
    ) -> Any:
        step = reference.rnn_step(self.activation == "relu")
        return reference.run(self, step, Inputs(x, lengths, W, R, B, initial_h))

    def lower(self, op: Op, *inputs: ir.Value) -> Any:
        return Body(op, self, Inputs(*inputs), relu=self.activation == "relu").lower()
