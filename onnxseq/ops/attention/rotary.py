"""Rotary positions."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.graph import checks
from onnxseq.graph.building import INT64, TO_THE_END, Op, constant, dims, rank, shaped, size, vector
from onnxseq.graph.definition import Operator, operator

_SHAPES = "x of shape [steps, heads, head size], and tables of [steps, an even size within a head]"


@operator("onnxseq.attention")
class Rotary(Operator):
    """`x * cosines + partners * sines` for the first `size` entries of each head. The rest stay.

    `x` is `[steps, heads, head size]`, and both tables are `[steps, size]`. An entry's partner is
    `size / 2` away or, if `interleaved`, the other of its pair. A rotation's signs are in `sines`.
    """

    interleaved: bool = False

    dtypes = ("float32",)
    trains_by_body = True

    def label(self) -> str:
        return "Rotary"

    def reference(self, x: np.ndarray, cosines: np.ndarray, sines: np.ndarray) -> np.ndarray:
        self.expect(x.ndim == 3 and cosines.ndim == 2 and cosines.shape == sines.shape, _SHAPES)
        steps, count = cosines.shape
        self.expect(steps == len(x) and count % 2 == 0 and 0 < count <= x.shape[2], _SHAPES)
        entries, y = np.arange(count), x.copy()
        partners = entries ^ 1 if self.interleaved else (entries + count // 2) % count
        y[..., entries] = x[..., entries] * cosines[:, None] + x[..., partners] * sines[:, None]
        return y

    def lower(self, op: Op, x: Any, cosines: Any, sines: Any) -> ir.Value:
        self.expect((rank(x), rank(cosines), rank(sines)) == (3, 2, 2), _SHAPES)
        count = size(op, cosines, 1)
        even = op.Mul(op.Max(op.Div(op.Min(count, size(op, x, 2)), 2), 1), 2)
        expected = vector(op, size(op, x), even, size(op, x), even)
        wrong = checks.differs(op, vector(op, op.Shape(cosines), op.Shape(sines)), expected)
        wrong = op.Or(wrong, checks.any_of(op, op.Greater(count, size(op, x, 2))))
        x = checks.guard_tensor(op, x, wrong, self.label(), _SHAPES)
        is_whole = isinstance(dims(x)[2], int) and dims(x)[2] == dims(cosines)[1]
        own = x if is_whole else op.Slice(x, [0], count, [2])
        y = op.Mul(self._partners(op, own, count), op.Unsqueeze(sines, [1]))
        y = op.Add(op.Mul(own, op.Unsqueeze(cosines, [1])), y)
        y = y if is_whole else op.Concat(y, op.Slice(x, count, [TO_THE_END], [2]), axis=2)
        return shaped(y, dims(x))

    def _partners(self, op: Op, x: ir.Value, count: ir.Value) -> ir.Value:
        half = op.Div(count, 2)
        shape = vector(op, op.Shape(x, end=2), *((half, 2) if self.interleaved else (2, half)))
        pairs = shaped(op.Reshape(x, shape, allowzero=1), [None] * 4)
        swapped = op.Gather(pairs, constant(op, [1, 0], INT64), axis=2 + self.interleaved)
        return shaped(op.Reshape(swapped, op.Shape(x), allowzero=1), dims(x))
