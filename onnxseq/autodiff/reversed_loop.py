"""The gradient of a Loop: one loop that keeps each turn's states, and one that goes back."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import onnx_ir as ir
from onnx_ir import Value

from onnxseq.autodiff.body import Body, any_sizes
from onnxseq.autodiff.registry import Functions, Gradients, NoGradient, inputs_of, is_float
from onnxseq.autodiff.sweep import Path
from onnxseq.graph.building import (
    BOOL,
    INT64,
    Op,
    constant,
    dims,
    dtype_of,
    rank,
    reshape,
    scatter_add,
    subgraph,
    vector,
    zeros_like,
)
from onnxseq.model.editor import splice
from onnxseq.model.for_training import padding_row
from onnxseq.model.nodes import attribute, kind, operands


class ReversedLoop:
    """A Loop's outputs are its states and then its stacks. Its body's have the condition first."""

    def __init__(
        self, node: ir.Node, dys: Gradients, wanted: Sequence[bool], functions: Functions
    ) -> None:
        self.node, self.dys = node, dys
        self.starts: list[Any] = list(node.inputs[2:])
        self.body, self.steady = _settled(node, functions)
        self.states, self.read = self.body.inputs[2:], inputs_of(node)[len(node.inputs) :]
        outer: list[Any] = list(compress(self.read, wanted[len(node.inputs) :]))
        #: Gathers that pick a step of an outer value, and that value.
        self.picks = {pick: x for x in outer for pick in _picks(self.body.outer[x])}
        #: The other outer values, whose gradients add up over the turns.
        self.summed: list[Any] = [x for x in outer if x not in self.picks.values()]
        self.sources = [*(self.body.outer[x] for x in self.summed)]
        self.sources += [pick.outputs[0] for pick in self.picks]
        #: The places of the states that carry a gradient from turn to turn.
        self.carried = self._carrying(list(compress(self.states, wanted[2:])))

    def gradients(self, op: Op) -> Gradients:
        like = [*(self.states[place] for place in self.carried), *self.summed]
        done, go = ir.val(None, INT64, []), ir.val(None, BOOL, [])
        inputs = [done, go, *(ir.Value(type=x.type, shape=any_sizes(x)) for x in like)]
        turn = ir.val(None, INT64, [])
        picked = [x for pick in self.picks for x in (pick.outputs[0], turn)]
        back = subgraph(op, lambda op, *given: self._turn_back(op, turn, *given[1:]), inputs)
        self.body.closed(back, [go, *like, *picked])
        turns = self._recall(op, back, turn)

        finals = self.node.outputs
        firsts = [self.dys[place] or zeros_like(op, finals[place]) for place in self.carried]
        firsts += [zeros_like(op, x) for x in self.summed]
        results = iter(_loop(op, turns, None, firsts, back))
        by_place = {place: next(results) for place in self.carried}
        by_value = {x: next(results) for x in self.summed}
        for pick, x in self.picks.items():
            into = by_value.get(x) or zeros_like(op, x)
            axis = attribute(pick, "axis", 0) % rank(x)
            by_value[x] = _put_back(op, next(results), next(results), turns, x, axis, into)
        return (
            None,
            None,
            *map(by_place.get, range(len(self.starts))),
            *map(by_value.get, self.read),
        )

    def _carrying(self, varied: list[Value]) -> list[int]:
        graph, nexts = self.body.model.graph, self.body.outputs[1:]
        pairs = [(x, y) for x, y in zip(self.states, nexts, strict=False) if is_float(x)]
        while True:
            reached = Path(graph, [*self.sources, *varied], nexts).values
            if not (more := [x for x, y in pairs if y in reached and x not in varied]):
                break
            varied += more
        targets = [y for y, dy in zip(nexts, self.dys, strict=True) if dy is not None]
        while True:
            acting = Path(graph, varied, targets).values
            if not (more := [y for x, y in pairs if x in acting and y not in targets]):
                break
            targets += more
        return [i for i, x in enumerate(self.states) if x in varied and nexts[i] in targets]

    def _turn_back(self, op: Op, turn: Value, go: Value, *given: Value) -> list[Value]:
        states, sums = [self.states[place] for place in self.carried], given[len(self.carried) :]
        seeds = {place + 1: dy for place, dy in zip(self.carried, given, strict=False)}
        for place, stack in enumerate(self.dys):
            if stack is not None and place >= len(self.starts):
                seeds[place + 1] = op.Gather(stack, turn)
        grads = self.body.backward(op, [*states, *self.sources], seeds)

        def gradient(x: Value) -> Value:
            return grads.get(x) or zeros_like(op, x)

        totals = [op.Add(s, gradient(x)) for s, x in zip(sums, self.sources, strict=False)]
        rows = [_row_of(op, pick, gradient(pick.outputs[0])) for pick in self.picks]
        return [go, *map(gradient, states), *totals, *(x for pair in rows for x in pair)]

    def _recall(self, op: Op, back: ir.Graph, turn: Value) -> Value:
        """Gives `back` the inputs that the body had in each turn. Returns the number of turns."""
        kept = [place for place, x in enumerate(self.states) if x.uses()]
        # A buffer that the loop fills is read for its shape alone, and is too large to keep.
        shapes = {i for i in kept if all(kind(n) == "Shape" for n in self.states[i].consumers())}
        turns, histories = self._replay(op, kept, shapes)

        inner = type(op.builder)(back, parent=op.builder).op
        now = inner.Sub(op.Sub(turns, 1), back.inputs[0])
        counter, condition = self.body.inputs[:2]
        actual = {turn: now, counter: inner.Reshape(now, constant(op, dims(counter), INT64))}
        actual[condition] = inner.Expand(constant(op, True), constant(op, dims(condition), INT64))
        for place, history in histories.items():
            is_stack = self.steady[place] or place in shapes
            value = (inner.Gather if is_stack else inner.SequenceAt)(history, now)
            if place in shapes:
                value = inner.Expand(constant(op, 0, dtype_of(self.states[place])), value)
            actual[self.states[place]] = value
        for formal, value in actual.items():
            formal.replace_all_uses_with(value)
        return turns

    def _replay(self, op: Op, kept: list[int], shapes: set[int]) -> tuple[Value, dict[int, Value]]:
        """A stack holds a state whose shape cannot change, and a sequence any other."""
        listed = [place for place in kept if not self.steady[place] and place not in shapes]
        stacked = [place for place in kept if place not in listed]
        inputs = [ir.Value(type=x.type, shape=any_sizes(x)) for x in self.body.inputs]
        lists = [
            ir.Value(type=ir.SequenceType(ir.TensorType(dtype_of(self.states[i])))) for i in listed
        ]
        source = attribute(self.node, "body").clone(allow_outer_scope_values=True)

        def record(op: Op, *given: Value) -> list[Value]:
            results = splice(op, source, dict(zip(source.inputs, inputs, strict=True)))
            states, outputs = inputs[2:], []
            for y, like in zip(results, inputs[1:], strict=False):
                outputs.append(op.Identity(y))
                outputs[-1].type = like.type
            for place, earlier in zip(listed, lists, strict=True):
                outputs.append(op.SequenceInsert(earlier, states[place]))
                outputs[-1].type = earlier.type
            outputs += [(op.Shape if i in shapes else op.Identity)(states[i]) for i in stacked]
            return [*outputs, op.Identity(given[0])]

        empty = [op.SequenceEmpty(dtype=dtype_of(self.states[place])) for place in listed]
        body = subgraph(op, record, [*inputs, *lists])
        limit, go = operands(self.node, 2)
        *results, counters = _loop(op, limit, go, [*self.starts, *empty], body)
        histories = zip((*listed, *stacked), results[len(self.starts) :], strict=True)
        return op.Size(counters), dict(histories)


def _settled(node: ir.Node, functions: Functions) -> tuple[Body, list[bool]]:
    """The body, with shapes that hold in every turn, and whether each state keeps its shape."""
    graph: ir.Graph = attribute(node, "body")
    counter, condition = ([1] * len(x.shape or ()) for x in graph.inputs[:2])
    starts: list[Any] = list(node.inputs[2:])
    shapes: list[list[Any]] = [
        [n if n != ir.SymbolicDim(None) else f"start {i} {axis}" for axis, n in enumerate(dims(x))]
        for i, x in enumerate(starts)
    ]
    while True:
        states = [ir.val(None, x.dtype, shape) for x, shape in zip(starts, shapes, strict=True)]
        given = [ir.val(None, INT64, counter), ir.val(None, BOOL, condition), *states]
        body, changed = Body(graph, functions, given), False
        for place, (x, y) in enumerate(zip(states, body.outputs[1:], strict=False)):
            if y.shape is None or rank(y) != rank(x):
                raise NoGradient(
                    f"the rank of its state {graph.inputs[place + 2].name!r} may change"
                )
            for axis, (before, after) in enumerate(zip(dims(x), dims(y), strict=True)):
                if before != after and shapes[place][axis] is not None:
                    shapes[place][axis], changed = None, True
        if not changed:
            return body, [None not in shape for shape in shapes]


def _picks(x: Value) -> list[ir.Node]:
    """Its readers, if each takes one entry of an axis. Whole gradients would take square time."""
    readers = [node for node in x.consumers() if kind(node) not in ("Shape", "Size")]
    indices = (operands(node, 2)[1] if kind(node) == "Gather" else None for node in readers)
    are_picks = all(index is not None and index.shape == ir.Shape([]) for index in indices)
    return readers if are_picks and all(node.graph is x.graph for node in readers) else []


def _row_of(op: Op, pick: ir.Node, dy: Value) -> tuple[Value, Value]:
    index = op.Cast(pick.inputs[1], to=INT64)
    if (padding := padding_row(pick)) is not None:
        dy = op.Where(op.Equal(index, padding), zeros_like(op, pick.outputs[0]), dy)
    return dy, index


def _put_back(
    op: Op, rows: Value, indices: Value, turns: Value, x: Value, axis: int, into: Value
) -> Value:
    """After no turn at all, the stacks do not know their shapes."""
    count = op.Reshape(turns, [1])
    shape = vector(op, count, op.Shape(x, end=axis), op.Shape(x, start=axis + 1))
    order = [*range(1, axis + 1), 0, *range(axis + 1, rank(x))]
    rows = op.Transpose(reshape(op, rows, shape, [None] * rank(x)), perm=order)
    return scatter_add(op, rows, reshape(op, indices, count, [None]), into, axis)


def _loop(op: Op, limit: Any, go: Any, starts: Sequence[Value], body: ir.Graph) -> list[Value]:
    outputs = [ir.Value(type=y.type) for y in body.outputs[1:]]
    op.builder.graph.append(ir.node("Loop", [limit, go, *starts], {"body": body}, outputs=outputs))
    return outputs
