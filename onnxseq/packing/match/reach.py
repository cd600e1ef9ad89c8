"""How far beyond the wanted positions each value is needed, since windows read their neighbours.

A window that reads masked steps finds zeros there, which need no computing. Otherwise the padding
leaks into the real steps, and the part of it that does is computed like them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxseq.analysis.layout import EARLIER, Layout, steps_in
from onnxseq.model.nodes import kind
from onnxseq.model.windows import Window
from onnxseq.packing.match.attention import FoundAttention
from onnxseq.packing.match.packable import Packable, View
from onnxseq.packing.match.recurrent import FoundRecurrence
from onnxseq.packing.match.slides import FILTERS, Resolutions, Slide
from onnxseq.packing.match.wipes import Wipe, Wipes

_KEEP_ZEROS = ("Relu", "LeakyRelu", "Tanh", "Gelu", "HardSwish", "Elu", "Dropout")


class Margin(NamedTuple):
    """Steps before the wanted ones, and after them."""

    before: int = 0
    after: int = 0

    def joined(self, other: Margin) -> Margin:
        return Margin(*map(max, self, other))

    def through(self, window: Window) -> Margin:
        """Of its input, where each wanted step of the output stands for `stride` steps."""
        span, stride, before, _ = window
        return Margin(self.before * stride + before, (self.after - 1) * stride + span - before)


class Reach:
    def __init__(
        self,
        members: Mapping[ir.Node, Packable],
        resolutions: Resolutions,
        finder: Wipes,
        is_known: Callable[[ir.Value, Layout], bool],
    ) -> None:
        self.members, self.resolutions = members, resolutions
        self._finder, self._is_known = finder, is_known
        #: What is computed around the wanted positions, for the steps of each symbol.
        self.margins = dict.fromkeys(resolutions.strides, Margin())
        #: The masks beyond which nothing is needed, so whatever they show is wanted.
        self.wipes: set[Wipe] = set()
        #: The nodes through which the padding leaks.
        self.leaks: list[ir.Node] = []
        #: The steps of "T" between two rows, where earlier steps are laid end to end.
        self.gap = 0
        self._needed: dict[ir.Value, Margin] = {}
        for member in reversed(list(members.values())) if resolutions.has_filters else ():
            self._follow(member)
        for slide in self._slides():
            if slide.steps in EARLIER:
                spare = self.margins[slide.steps].after + max(slide.window.before, 0)
                self.gap = max(self.gap, -(-spare // resolutions.strides[slide.steps]))
        self.leaks = list(dict.fromkeys(reversed(self.leaks))) or self._overruns()

    def _slides(self) -> Iterator[Slide]:
        return (member for member in self.members.values() if isinstance(member, Slide))

    def _follow(self, member: Packable) -> None:
        own = Margin()
        for y in member.node.outputs:
            own = own.joined(self._needed.get(y, own))
        margins = [own] * len(member.reads)
        if isinstance(member, Slide):
            margins = [self._before_slide(member, own)]
        elif isinstance(member, FoundRecurrence):
            margins = [Margin()]
        elif isinstance(member, FoundAttention) and not member.only_looks_back:
            margins[1:] = [Margin()] * len(margins[1:])
        elif own != Margin() and (hidden := self._finder.by_mask(member)):
            self.wipes.add(hidden[1])
            is_hidden = (x is member.node.inputs[hidden[0]] for x, _ in member.reads)
            margins = [Margin() if flag else own for flag in is_hidden]
        steps = steps_in(member.layouts[0] or ())
        for (x, layout), margin in zip(member.reads, margins, strict=True):
            self._needed[x] = margin.joined(self._needed.get(x, Margin()))
            if (name := steps_in(layout) or steps) in self.margins:
                self.margins[name] = self.margins[name].joined(margin)

    def _before_slide(self, slide: Slide, own: Margin) -> Margin:
        margin, window, source = own.through(slide.window), slide.window, self._source(slide)
        if slide.steps == "T" and slide.layouts[0] and steps_in(slide.layouts[0]) != "T":
            self.gap = max(self.gap, max(margin.after, 0) + max(window.before, 0))
        is_masked = isinstance(source, FoundRecurrence) or bool(
            source and self._finder.has_mask(source)
        )
        if window.after > 0 and margin.after + window.stride > 1 and not is_masked:
            readers = (n for n in slide.node.outputs[0].consumers() if kind(n) in FILTERS)
            self.leaks.append(
                next(readers, slide.node) if kind(slide.node) == "Pad" else slide.node
            )
        if source is None or slide.steps != "T" or slide.fill != 0:
            return margin
        if wipe := self._finder.zeroing(source):
            self.wipes.add(wipe)
        return Margin() if wipe or isinstance(source, FoundRecurrence) else margin

    def _source(self, member: Packable) -> Packable | None:
        """What makes its input, past the nodes that leave a zero as it is."""
        x, layout = member.reads[0]
        source = self.members.get(x.producer()) if self._is_known(x, layout) else None  # type: ignore[arg-type]
        if source and (isinstance(source, View) or kind(source.node) in _KEEP_ZEROS):
            return self._source(source)
        return source

    def _overruns(self) -> list[ir.Node]:
        """The first window, if the run's mask counted more steps than the real ones make."""
        first = next((slide for slide in self._slides() if kind(slide.node) in FILTERS), None)
        if (
            first is None
            or first.steps not in EARLIER
            or any(slide.reads_beyond for slide in self._slides() if slide.steps in EARLIER)
        ):
            return []
        sizes, strides = self.resolutions.sizes, self.resolutions.strides
        after = self._needed[first.reads[0][0]].after
        padding, facts = self._finder.padding, self._finder.facts
        is_over = padding.overruns(facts, sizes[first.steps], strides[first.steps], after)
        return [first.node] * is_over
