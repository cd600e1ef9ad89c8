"""Finds attention that is spelled out around a Softmax."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import Size, fixed, number
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Axis, Layout, Sizes, factors
from onnxseq.errors import Left
from onnxseq.graph.building import FLOAT
from onnxseq.model.for_training import idle_ratio
from onnxseq.model.nodes import RESHAPES, attribute, kind, operands
from onnxseq.packing.match.assembly import Assembly
from onnxseq.packing.match.attention import UNLIKE, FoundAttention
from onnxseq.packing.match.factors import by_letters, sides_of
from onnxseq.packing.match.formulas import Grid
from onnxseq.packing.match.operands import Operand, passes_on, traced
from onnxseq.packing.match.position_terms import UNKNOWN_TERM, PositionTerms, is_of_positions
from onnxseq.packing.match.scores import (
    PRODUCTS,
    ScoreReader,
    Scores,
    letters_of,
    number_in,
)


def find(softmax: ir.Node, assembly: Assembly) -> FoundAttention | None:
    """None if it is no attention at all."""
    facts, covers = assembly.facts, [softmax]
    given, weights = _around(softmax, covers, facts)
    shape = facts.shape(given) or []
    if attribute(softmax, "axis", -1) not in (-1, len(facts.dims(softmax.outputs[0])) - 1):
        return None
    if len(shape) < 3 or (arranged := _arrangement(shape)) is None:
        return None
    grid, layout = arranged
    scores = ScoreReader(facts, grid.sizes).read(given, layout)
    mixing = _mixing(weights, layout, scores, covers, facts, grid.sizes) if scores else None
    if scores is None or mixing is None:
        if shape[-1] == shape[-2] and not fixed(shape[-1]):
            raise Left("its scores or weights pass through an operator that pack cannot follow")
        return None
    if facts.dtype(given) != FLOAT:
        raise Left("it is not float32")
    covers += scores.nodes
    for output in (output for node in covers for output in node.outputs):
        users = set(output.consumers()) - {*covers, mixing[0]}
        if any(kind(node) != "Shape" for node in users) or output.is_graph_output():
            raise Left("its scores or weights are used elsewhere")
    return _assembled(assembly, grid, scores, *mixing, covers)


def _around(softmax: ir.Node, covers: list[ir.Node], facts: Facts) -> tuple[ir.Value, ir.Value]:
    """Its input and its output, past what changes no weight."""
    given, weights = operands(softmax, 1)[0], softmax.outputs[0]
    # Before opset 13 a softmax flattened its input, which an upgrade spells out.
    if kind(flatten := given.producer()) == "Flatten" and len(weights.consumers()) == 1:
        reshape, whole = weights.consumers()[0], facts.dims(flatten.inputs[0])
        restores = kind(reshape) == "Reshape" and facts.shape(reshape.outputs[0]) == whole
        if restores and whole[-1] == facts.dims(given)[-1]:
            covers += [flatten, reshape]
            given, weights = flatten.inputs[0], reshape.outputs[0]
    if (
        kind(shift := given.producer()) == "Sub"
        and kind(top := shift.inputs[1].producer()) == "ReduceMax"
    ):
        is_by_row = facts.shape(top.outputs[0]) == [*facts.dims(given)[:-1], 1]
        if is_by_row and top.inputs[0] is shift.inputs[0]:
            covers += [shift, top]
            given = shift.inputs[0]
    return given, weights


def _arrangement(shape: Sequence[Size]) -> tuple[Grid, Layout] | None:
    """Scores are `[batch, heads..., queries, keys]`. The batch's axis may hold heads too."""
    first, *heads, queries, keys = shape
    count, batch = (1, first) if fixed(first) else first.as_coeff_Mul()
    if not all(map(fixed, heads)):
        return None
    leading = (Axis("B", int(count)), *(Axis("", int(size)) for size in heads))
    return Grid(batch, queries, keys, number(0)), (*leading, Axis("Q"), Axis("K"))


