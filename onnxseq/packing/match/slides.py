"""Finds the nodes that slide a window along the steps, and the sizes that the steps go through."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import Size, fixed
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, EARLIER, Axis, Layout, Sizes, steps_in
from onnxseq.graph.building import FLOAT
from onnxseq.model.nodes import attribute, is_used, kind, operands
from onnxseq.model.windows import POOLS, Window, windows_of
from onnxseq.packing.match.packable import Packable

FILTERS = ("Conv", *POOLS)
_KINDS = (*FILTERS, "Pad", "Slice")


@dataclass(eq=False)
class Slide(Packable):
    """A convolution or a pool. A Pad or a Slice of the steps is one too, with a window of one."""

    axis: int
    window: Window
    fill: float  # what lies beyond the ends

    @property
    def steps(self) -> str:
        """Those that it reads."""
        return steps_in(self.reads[0][1])

    @property
    def reads_beyond(self) -> bool:
        return self.window.before > 0 or self.window.after > 0


class Resolutions:
    """The steps that windows turn into "T". There are none unless a convolution or pool does."""

    def __init__(self, graph: ir.Graph, facts: Facts, own: Sizes, taken: Collection[Size]) -> None:
        """`taken` are steps whose own attention or recurrence says how to pack them."""
        self.facts, self.sizes = facts, dict(own)
        #: How many of each make one step of "T".
        self.strides = {"T": 1}
        self.has_filters = False
        for node in reversed(graph):
            if kind(node) in _KINDS and own["B"] in (facts.shape(node.outputs[0]) or ()):
                self._follow(node, taken)
        if not self.has_filters:
            self.sizes, self.strides = dict(own), {"T": 1}

    def slide_at(self, node: ir.Node, known: Mapping[ir.Value, Layout]) -> Slide | None:
        facts, x, y = self.facts, operands(node, 1)[0], node.outputs[0]
        if not self.has_filters or kind(node) not in _KINDS or x not in known:
            return None
        read, result = known[x], layouts.guess(facts.shape(y) or (), self.sizes)
        if result is None or read != layouts.guess(facts.dims(x), self.sizes):
            return None
        axis = read.index(Axis(steps_in(read)))
        if not result[axis].symbols or result.index(BATCH) != read.index(BATCH):
            return None
        if (found := _along(node, axis, facts)) is None:
            return None
        if read[0] != BATCH if kind(node) in FILTERS else _pads(node, facts, read.index(BATCH)):
            return None
        is_aligned = (
            self.strides[steps_in(read)] == self.strides[steps_in(result)] * found[0].stride
        )
        return Slide(node, [(x, read)], [result], axis, *found) if is_aligned else None

    def _follow(self, node: ir.Node, taken: Collection[Size]) -> None:
        facts = self.facts
        names = {self.sizes[name]: name for name in self.strides}
        pairs = zip(facts.shape(node.inputs[0]) or (), facts.dims(node.outputs[0]), strict=False)
        for axis, (before, after) in enumerate(pairs):
            if after not in names or (found := _along(node, axis, facts)) is None:
                continue
            self.has_filters |= kind(node) in FILTERS
            is_new = fixed(before) is None and before not in (*self.sizes.values(), *taken)
            if is_new and (name := next((x for x in EARLIER if x not in self.sizes), None)):
                self.sizes[name] = before
                self.strides[name] = self.strides[names[after]] * found[0].stride


def filter_windows(node: ir.Node, facts: Facts) -> list[Window]:
    """Of a convolution or a pool, or none if they are not the same for every input."""
    if not all(x is None or facts.is_weight(x) for x in node.inputs[1:]):
        return []
    is_pool = kind(node) in POOLS
    kernel = attribute(node, "kernel_shape") if is_pool else facts.dims(operands(node, 2)[1])[2:]
    windows = windows_of(node, list(map(int, kernel)))
    return [] if None in windows else list(filter(None, windows))


def margins_of(node: ir.Node, facts: Facts) -> list[int] | None:
    """Of a Pad: before each axis, and then after each."""
    x, pads, _, axes = operands(node, 4)
    count, given = len(facts.dims(x)), facts.constant(pads)
    along = range(count) if axes is None else facts.constant(axes)
    if given is None or along is None:
        return None
    margins = [0] * 2 * count
    for axis, before, after in zip(along, given, given[len(along) :], strict=False):
        margins[axis % count], margins[count + axis % count] = int(before), int(after)
    return margins


def _pads(node: ir.Node, facts: Facts, axis: int) -> bool:
    return kind(node) == "Pad" and bool((margins_of(node, facts) or [])[axis])


def _along(node: ir.Node, axis: int, facts: Facts) -> tuple[Window, float] | None:
    """Its window along that axis, and what lies beyond the ends."""
    if facts.dtype(operands(node, 1)[0]) != FLOAT or any(map(is_used, node.outputs[1:])):
        return None
    return {"Pad": _pad, "Slice": _slice}.get(kind(node), _filter)(node, axis, facts)


def _filter(node: ir.Node, axis: int, facts: Facts) -> tuple[Window, float] | None:
    windows = filter_windows(node, facts)
    if axis < 2 or not windows or (window := windows[axis - 2]).before >= window.span:
        return None
    if kind(node) == "Conv":
        return window, 0.0
    if window.span != attribute(node, "kernel_shape")[axis - 2]:
        return None  # A pool's padding must be less than its kernel, which a dilated one's is not.
    if is_ceiled := attribute(node, "ceil_mode") and window.stride > 1:
        window = window._replace(after=window.after + window.stride - 1)
        if window.span < window.stride + window.before:
            return None
    if kind(node) == "MaxPool":
        return window, -math.inf
    counts_all = attribute(node, "count_include_pad") or window.before == window.after == 0
    return (window, 0.0) if counts_all and not is_ceiled else None


def _pad(node: ir.Node, axis: int, facts: Facts) -> tuple[Window, float] | None:
    margins, given = margins_of(node, facts), operands(node, 3)[2]
    fill = 0.0 if given is None else facts.literal(given)
    if margins is None or fill is None or attribute(node, "mode", "constant") != "constant":
        return None
    before, after = margins[axis :: len(margins) // 2]
    return Window(1, 1, before, after), fill if isinstance(fill, float) else fill.item()


def _slice(node: ir.Node, axis: int, facts: Facts) -> tuple[Window, float] | None:
    x, *settings = operands(node, 5)
    starts, _, axes, steps = map(facts.constant, settings)
    if starts is None or axes is None or [a % len(facts.dims(x)) for a in axes] != [axis]:
        return None
    stride = 1 if settings[3] is None else 0 if steps is None else int(steps[0])
    return (Window(1, stride, -int(starts[0])), 0.0) if starts[0] >= 0 and stride > 0 else None
