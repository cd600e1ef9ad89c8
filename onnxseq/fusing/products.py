"""Finds each product of rows with weights, with its bias."""

from __future__ import annotations

from dataclasses import replace
from itertools import accumulate, pairwise

import onnx_ir as ir

from onnxseq.fusing.found import Found, Linear
from onnxseq.fusing.rows import Rows, other_operand
from onnxseq.model.nodes import attribute, kind, operands

MOST_PARTS = 3  # of Projections


def product_at(node: ir.Node, rows: Rows) -> Found | None:
    if kind(node) not in ("MatMul", "Gemm"):
        return None
    (x, weights, bias), y = operands(node, 3), node.outputs[0]
    shape = rows.weight_shape(weights) or []
    if not rows.holds(x) or len(shape) != 2 or 0 in shape:
        return None
    is_plain = attribute(node, "alpha", 1) == attribute(node, "beta", 1) == 1
    if not is_plain or attribute(node, "transA") or (bias and not rows.is_vector(bias, y)):
        return None
    transposed, source = bool(attribute(node, "transB")), weights.producer()
    if kind(source) == "Transpose" and list(attribute(source, "perm", [1, 0])) == [1, 0]:
        weights, transposed = source.inputs[0], not transposed
    return Found(x, (y,), (Linear(weights, transposed, bias),))


def with_bias(found: Found, reader: ir.Node, rows: Rows) -> Found | None:
    (linear,) = found.linears
    if kind(reader) != "Add" or linear.bias is not None:
        return None
    if not rows.is_vector(bias := other_operand(reader, found.y), found.y):
        return None
    return found.then(reader.outputs[0], linears=(linear._replace(bias=bias),))


def parts_of(whole: Found, rows: Rows) -> list[Found]:
    """The products that it stands for, if it is only cut up, as into queries, keys and values."""
    cuts: dict[ir.Value, range] = {}
    for reader in rows.readers(whole.y):
        if not (own := _cuts(reader, whole.y, rows)):
            return []
        cuts |= own
    ranges = sorted(cuts.values(), key=lambda outputs: outputs.start)
    is_tiled = [i for outputs in ranges for i in outputs] == list(range(rows.width(whole.y)))
    if whole.y.is_graph_output() or not (is_tiled and all(ranges) and len(cuts) <= MOST_PARTS):
        return []
    (linear,) = whole.linears
    return [
        replace(
            whole, values=(y,), linears=(linear._replace(outputs=outputs),), shared=whole.values
        )
        for y, outputs in cuts.items()
    ]


def _cuts(node: ir.Node, x: ir.Value, rows: Rows) -> dict[ir.Value, range]:
    last = [[-1], [len(rows.leading(x))]]
    if node.graph is not rows.graph or not all(map(rows.holds, node.outputs)):
        return {}
    if kind(node) == "Split" and [attribute(node, "axis", 0)] in last:
        ends = pairwise(accumulate(map(rows.width, node.outputs), initial=0))
        return {y: range(*pair) for y, pair in zip(node.outputs, ends, strict=True)}
    if kind(node) == "Slice":
        given = operands(node, 5)[1:]
        start, end, axes, steps = (
            v if v is None else v.tolist() for v in map(rows.facts.constant, given)
        )
        if start and end and axes in last and (given[3] is None or steps == [1]):
            return {node.outputs[0]: range(rows.width(x))[start[0] : end[0]]}
    return {}
