"""Gathers the nodes that follow from a loop's markers into the body of a `Loop`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import onnx_ir as ir

from onnxseq.convert.torch.loops.markers import DOMAIN
from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import BOOL, INT64, constant, dims, rank, reshape, shaped
from onnxseq.model.editor import drop_unused, editing, take_over
from onnxseq.model.nodes import attribute, is_used, needed, operands

_EXITS = ("End", "Stacked", "Joined")


def lower_loops(model: ir.Model, lines: Sequence[str]) -> None:
    """`lines` has the module's line for each loop, by its number."""
    for number in reversed(range(len(lines))):  # Inner loops first.
        own = [n for n in model.graph if n.domain == DOMAIN and attribute(n, "loop") == number]
        if own:
            _lower(model, own, lines[number])
    if lines:
        model.opset_imports.pop(DOMAIN, None)


def _lower(model: ir.Model, markers: Sequence[ir.Node], line: str) -> None:
    start, ends, stacks, joins = (
        [node for node in markers if node.op_type == kind] for kind in ("Round", *_EXITS)
    )
    inside = _following(model.graph, start, [*ends, *stacks, *joins])
    after = _following(model.graph, ends, [])
    if not ends or any(n in after or any(v.is_graph_output() for v in n.outputs) for n in inside):
        raise Error(
            f"{line} hands a value out of the loop in a way that cannot be followed. Keep it in a "
            "variable, or append it to a list for torch.stack or torch.cat"
        )
    items = [operands(node, 1)[0] for node in (*stacks, *joins)]
    carried, body = _needed_parts(ends[0], items, inside)
    counter, goes_on = start[0].outputs[0], ir.val("goes_on", BOOL, [])
    # From each input of the body: its value in the first round and in the next, and in the end.
    slots = {x: (x.producer().inputs[0], *rest) for x, rest in carried.items()}
    for node in joins:
        item, _, empty = operands(node, 3)
        so_far = ir.val("so_far", item.dtype, [None] * rank(item))
        body.append(ir.node("Concat", [so_far, item], {"axis": attribute(node, "axis")}))
        slots[so_far] = empty, _like(body[-1].outputs[0], so_far), node.outputs[0]
    results = [goes_on, *(left for _, left, _ in slots.values()), *items[: len(stacks)]]
    graph = _body(model.graph, body, [counter, goes_on, *slots], results)
    with editing(model, "loop") as op:
        initial = [first for first, _, _ in slots.values()]
        loop = ir.node(
            "Loop",
            [_trips(op, start[0]), constant(op, True), *initial],
            {"body": graph},
            num_outputs=len(results) - 1,
        )
        op.builder.graph.append(loop)
        for (_, _, final), output in zip(slots.values(), loop.outputs, strict=False):
            take_over(op, final, _like(output, final))
        for node, output in zip(stacks, loop.outputs[len(slots) :], strict=True):
            # After no round at all, the runtime cannot know an item's shape.
            old, output.type = node.outputs[0], node.outputs[0].type
            take_over(op, old, reshape(op, output, operands(node, 3)[2], dims(old)))
    drop_unused(model)


def _following(graph: ir.Graph, first: Sequence[ir.Node], but: Collection[ir.Node]) -> Any:
    """In order, as the keys of a dict."""
    found = dict.fromkeys(first)
    for node in graph:
        if node not in but and any(x.producer() in found for x in needed(node)):
            found[node] = None
    return found


def _needed_parts(
    end: ir.Node, items: Sequence[ir.Value], inside: Collection[ir.Node]
) -> tuple[dict[Any, tuple[ir.Value, ir.Value]], list[ir.Node]]:
    """The carried values that matter, each with its next and its final value; and their nodes."""
    count, inputs = len(end.outputs) - 1, list[Any](end.inputs[1:])
    slots = dict(zip(inputs, zip(inputs[count:], end.outputs[1:], strict=True), strict=False))
    waiting, seen = [*items, *(x for x, (_, final) in slots.items() if is_used(final))], set()
    while waiting:
        if (value := waiting.pop()) not in seen and (node := value.producer()) and node in inside:
            seen.add(value)
            waiting += [slots[value][0]] if value in slots else needed(node)
    body = [n for n in inside if seen.intersection(n.outputs) and not _is_marker_of(n, end)]
    return {x: rest for x, rest in slots.items() if x in seen}, body


def _is_marker_of(node: ir.Node, end: ir.Node) -> bool:
    return node.domain == DOMAIN and attribute(node, "loop") == attribute(end, "loop")


def _body(
    outer: ir.Graph, nodes: list[ir.Node], inputs: list[ir.Value], results: list[ir.Value]
) -> ir.Graph:
    outer.remove([node for node in nodes if node.graph is outer])
    # A result may be an input, an outer value or another result, and an output may not.
    copies = [ir.node("Identity", [x]) for x in results]
    formals = [_like(ir.Value(name=f"{x.name}_in"), x) for x in inputs]
    for old, new in zip(inputs, formals, strict=True):
        old.replace_all_uses_with(new)
    outputs = [_like(copy.outputs[0], x) for copy, x in zip(copies, results, strict=True)]
    return ir.Graph(formals, outputs, nodes=[*nodes, *copies], name="round")


def _trips(op: Any, start: ir.Node) -> ir.Value:
    count, peeled = shaped(operands(start, 1)[0], []), attribute(start, "peeled")
    if not peeled:
        return count
    expected = f"at least {peeled} of its rounds to run"
    count = checks.guard(op, count, op.Less(count, peeled), "a loop", expected)
    return op.Sub(count, constant(op, peeled, INT64))


def _like(value: ir.Value, other: ir.Value) -> ir.Value:
    value.type, value.shape = other.type, other.shape
    return value