def _mixing(
    weights: ir.Value,
    layout: Any,
    scores: Scores,
    covers: list[ir.Node],
    facts: Facts,
    sizes: Sizes,
) -> tuple[ir.Node, ir.Value, Layout] | None:
    """On from the softmax: the product with the values, and the weights as it gets them."""
    while layout is not None:
        users = {kind(node): node for node in weights.consumers() if kind(node) != "Shape"}
        if last := next((users[name] for name in PRODUCTS if name in users), None):
            return last, weights, layout
        if set(users) == {"IsNaN", "Where"}:  # Zeros for a query with every key shut.
            node, test = users["Where"], users["IsNaN"]
            condition, fill, otherwise = node.inputs
            if (condition, number_in(fill, facts), otherwise) != (test.outputs[0], 0, weights):
                return None
            covers.append(test)
        elif len(users) != 1:
            return None
        elif kind(node := next(iter(users.values()))) in RESHAPES:
            layout = layouts.reshaped(layout, facts.dims(node.outputs[0]), sizes)
        elif not (
            idle_ratio(node) or passes_on(node, facts) or _zeroes_shut_keys(node, scores, facts)
        ):
            return None
        covers.append(node)
        weights = node.outputs[0]
    return None


def _zeroes_shut_keys(node: ir.Node, scores: Scores, facts: Facts) -> bool:
    """With the mask that the scores had. That is as if they had been -inf, and is noted so."""
    condition, *choices = operands(node, 3)
    if (
        kind(node) != "Where"
        or not scores.terms
        or (last := scores.terms[-1]).value is not condition
    ):
        return False
    if last.how not in ("fill if", "fill unless"):
        return False
    if number_in(choices[last.how == "fill unless"], facts) != 0:
        return False
    scores.terms[-1] = last._replace(number=-math.inf)
    return True


def _assembled(
    assembly: Assembly,
    grid: Grid,
    scores: Scores,
    last: ir.Node,
    weights: ir.Value,
    layout: Layout,
    covers: list[ir.Node],
) -> FoundAttention:
    facts = assembly.facts
    main, *others = sorted(scores.products, key=lambda product: is_of_positions(product, facts))
    if main.has_rows or not all(is_of_positions(product, facts) for product in others):
        raise Left(UNKNOWN_TERM)
    q, k, head_size = sides_of(main, "Q", facts, grid.sizes)
    v, result = _values(last, weights, layout, head_size, facts, grid.sizes)
    if q.width != head_size * math.prod(axis.size for axis in layout):
        raise Left(UNLIKE)
    scale = main.scale.times(q.scale).times(k.scale)
    grid, kv, caches = assembly.before_cache([k, v], grid, [*covers, last])
    if others and caches:
        raise Left(UNKNOWN_TERM)
    relative = PositionTerms(assembly, grid, (q, k), head_size, scale).of(others)
    parts = {"scale": scale, "cap": scores.cap, "relative": relative, "inner": covers}
    return assembly.attention(
        last, [q, *kv], result, grid, head_size, scores.terms, caches, **parts
    )


def _values(
    last: ir.Node, weights: ir.Value, layout: Layout, head_size: int, facts: Facts, sizes: Sizes
) -> tuple[Operand, Layout]:
    """The values, and the layout of the result."""
    place, letters = list(last.inputs).index(weights), letters_of(last, facts)
    if letters is None:
        raise Left(UNLIKE)
    axes, v = dict(zip(letters[place], layout, strict=True)), operands(last, 2)[1 - place]
    own = "".join({*letters[2]} - {*axes})
    result = by_letters(last.outputs[0], letters[2], axes, own, head_size, facts, sizes)
    layout = by_letters(v, letters[1 - place], axes, own, head_size, facts, sizes)
    if "K" in factors(result) or "K" not in factors(layout) or "Q" in factors(layout):
        raise Left(UNLIKE)
    return traced(v, layout, head_size, facts, sizes, scaled=False), result
