"""Keeps a NaN or infinity from crossing the gap into the next sequence of its row.

Such a sequence is left out of the packed rows, and its results are made NaN afterwards.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import Op, along_rows, constant, dims, dtype_of, rank, shaped
from onnxseq.graph.segments import owners_of

# A float32 step this large could overflow once it is multiplied by weights.
_TOO_LARGE = {ir.DataType.FLOAT: 1e30, ir.DataType.DOUBLE: 1e300}


def finite_steps(op: Op, x: ir.Value, lengths: ir.Value) -> ir.Value:
    """For each step, whether its whole sequence is finite."""
    axes = list(range(1, rank(x)))
    magnitude = op.ReduceSum(op.Abs(x), axes, keepdims=0) if axes else op.Abs(x)
    spoiled = op.Where(op.Less(magnitude, _TOO_LARGE[dtype_of(x)]), 0, 1)
    owners = owners_of(op, lengths)
    counts = op.ScatterElements(op.Mul(lengths, 0), owners, spoiled, reduction="add")
    return shaped(op.Gather(op.Equal(counts, 0), owners), dims(x)[:1])


def poison(op: Op, y: ir.Value, finite: ir.Value) -> ir.Value:
    zero, nan = (constant(op, value, dtype_of(y)) for value in (0, np.nan))
    return shaped(op.Add(y, along_rows(op, op.Where(finite, zero, nan), y)), dims(y))
