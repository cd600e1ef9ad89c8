"""Turns a model's Dropout nodes on, with masks that a seed and the step number decide.

A runtime's own generator lives in its session, so a resumed run would draw other masks.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op, cast, constant, count_to, dtype_of, reshape_like
from onnxseq.model.editor import editing, replace
from onnxseq.model.nodes import kind, operands

_UINT64 = ir.DataType.UINT64
_BITS = 24  # of a uniform draw, which is what float32 holds


def activate(model: ir.Model, step: ir.Value, seed: int) -> None:
    nodes = [node for node in model.graph if kind(node) == "Dropout"]
    keys = np.random.SeedSequence(seed).generate_state(len(nodes), np.uint64)
    for node, key in zip(nodes, keys, strict=True):
        x, ratio = operands(node, 2)
        with editing(model, "dropout", before=node) as op:
            ratio = constant(op, 0.5, FLOAT) if ratio is None else cast(op, ratio, FLOAT)
            stream = _mix(op, op.Add(op.Cast(step, to=_UINT64), constant(op, key, _UINT64)))
            draws = _mix(op, op.Add(op.Cast(count_to(op, op.Size(x)), to=_UINT64), stream))
            top = op.Cast(_shift(op, draws, 64 - _BITS), to=FLOAT)
            kept = reshape_like(op, op.GreaterOrEqual(top, op.Mul(ratio, 2.0**_BITS)), x)
            scale = cast(op, op.Reciprocal(op.Sub(1.0, ratio)), dtype_of(x))
            y = op.Where(kept, op.Mul(x, scale), 0.0)
            replace(op, node, [y, kept])


def deactivate(model: ir.Model) -> None:
    """Also those that an input, its default or a constant turns on."""
    for node in model.graph:
        if kind(node) == "Dropout":
            node.resize_inputs(1)


def _mix(op: Op, z: ir.Value) -> ir.Value:
    """SplitMix64, less its last shift, which does not touch the high bits that we use."""
    z = op.Mul(z, constant(op, 0x9E3779B97F4A7C15, _UINT64))
    for bits, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        z = op.Mul(op.BitwiseXor(z, _shift(op, z, bits)), constant(op, factor, _UINT64))
    return z


def _shift(op: Op, z: ir.Value, bits: int) -> ir.Value:
    return op.BitShift(z, constant(op, bits, _UINT64), direction="RIGHT")
