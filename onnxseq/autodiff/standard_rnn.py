"""The standard LSTM, GRU and RNN are differentiated as ours, which have native backward kernels."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxseq.ops import rnn
from onnxseq.ops.emit import emit
from onnxseq.ops.graph import FLOAT, INT64, Op, dims, reshape, shaped, size, vector
from onnxseq.ops.variable_length import FromPadded, ToPadded

_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


def obstacle(node: ir.Node) -> str | None:
    """Why our operator cannot stand in for `node`, if so."""
    attributes, (x, W, R, *_) = node.attributes, node.inputs
    activations, usual = _activations(node), _USUAL[node.op_type]
    is_relu = node.op_type == "RNN" and set(activations) == {"relu"}
    if activations != usual * (len(activations) // len(usual)) and not is_relu:
        return f"the activations {activations} have no gradient rule"
    if any(node.inputs[7:]) or "clip" in attributes or attributes.get_int("input_forget"):
        return "peepholes, clip and input_forget have no gradient rule"
    if x is None or x.dtype != FLOAT or any(v is not None and v.shape is None for v in node.inputs):
        return "its inputs must be float32 and of known rank"
    if not all(v is not None and v.shape is not None and v.shape.is_static() for v in (W, R)):
        return "the shapes of its weights must be known"
    return None


def as_ragged(op: Op, node: ir.Node) -> list[ir.Value]:
    """The node's outputs, computed on the real steps alone."""
    inputs: list[Any] = [*node.inputs, None, None, None, None, None]
    x, W, R, B, lengths, *states = inputs[: 7 if node.op_type == "LSTM" else 6]
    batch_first, (count, _, hidden) = node.attributes.get_int("layout", 0), R.shape
    if batch_first:
        states = [state and op.Transpose(state, perm=[1, 0, 2]) for state in states]
    else:
        x = op.Transpose(x, perm=[1, 0, 2])
    batch, steps = size(op, x, 0), size(op, x, 1)
    lengths = op.Expand(steps, batch) if lengths is None else op.Cast(lengths, to=INT64)
    lengths = shaped(lengths, dims(x)[:1])

    attributes: dict[str, Any] = {
        "direction": node.attributes.get_string("direction", "forward"),
        "final_state": any(y.uses() or y.is_graph_output() for y in node.outputs[1:]),
    }
    if node.op_type == "GRU":
        attributes["linear_before_reset"] = bool(node.attributes.get_int("linear_before_reset", 0))
    if node.op_type == "RNN":
        attributes["activation"] = _activations(node)[0]
    operator = getattr(rnn, node.op_type)(**attributes)
    results = emit(op, operator, emit(op, FromPadded(), x, lengths), lengths, W, R, B, *states)
    y, *finals = results if operator.final_state else [results]

    y = emit(op, ToPadded(), y, lengths)
    y = op.Pad(y, vector(op, 0, op.Sub(steps, size(op, y, 1))), None, [1])
    y = reshape(op, y, vector(op, batch, steps, count, hidden), [*dims(x)[:2], count, hidden])
    # onnxruntime ends an empty sequence in zeros, where we would pass the state through.
    has_steps = op.Unsqueeze(op.Greater(lengths, 0), [1])
    finals = [op.Where(has_steps, final, 0.0) for final in finals]
    if batch_first:
        return [y, *(op.Transpose(final, perm=[1, 0, 2]) for final in finals)]
    return [op.Transpose(y, perm=[1, 2, 0, 3]), *finals]


def _activations(node: ir.Node) -> list[str]:
    return [
        name.lower() for name in node.attributes.get_strings("activations") or _USUAL[node.op_type]
    ]
