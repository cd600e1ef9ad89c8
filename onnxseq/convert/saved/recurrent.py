"""Runs our recurrent operators on weights that keep another framework's layout."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.convert.saved.layer import SavedLayer
from onnxseq.graph.building import FLOAT, constant, dims, shaped
from onnxseq.ops import rnn

_OUR_GATES = {"LSTM": "iofc", "GRU": "zrc", "RNN": "c"}


@dataclass(frozen=True)
class Cell:
    """onnxruntime rearranges the weights once, as it loads the model."""

    operator: Any
    inputs: int
    state_sizes: tuple[int, ...]  # of h, and of an LSTM's c
    W: ir.Value
    R: ir.Value
    B: ir.Value | None
    P: ir.Value | None

    def run(
        self, layer: SavedLayer, x: ir.Value, lengths: ir.Value, *state: Any, final: bool = False
    ) -> Any:
        h, c = (*state, None, None)[:2]
        operator = replace(self.operator, final_state=final)
        return layer.scope.emit(operator, x, lengths, self.W, self.R, self.B, h, c, self.P)


def cell(
    layer: SavedLayer,
    gates: str,
    W: ir.Value,
    R: ir.Value,
    bias: ir.Value | None,
    projection: ir.Value | None = None,
) -> Cell:
    """The rows of `W`, `R` and `bias` are in blocks, in the order of the letters of `gates`."""
    op, kind = layer.op, {4: "LSTM", 3: "GRU", 1: "RNN"}[len(gates)]
    (rows, inputs), outputs = dims(W), dims(R)[1]
    assert isinstance(rows, int) and isinstance(inputs, int) and isinstance(outputs, int)
    hidden = rows // len(gates)

    def ours(value: ir.Value) -> ir.Value:
        blocks = op.Reshape(value, [len(gates), hidden, -1])
        ordered = op.Gather(blocks, [gates.index(gate) for gate in _OUR_GATES[kind]])
        return shaped(op.Reshape(ordered, [1, *dims(value)]), [1, *dims(value)])

    B = P = None
    if bias is not None:
        second = constant(op, np.zeros((1, rows)), FLOAT)  # ONNX has two biases.
        B = shaped(op.Concat(ours(bias), second, axis=1), [1, 2 * rows])
    if projection is not None:
        P = shaped(op.Unsqueeze(projection, [0]), [1, outputs, hidden])
    operator = rnn.GRU(linear_before_reset=False) if kind == "GRU" else getattr(rnn, kind)()
    state_sizes = (outputs, hidden) if kind == "LSTM" else (outputs,)
    return Cell(operator, inputs, state_sizes, ours(W), ours(R), B, P)
