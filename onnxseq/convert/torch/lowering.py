"""Replaces the placeholder nodes of a traced graph with our operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.convert.torch import internals
from onnxseq.convert.torch.training_notes import FROZEN
from onnxseq.errors import Error
from onnxseq.graph import checks, segments
from onnxseq.graph.building import FLOAT, INT64, Op, constant, count_to, dims, shaped, size, vector
from onnxseq.graph.emit import emit
from onnxseq.model.editor import editing, replace
from onnxseq.model.nodes import attribute, behind, is_used, kind
from onnxseq.ops import rnn
from onnxseq.ops.crf import CRFLikelihood, CRFViterbi
from onnxseq.ops.ctc import CTCLoss
from onnxseq.ops.rnn.standard import last_outputs
from onnxseq.ops.variable_length import FromPadded, ToPadded

PLACEHOLDERS = "onnxseq.placeholder"
# For each of ONNX's gates, its position in PyTorch's weights.
_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN_TANH": [0], "RNN_RELU": [0]}
_KEEP_ZEROS = {"Expand", "Reshape", "Cast", "CastLike", "Identity", "Transpose", "Gather", "Slice"}
_KEEP_ZEROS |= {"Squeeze", "Unsqueeze", "Tile", "Split"}


def lower_placeholders(model: ir.Model) -> None:
    weights = _Weights(model.graph)
    for node in [node for node in model.graph if node.domain == PLACEHOLDERS]:
        if any(x is not None and (x.shape is None or x.type is None) for x in node.inputs):
            raise Error(
                f"{internals.line_of(node) or 'it'} takes a tensor whose shape PyTorch lost in "
                "translating the operations before it. Write those in another way"
            )
        with editing(model, "lowered", before=node) as op:
            if node.op_type == "Recurrence":
                replace(op, node, _recurrence(op, node, weights))
            else:
                options = {name: attribute(node, name) for name in node.attributes}
                replace(op, node, _SIMPLE[node.op_type](op, *node.inputs, **options))


def _from_padded(op: Op, x: ir.Value, lengths: ir.Value) -> list[ir.Value]:
    return [emit(op, FromPadded(), x, lengths)]


def _to_padded(
    op: Op, x: ir.Value, lengths: ir.Value, steps: ir.Value | None = None
) -> list[ir.Value]:
    padded = emit(op, ToPadded(), x, lengths)
    if steps is None:
        return [padded]
    more = shaped(op.Sub(steps, size(op, padded, 1)), [1])
    expected = "a total_length of at least the longest sequence"
    more = checks.guard(op, more, op.Less(more, 0), "pad_packed_sequence", expected)
    return [op.Pad(padded, vector(op, 0, more), None, [1])]


def _order(op: Op, lengths: ir.Value, batch_sizes: ir.Value, ranks: ir.Value) -> list[ir.Value]:
    """A PackedSequence holds every first step, longest sequence first, then every second step."""
    owners = segments.owners_of(op, lengths)
    total = op.Shape(owners)
    times = op.Sub(count_to(op, total), op.Gather(segments.starts_of(op, lengths), owners))
    places = op.Add(op.Gather(segments.starts_of(op, batch_sizes), times), op.Gather(ranks, owners))
    return [places, segments.invert(op, places, total)]


def _checked(op: Op, counts: ir.Value, wrong: ir.Value, **words: str) -> list[ir.Value]:
    return [checks.guard(op, counts, checks.any_of(op, wrong), **words)]


def _ctc_loss(op: Op, *inputs: ir.Value, blank: int, zero_infinity: int) -> list[ir.Value]:
    return [emit(op, CTCLoss(blank, bool(zero_infinity)), *inputs)]


_SIMPLE: dict[str, Any] = {
    "FromPadded": _from_padded,
    "ToPadded": _to_padded,
    "Order": _order,
    "Positions": lambda op, lengths: [segments.positions_of(op, lengths)],
    "Checked": _checked,
    "CTCLoss": _ctc_loss,
    "CRFLikelihood": lambda op, *inputs: [emit(op, CRFLikelihood(), *inputs)],
    "CRFViterbi": lambda op, *inputs: [emit(op, CRFViterbi(centred=False), *inputs)],
}


def _recurrence(op: Op, node: ir.Node, weights: _Weights) -> list[ir.Value]:
    """The results, as far as the last that is used."""
    mode, layers, directions, given, bias = (
        attribute(node, name) for name in ("mode", "layers", "directions", "states", "bias")
    )
    y, lengths, *rest = (x for x in node.inputs if x is not None)
    # A state, given or taken, costs an LSTM its packing on the portable backend.
    states = [None if _is_zeros(state) else state for state in rest[:given]]
    wanted = [is_used(value) for value in node.outputs[1:]]
    from_steps = mode == "LSTM" and not wanted[1] and all(state is None for state in states)
    attributes: dict[str, Any] = {
        "direction": "bidirectional" if directions == 2 else "forward",
        "final_state": any(wanted) and not from_steps,
    }
    if mode == "LSTM":
        operator: Any = rnn.LSTM(**attributes)
    elif mode == "GRU":
        operator = rnn.GRU(**attributes, linear_before_reset=True)
    else:
        operator = rnn.RNN(**attributes, activation=mode.removeprefix("RNN_").lower())

    flat, finals = rest[given:], []
    each = len(flat) // (layers * directions)
    for k in range(layers):
        first, end = k * directions, (k + 1) * directions
        own = [flat[i * each : (i + 1) * each] for i in range(first, end)]
        W = weights.stacked(op, "W", k, [w[:1] for w in own], _GATES[mode])
        R = weights.stacked(op, "R", k, [w[1:2] for w in own], _GATES[mode])
        B = weights.stacked(op, "B", k, [w[2:4] for w in own], _GATES[mode]) if bias else None
        P = weights.stacked(op, "P", k, [w[-1:] for w in own], [0]) if each % 2 else None
        initial: list[ir.Value | None] = [None, None]
        for i, state in enumerate(states):
            if state is not None and layers > 1:
                state = shaped(op.Slice(state, [first], [end], [0]), [directions, *dims(state)[1:]])
            initial[i] = state
        if k and (ratio := attribute(node, "dropout")):
            y = shaped(op.Dropout(y, constant(op, ratio, FLOAT)), dims(y))
        y = emit(op, operator, y, lengths, W, R, B, *initial, P)
        if operator.final_state:
            y, *final = y
            finals.append(final)
        elif wanted[0]:
            finals.append([last_outputs(op, operator, y, lengths)])
    joined = [op.Concat(*parts, axis=0) for parts in zip(*finals, strict=True)]
    return [y, *joined]


def _is_zeros(value: ir.Value) -> bool:
    """Whether it is made of zeros on the spot. A weight that happens to be zero may be trained."""
    source = behind(value, *_KEEP_ZEROS)
    if (node := source.producer()) and kind(node) == "ConstantOfShape":
        return (fill := attribute(node, "value")) is None or not fill.numpy().any()
    tensor = ir.convenience.get_const_tensor(source) if kind(node) == "Constant" else None
    return tensor is not None and not tensor.numpy().any()


class _Weights:
    """PyTorch's recurrent weights in ONNX's layout. A layer that is used twice has them once."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self.made: dict[tuple[ir.Value, ...], ir.Value] = {}

    def stacked(
        self, op: Op, letter: str, layer: int, parts: Sequence[Sequence[ir.Value]], gates: list[int]
    ) -> ir.Value:
        """`parts` has, for each direction, the tensors that go end to end."""
        flat = tuple(part for direction in parts for part in direction)
        if flat in self.made:
            return self.made[flat]
        height, *width = (int(str(d)) for d in dims(flat[0]))
        rows = np.arange(len(flat) * height).reshape(len(flat), len(gates), -1)[:, gates]
        rows = rows.reshape(len(parts), -1)
        arrays = [x.const_value.numpy() for x in flat if x.is_initializer() and x.const_value]
        frozen = {x.meta.get(FROZEN) for x in flat}
        if len(arrays) == len(flat) and len(frozen) == 1:
            owner = str(flat[0].name).rpartition(".")
            name = f"{owner[0]}{owner[1]}{letter}_l{layer}"
            while name in self.graph.initializers:
                name += "_"
            value = ir.val(name, const_value=ir.tensor(np.concatenate(arrays)[rows], name=name))
            value.type, value.meta[FROZEN] = flat[0].type, frozen.pop()
            self.graph.register_initializer(value)
        else:  # They are computed, as under weight normalisation, or only some are trained.
            value = op.Gather(op.Concat(*flat, axis=0), constant(op, rows, INT64))
        self.made[flat] = shaped(value, [*rows.shape, *width])
        return value
