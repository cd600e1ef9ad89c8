"""Reads the products with a table of positions that an attention adds to its scores.

| Model          | The query, or the key, times                                         |
|----------------|----------------------------------------------------------------------|
| DeBERTa        | Every row, of which the distance's bucket then gathers one           |
| Transformer-XL | Every row, which pads and reshapes then move from distances to keys  |
| Shaw's         | The row that was looked up for each pair                             |
| WeNet          | The row of the key's position                                        |
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import Size
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, Axis, factors
from onnxseq.errors import Left
from onnxseq.graph.building import INT64
from onnxseq.model.nodes import ELEMENTWISE, RESHAPES, attribute, kind, operands
from onnxseq.packing.match.assembly import Assembly
from onnxseq.packing.match.attention import Relative
from onnxseq.packing.match.factors import sides_of
from onnxseq.packing.match.formulas import Distance, Formula, Grid
from onnxseq.packing.match.operands import Operand, Scale, traced
from onnxseq.packing.match.scores import Product, number_in

UNKNOWN_TERM = "it adds a product to its scores that is no known form of relative positions"
_ROW_BY_ROW = {*ELEMENTWISE, *RESHAPES, "Concat", "Expand", "MatMul", "Tile", "Transpose"}


def is_of_positions(product: Product, facts: Facts) -> bool:
    return product.has_rows or not all(map(facts.sources, operands(product.node, 2)))


class PositionTerms:
    """`qk` and `scale` are those of the main product."""

    def __init__(
        self, assembly: Assembly, grid: Grid, qk: Sequence[Operand], head_size: int, scale: Scale
    ) -> None:
        self.facts, self.reader, self.grid = assembly.facts, assembly.reader(grid), grid
        self.qk, self.head_size, self.scale = qk, head_size, scale

    def of(self, products: Sequence[Product]) -> list[Relative | None]:
        """The term of the queries, and that of the keys."""
        terms: list[Relative | None] = [None, None]
        for product in products:
            side = int("Q" not in factors(product.layout))
            _expect(
                not terms[side] and all(number_in(x, self.facts) for x, _ in self.scale.factors)
            )
            terms[side] = self._term(product, side)
        _expect(len({(term.rows, term.buckets is None) for term in terms if term}) <= 1)
        return terms

    def _term(self, product: Product, side: int) -> Relative:
        facts, sizes, (q, k) = self.facts, self.grid.sizes, self.qk
        if product.has_rows:
            rows = facts.dims(product.node.outputs[0])[product.layout.index(Axis("N"))]
            table, x, head_size = sides_of(product, "N", facts, {**sizes, "N": rows}, "QKN")
            buckets: Formula | None = Distance(1, 0, INT64)
            if product.buckets is not None:
                buckets = self._buckets(*product.buckets)
        else:
            table, x, head_size = sides_of(product, "K", facts, sizes, "QK")
            if "Q" in factors(table.layout):
                table, rows, buckets = self._looked_up(table)
            else:
                table.layout = layouts.renamed(table.layout, "K", "N")
                rows, buckets = self.grid.keys, None
        _expect(head_size == self.head_size and table.width in (head_size, q.width))
        _expect(buckets is not None or k.width == q.width)
        _expect(not facts.sources(table.value) and self._is_shared(table))
        biases = self._biases(x, self.qk[side])
        _expect(not (side and biases))
        # The operator multiplies both terms by its scale, and the queries get the factors.
        undone = [(factor, -power) for factor, power in self.scale.factors if not side]
        scale = product.scale.times(table.scale).times(x.scale)
        scale = scale.times(Scale(1 / self.scale.number, undone))
        return Relative((table.value, table.layout), rows, buckets, scale, product.offset, biases)

    def _buckets(self, indices: ir.Value, layout: layouts.Layout) -> Formula:
        _expect(self.facts.observed(indices) is not None)
        formula = self.reader.read(indices, layout).formula
        _expect(formula.axes == {"D"})
        return formula

    def _looked_up(self, pairs: Operand) -> tuple[Operand, Size, Formula]:
        """The table behind a row for each pair, the number of its rows, and which each takes."""
        node = pairs.value.producer()
        if node is None or kind(node) != "Gather" or attribute(node, "axis", 0):
            raise Left(UNKNOWN_TERM)
        table, indices = operands(node, 2)
        count = len(self.facts.dims(indices))
        _expect(not any(axis.symbols for axis in pairs.layout[count:]))
        found = Operand(table, (Axis("N"), *pairs.layout[count:]), pairs.scale)
        return found, self.facts.dims(table)[0], self._buckets(indices, pairs.layout[:count])

    def _is_shared(self, table: Operand) -> bool:
        if "B" not in factors(table.layout):
            return True
        return table.layout[0] == BATCH and _has_equal_rows(
            table.value, self.grid.batch, self.facts
        )

    def _biases(self, x: Operand, own: Operand) -> list[tuple[ir.Value, int]]:
        """The weights by which `x` differs from the main product's operand, with their signs."""
        for (a, plus), (b, minus) in itertools.product(self._unbiased(x), self._unbiased(own)):
            if (a.value, a.layout) == (b.value, b.layout):
                own.passed += a.passed
                return [(w, sign) for w, sign in ((plus, 1), (minus, -1)) if w is not None]
        raise Left(UNKNOWN_TERM)

    def _unbiased(self, x: Operand) -> Iterator[tuple[Operand, ir.Value | None]]:
        """It, and what it was before a weight was added to each of its features."""
        facts, sizes, node = self.facts, self.grid.sizes, x.value.producer()
        yield x, None
        if node is None or kind(node) != "Add":
            return
        for before, weight in itertools.permutations(operands(node, 2)):
            if facts.is_weight(weight) and facts.shape(before) == facts.dims(x.value):
                layout = layouts.of_operand(facts.dims(weight), x.layout, sizes)
                if layout and Operand(weight, layout).width == x.width:
                    found = traced(before, x.layout, self.head_size, facts, sizes, scaled=False)
                    found.passed = [*x.passed, node, *found.passed]
                    yield found, weight


def _has_equal_rows(value: ir.Value, batch: Size, facts: Facts) -> bool:
    """Whether its first axis, the batch, only repeats something that has no such axis."""

    def has_batch(shape: Sequence[Size] | None) -> bool:
        return shape is None or any(size.has(*batch.free_symbols) for size in shape)

    seen, pending = {value}, [value]
    while pending:
        node, shape = (value := pending.pop()).producer(), facts.shape(value)
        if node is None or not shape or shape[0] != batch or has_batch(shape[1:]):
            return False
        inputs = {x for x in node.inputs if x is not None and has_batch(facts.shape(x))}
        if kind(node) == "Tile":
            is_alike = bool(inputs) or facts.dims(operands(node, 1)[0])[0] == 1
        else:
            is_alike = bool(inputs) or kind(node) == "Expand"
        if (
            not is_alike
            or kind(node) not in _ROW_BY_ROW
            or (kind(node), len(shape)) == ("MatMul", 2)
        ):
            return False
        pending += inputs - seen
        seen |= inputs
    return True


def _expect(condition: object) -> None:
    if not condition:
        raise Left(UNKNOWN_TERM)
