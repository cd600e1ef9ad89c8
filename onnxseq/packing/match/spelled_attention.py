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
from onnxseq.ops.attention.body import LOWEST
from onnxseq.packing.match.assembly import Assembly
from onnxseq.packing.match.attention import FoundAttention, Relative, fixed_size
from onnxseq.packing.match.formulas import Grid
from onnxseq.packing.match.operands import Operand, Scale, passes_on, traced
from onnxseq.packing.match.scores import (
    PRODUCTS,
    Product,
    ScoreReader,
    Scores,
    letters_of,
    number_in,
)

_UNLIKE = "its queries, keys and values differ in shape"
_UNKNOWN_TERM = "it adds a product to its scores that is not one of DeBERTa's"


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
    if last.how not in ("fill if", "fill unless") or last.number > LOWEST:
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
    facts, (main, *others) = assembly.facts, sorted(scores.products, key=lambda p: bool(p.buckets))
    if main.buckets or any(product.buckets is None for product in others):
        raise Left(_UNKNOWN_TERM)
    q, k, head_size = _factors(main, "Q", facts, grid.sizes)
    v, result = _values(last, weights, layout, head_size, facts, grid.sizes)
    if q.width != head_size * math.prod(axis.size for axis in layout):
        raise Left(_UNLIKE)
    scale = main.scale.times(q.scale).times(k.scale)
    grid, kv, caches = assembly.before_cache([k, v], grid, [*covers, last])
    relative: list[Relative | None] = [None, None]
    for product in others:
        side = int("Q" not in factors(product.layout))
        if relative[side] or caches or not all(_is_nonzero(x, facts) for x, _ in scale.factors):
            raise Left(_UNKNOWN_TERM)
        # The operator multiplies both terms by its scale, and the queries get the factors.
        undone = Scale(1 / scale.number, [(x, -power) for x, power in scale.factors if not side])
        relative[side] = _relative(assembly, grid, product, (q, k)[side], undone)
    if len({term.rows for term in relative if term}) > 1:
        raise Left(_UNKNOWN_TERM)
    parts = {"scale": scale, "cap": scores.cap, "relative": relative, "inner": covers}
    return assembly.attention(
        last, [q, *kv], result, grid, head_size, scores.terms, caches, **parts
    )


def _factors(
    product: Product, first: str, facts: Facts, sizes: Sizes
) -> tuple[Operand, Operand, int]:
    """The operand that has the axis `first`, the other one, and the size that is summed over."""
    if (letters := letters_of(product.node, facts)) is None:
        raise Left(_UNLIKE)
    axes, found = dict(zip(letters[2], product.layout, strict=True)), []
    (inner,) = {*letters[0], *letters[1]} - {*letters[2]}
    if inner not in letters[0]:
        raise Left(_UNLIKE)
    head_size = fixed_size(facts.dims(operands(product.node, 1)[0])[letters[0].index(inner)])
    for x, own in zip(operands(product.node, 2), letters, strict=False):
        layout = _by_letters(x, own, axes, inner, head_size, facts, sizes)
        found.append(traced(x, layout, head_size, facts, sizes))
    a, b = found if first in factors(found[0].layout) else found[::-1]
    return a, b, head_size


def _values(
    last: ir.Node, weights: ir.Value, layout: Layout, head_size: int, facts: Facts, sizes: Sizes
) -> tuple[Operand, Layout]:
    """The values, and the layout of the result."""
    place, letters = list(last.inputs).index(weights), letters_of(last, facts)
    if letters is None:
        raise Left(_UNLIKE)
    axes, v = dict(zip(letters[place], layout, strict=True)), operands(last, 2)[1 - place]
    own = "".join({*letters[2]} - {*axes})
    result = _by_letters(last.outputs[0], letters[2], axes, own, head_size, facts, sizes)
    layout = _by_letters(v, letters[1 - place], axes, own, head_size, facts, sizes)
    if "K" in factors(result) or "K" not in factors(layout) or "Q" in factors(layout):
        raise Left(_UNLIKE)
    return traced(v, layout, head_size, facts, sizes, scaled=False), result


def _by_letters(
    x: ir.Value,
    letters: str,
    axes: dict[str, Axis],
    inner: str,
    head_size: int,
    facts: Facts,
    sizes: Sizes,
) -> Layout:
    """Its layout, where `inner` is the axis within a head. Heads may share it by broadcasting."""
    if len(inner) != 1 or inner not in letters:
        raise Left(_UNLIKE)
    whole = tuple(axes.get(letter, Axis("", head_size)) for letter in letters)
    layout = layouts.of_operand(facts.dims(x), whole, sizes)
    is_last = all(axis.size == 1 for axis in whole[letters.index(inner) + 1 :])
    if layout is None or not is_last or layout[letters.index(inner)].size != head_size:
        raise Left(_UNLIKE)
    # Only the last axes of heads may be shared, so that a key head serves a run of heads.
    shared = [a != b for a, b in zip(layout, whole, strict=True) if b.size > 1][
        : -1 if head_size > 1 else None
    ]
    lost = {*factors(whole)} - {*factors(layout)}
    if shared != sorted(shared) or lost & ({*"QKN"} if "N" in factors(whole) else {*"BQK"}):
        raise Left(_UNLIKE)
    return layout


def _relative(
    assembly: Assembly, grid: Grid, product: Product, own: Operand, undone: Scale
) -> Relative:
    facts, (indices, layout) = assembly.facts, product.buckets or (None, ())
    rows = fixed(facts.dims(product.node.outputs[0])[product.layout.index(Axis("N"))])
    if not rows or indices is None or facts.observed(indices) is None:
        raise Left(_UNKNOWN_TERM)
    table, x, head_size = _factors(product, "N", facts, {**grid.sizes, "N": number(rows)})
    scale = product.scale.times(table.scale).times(x.scale).times(undone)
    buckets = assembly.reader(grid).read(indices, layout).formula
    is_same = (x.value, x.layout) == (own.value, own.layout)
    is_table = facts.is_weight(table.value) and "B" not in factors(table.layout)
    heads = math.prod(axis.size for axis in product.layout)
    if not (is_same and is_table and buckets.axes == {"D"} and table.width == heads * head_size):
        raise Left(_UNKNOWN_TERM)
    own.passed += x.passed
    return Relative((table.value, table.layout), rows, buckets, scale)


def _is_nonzero(value: ir.Value, facts: Facts) -> bool:
    return bool(number_in(value, facts))
