"""Standard LSTM, GRU and RNN nodes as ours."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxseq.ops import rnn
from onnxseq.ops.emit import emit
from onnxseq.ops.graph import (
    FLOAT,
    INT64,
    Op,
    constant,
    merge_leading,
    reshape,
    shaped,
    size,
    take_or_zero,
    vector,
)
from onnxseq.ops.segments import edge_steps
from onnxseq.packing.editing import Left, attribute, copy_of, is_used, kind, operands, take_over
from onnxseq.packing.facts import Facts, fixed
from onnxseq.packing.frame import Frame
from onnxseq.packing.layout import BATCH, STEPS, Axis
from onnxseq.packing.step import Step

CELLS = ("LSTM", "GRU", "RNN")
KINDS = (*CELLS, "com.microsoft::DynamicQuantizeLSTM")
_USUAL = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"], "RNN": ["tanh"]}


def options_of(node: ir.Node) -> dict[str, Any]:
    """The attributes of our operator, if it can do what this node does."""
    if kind(node) not in CELLS:
        raise Left("it is quantised")
    if operands(node, 8)[7] is not None:
        raise Left("it has peepholes")
    for name in ("clip", "input_forget"):
        if attribute(node, name):
            raise Left(f"it sets {name}")
    options = {"direction": attribute(node, "direction", "forward")}
    count, usual = 1 + (options["direction"] == "bidirectional"), _USUAL[node.op_type]
    activations = [name.lower() for name in attribute(node, "activations", usual * count)]
    if node.op_type == "RNN" and set(activations) == {"relu"}:
        options["activation"] = "relu"
    elif activations not in (usual * count, usual * 2):
        raise Left("it has other activations than the usual ones")
    if node.op_type == "GRU":
        options["linear_before_reset"] = bool(attribute(node, "linear_before_reset"))
    return options


class Recurrence:
    def __init__(self, node: ir.Node, facts: Facts) -> None:
        self.node, self.facts, self.options = node, facts, options_of(node)
        x, W, R, B, self.lengths = operands(node, 5)
        if facts.dtype(x) != FLOAT:
            raise Left("it is not float32")
        if not all(all(map(fixed, facts.dims(w))) for w in (W, R, B) if w is not None):
            raise Left("the sizes of its weights vary")
        self.steps, self.batch, _ = facts.dims(x)
        self.directions, self.width = facts.dims(W)[0][0], facts.dims(W)[2][0]
        self.hidden = facts.dims(R)[2][0]

    def step(self) -> Step:
        def build(op: Op, frame: Frame, x: ir.Value) -> Sequence[ir.Value | None]:
            return self._emit(op, frame.reshape(x, [self.width], ()), frame.lengths)

        reads = [(operands(self.node, 1)[0], (STEPS, BATCH, Axis("", self.width)))]
        result = (STEPS, Axis("", self.directions), BATCH, Axis("", self.hidden))
        layouts = [result, None, None][: len(self.node.outputs)]
        return Step(self.node, reads, layouts, build, exact=True)

    def run_whole_rows(self, op: Op) -> None:
        """For a node without lengths, whose every step counts."""
        if fixed(self.steps) == 1:
            raise Left("it runs one step at a time")
        x = self.facts.view(op, operands(self.node, 1)[0])
        steps, batch = size(op, x, 0), size(op, x, 1)
        rows = shaped(merge_leading(op, op.Transpose(x, perm=[1, 0, 2])), [None, self.width])
        y, *finals = self._emit(op, rows, shaped(op.Expand(steps, batch), [None]))
        shape = vector(op, batch, steps, self.directions, self.hidden)
        y = reshape(op, y, shape, [None, None, self.directions, self.hidden])
        results = [op.Transpose(y, perm=[1, 2, 0, 3]), *finals]
        for old, new in zip(self.node.outputs, results, strict=False):
            if new is not None:
                self.facts.inherit(take_over(op, old, new), old)

    def _emit(self, op: Op, x: ir.Value, lengths: ir.Value) -> list[Any]:
        facts, (_, *weights, _, h, c) = self.facts, operands(self.node, 7)
        # Without a given state or a final cell, the portable body can share rows.
        states = [None if s is None or facts.is_zero(s) else s for s in (h, c)]
        wants_h, wants_c = [*map(is_used, self.node.outputs[1:]), False, False][:2]
        cell = getattr(rnn, self.node.op_type)(**self.options, final_state=wants_c)
        given = [value and facts.view(op, value) for value in (*weights, *states)]
        results = emit(op, cell, x, lengths, *given)
        if not wants_c:
            return [results, self._last_outputs(op, results, lengths, cell) if wants_h else None]
        # onnxruntime gives an empty sequence zeros, and our operator its initial state.
        has_steps = op.Unsqueeze(op.Greater(lengths, constant(op, 0, INT64)), [1])
        zero = constant(op, 0, FLOAT)
        return [
            results[0],
            *(op.Where(has_steps, s, zero) if any(states) else s for s in results[1:]),
        ]

    def _last_outputs(self, op: Op, y: ir.Value, lengths: ir.Value, cell: Any) -> ir.Value:
        finals = []
        for d, reverse in enumerate(cell.reversals):
            last = take_or_zero(op, y, edge_steps(op, lengths, last=not reverse))
            own = op.Slice(last, [d * self.hidden], [(d + 1) * self.hidden], [1])
            finals.append(op.Unsqueeze(own, [0]))
        return op.Concat(*finals, axis=0)


def make_time_major(op: Op, node: ir.Node) -> None:
    """Rewrites a node with `layout=1`, which onnxruntime refuses."""
    inputs = [
        op.Transpose(x, perm=[1, 0, 2]) if x is not None and i in (0, 5, 6) else x
        for i, x in enumerate(node.inputs)
    ]
    outputs = copy_of(op, node, inputs, {"layout": 0})
    for i, (old, new) in enumerate(zip(node.outputs, outputs, strict=True)):
        take_over(op, old, op.Transpose(new, perm=[1, 0, 2] if i else [2, 0, 1, 3]))
