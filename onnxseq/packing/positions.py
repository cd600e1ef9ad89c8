"""The nodes that work out, for each batch, which positions are real and which to compute.

They read the model's own masks, so a position that matters is computed whatever made it matter.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.dataflow import SHUT
from onnxseq.analysis.layout import BATCH, STEPS
from onnxseq.analysis.padding import as_flags, real_in_graph, within
from onnxseq.analysis.roles import LENGTHS
from onnxseq.graph import checks
from onnxseq.graph.building import BOOL, FLOAT, INT64, Op, constant, count_to, rank, vector
from onnxseq.model.nodes import behind, operands
from onnxseq.packing.frame import Frame
from onnxseq.packing.match.attention import LOWEST, Term
from onnxseq.packing.match.region import Region, Wipe

_OPEN = SHUT / 2  # A query sees no shut key if it has one with a bias above this.


class Positions:
    def __init__(self, op: Op, region: Region, sizes: Mapping[str, ir.Value]) -> None:
        self.op, self.region, self.facts, self.sizes = op, region, region.facts, sizes
        self._biases: dict[tuple[Term, ...], ir.Value] = {}

    def bias(self, terms: tuple[Term, ...]) -> ir.Value:
        """`float32[batch or 1, heads or 1, steps or 1, steps]`. Layers with one mask share it."""
        if terms not in self._biases:
            before = self.bias(terms[:-1]) if terms[:-1] else None
            self._biases[terms] = bias = self._apply(terms[-1], before)
            known = [n if isinstance(n, int) else None for n in bias.shape or [None] * 4]
            bias.dtype, bias.shape = FLOAT, ir.Shape(known)
        return self._biases[terms]

    def for_recurrences(self, lengths: ir.Value, symbol: str) -> Frame:
        op, own = self.op, within(self.op, lengths, self.sizes["T"])
        real = self._any([own, *self._marked()])
        kept = self._any([real, *map(self._unhidden, self.region.wipes)])
        return Frame(op, self.sizes, real, kept, lengths if kept is own else None, symbol)

    def for_attention(self, masks: Sequence[tuple[Term, ...]], symbol: str) -> Frame:
        """A position that the model picks out, as a pooler does the first, is computed if masked.

        A query with every key shut spreads its weight over the padding, so its row is kept whole.
        """
        op, region, steps = self.op, self.region, self.sizes["T"]
        best = {terms: op.ReduceMax(self.bias(terms), [1, 2], keepdims=0) for terms in masks}
        # Not Greater, since a NaN spoils its row in the source too.
        seen = [op.Not(op.LessOrEqual(bias, SHUT)) for bias in best.values()]
        real = self._any([*seen, *self._marked()])
        real = as_flags(op.Expand(real, vector(op, self.sizes["B"], steps)))
        wanted = [real, *map(self._unhidden, region.wipes)]
        for node in region.graph:
            if region.is_pick(node) and operands(node, 1)[0].producer() in region.members:
                position = op.Cast(self.facts.view(op, operands(node, 2)[1]), to=INT64)
                wanted.append(op.Equal(count_to(op, steps), op.Mod(position, op.Max(steps, 1))))
        kept = self._any(wanted)
        blind = op.And(kept, self._any([self._blind(terms, kept) for terms in masks]))
        rows = op.Cast(op.ReduceMax(op.Cast(blind, to=FLOAT), [1]), to=BOOL)
        return Frame(op, self.sizes, real, self._any([kept, rows]), None, symbol)

    def _any(self, flags: Sequence[ir.Value]) -> ir.Value:
        return as_flags(functools.reduce(self.op.Or, flags))

    def _apply(self, term: Term, before: ir.Value | None) -> ir.Value:
        op, (how, value, fill) = self.op, term
        x, zero = self.facts.view(op, value), constant(op, 0, FLOAT)
        if how == "clamp":
            return op.Max(before, constant(op, fill, FLOAT))
        if how in ("key mask", "lengths"):
            is_open = op.Greater(op.Cast(x, to=INT64), 0)
            is_open = is_open if how == "key mask" else within(op, x, self.sizes["T"])
            x = op.Where(op.Unsqueeze(is_open, [1, 2]), zero, constant(op, fill, FLOAT))
        elif rank(x) < 4:
            x = op.Unsqueeze(x, list(range(4 - rank(x))))
        if how.startswith("fill"):
            # Scores that were all replaced tie, as they do once the lowest float is added.
            choices = [constant(op, min(fill, LOWEST), FLOAT), before or zero]
            return op.Where(x, *(choices if how == "fill if" else choices[::-1]))
        return x if before is None else op.Add(before, x)

    def _blind(self, terms: tuple[Term, ...], kept: ir.Value) -> ir.Value:
        """The queries that have no open key in some head."""
        op = self.op
        best = op.ReduceMin(op.ReduceMax(self.bias(terms), [3], keepdims=0), [1], keepdims=0)
        blind = op.Less(best, _OPEN)
        mild = [t.how.startswith("fill") and t.fill > LOWEST for t in terms]
        if len({(term.how, term.fill) for term in terms[np.argmax(mild) :]}) > 1 and any(mild):
            # Such a query weighs replaced scores against others, which no bias can express.
            expected = "an open key for each query that is not padding"
            zeros = checks.zeros_unless(op, op.And(blind, kept), "Attention", expected)
            return op.Cast(zeros, to=BOOL)
        return blind

    def _marked(self) -> Iterator[ir.Value]:
        """The positions that the caller does not mark as padding."""
        op, padding, facts = self.op, self.region.padding, self.facts
        lengths = padding.lengths and behind(padding.lengths, "Cast", "Identity")
        for x, role in padding.markers.items():
            if x is lengths:
                continue
            real = real_in_graph(op, role, facts.view(op, x), self.sizes["T"])
            axes = (0,) if role.kind == LENGTHS else role.grid
            if [facts.dims(x)[axis] for axis in axes] != list(padding.sizes.values())[: len(axes)]:
                # The model may cut or extend the steps. Then the marker says nothing about them.
                grid, own = vector(op, *self.sizes.values()), op.Shape(real)
                fitted = op.Pad(op.Cast(real, to=FLOAT), vector(op, 0, 0, op.Sub(grid, own)))
                real = op.Or(op.Cast(fitted, to=BOOL), checks.differs(op, grid, own))
            yield real

    def _unhidden(self, wipe: Wipe) -> ir.Value:
        op, facts, (mask, layout, hiding) = self.op, self.facts, wipe
        smaller = behind(behind(mask, "Cast"), "Expand") if not hiding else behind(mask, "Expand")
        sizes = self.region.padding.sizes
        read = layouts.broadcast(facts.shape(smaller) or [], layout, sizes) or ()
        if BATCH in read and STEPS in read:
            mask, layout = smaller, read
        layout = layout[-len(facts.dims(mask)) :]
        shown = op.Cast(facts.view(op, mask), to=BOOL)
        shown = op.Cast(op.Not(shown) if hiding else shown, to=FLOAT)
        if others := [i for i, axis in enumerate(layout) if axis not in (BATCH, STEPS)]:
            shown = op.ReduceMax(shown, others, keepdims=0)
        shown = op.Cast(shown, to=BOOL)
        return shown if layout.index(BATCH) < layout.index(STEPS) else op.Transpose(shown)
