"""Finds the nodes that take some positions of a padded tensor, as a pooler does the first."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from onnxseq.analysis.algebra import product
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Layout, factors
from onnxseq.model.nodes import attribute, behind, kind, operands


class Pick(NamedTuple):
    """It would take the same positions of a tensor with one number in place of their features."""

    node: ir.Node
    leading: Layout  # the axes of its input before the features
    others: list[ir.Value | None]  # its other inputs, for such a tensor


def pick_at(node: ir.Node, layout: Layout, facts: Facts) -> Pick | None:
    """`layout` is that of its first input."""
    x, *others = node.inputs
    count = sum(bool(axis.symbols) for axis in layout)
    if x is None or sorted(map(str, factors(layout[:count]))) != ["B", "T"]:
        return None
    if not (shape := facts.shape(node.outputs[0])) and count < len(layout):
        return None
    if any(other and facts.observed(other) is None for other in others):
        return None
    if (axes := _axes(node, facts)) is None or any(axis % len(layout) >= count for axis in axes):
        return None
    rows = (shape or [])[: len(shape or ()) - len(layout[count:])]
    if shape != [*rows, *facts.dims(x)[count:]]:
        return None
    if kind(node) == "GatherElements":
        others = [indices := behind(operands(node, 2)[1], "Expand", "Tile")]
        if facts.shape(indices) != [*rows, *[1] * len(layout[count:])]:
            return None
    is_few = facts.seen(product(*rows)) < facts.seen(product(*facts.dims(x)[:count]))
    return Pick(node, layout[:count], others) if is_few else None


def _axes(node: ir.Node, facts: Facts) -> list[int] | None:
    """Those that it indexes."""
    if kind(node) in ("Gather", "GatherElements"):
        return [attribute(node, "axis", 0)]
    if kind(node) == "GatherND" and (depth := facts.dims(operands(node, 2)[1])[-1]).is_Integer:
        return list(range(attribute(node, "batch_dims", 0) + int(depth)))
    axes = facts.constant(operands(node, 4)[3]) if kind(node) == "Slice" else None
    return None if axes is None else axes.tolist()
