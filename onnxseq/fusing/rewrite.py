"""Emits the fused operators."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import onnx_ir as ir

from onnxseq.fusing.found import Found, Linear
from onnxseq.fusing.products import MOST_PARTS
from onnxseq.fusing.rows import Rows, shape_with
from onnxseq.graph.building import TO_THE_END, Op, dims, rank, shaped
from onnxseq.graph.emit import emit
from onnxseq.model.editor import name_after
from onnxseq.model.nodes import attribute, kind
from onnxseq.model.operators import operator_of
from onnxseq.ops.dense import Block, Dense, FeedForward, Norm, Parts, Product, Projections

#: Marks the nodes that this pass made, whose inputs all have their types.
IS_NEW = "fused"


def emit_found(op: Op, found: Found, rows: Rows) -> None:
    facts = rows.facts

    def like_result(value: ir.Value) -> ir.Value:
        return facts.view(op, rows.arranged_like(value, found.y) or value)

    def vector(value: ir.Value | None) -> Any:
        typed = value and facts.view(op, value)
        return op.Reshape(typed, dims(typed)[-1:]) if typed and rank(typed) > 1 else typed

    def product(linear: Linear) -> Product[ir.Value]:
        weights, bias = facts.view(op, linear.weights), vector(linear.bias)
        if linear.outputs is not None:
            weights = _cut(op, weights, linear.outputs, axis=int(not linear.transposed))
            bias = bias and _cut(op, bias, linear.outputs, axis=0)
        return Product(weights if linear.transposed == transposed else op.Transpose(weights), bias)

    transposed = any(linear.transposed for linear in found.linears)
    options: dict[str, Any] = {}
    if found.norm is not None:
        options |= {"norm": found.norm.name, "epsilon": found.norm.epsilon}
    if found.linears:
        options |= {"activation": found.activation, "transposed": transposed}
        options |= {n: r for n in ("dropout", "hidden_dropout") if (r := getattr(found, n))}
    operator: Block = (Norm, Dense, FeedForward, FeedForward)[len(found.linears)](**options)
    parts = Parts(
        like_result(found.x),
        list(map(product, found.linears)),
        found.residual and like_result(found.residual),
        *map(vector, found.norm[2:] if found.norm else ()),
    )
    y = emit(op, operator, *operator.arrange(parts))
    y.producer().meta[IS_NEW] = True
    name_after(y, (*found.shared, *found.values)[0].producer())
    facts.replace(op, found.y, y)
    _restate_shapes(op, found, rows)


def join_projections(op: Op, rows: Rows) -> None:
    """Plain products of the same rows become one node."""
    groups: dict[object, list[tuple[ir.Node, Parts[Any]]]] = defaultdict(list)
    for node in rows.graph:
        operator = operator_of(node, rows.graph.opset_imports)
        if isinstance(operator, Dense) and operator == Dense(transposed=operator.transposed):
            parts = operator.parts(node.inputs)
            if parts.residual is None and node.meta.get(IS_NEW):
                key = (operator.transposed, rows.origin(parts.x), *rows.leading(parts.x))
                groups[key].append((node, parts))
    for members in groups.values():
        for first in range(0, len(members) - 1, MOST_PARTS):
            nodes, each = zip(*members[first : first + MOST_PARTS], strict=True)
            joined = Projections(bool(attribute(nodes[0], "transposed")))
            parts = Parts(each[0].x, [own.products[0] for own in each])
            for node, y in zip(nodes, emit(op, joined, *joined.arrange(parts)), strict=True):
                name_after(y, nodes[0])
                rows.facts.replace(op, node.outputs[0], y)


def _cut(op: Op, weights: ir.Value, outputs: range, axis: int) -> ir.Value:
    """onnxruntime does this once, so the initializer stays whole, under its name."""
    shape = [len(outputs) if i == axis else size for i, size in enumerate(dims(weights))]
    return shaped(op.Slice(weights, [outputs.start], [outputs.stop], [axis]), shape)


def _restate_shapes(op: Op, found: Found, rows: Rows) -> None:
    """The shape of an inner value follows from that of `x`."""
    for value in (*found.shared, *found.values[:-1]):
        for node in [use.node for use in value.uses() if kind(use.node) == "Shape"]:
            x = rows.arranged_like(found.x, value)
            assert x is not None
            shape = shape_with(op, rows.facts.current(x), rows.width(value))
            start, end = attribute(node, "start", 0), attribute(node, "end", TO_THE_END)
            rows.facts.replace(op, node.outputs[0], op.Slice(shape, [start], [end]))
