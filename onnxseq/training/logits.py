"""Finds the logits of a model that ends by making them probabilities."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from onnxseq.graph.building import Op, rank
from onnxseq.model.editor import copy_of
from onnxseq.model.nodes import attribute, kind

# They only move or pick the elements of their first input.
_MOVES = {
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice"),
    *("GatherElements", "GatherND", "Narrow", "NarrowTable", "ToPadded", "FromPadded"),
}


def logits_of(op: Op, y: ir.Value, squashing: str) -> ir.Value:
    """`y`, unless it is the result of a `squashing` node, perhaps rearranged since."""
    moves: list[ir.Node] = []
    source: Any = y
    while (node := source.producer()) and _moves(node) and source.index() == 0:
        moves.append(node)
        source = node.inputs[0]
    if node is None or kind(node) != squashing:
        return y
    on_last_axis = attribute(node, "axis", -1) in (-1, rank(source) - 1)
    if not (on_last_axis or any(move.op_type == "Transpose" for move in moves)):
        return y
    logits = node.inputs[0]
    for move in reversed(moves):
        copies = copy_of(op, move, [logits, *move.inputs[1:]])
        for old, new in zip(move.outputs, copies, strict=True):
            new.type, new.shape = old.type, old.shape
        logits = copies[0]
    return logits


def _moves(node: ir.Node) -> bool:
    if node.op_type == "Concat":  # `pack` adds a row of zeros this way, for the padding.
        return all(x and kind(x.producer()) == "ConstantOfShape" for x in node.inputs[1:])
    is_last = node.op_type == "Pool" and attribute(node, "mode") == "last"
    return is_last or node.op_type in _MOVES
