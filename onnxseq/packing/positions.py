"""The nodes that work out, for each batch, which positions are real and which to compute.

They read the model's own masks, so a position that matters is computed whatever made it matter.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.layout import SHIFTS, factors, steps_in
from onnxseq.analysis.padding import as_flags, real_in_graph, within
from onnxseq.analysis.roles import LENGTHS
from onnxseq.graph import checks
from onnxseq.graph.building import BOOL, FLOAT, INT64, TO_THE_END, Op, count_to, full, vector
from onnxseq.model.editor import copy_of
from onnxseq.model.nodes import behind
from onnxseq.packing.frame import Frame, arranged, reshaped
from onnxseq.packing.masks import Masks, counts_before
from onnxseq.packing.match.attention import FoundAttention
from onnxseq.packing.match.masking import Masking
from onnxseq.packing.match.picks import Pick
from onnxseq.packing.match.region import Region
from onnxseq.packing.match.wipes import Wipe
from onnxseq.packing.measures import Measures


class Positions:
    def __init__(self, op: Op, region: Region, measure: Measures) -> None:
        self.op, self.region, self.facts, self.measure = op, region, region.facts, measure
        self.sizes = {name: measure(size) for name, size in region.padding.sizes.items()}
        self.sizes |= dict.fromkeys(SHIFTS, op.Max(op.Sub(self.sizes["T"], 1), 0))
        self.masks = functools.cache(lambda grid: Masks(op, self.facts, measure, grid))
        #: For each pick, the numbers in `[batch * steps]` of what it takes.
        self.chosen = {pick.node: self._chosen(pick) for pick in region.picks}

    def for_recurrences(self, lengths: ir.Value, symbol: str) -> Frame:
        op, own = self.op, within(self.op, lengths, self.sizes["T"])
        real = self._any([own, *self._marked()])
        kept = self._with_margin(self._any([real, *map(self._unhidden, self.region.wipes)]))
        return Frame(op, self.sizes, real, kept, lengths if kept is own else None, symbol)

    def for_attention(self, symbol: str) -> Frame:
        """A position that the model picks out, as a pooler does the first, is computed if masked.

        A query with every key shut spreads its weight over the padding, so its row is kept whole.
        A causal attention without a mask needs every step before the last one that is wanted.
        """
        op, region, grid = self.op, self.region, vector(self.op, self.sizes["B"], self.sizes["T"])
        members = region.members.values()
        own = [
            found for found in members if isinstance(found, FoundAttention) and not found.crossed
        ]
        masked = dict.fromkeys(found.masking for found in own if not found.only_looks_back)
        seen = [self._own_steps(self.masks(m.grid).seen(m), m.grid.past) for m in masked]
        everything = [full(op, grid, True, BOOL)] * region.padding.is_whole
        real = as_flags(op.Expand(self._any([*everything, *seen, *self._marked()]), grid))
        if any(role.kind == LENGTHS for role in region.padding.earlier.values()):
            real = self._up_to_last(real)  # A key before that is shut for some other reason.
        wanted = [
            real,
            *map(self._unhidden, region.wipes),
            *map(self._flags_at, self.chosen.values()),
        ]
        wanted += map(
            self.keys_for, dict.fromkeys(found.masking for found in region.padding.readers)
        )
        kept = self._any(wanted)
        if any(found.only_looks_back for found in own):
            kept = self._up_to_last(kept)
        kept = self._with_margin(kept)
        maskings = dict.fromkeys(found.masking for found in own)
        rows = [self.masks(m.grid).blind_rows(m, kept) for m in maskings]
        return Frame(op, self.sizes, real, self._any([kept, *rows]), None, symbol)

    def keys_for(self, masking: Masking, asking: ir.Value | None = None) -> ir.Value:
        """`bool[batch, keys]`: those that the queries, or the ones that are `asking`, need."""
        masks = self.masks(masking.grid)
        return self._any([masks.seen(masking), masks.blind_rows(masking, asking)])

    def _any(self, flags: Sequence[ir.Value]) -> ir.Value:
        return as_flags(functools.reduce(self.op.Or, flags))

    def _up_to_last(self, flags: ir.Value) -> ir.Value:
        op = self.op
        return as_flags(op.Greater(op.CumSum(op.Cast(flags, to=INT64), 1, reverse=1), 0))

    def _with_margin(self, wanted: ir.Value) -> ir.Value:
        """And the neighbours that windows read."""
        op, steps, (before, after) = self.op, self.sizes["T"], self.region.reach.margins["T"]
        if not before and not after:
            return wanted
        counts, places = counts_before(op, op.Cast(wanted, to=INT64)), count_to(op, steps)
        bounds = op.Max(op.Sub(places, after), 0), op.Min(op.Add(places, before + 1), steps)
        return as_flags(op.Less(*(op.Gather(counts, bound, axis=1) for bound in bounds)))

    def _own_steps(self, flags: ir.Value, past: object) -> ir.Value:
        return self.op.Slice(flags, self.measure(past), [TO_THE_END], [1]) if past else flags

    def _chosen(self, pick: Pick) -> ir.Value:
        op, sizes = self.op, self.sizes
        numbers = reshaped(op, count_to(op, op.Mul(sizes["B"], sizes["T"])), sizes, ["B", "T"])
        numbers = numbers if factors(pick.leading)[0] == "B" else op.Transpose(numbers)
        spare = len(self.facts.dims(pick.node.inputs[0])) - len(pick.leading)  # type: ignore[arg-type]
        numbers = reshaped(
            op, numbers, sizes, [*(axis.symbols for axis in pick.leading), *[""] * spare]
        )
        others = [x and self.facts.current(x) for x in pick.others]
        [chosen] = copy_of(op, pick.node, [numbers, *others])
        return op.Reshape(chosen, op.Shape(chosen, end=-spare), allowzero=1) if spare else chosen

    def _flags_at(self, chosen: ir.Value) -> ir.Value:
        op, sizes, places = self.op, self.sizes, self.op.Reshape(chosen, [-1])
        zeros = full(op, op.Mul(sizes["B"], sizes["T"]), 0, INT64)
        marks = op.ScatterElements(zeros, places, full(op, op.Shape(places), 1, INT64))
        return op.Cast(reshaped(op, marks, sizes, ["B", "T"]), to=BOOL)

    def _marked(self) -> Iterator[ir.Value]:
        """The positions that the caller does not mark as padding."""
        op, padding, facts = self.op, self.region.padding, self.facts
        lengths = padding.lengths and behind(padding.lengths, "Cast", "Identity")
        sizes = [padding.sizes["B"], padding.marked_steps or padding.sizes["T"]]
        for x, role in padding.markers.items():
            if x is lengths:
                continue
            real = real_in_graph(op, role, facts.view(op, x), self.measure(sizes[1]))
            axes = (0,) if role.kind == LENGTHS else role.grid
            if [facts.dims(x)[axis] for axis in axes] != sizes[: len(axes)]:
                # The model may cut or extend the steps. Then the marker says nothing about them.
                grid, own = self.measure.shape(sizes), op.Shape(real)
                fitted = op.Pad(op.Cast(real, to=FLOAT), vector(op, 0, 0, op.Sub(grid, own)))
                real = op.Or(op.Cast(fitted, to=BOOL), checks.differs(op, grid, own))
            yield self._own_steps(real, sizes[1] - padding.sizes["T"])

    def _unhidden(self, wipe: Wipe) -> ir.Value:
        op, facts, (mask, layout, hiding) = self.op, self.facts, wipe
        smaller = behind(behind(mask, "Cast"), "Expand") if not hiding else behind(mask, "Expand")
        read = layouts.broadcast(facts.shape(smaller) or [], layout, self.region.sizes) or ()
        if "B" in factors(read) and steps_in(read):
            mask, layout = smaller, read
        x, steps = facts.view(op, mask), steps_in(layout)
        shown = op.Not(op.Equal(op.Cast(x, to=INT64), hiding)) if hiding else op.Cast(x, to=BOOL)
        shown = arranged(op, op.Cast(shown, to=FLOAT), layout, self.sizes, ("B", steps, ""))
        shown = op.ReduceMax(shown, [2], keepdims=0)
        if steps in SHIFTS:
            more = op.Sub(self.sizes["T"], self.sizes[steps])
            shown = op.Pad(shown, op.Mul(more, [0, SHIFTS[steps], 0, 1 - SHIFTS[steps]]))
        return op.Cast(shown, to=BOOL)
