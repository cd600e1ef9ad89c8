"""Puts together an attention whose parts have been found, whatever spelled them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Axis, Layout, renamed
from onnxseq.errors import Left
from onnxseq.model.nodes import attribute, kind, operands
from onnxseq.packing.match.attention import UNLIKE, Cache, FoundAttention
from onnxseq.packing.match.formulas import Grid
from onnxseq.packing.match.masking import Term, masking_of
from onnxseq.packing.match.operands import Operand
from onnxseq.packing.match.pairs import PairReader


class Assembly:
    """Layouts come with "Q" and "K" for the steps, and leave with "T"."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._readers: dict[Grid, PairReader] = {}  # Layers share their masks' formulas.

    def reader(self, grid: Grid) -> PairReader:
        return self._readers.setdefault(grid, PairReader(self.facts, grid))

    def attention(
        self,
        node: ir.Node,
        qkv: Sequence[Operand],
        result: Layout,
        grid: Grid,
        head_size: int,
        terms: Sequence[Term],
        caches: Sequence[Cache] = (),
        **parts: Any,
    ) -> FoundAttention:
        q, k, v = qkv
        if k.width != v.width or k.width % head_size or q.width % k.width:
            raise Left(UNLIKE)
        heads = q.width // head_size
        reads = [(x.value, renamed(renamed(x.layout, "Q", "T"), "K", "T")) for x in qkv]
        own = 3 if caches or self._is_one_batch(qkv, grid, terms) else 1
        return FoundAttention(
            node,
            reads[:own],
            [renamed(result, "Q", "T")],
            heads=heads,
            key_heads=k.width // head_size,
            head_size=head_size,
            terms=terms,
            masking=masking_of(terms, self.reader(grid), heads),
            crossed=reads[own:],
            caches=caches,
            passed=[node for x in qkv for node in x.passed],
            **parts,
        )

    def _is_one_batch(self, qkv: Sequence[Operand], grid: Grid, terms: Sequence[Term]) -> bool:
        """A target may be as long as its source, but it comes from an input of its own."""
        facts, (q, *others) = self.facts, [x.value for x in qkv]
        shared = [facts.sources(x) for x in (*others, *(term.value for term in terms)) if x]
        own = facts.sources(q).difference(*shared)
        return grid.queries == grid.keys and not any(grid.queries in facts.dims(x) for x in own)

    def before_cache(
        self, kv: Sequence[Operand], grid: Grid, replaced: Sequence[ir.Node]
    ) -> tuple[Grid, Sequence[Operand], list[Cache]]:
        """The new keys and values, if both follow earlier ones and only these nodes read them."""
        caches = [cache for x in kv if (cache := self._cache(x, grid, replaced))]
        if len(caches) < len(kv):
            return grid, kv, []
        joins: list[Any] = [x.value.producer() for x in kv]
        new = [
            Operand(join.inputs[1], x.layout, passed=[*x.passed, join])
            for join, x in zip(joins, kv, strict=True)
        ]
        return grid._replace(past=grid.keys - grid.queries), new, caches

    def _cache(self, x: Operand, grid: Grid, replaced: Sequence[ir.Node]) -> Cache | None:
        join = x.value.producer()
        if join is None or kind(join) != "Concat" or len(join.inputs) != 2:
            return None
        axis, (past, new) = attribute(join, "axis"), operands(join, 2)
        if x.layout[axis] != Axis("K") or self.facts.dims(new)[axis] != grid.queries:
            return None
        between = [node.outputs[0] for node in x.passed]
        readers = {user for value in (x.value, *between) for user in value.consumers()}
        others = readers - {*x.passed, *replaced}
        if any(kind(user) != "Shape" for user in others) or any(
            y.is_graph_output() for y in between
        ):
            return None
        return Cache(past, x.value, renamed(x.layout, "K", "T"))
