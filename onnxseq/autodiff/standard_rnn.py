"""The standard LSTM, GRU and RNN are differentiated as ours, which have native backward kernels."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.graph.building import FLOAT, Op
from onnxseq.model.nodes import is_used, operands
from onnxseq.ops.rnn import standard


def obstacle(node: ir.Node) -> str | None:
    """Why our operator cannot stand in for `node`, if so."""
    x, W, R = node.inputs[:3]
    if reason := standard.obstacle(node):
        return reason
    if x is None or x.dtype != FLOAT or any(v is not None and v.shape is None for v in node.inputs):
        return "its inputs must be float32 and of known rank"
    if not all(v is not None and v.shape is not None and v.shape.is_static() for v in (W, R)):
        return "the shapes of its weights must be known"
    return None


def as_ragged(op: Op, node: ir.Node) -> list[ir.Value]:
    """The node's outputs, computed on the real steps alone."""
    x, W, R, B, lengths, *states = operands(node, 7)
    x = op.Transpose(x, perm=[1, 0, 2])
    final_state = any(map(is_used, node.outputs[1:]))
    operator = standard.operator_for(node, final_state)
    y, *finals = standard.on_rows(op, operator, x, lengths, W, R, B, *states)
    return [op.Transpose(y, perm=[1, 2, 0, 3]), *finals]
