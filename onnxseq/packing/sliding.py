"""Rebuilds convolutions and pools on a tape, and the activations between them.

There a tensor has the axes that the source gives it, with a batch of one. So onnxruntime fuses and
lays out a chain of these nodes as it does the source's.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from onnxseq.analysis.layout import BATCH, EARLIER, Axis, Layout, factors, features, steps_in
from onnxseq.graph.building import FLOAT, TO_THE_END, constant
from onnxseq.model.editor import copy_of
from onnxseq.model.nodes import ELEMENTWISE, kind
from onnxseq.packing.frame import Frame, Rows
from onnxseq.packing.match.packable import Copy, Packable, Scaling
from onnxseq.packing.match.region import Region
from onnxseq.packing.match.slides import Slide, filter_windows, margins_of
from onnxseq.packing.measures import Measures
from onnxseq.packing.tape import EarlierTape, Tape, blanked

#: Gives a value, which is read in a layout, packed into some rows.
Read = Callable[[ir.Value, Layout, Rows], ir.Value]


class Slider:
    def __init__(self, region: Region, frame: Frame, measure: Measures, read: Read) -> None:
        self.op, self.facts, self.region = frame.op, region.facts, region
        self.frame, self.measure, self._read = frame, measure, read
        self._tape = functools.cache(lambda gap: Tape(frame, gap))
        self._earlier = functools.cache(self._new_earlier)
        self._taped: dict[ir.Value, tuple[Tape, ir.Value]] = {}

    def rows_for(self, layout: Layout) -> Rows:
        """What a packed tensor with this layout has in place of the batch and the steps."""
        return self._earlier(steps) if (steps := steps_in(layout)) in EARLIER else self.frame

    def build(self, member: Packable) -> ir.Value | None:
        """Its packed result, or None if it has no business on a tape."""
        node, layout = member.node, member.layouts[0] or ()
        tapes = [self._taped[x][0] for x, read in member.reads if self._is_taped(x, read)]
        is_by_entry = isinstance(member, Copy) and kind(node) in ELEMENTWISE
        if isinstance(member, Slide):
            y = self._slide(member, tape := self._tape_for(member, tapes))
        elif tapes and (is_by_entry or isinstance(member, Scaling)) and _is_plain(layout):
            tape, reads = tapes[0], {x: read for x, read in member.reads if _varies(read)}
            inputs = [
                self._laid(x, reads[x], layout, tape) if x in reads else x for x in node.inputs
            ]
            y = copy_of(self.op, node, inputs)[0]
        else:
            return None
        y.dtype = self.facts.dtype(node.outputs[0])  # type: ignore[assignment]
        self._taped[node.outputs[0]] = tape, y
        rows = self.op.Transpose(y, perm=_packed_order(layout))
        rows = rows if steps_in(layout) in EARLIER else tape.collect(rows)
        return self.rows_for(layout).declare(rows, layout, y.dtype)

    def _new_earlier(self, name: str) -> EarlierTape:
        region, reach = self.region, self.region.reach
        steps, stride = self.measure(region.sizes[name]), region.resolutions.strides[name]
        return EarlierTape(self._tape(reach.gap), name, steps, stride, reach.margins[name].after)

    def _is_taped(self, x: ir.Value, read: Layout) -> bool:
        return x in self._taped and self.region.layouts[x] == read

    def _tape_for(self, slide: Slide, tapes: list[Tape]) -> Tape:
        if (slide.steps, steps_in(slide.layouts[0] or ())) != ("T", "T"):
            return self._tape(self.region.reach.gap)
        gap = max(slide.window.before, slide.window.span - 1 - slide.window.before)
        return next((tape for tape in tapes if tape.gap >= gap), None) or self._tape(gap)

    def _laid(self, x: ir.Value, read: Layout, whole: Layout, tape: Tape) -> ir.Value:
        """On the tape, with the axes of `whole`, to which it broadcasts."""
        if self._is_taped(x, read) and self._taped[x][0] is tape:
            return self._taped[x][1]
        packed, order = self._read(x, read, self.rows_for(whole)), _packed_order(whole)
        if steps_in(whole) not in EARLIER:
            packed.dtype = self.facts.dtype(x)  # type: ignore[assignment]
            packed = tape.spread(packed, read)
        return self.op.Transpose(packed, perm=[order.index(axis) for axis in sorted(order)])

    def _slide(self, slide: Slide, tape: Tape) -> ir.Value:
        op, node, axis, ((source, read),) = self.op, slide.node, slide.axis, slide.reads
        span, stride, before, _ = slide.window
        x, is_earlier = self._laid(source, read, read, tape), slide.steps in EARLIER
        has_zeros = not is_earlier and self._taped.get(source, (None,))[0] is not tape
        # The frame leaves out the steps that a mask has zeroed, and a window may read those too.
        if (slide.reads_beyond or not is_earlier) and not (has_zeros and slide.fill == 0):
            blanks = (self._earlier(slide.steps) if is_earlier else tape).blanks
            x = blanked(op, x, len(read), axis, blanks, slide.fill)
        if kind(node) == "Slice":
            x = op.Pad(x, [0, -before], None, [axis])
            return op.Slice(x, [-before], [TO_THE_END], [axis], [stride])
        if kind(node) == "Pad":
            margins = margins_of(node, self.facts) or []
            margins[axis], margins[len(read) + axis] = max(before, 0), max(-before, 0)
            x = op.Pad(x, margins, constant(op, slide.fill, FLOAT))
            return op.Slice(x, [max(-before, 0)], [-before if before > 0 else TO_THE_END], [axis])
        windows = filter_windows(node, self.facts)
        windows[axis - 2] = slide.window._replace(after=max(span - stride - before, 0))
        pads = [window.before for window in windows] + [window.after for window in windows]
        y = copy_of(op, node, [x, *node.inputs[1:]])[0]
        attributes = y.producer().attributes  # type: ignore[union-attr]
        attributes.pop("auto_pad", None)
        attributes["pads"] = ir.AttrInt64s("pads", pads)
        return y


def _varies(layout: Layout) -> bool:
    return any(isinstance(part, str) for part in factors(layout))


def _is_plain(layout: Layout) -> bool:
    """Whether the batch and the steps each have an axis to themselves."""
    return BATCH in layout and len(features(layout)) + 2 == len(layout) and steps_in(layout) != ""


def _packed_order(layout: Layout) -> list[int]:
    leading = [layout.index(BATCH), layout.index(Axis(steps_in(layout)))]
    return [*leading, *(axis for axis in range(len(layout)) if axis not in leading)]
