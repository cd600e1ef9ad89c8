"""Finds the nodes that hide some positions of a value, as a masked mean hides the padding."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import EARLIER, SHIFTS, Layout, factors, packed_axis, steps_in
from onnxseq.model.nodes import attribute, is_used, kind, operands
from onnxseq.packing.match.packable import Packable
from onnxseq.packing.match.padding import Padding

_LOSSES = ("SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss")
# The input that is hidden, the mask, and the value at which it hides.
_WAYS = {"Mul": [(0, 1, 0), (1, 0, 0)], "Where": [(1, 0, 0), (2, 0, 1)]}


class Wipe(NamedTuple):
    """A mask that hides a position wherever it is `hiding`."""

    mask: ir.Value
    layout: Layout
    hiding: int


class Wipes:
    def __init__(
        self, facts: Facts, padding: Padding, is_known: Callable[[ir.Value, Layout], bool]
    ) -> None:
        self.facts, self.padding, self._is_known = facts, padding, is_known
        givers = map(facts.sources, padding.givers)
        self._marking = frozenset(padding.markers).union(*givers)

    def by_mask(self, own: Packable) -> tuple[int, Wipe] | None:
        """The input whose padding the node hid in the run, and how."""
        node, reads = own.node, dict(own.reads)
        for index, other, hiding in _WAYS.get(kind(node), ()):
            x, mask = (operands(node, 3)[i] for i in (index, other))
            if x in reads and mask in reads and self._is_known(x, reads[x]):
                at = self._at_padding(mask, reads[mask])
                if at is not None and (at == hiding).all():
                    return index, Wipe(mask, reads[mask], hiding)
        return None

    def zeroing(self, own: Packable) -> Wipe | None:
        """The mask, if the node gives zeros wherever that hides."""
        if (hidden := self.by_mask(own)) is None:
            return None
        is_zero = kind(own.node) == "Mul" or self.facts.is_zero(
            operands(own.node, 3)[3 - hidden[0]]
        )
        return hidden[1] if is_zero else None

    def has_mask(self, own: Packable) -> bool:
        """Whether it looks like a wipe, at whatever steps. That will do for a report."""
        masks = (operands(own.node, 3)[place] for _, place, _ in _WAYS.get(kind(own.node), ()))
        return any(set() < self.facts.sources(mask) <= self._marking for mask in masks)

    def by_labels(self, node: ir.Node, layout: Layout) -> tuple[int, Wipe] | None:
        """A loss does not look at the scores, which have `layout`, of a label that it ignores."""
        ignored, labels = attribute(node, "ignore_index"), operands(node, 2)[1]
        if kind(node) not in _LOSSES or ignored is None or any(map(is_used, node.outputs[1:])):
            return None
        if packed_axis(layout, 1) is None or self.facts.observed(labels) is None:
            return None
        return 0, Wipe(labels, (layout[0], *layout[2:]), ignored)

    def marks_padding(self, own: Packable) -> bool:
        """Whether the node sets the padding apart, as logits are before an argmax over steps."""
        if kind(own.node) == "Where" and (hidden := self.by_mask(own)):
            fill = self.facts.observed(operands(own.node, 3)[3 - hidden[0]])
            return fill is None or bool(fill.any())
        terms = own.reads if kind(own.node) in ("Add", "Sub") else ()
        found = (self._at_padding(*term) for term in terms)
        return any(at is not None and at[0] and (at == at[0]).all() for at in found)

    def _at_padding(self, mask: ir.Value, layout: Layout) -> np.ndarray | None:
        """What `mask` held at the run's padding, if it is made from the markers alone."""
        real, array = self.padding.real_in_run, self.facts.observed(mask)
        parts, steps = factors(layout), steps_in(layout)
        if real is None or array is None or not self.facts.sources(mask) <= self._marking:
            return None
        if steps in SHIFTS:
            real = real[:, SHIFTS[steps] :][:, : real.shape[1] - 1]
        if "B" not in parts or not steps or steps in EARLIER or real.all():
            return None
        sizes = dict(zip(("B", steps), real.shape, strict=True))
        array = array.reshape([sizes.get(part, part) for part in parts])  # type: ignore[arg-type]
        return np.moveaxis(array, [parts.index("B"), parts.index(steps)], [0, 1])[~real].ravel()
