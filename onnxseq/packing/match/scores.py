"""Follows the scores of a spelled attention back from the softmax, to the products in them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import Size
from onnxseq.analysis.dataflow import MASK_FILL
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Axis, Layout, Sizes
from onnxseq.model.nodes import RESHAPES, attribute, kind, operands
from onnxseq.ops.attention.body import LOWEST
from onnxseq.packing.match.attention import term_of
from onnxseq.packing.match.masking import Term
from onnxseq.packing.match.operands import Scale, passes_on, scale_of
from onnxseq.packing.match.skew import skew_of

PRODUCTS = ("MatMul", "Einsum")
_DEEPEST = 24  # nodes


class Product(NamedTuple):
    """Of queries and keys, or of one of them and a table.

    With `buckets` or an `offset`, the table's rows are "N", and a pair's distance picks one.
    """

    node: ir.Node
    layout: Layout
    scale: Scale
    buckets: tuple[ir.Value, Layout] | None = None
    offset: Size | None = None  # the row for a key at the query's own position

    @property
    def has_rows(self) -> bool:
        return self.buckets is not None or self.offset is not None


@dataclass
class Scores:
    products: list[Product]
    nodes: list[ir.Node]
    cap: float = 0.0
    terms: list[Term] = field(default_factory=list)

    @property
    def is_bare(self) -> bool:
        return not self.terms and not self.cap


class ScoreReader:
    def __init__(self, facts: Facts, sizes: Sizes) -> None:
        self.facts, self.sizes = facts, sizes
        self._seen: set[ir.Node] = set()

    def read(self, value: ir.Value, layout: Layout | None, depth: int = 0) -> Scores | None:
        node = value.producer()
        if node is None or layout is None or depth > _DEEPEST or not self._is_computed(value):
            return None
        if kind(node) in PRODUCTS:
            return Scores([Product(node, layout, Scale())], [node])
        if kind(node) == "GatherElements":
            return self._relative(node, layout)
        if kind(node) == "Slice":
            return self._skewed(value, layout, depth + 1)
        if node in self._seen:  # A sum of scores with themselves, over and over, would never end.
            return None
        self._seen.add(node)
        places = [i for i, x in enumerate(node.inputs) if x and self._is_computed(x)]
        if len(places) == 2 and kind(node) == "Add":
            scores = self._of_two(node, layout, depth + 1)
        elif len(places) == 1:
            x = operands(node, 3)[places[0]] if places[0] < 3 else None
            scores = x and self.read(x, self._before(node, x, layout), depth + 1)
            scores = scores if scores and self._take_in(node, places[0], layout, scores) else None
        else:
            return None
        if scores is not None:
            scores.nodes.append(node)
        return scores

    def _is_computed(self, value: ir.Value) -> bool:
        return self.facts.shape(value) is not None and self.facts.observed(value) is None

    def _before(self, node: ir.Node, x: ir.Value, layout: Layout) -> Layout | None:
        if kind(node) in RESHAPES:
            return layouts.reshaped(layout, self.facts.dims(x), self.sizes)
        if kind(node) == "Transpose":
            return layouts.before_transpose(layout, attribute(node, "perm"))
        return layout if self.facts.dims(x) == self.facts.dims(node.outputs[0]) else None

    def _relative(self, node: ir.Node, layout: Layout) -> Scores | None:
        products, indices = operands(node, 2)
        axis, source = attribute(node, "axis", 0), products.producer()
        if kind(source) not in PRODUCTS or layout[axis] not in (Axis("Q"), Axis("K")):
            return None
        own = layouts.renamed(layout, layout[axis].symbols, "N")
        return Scores([Product(source, own, Scale(), (indices, layout))], [source, node])

    def _skewed(self, value: ir.Value, layout: Layout, depth: int) -> Scores | None:
        skew = skew_of(value, self.facts) if layout[-2:] == (Axis("Q"), Axis("K")) else None
        if skew is None:
            return None
        reader = ScoreReader(self.facts, {**self.sizes, "N": self.facts.dims(skew.source)[-1]})
        scores = reader.read(skew.source, layouts.renamed(layout, "K", "N"), depth)
        if scores is None or not scores.is_bare or any(p.has_rows for p in scores.products):
            return None
        products = [product._replace(offset=skew.offset) for product in scores.products]
        return Scores(products, scores.nodes + skew.nodes)

    def _of_two(self, node: ir.Node, layout: Layout, depth: int) -> Scores | None:
        first, second = (
            self.read(x, self._before(node, x, layout), depth) for x in operands(node, 2)
        )
        if first is None or second is None or first.cap or second.cap:
            return None
        terms = first.terms + second.terms
        if (first.terms and second.terms) or not all(map(_holds_for_sum, terms)):
            return None
        return Scores(first.products + second.products, first.nodes + second.nodes, terms=terms)

    def _take_in(self, node: ir.Node, index: int, layout: Layout, scores: Scores) -> bool:
        """Notes what the node does to its input `index`, if our operator can do the same."""
        name, facts = kind(node), self.facts
        others = [x for i, x in enumerate(node.inputs) if i != index and x is not None]
        fill = number_in(others[-1], facts) if others else None
        if name in (*RESHAPES, "Transpose") or passes_on(node, facts):
            return index == 0
        if name == "Add" or (name, index) == ("Sub", 0):
            if fill != 0 or facts.literal(others[0]) is None:
                factor = 1 if name == "Add" else -1
                scores.terms.append(term_of("add", others[0], layout, factor, facts, self.sizes))
        elif name == "Where" and index and fill is not None and fill <= MASK_FILL:
            how = "fill unless" if index == 1 else "fill if"
            scores.terms.append(term_of(how, others[0], layout, fill, facts, self.sizes))
        elif name == "Max" and len(others) == 1 and fill == LOWEST:
            scores.terms += [Term("clamp", number=LOWEST)] * bool(scores.terms)
        elif name == "Tanh" and scores.is_bare:
            scores.cap = 1.0
        else:
            return (scale := scale_of(node, index, facts)) is not None and _scaled(scores, scale)
        return True


def _holds_for_sum(term: Term) -> bool:
    """Whether it could come after another score is added. None changes the lowest float."""
    return term.how == "add" or (term.how in ("fill if", "fill unless") and term.number <= LOWEST)


def _scaled(scores: Scores, scale: Scale) -> bool:
    is_plain = not scale.factors and scale.number > 0
    if any(term.how != "add" for term in scores.terms) or not (scores.is_bare or is_plain):
        return False
    scores.products = [own._replace(scale=own.scale.times(scale)) for own in scores.products]
    scores.terms = [term._replace(number=term.number * scale.number) for term in scores.terms]
    scores.cap *= scale.number
    return True


def number_in(value: ir.Value | None, facts: Facts) -> float | None:
    array = facts.constant(value)
    return float(array.item()) if array is not None and array.size == 1 else None


def letters_of(node: ir.Node, facts: Facts) -> list[str] | None:
    """Of a product's two inputs and its result, as in an Einsum."""
    ranks = [len(facts.shape(x) or ()) for x in (*node.inputs, node.outputs[0])]
    if len(ranks) != 3 or min(ranks) < 2:
        return None
    equation = attribute(node, "equation", "...ij,...jk->...ik").replace(" ", "")
    parts = equation.replace("->", ",").split(",")
    if len(parts) != 3:
        return None
    leading = "01234567"[: ranks[2] - len(parts[2].replace("...", ""))]
    found = [part.replace("...", leading)[-n:] for part, n in zip(parts, ranks, strict=True)]
    is_usual = all(len({*letters}) == n for letters, n in zip(found, ranks, strict=True))
    return found if is_usual and len({*found[0], *found[1]} - {*found[2]}) == 1 else None
