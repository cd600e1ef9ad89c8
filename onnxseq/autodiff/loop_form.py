"""Restates a Scan, and the lists that TorchScript loops read and fill, as a Loop over tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass

from onnxseq.graph import checks
from onnxseq.graph.building import (
    BOOL,
    INT64,
    Op,
    rank,
    shaped,
    size,
    subgraph,
)
from onnxseq.model.editor import editing, name_after, replace, splice
from onnxseq.model.nodes import attribute, describe, kind, operands


def restate_loops(model: ir.Model, nodes: Sequence[ir.Node]) -> None:
    """Of these nodes, those that have no such form stay."""
    for node in nodes:
        if kind(node) == "SplitToSequence" and _is_unbind(node):
            with editing(model, "unbound", before=node) as op:
                _index_instead(op, node)
        elif kind(node) == "Loop" and (places := _filled_lists(node)):
            with editing(model, "stacked", before=node) as op:
                _stack_instead(op, node, places)
        elif kind(node) == "Scan" and all(
            x and x.shape is not None for x in (*node.inputs, *node.outputs)
        ):
            with editing(model, "scan", before=node) as op:
                replace(op, node, _as_loop(op, node))
            NameFixPass()(model)


def _as_loop(op: Op, node: ir.Node) -> list[ir.Value]:
    source, given = attribute(node, "body"), list[Any](node.inputs)
    count = len(given) - attribute(node, "num_scan_inputs")
    starts, scanned, stacks = given[:count], given[count:], node.outputs[count:]

    def settings(side: str, values: Sequence[ir.Value]) -> list[tuple[int, int]]:
        axes, backwards = (
            attribute(node, f"scan_{side}_{name}", [0] * len(values))
            for name in ("axes", "directions")
        )
        return [(a % rank(x), b) for x, a, b in zip(values, axes, backwards, strict=True)]

    reading = list(zip(scanned, settings("input", scanned), strict=True))
    steps, *others = (size(op, x, axis) for x, (axis, _) in reading)
    for other in others:
        wrong = checks.differs(op, steps, other)
        steps = checks.guard(op, steps, wrong, describe(node), "inputs of one length")

    def turn(op: Op, counter: ir.Value, go: ir.Value, *states: ir.Value) -> list[ir.Value]:
        places = (counter, op.Sub(-1, counter))
        items = [op.Gather(x, places[backwards], axis=axis) for x, (axis, backwards) in reading]
        results = splice(op, source, dict(zip(source.inputs, (*states, *items), strict=True)))
        return [op.Identity(y) for y in (go, *results)]

    inputs = [ir.val(None, INT64, []), ir.val(None, BOOL, [])]
    inputs += [ir.Value(type=x.type, shape=ir.Shape([None] * rank(x))) for x in starts]
    body = subgraph(op, turn, inputs)
    results = _loop(op, node, [shaped(op.Squeeze(steps), []), None, *starts], body, node.outputs)
    for place, (axis, backwards) in enumerate(settings("output", stacks), count):
        if backwards:
            results[place] = op.Slice(results[place], [-1], [-(2**62)], [0], [-1])
        results[place] = _first_axis_to(op, results[place], axis, rank(node.outputs[place]))
    return results


def _is_unbind(node: ir.Node) -> bool:
    (x, split), (items,) = operands(node, 2), node.outputs
    return (
        split is None
        and x.shape is not None
        and not items.is_graph_output()
        and all(kind(user) in ("SequenceAt", "SequenceLength") for user in items.consumers())
    )


def _index_instead(op: Op, node: ir.Node) -> None:
    x = operands(node, 1)[0]
    axis = attribute(node, "axis", 0) % rank(x)
    length = shaped(op.Squeeze(size(op, x, axis)), [])
    whole = op.Unsqueeze(x, [axis + 1]) if attribute(node, "keepdims", 1) else x
    for user in node.outputs[0].consumers():
        if kind(user) == "SequenceLength":
            user.op_type = "Identity"
            user.replace_input_with(0, length)
        else:
            user.op_type = "Gather"
            user.attributes.add(ir.AttrInt64("axis", axis))
            user.replace_input_with(0, whole)
    replace(op, node, [])


def _filled_lists(node: ir.Node) -> list[int]:
    """The places of the states that get one item in each turn, and are only joined at the end."""
    body, places = attribute(node, "body"), []
    for place, start in enumerate(node.inputs[2:]):
        before, after, final = body.inputs[place + 2], body.outputs[place + 1], node.outputs[place]
        append, joins = after.producer(), final.consumers()
        if (
            start is not None
            and kind(start.producer()) in ("SequenceEmpty", "SequenceConstruct")
            and kind(append) == "SequenceInsert"
            and operands(append, 3)[2] is None
            and list(before.uses()) == [(append, 0)]
            and not (after.uses() or before.is_graph_output() or final.is_graph_output())
            and all(kind(n) == "ConcatFromSequence" and n.outputs[0].shape for n in joins)
        ):
            places.append(place)
    return places


def _stack_instead(op: Op, node: ir.Node, places: Sequence[int]) -> None:
    body, given = attribute(node, "body"), list[Any](node.inputs)
    joins = [(join, place) for place in places for join in node.outputs[place].consumers()]
    stays = [y for place, y in enumerate(node.outputs) if place not in places]
    for place in sorted(places, reverse=True):
        append = body.outputs.pop(place + 1).producer()
        item = ir.Value(name=f"{append.outputs[0].name}/item", type=append.inputs[1].type)
        body.append(ir.node("Identity", [append.inputs[1]], outputs=[item]))
        body.outputs.append(item)
        body.remove(append, safe=True)
        del body.inputs[place + 2], given[place + 2]
    results = _loop(op, node, given, body, [*stays, *[None] * len(places)])
    by_place = dict(zip(sorted(places, reverse=True), results[len(stays) :], strict=True))
    for join, place in joins:
        earlier = operands(node, place + 3)[-1].producer().inputs
        replace(op, join, [_joined(op, join, earlier, by_place[place])])
    moved = dict(zip(stays, results, strict=False))
    replace(op, node, [moved.get(y, y) for y in node.outputs])


def _joined(op: Op, join: ir.Node, earlier: Sequence[ir.Value], stack: ir.Value) -> ir.Value:
    (y,), is_new = join.outputs, attribute(join, "new_axis", 0)
    axis, axes = attribute(join, "axis") % rank(y), rank(y) + (not is_new)
    stack.type = y.type
    result = _first_axis_to(op, shaped(stack, [None] * axes), axis, axes)
    if is_new:
        earlier = [op.Unsqueeze(x, [axis]) for x in earlier]
    else:
        sizes = op.Mul(size(op, result, axis), size(op, result, axis + 1))
        around = op.Shape(result, end=axis), op.Shape(result, start=axis + 2)
        result = op.Reshape(result, op.Concat(around[0], sizes, around[1], axis=0), allowzero=1)
    return op.Concat(*earlier, shaped(result, [None] * rank(y)), axis=axis) if earlier else result


def _first_axis_to(op: Op, x: ir.Value, axis: int, axes: int) -> ir.Value:
    order = [*range(1, axis + 1), 0, *range(axis + 1, axes)]
    return op.Transpose(x, perm=order) if axis else x


def _loop(
    op: Op, old: ir.Node, inputs: Sequence[Any], body: ir.Graph, like: Sequence[ir.Value | None]
) -> list[ir.Value]:
    outputs = [ir.Value(type=y.type if y else None) for y in like]
    for output, y in zip(outputs, like, strict=True):
        if y is not None and y.shape is not None:
            shaped(output, [None] * rank(y))
    op.builder.graph.append(ir.node("Loop", inputs, {"body": body}, outputs=outputs))
    name_after(outputs[0], old)
    return outputs
