"""Follows an attention's queries, keys and values back, past what our operator does itself."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import fixed
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Axis, Layout, Sizes
from onnxseq.model.for_training import idle_ratio
from onnxseq.model.nodes import RESHAPES, attribute, kind, operands


@dataclass
class Scale:
    number: float = 1.0
    #: Single numbers that may change, each with the power to which it multiplies.
    factors: list[tuple[ir.Value, int]] = field(default_factory=list)

    def times(self, other: Scale) -> Scale:
        return Scale(self.number * other.number, [*self.factors, *other.factors])


@dataclass
class Operand:
    """Its features are heads and then each head's entries, in however many axes."""

    value: ir.Value
    layout: Layout
    scale: Scale = field(default_factory=Scale)
    passed: list[ir.Node] = field(default_factory=list)

    @property
    def width(self) -> int:
        return math.prod(axis.size for axis in self.layout)


def scale_of(node: ir.Node, index: int, facts: Facts) -> Scale | None:
    """If the node multiplies its input `index` by a single number."""
    if kind(node) != "Mul" and (kind(node), index) != ("Div", 0):
        return None
    factor, power = operands(node, 2)[1 - index], 1 if kind(node) == "Mul" else -1
    if any(size != 1 for size in facts.shape(factor) or ()) or facts.observed(factor) is None:
        return None
    literal = facts.literal(factor)
    if literal is not None and literal.item() and math.isfinite(literal.item()):
        return Scale(literal.item() ** power)
    return Scale(factors=[(factor, power)])


def passes_on(node: ir.Node, facts: Facts) -> bool:
    """Whether it changes nothing, in training too."""
    if kind(node) == "Dropout":
        return idle_ratio(node) == 0
    same_type = facts.dtype(operands(node, 1)[0]) == facts.dtype(node.outputs[0])
    return kind(node) in ("Identity", "Cast", "CastLike") and same_type


def traced(
    value: ir.Value, layout: Layout, head_size: int, facts: Facts, sizes: Sizes, scaled: bool = True
) -> Operand:
    """Past views, the repeats of shared heads and, if it may be `scaled`, single factors."""
    found = Operand(value, layout)
    while (node := found.value.producer()) and found.value is node.outputs[0]:
        for index, x in enumerate(node.inputs[:2]):
            if x is None or facts.shape(x) is None:
                continue
            is_alike = facts.dims(x) == facts.dims(found.value)
            if scaled and is_alike and (scale := scale_of(node, index, facts)):
                found.scale = found.scale.times(scale)
                break
            if index == 0 and (before := _before(node, found.layout, head_size, facts, sizes)):
                found.layout = before
                break
        else:
            break
        found.value = x
        found.passed.append(node)
    return found


def _before(
    node: ir.Node, layout: Layout, head_size: int, facts: Facts, sizes: Sizes
) -> Layout | None:
    shape = facts.dims(operands(node, 1)[0])
    if kind(node) in RESHAPES:
        return layouts.reshaped(layout, shape, sizes)
    if kind(node) == "Transpose":
        return layouts.before_transpose(layout, attribute(node, "perm"))
    if kind(node) in ("Expand", "Tile") and len(shape) == len(layout):
        return _unrepeated(layout, shape, head_size, sizes)
    return layout if passes_on(node, facts) else None


def _unrepeated(layout: Layout, shape: list[object], head_size: int, sizes: Sizes) -> Layout | None:
    """Heads may be repeated in runs, and a table of weights for each row of the batch."""
    before = list(layout)
    for place, (axis, whole) in enumerate(
        zip(layout, layouts.shape_of(layout, sizes), strict=True)
    ):
        later = math.prod(other.size for other in layout[place + 1 :])
        if shape[place] == whole:
            continue
        if not axis.symbols and fixed(shape[place]) == 1 and later == head_size:
            before[place] = Axis()
        elif axis.symbols == "B" and "N" in sizes and shape[place] == axis.size:
            before[place] = Axis("", axis.size)
        else:
            return None
    return tuple(before)
