"""Standard LSTM, GRU and RNN nodes as ours."""

from __future__ import annotations

import onnx_ir as ir

from onnxseq.analysis.facts import Facts, fixed
from onnxseq.analysis.layout import BATCH, STEPS, Axis
from onnxseq.errors import Left
from onnxseq.graph.building import FLOAT, Op
from onnxseq.model.editor import take_over
from onnxseq.model.nodes import is_used, kind, operands
from onnxseq.ops.rnn import standard
from onnxseq.packing.frame import Frame
from onnxseq.packing.step import Step

KINDS = (*standard.CELLS, "com.microsoft::DynamicQuantizeLSTM")


def expect_usual(node: ir.Node) -> None:
    if reason := standard.obstacle(node) if kind(node) in standard.CELLS else "it is quantised":
        raise Left(reason)


class Recurrence:
    def __init__(self, node: ir.Node, facts: Facts) -> None:
        self.node, self.facts = node, facts
        x, W, R, B, self.lengths = operands(node, 5)
        if facts.dtype(x) != FLOAT:
            raise Left("it is not float32")
        if not all(all(map(fixed, facts.dims(w))) for w in (W, R, B) if w is not None):
            raise Left("the sizes of its weights vary")
        self.steps, self.batch, _ = facts.dims(x)
        self.directions, self.width = facts.dims(W)[0][0], facts.dims(W)[2][0]
        self.hidden = facts.dims(R)[2][0]
        # Without a final cell or a given state, the portable body can share rows.
        self.operator = standard.operator_for(node, any(map(is_used, node.outputs[2:])))

    def step(self) -> Step:
        def build(op: Op, frame: Frame, x: ir.Value) -> list[ir.Value]:
            steps = frame.reshape(x, [self.width], ())
            return standard.on_steps(op, self.operator, steps, frame.lengths, *self._rest(op))

        reads = [(operands(self.node, 1)[0], (STEPS, BATCH, Axis("", self.width)))]
        result = (STEPS, Axis("", self.directions), BATCH, Axis("", self.hidden))
        layouts = [result, None, None][: len(self.node.outputs)]
        return Step(self.node, reads, layouts, build, exact=True)

    def run_whole_rows(self, op: Op) -> None:
        """For a node without lengths, whose every step counts."""
        if fixed(self.steps) == 1:
            raise Left("it runs one step at a time")
        x = op.Transpose(self.facts.view(op, operands(self.node, 1)[0]), perm=[1, 0, 2])
        y, *finals = standard.on_rows(op, self.operator, x, None, *self._rest(op))
        results = [op.Transpose(y, perm=[1, 2, 0, 3]), *finals]
        for old, new in zip(self.node.outputs, results, strict=False):
            self.facts.inherit(take_over(op, old, new), old)

    def _rest(self, op: Op) -> list[ir.Value | None]:
        """The weights, and the initial states that are not zeros."""
        facts, (_, *weights, _, h, c) = self.facts, operands(self.node, 7)
        states = [None if s is None or facts.is_zero(s) else s for s in (h, c)]
        return [value and facts.view(op, value) for value in (*weights, *states)]
