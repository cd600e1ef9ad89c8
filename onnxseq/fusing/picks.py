"""Computes only the rows that reach an output, as when a classifier reads one position."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxseq.analysis.algebra import product
from onnxseq.fusing.rewrite import IS_NEW
from onnxseq.fusing.rows import Rows, shape_with
from onnxseq.graph.building import FLOAT, INT64, Op, count_to, dims, size, typed
from onnxseq.graph.definition import Operator
from onnxseq.graph.emit import emit
from onnxseq.model.editor import copy_of, name_after
from onnxseq.model.for_training import is_idle
from onnxseq.model.nodes import ELEMENTWISE, attribute, kind, operands
from onnxseq.model.operators import operator_of
from onnxseq.ops.attention import Attention, GeneralAttention
from onnxseq.ops.attention.body import Operands
from onnxseq.ops.dense import Block
from onnxseq.ops.variable_length import Pool

_LAST = Pool("last")


class Pick:
    """A node that takes some rows, and the nodes before it whose other rows nothing reads."""

    def __init__(self, node: ir.Node, rows: Rows) -> None:
        self.node, self.rows, self.facts = node, rows, rows.facts
        #: Each node, last first, with the places of the inputs that it reads row by row.
        self.members: dict[ir.Node, Sequence[int]] = {}
        self._entries: list[ir.Value] = []
        partial, pending = set(), [(node, 0)] if self._takes_rows() else []
        while pending:
            partial.add(use := pending.pop())
            source = (x := operands(use[0], use[1] + 1)[-1]).producer()
            is_private = not x.is_graph_output() and partial.issuperset(x.uses())
            if source and is_private and (places := self._read_by_row(source)):
                self.members[source] = places
                pending += [(source, place) for place in places]
            else:
                self._entries.append(x)
        self._entries = [x for x in self._entries if x.producer() not in self.members]

    @property
    def saves_work(self) -> bool:
        has_block = any(member.meta.get(IS_NEW) for member in self.members)
        return has_block and self._like_source() is not None

    def rewrite(self, op: Op) -> None:
        source, y = operands(self.node, 1)[0], self.node.outputs[0]
        numbers = self._row_numbers(op)
        if kind(self.node) in ("Gather", "Slice"):
            [chosen] = copy_of(op, self.node, [numbers, *self.node.inputs[1:]])
            picked = self._picked(op, typed(op.Reshape(chosen, [-1]), INT64, None))[source]
            shape = shape_with(op, chosen, self.rows.width(source))
            result = op.Reshape(picked, shape, allowzero=1)
        else:  # An empty sequence has no last row, and Pool gives it 0.
            lengths = self.facts.view(op, operands(self.node, 2)[1])
            from_one = typed(op.Add(op.Reshape(numbers, [-1]), 1), INT64, None)
            ends = emit(op, _LAST, from_one, lengths)
            steps = op.Sub(op.Gather(ends, op.Squeeze(op.NonZero(ends), [0])), 1)
            picked = self._picked(op, typed(steps, INT64, None))[source]
            result = emit(op, _LAST, picked, op.Min(lengths, 1))
        self.facts.replace(op, y, result)

    def _takes_rows(self) -> bool:
        rows, node = self.rows, self.node
        x, y = operands(node, 1)[0], node.outputs[0]
        if not (rows.holds(x) and rows.holds(y) and rows.width(x)):
            return False
        if kind(node) not in ("Gather", "Slice"):
            return self._operator(node) == _LAST and len(rows.leading(x)) == 1
        axes = [attribute(node, "axis", 0)]
        if kind(node) == "Slice":
            given = self.facts.constant(operands(node, 4)[3])
            axes = [-1] if given is None else given.tolist()
        return not {-1, len(rows.leading(x))} & {*axes} and 2 * self._count(y) <= self._count(x)

    def _count(self, value: ir.Value) -> int:
        """Of its rows in the one run, which only tells what is worth doing."""
        return self.facts.seen(product(*self.rows.leading(value)))

    def _operator(self, node: ir.Node) -> Operator | None:
        return operator_of(node, self.rows.graph.opset_imports)

    def _read_by_row(self, node: ir.Node) -> list[int]:
        rows, y, operator = self.rows, node.outputs[0], self._operator(node)
        given = [(place, x) for place, x in enumerate(node.inputs) if x is not None]
        if not rows.holds(y) or not rows.width(y):
            return []
        if isinstance(operator, Block) and node.meta.get(IS_NEW):
            places = [place for place, _ in given if operator.inputs[place] in ("x", "residual")]
        elif isinstance(operator, Attention | GeneralAttention):
            sequences = self.facts.seen(self.facts.dims(given[3][1])[0])
            places = [0] * (self._count(self.node.outputs[0]) <= sequences)
        elif rows.is_view(node):
            places = [0]
        elif kind(node) in ELEMENTWISE or is_idle(node):
            shapes = {place: self.facts.shape(x) or [] for place, x in given}
            places = [place for place, shape in shapes.items() if shape == self.facts.dims(y)]
            if any(set(shape[:-1]) - {1} for at, shape in shapes.items() if at not in places):
                return []
        else:
            return []
        read = [x for place, x in given if place in places]
        return places if all(rows.holds(x) and rows.width(x) for x in read) else []

    def _like_source(self) -> ir.Value | None:
        """A value that stays, and whose rows are arranged like those that are picked from."""
        source = operands(self.node, 1)[0]
        if len(self.rows.leading(source)) == 1:
            return self._entries[0]
        return next(filter(None, (self.rows.arranged_like(x, source) for x in self._entries)), None)

    def _row_numbers(self, op: Op) -> ir.Value:
        like: Any = self._like_source()
        numbers = count_to(op, size(op, self._flat(op, like, like)))
        if len(self.rows.leading(operands(self.node, 1)[0])) == 1:
            return op.Unsqueeze(numbers, [1])
        return op.Reshape(numbers, shape_with(op, like, 1), allowzero=1)

    def _picked(self, op: Op, steps: ir.Value) -> dict[ir.Value, ir.Value]:
        """Rows `steps` of each value."""
        origins = dict.fromkeys(map(self.rows.origin, self._entries))
        taken = {x: self._flat(op, op.Gather(self._flat(op, x, x), steps), x) for x in origins}
        picked = {x: taken[self.rows.origin(x)] for x in self._entries}
        for node, places in reversed(self.members.items()):
            inputs: list[Any] = [
                picked[x] if x and i in places else x for i, x in enumerate(node.inputs)
            ]
            operator = self._operator(node)
            if isinstance(operator, Attention | GeneralAttention):
                rest = [x and self.facts.view(op, x) for x in inputs[1:]]
                y = _attention_at(op, operator, [inputs[0], *rest], steps)
            elif operator is not None:
                name_after(y := emit(op, operator, *inputs), node)
            elif self.rows.is_view(node):
                y = inputs[0]
            else:
                y = self._flat(op, copy_of(op, node, inputs)[0], node.outputs[0])
            picked[node.outputs[0]] = y
        return picked

    def _flat(self, op: Op, x: ir.Value, like: ir.Value) -> ir.Value:
        width = self.rows.width(like)
        return typed(op.Reshape(x, [-1, width]), FLOAT, None, width)


def _attention_at(
    op: Op, attention: Attention | GeneralAttention, inputs: Sequence[Any], steps: ir.Value
) -> ir.Value:
    """Its result at `steps`, to which its first input has been cut."""
    if isinstance(attention, Attention):
        attention, given = attention.as_general(op, *inputs)
    else:
        given = Operands(*inputs)
    by_query = {name: getattr(given, name) for name in ("owners", "query_positions", "ranges")}
    cut = {
        n: typed(op.Gather(x, steps), INT64, None, *dims(x)[1:]) for n, x in by_query.items() if x
    }
    return emit(op, attention, *given._replace(**cut))
