"""How the int8 operators round a row: by its own largest magnitude, never by its batch's."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, cast, constant

UINT8 = ir.DataType.UINT8
MAX_FEATURES = 65536  # No sum can overflow 32 bits.
LEAST_PEAK = 1e-30


def rounded(rows: np.ndarray) -> np.ndarray:
    """To multiples of `max(abs(row)) / 127`, half to even."""
    rows = rows.astype(np.float32)
    scales = np.abs(rows).max(-1, keepdims=True, initial=LEAST_PEAK) / np.float32(127)
    return np.rint(rows / scales) * scales.astype(np.float64)


def round_rows(op: Op, rows: ir.Value, last_axis: int) -> tuple[ir.Value, ir.Value]:
    """The same in a graph: unsigned bytes, and each row's scale."""
    peaks = op.ReduceMax(op.Abs(rows), [last_axis], keepdims=1)
    scales = op.Div(op.Max(peaks, LEAST_PEAK), 127.0)
    whole = op.Round(op.Div(rows, scales))
    # ReduceMax may skip a NaN, and a sum does not.
    spoiled = op.Mul(op.ReduceSum(whole, [last_axis], keepdims=1), 0.0)
    return unsigned(op, whole), op.Add(scales, spoiled)


def unsigned(op: Op, whole: ir.Value) -> ir.Value:
    """128 above their meaning, since onnxruntime's product of mixed signs can saturate."""
    return op.Cast(op.Add(cast(op, whole, FLOAT), 128.0), to=UINT8)


def integer_product(op: Op, rows: ir.Value, weights: ir.Value) -> ir.Value:
    zero = constant(op, 128, UINT8)
    return op.MatMulInteger(rows, weights, zero, zero)
