"""The standard LSTM, GRU and RNN in terms of ours, for `pack` and `grad`."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxseq.graph.building import (
    FLOAT,
    INT64,
    Op,
    constant,
    dims,
    merge_leading,
    reshape,
    shaped,
    size,
    take_or_zero,
    vector,
)
from onnxseq.graph.emit import emit
from onnxseq.graph.segments import edge_steps
from onnxseq.ops.rnn.common import Recurrent
from onnxseq.ops.rnn.operators import GRU, LSTM, RNN
from onnxseq.ops.variable_length import FromPadded, ToPadded

CELLS = ("LSTM", "GRU", "RNN")
_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}
# No activation that we take reads an alpha or a beta.
ATTRIBUTES = (
    *("activations", "activation_alpha", "activation_beta", "direction", "hidden_size"),
    *("input_forget", "layout", "linear_before_reset"),
)


def obstacle(node: ir.Node) -> str | None:
    """Why our operator cannot do what this node does, if so."""
    if any(node.inputs[7:]):
        return "it has peepholes"
    for name, entry in node.attributes.items():
        if name not in ATTRIBUTES or (name in ("input_forget", "layout") and entry.value):
            return f"it sets {name}"
    usual = _USUAL[node.op_type]
    if not _is_relu(node) and _activations(node) not in (usual, usual * 2):
        return "it has other activations than the usual ones"
    return None


def operator_for(node: ir.Node, final_state: bool) -> Recurrent:
    attributes: dict[str, Any] = {
        "direction": node.attributes.get_string("direction", "forward"),
        "final_state": final_state,
    }
    if node.op_type == "GRU":
        reset_after = bool(node.attributes.get_int("linear_before_reset", 0))
        return GRU(**attributes, linear_before_reset=reset_after)
    if node.op_type == "RNN":
        return RNN(**attributes, activation="relu" if _is_relu(node) else "tanh")
    return LSTM(**attributes)


def on_steps(
    op: Op, operator: Recurrent, x: ir.Value, lengths: ir.Value, *rest: ir.Value | None
) -> list[ir.Value]:
    """The outputs for a ragged batch. `rest` is W, R, B and the initial states."""
    results = emit(op, operator, x, lengths, *rest)
    if not operator.final_state:
        return [results, last_outputs(op, operator, results, lengths)]
    y, *finals = results
    if any(rest[3:]):  # onnxruntime ends an empty sequence in zeros, and ours in its initial state.
        has_steps = op.Unsqueeze(op.Greater(lengths, constant(op, 0, INT64)), [1])
        finals = [op.Where(has_steps, final, constant(op, 0, FLOAT)) for final in finals]
    return [y, *finals]


def on_rows(
    op: Op, operator: Recurrent, x: ir.Value, lengths: ir.Value | None, *rest: Any
) -> list[ir.Value]:
    """The same for `[batch, steps, input]`, giving `[batch, steps, directions, hidden]`."""
    batch, steps, (count, _, hidden) = size(op, x, 0), size(op, x, 1), dims(rest[1])
    if lengths is None:
        whole = shaped(op.Expand(steps, batch), dims(x)[:1])
        y, *finals = on_steps(op, operator, merge_leading(op, x), whole, *rest)
    else:
        lengths = shaped(op.Cast(lengths, to=INT64), dims(x)[:1])
        y, *finals = on_steps(op, operator, emit(op, FromPadded(), x, lengths), lengths, *rest)
        y = emit(op, ToPadded(), y, lengths)
        y = op.Pad(y, vector(op, 0, op.Sub(steps, size(op, y, 1))), None, [1])
    shape = vector(op, batch, steps, count, hidden)  # type: ignore[arg-type]
    return [reshape(op, y, shape, [*dims(x)[:2], count, hidden]), *finals]


def last_outputs(op: Op, operator: Recurrent, y: ir.Value, lengths: ir.Value) -> ir.Value:
    """The final hidden states, read off the outputs. Asking for them costs a body its packing."""
    count, finals = len(operator.reversals), []
    for d, reverse in enumerate(operator.reversals):
        last = take_or_zero(op, y, edge_steps(op, lengths, last=not reverse))
        own = op.Split(last, axis=1, num_outputs=2, _outputs=2)[d] if count == 2 else last
        finals.append(op.Unsqueeze(own, [0]))
    return op.Concat(*finals, axis=0)


def _activations(node: ir.Node) -> list[str]:
    given = node.attributes.get_strings("activations") or _USUAL[node.op_type]
    return [name.lower() for name in given]


def _is_relu(node: ir.Node) -> bool:
    return node.op_type == "RNN" and set(_activations(node)) == {"relu"}
