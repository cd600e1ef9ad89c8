"""LSTM and GRU with int8 weights. Each step is scaled by itself, never by its batch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, rank, transposed
from onnxseq.graph.definition import operator
from onnxseq.ops.rnn import reference, scan
from onnxseq.ops.rnn.common import Inputs, Recurrent, may_match
from onnxseq.ops.rounding import (
    LEAST_PEAK,
    MAX_FEATURES,
    integer_product,
    round_rows,
    rounded,
    unsigned,
)

Array = np.ndarray


def quantise_weights(weights: Array) -> tuple[Array, Array]:
    """int8 weights, and a scale for each row that leaves the kernels their headroom.

    Without VNNI they add four products in 16 bits: see Headroom in native/kernels.
    """
    *rows, depth = weights.shape
    padded = np.pad(weights, [*[(0, 0)] * len(rows), (0, -depth % 8)])
    fours = padded.reshape(*rows, -1, 2, 2, 2)
    peaks = [
        np.maximum(side, 0).sum((-3, -1), np.float64).max((-2, -1)) for side in (fours, -fours)
    ]
    # Rounding four weights adds up to 2, and the limit is 128.
    scales = (np.maximum(np.maximum(*peaks), LEAST_PEAK) / 126).astype(np.float32)
    return np.rint(weights / scales[..., np.newaxis]).astype(np.int8), scales


@dataclass(frozen=True)
class _Int8Matrix:
    weights: ir.Value  # [directions, depth, columns], unsigned
    scales: ir.Value  # [directions, 1, columns]
    directions: int

    @classmethod
    def of(cls, op: Op, weights: ir.Value, scales: ir.Value, directions: int) -> _Int8Matrix:
        return cls(transposed(op, unsigned(op, weights)), op.Unsqueeze(scales, [1]), directions)

    def split(self, op: Op, columns: list[int]) -> list[_Int8Matrix]:
        parts = (op.Split(x, columns, axis=2, _outputs=2) for x in (self.weights, self.scales))
        return [_Int8Matrix(w, s, self.directions) for w, s in zip(*parts, strict=True)]

    def times(self, op: Op, steps: ir.Value) -> ir.Value:
        shared = steps.shape is not None and rank(steps) == 2  # by both directions
        rows, scales = round_rows(op, steps, 1 if shared else 2)
        # onnxruntime repacks constant weights once only if they are a plain matrix.
        sums = [
            integer_product(op, rows if shared else op.Gather(rows, d), op.Gather(self.weights, d))
            for d in range(self.directions)
        ]
        sums = op.Cast(op.Concat(*(op.Unsqueeze(s, [0]) for s in sums), axis=0), to=FLOAT)
        return op.Mul(sums, op.Mul(scales, self.scales))


class _Int8Recurrence(Recurrent):
    save = False

    def check_types(self, dtypes: Sequence[str | None]) -> None:
        for name, dtype in zip("WR", dtypes[2:4], strict=False):
            self.expect(dtype in (None, "int8"), f"{name} of type int8", dtype)
        super().check_types([None if i in (2, 3) else dtype for i, dtype in enumerate(dtypes)])

    def lower(self, op: Op, *values: ir.Value) -> Any:
        inputs, (W_scale, R_scale) = self._checked(*values)
        W = _Int8Matrix.of(op, inputs.W, W_scale, len(self.reversals))
        R = _Int8Matrix.of(op, inputs.R, R_scale, len(self.reversals))
        return scan.forward(op, self, inputs, W, R)

    def _run(self, transition: reference.Transition, *arrays: Array | None) -> tuple[Array, ...]:
        inputs, scales = self._checked(*arrays)
        W, R = (
            weights * scale[..., np.newaxis].astype(np.float64)
            for weights, scale in zip((inputs.W, inputs.R), scales, strict=True)
        )
        return reference.run(self, transition, inputs._replace(W=W, R=R), rounded)

    def _checked(self, *given: Any) -> tuple[Inputs[Any], tuple[Any, ...]]:
        inputs, scales = Inputs(*given[:4], *given[6:]), given[4:6]
        sizes = self.sizes(inputs)
        for scale in scales:
            self.expect(
                may_match(scale.shape, inputs.W.shape[:2]),
                "W_scale and R_scale of shape [directions, gates * hidden]",
                list(scale.shape),
            )
        widest = max(sizes.input, sizes.output)
        expected = f"an input and a state of at most {MAX_FEATURES} features"
        self.expect(widest <= MAX_FEATURES, expected, widest)
        return inputs, scales


@operator("onnxseq.rnn")
class LSTMInt8(_Int8Recurrence):
    """LSTM with int8 `W` and `R`, whose rows count times `W_scale` and `R_scale`.

    Before it meets them, each step's input or state `v` is rounded, half to even, to multiples
    of `max(abs(v)) / 127`. The bias, the projection, the states and the outputs are float32.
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
        W_scale: Array,
        R_scale: Array,
        B: Array | None = None,
        initial_h: Array | None = None,
        initial_c: Array | None = None,
        P: Array | None = None,
    ) -> Any:
        transition = reference.lstm_transition
        return self._run(transition, x, lengths, W, R, W_scale, R_scale, B, initial_h, initial_c, P)


@operator("onnxseq.rnn")
class GRUInt8(_Int8Recurrence):
    """GRU with int8 `W` and `R`, as for LSTMInt8."""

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
        W_scale: Array,
        R_scale: Array,
        B: Array | None = None,
        initial_h: Array | None = None,
    ) -> Any:
        transition = reference.gru_transition(self.reset_after)
        return self._run(transition, x, lengths, W, R, W_scale, R_scale, B, initial_h)
