"""Reads the pads, reshapes and slices by which Transformer-XL turns distances into keys."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir
import sympy

from onnxseq.analysis.algebra import Size, product
from onnxseq.analysis.facts import Facts
from onnxseq.model.nodes import RESHAPES, attribute, kind, operands
from onnxseq.packing.match.slides import margins_of

_QUERY, _KEY = sympy.symbols("query key", integer=True)


class Skew(NamedTuple):
    """Entry `[..., query, key]` is `source[..., query, key - query + offset]`."""

    source: ir.Value
    offset: Size
    nodes: list[ir.Node]


def skew_of(value: ir.Value, facts: Facts) -> Skew | None:
    """That holds if those columns all exist, which the attention checks when it runs."""
    *leading, queries, keys = facts.dims(value)
    corners = [{_QUERY: i, _KEY: j} for i in (0, queries - 1) for j in (0, keys - 1)]
    place, nodes, bounds = _QUERY * keys + _KEY, [], []  # in the last two axes as one

    def within(column: Size, width: Size) -> list[Size]:
        sides = (column, width - 1 - column)
        return [sympy.expand(side.xreplace(at)) for side in sides for at in corners]

    while (node := value.producer()) and (move := _move(node, facts)):
        source, row, column = move
        old, new = facts.dims(source), facts.dims(value)
        if len(old) < 2 or product(*old[:-2]) != product(*leading):
            return None
        if kind(node) not in RESHAPES and (column or old[-1] != new[-1]):
            own = sympy.expand(place - _QUERY * new[-1])
            bounds += within(own, new[-1]) + within(own + column, old[-1])
            place = _QUERY * old[-1] + own + column
        place, value = place + row * old[-1], source
        nodes.append(node)
    column = sympy.expand(place - _QUERY * facts.dims(value)[-1])
    offset, checked = column - _KEY + _QUERY, within(column, facts.dims(value)[-1])
    if offset.has(_QUERY, _KEY) or facts.dims(value)[:-1] != [*leading, queries]:
        return None
    is_sure = facts.algebra.is_nonnegative
    follow = all(any(is_sure(bound - given) for given in (0, *checked)) for bound in bounds)
    return Skew(value, offset, nodes) if follow and min(map(facts.seen, checked)) >= 0 else None


def _move(node: ir.Node, facts: Facts) -> tuple[ir.Value, int, int] | None:
    """Its input, and the row and the column of that at which its own entries start."""
    x, y = operands(node, 1)[0], node.outputs[0]
    if any(facts.shape(own) is None for own in node.inputs if own) or len(facts.dims(y)) < 2:
        return None
    if kind(node) in RESHAPES:
        return x, 0, 0
    if kind(node) == "Concat" and len(node.inputs) == 2:
        width, is_last = facts.dims(x)[-1], attribute(node, "axis") in (-1, len(facts.dims(x)) - 1)
        is_filler = is_last and width.is_Integer and facts.observed(x) is not None
        return (operands(node, 2)[1], 0, -int(width)) if is_filler else None
    starts = [0] * len(facts.dims(y))
    if kind(node) == "Pad" and (margins := margins_of(node, facts)):
        if any(margins[: len(starts) - 1] + margins[len(starts) : -1]):
            return None
        return x, 0, -margins[len(starts) - 1]
    if kind(node) != "Slice":
        return None
    _, *given = operands(node, 5)
    firsts, _, axes, steps = map(facts.constant, given)
    if firsts is None or axes is None or (given[3] and (steps is None or (steps != 1).any())):
        return None
    for axis, first in zip(axes, firsts, strict=True):
        starts[axis] = int(first)
    return None if min(starts) < 0 or any(starts[:-2]) else (x, starts[-2], starts[-1])
