"""Which nodes can run on real steps alone without changing a result.

A pass forward follows the batch and step axes. A pass backward finds the values whose padding
reaches a result. What is left is packed, if it hangs together with a node that knows the padding.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, STEPS, Layout, Sizes, factors
from onnxseq.analysis.padding import Markers
from onnxseq.model.nodes import ancestors, attribute, kind, needed, operands
from onnxseq.packing.match.attention import FoundAttention
from onnxseq.packing.match.packable import Packable
from onnxseq.packing.match.recurrent import FoundRecurrence
from onnxseq.packing.match.rules import packable


@dataclass
class Padding:
    """One way in which a batch is padded, and the nodes that are told of it."""

    sizes: Sizes
    markers: Markers
    real_in_run: np.ndarray | None
    seeds: list[FoundAttention | FoundRecurrence] = field(default_factory=list)

    @property
    def lengths(self) -> ir.Value | None:
        seed = self.seeds[0]
        return seed.lengths if isinstance(seed, FoundRecurrence) else None

    @property
    def givers(self) -> list[ir.Value]:
        """The values through which the seeds are told."""
        terms = (t for seed in self.seeds if isinstance(seed, FoundAttention) for t in seed.terms)
        return [term.value for term in terms] if self.lengths is None else [self.lengths]


class Wipe(NamedTuple):
    """A mask that hides a value's padding, as a masked mean's does, wherever it is `hiding`."""

    mask: ir.Value
    layout: Layout
    hiding: int


class Region:
    def __init__(self, graph: ir.Graph, facts: Facts, padding: Padding) -> None:
        self.graph, self.facts, self.padding = graph, facts, padding
        self.layouts: dict[ir.Value, Layout] = {}
        #: For each value whose padding reaches a result, the node through which it does.
        self.exposed: dict[ir.Value, ir.Node | None] = {}
        #: The nodes that say which positions to compute, and so cannot be packed themselves.
        self.pinned = ancestors(map(facts.current, padding.givers))
        for seed in padding.seeds:  # Earlier regions have been rewritten since it was found.
            seed.reads = [(facts.current(x), layout) for x, layout in seed.reads]
        self._wipes: dict[ir.Value, list[Wipe]] = {}
        self.members = self._connected(self._unexposed(self._follow_axes()))
        self.replaced = {n for m in self.members.values() for n in (m.node, *m.covers)}
        self._after = self._descendants()
        #: What the run showed to be hidden is computed all the same wherever these do not hide it.
        self.wipes = {w for x, own in self._wipes.items() if self._is_lossy(x) for w in own}

    def reads_as_is(self, value: ir.Value, layout: Layout) -> bool:
        return value in self.layouts and factors(self.layouts[value]) == factors(layout)

    def is_pick(self, node: ir.Node) -> bool:
        """Whether it takes one fixed position of each sequence, which attention can provide."""
        x, index = operands(node, 2)
        if kind(node) != "Gather" or self.padding.lengths or node.graph is not self.graph:
            return False
        layout, position = self.layouts.get(x, ()), self.facts.constant(index)
        if layout[:2] != (BATCH, STEPS) or position is None or position.ndim:
            return False
        return attribute(node, "axis", 0) % len(layout) == 1 and node not in self.pinned

    def shapes_to_restate(self) -> Iterator[tuple[ir.Node, list[list[str | int] | None]]]:
        """A shape needs no padded tensor, and the mask's must not wait for the packed ones."""
        for node in self.graph:
            x = operands(node, 1)[0]
            is_due = kind(node) == "Shape" and x in self._after
            if is_due and (x.producer() in self.replaced or node in self.pinned):
                sizes = self.facts.dims(x)[attribute(node, "start") : attribute(node, "end")]
                yield node, [layouts.factorise(size, self.padding.sizes) for size in sizes]

    def _follow_axes(self) -> dict[ir.Node, Packable]:
        seeds, found = {seed.node: seed for seed in self.padding.seeds}, {}
        self._guess(self.graph.inputs)
        for node in self.graph:
            own = seeds.get(node) or packable(node, self.layouts, self.facts, self.padding.sizes)
            if own is None:
                self._guess(node.outputs)
                continue
            pairs = zip(node.outputs, own.layouts, strict=True)
            self.layouts |= {output: layout for output, layout in pairs if layout}
            found[node] = own
        return found

    def _guess(self, values: Sequence[ir.Value]) -> None:
        for value in values:
            shape = None if value.is_initializer() else self.facts.shape(value)
            if shape and (layout := layouts.guess(shape, self.padding.sizes)):
                self.layouts[value] = layout

    def _unexposed(self, found: dict[ir.Node, Packable]) -> dict[ir.Node, Packable]:
        spared = self._meaningless_at_padding(found)
        self.exposed = dict.fromkeys(y for y in self.graph.outputs if y not in spared)
        self.exposed |= dict.fromkeys(map(self.facts.current, self.padding.givers))
        kept: dict[ir.Node, Packable] = {}
        covered: set[ir.Node] = set()
        for node in reversed(self.graph):
            if node in covered or kind(node) == "Shape" or self.is_pick(node):
                continue
            own = None if node in self.pinned else found.get(node)
            outputs = [y for y in node.outputs if y in self.exposed and y in self.layouts]
            if own and (isinstance(own, FoundRecurrence) or not outputs):
                kept[node] = own
                covered.update(own.covers)
                packed = [x for x, read in own.reads if self.reads_as_is(x, read)]
                entering = [x for x, read in own.reads if not self.reads_as_is(x, read)]
                whole = [x for x in own.whole_inputs if x is not None and x not in packed]
                self._expose([*entering, *whole], node)
                continue
            inputs = needed(node)
            if own and (hidden := self._wiped(own)):
                index, wipe = hidden
                self._wipes.setdefault(inputs.pop(index), []).append(wipe)
                self.pinned |= ancestors([wipe.mask])
            self._expose(inputs, (self.exposed[outputs[0]] if own else None) or node)
        return dict(reversed(kept.items()))

    def _meaningless_at_padding(self, found: dict[ir.Node, Packable]) -> set[ir.Value]:
        """What follows a node that is told of the padding. It may become zero there."""
        if any(role.is_ambiguous for role in self.padding.markers.values()):
            return set()
        informed = {seed.node.outputs[0] for seed in self.padding.seeds}
        for node, own in found.items():
            follows = any(x in informed and self.reads_as_is(x, read) for x, read in own.reads)
            if follows and not self._marks_padding(own):
                informed.update(node.outputs)
        return informed

    def _expose(self, values: Iterable[ir.Value], cause: ir.Node) -> None:
        for value in values:
            self.exposed.setdefault(value, cause)

    def _wiped(self, own: Packable) -> tuple[int, Wipe] | None:
        """The input whose padding the node hid in the run, and how."""
        node, reads = own.node, dict(own.reads)
        ways = {"Mul": [(0, 1, 0), (1, 0, 0)], "Where": [(1, 0, 0), (2, 0, 1)]}
        for index, other, hiding in ways.get(kind(node), ()):
            x, mask = (operands(node, 3)[i] for i in (index, other))
            if x in reads and mask in reads and self.reads_as_is(x, reads[x]):
                at = self._at_padding(mask, reads[mask])
                if at is not None and (at == hiding).all():
                    return index, Wipe(mask, reads[mask], hiding)
        return None

    def _marks_padding(self, own: Packable) -> bool:
        """Whether the node sets the padding apart, as logits are before an argmax over steps."""
        if kind(own.node) == "Where" and (hidden := self._wiped(own)):
            fill = self.facts.observed(operands(own.node, 3)[3 - hidden[0]])
            return fill is None or bool(fill.any())
        terms = own.reads if kind(own.node) in ("Add", "Sub") else ()
        found = (self._at_padding(*term) for term in terms)
        return any(at is not None and at[0] and (at == at[0]).all() for at in found)

    def _at_padding(self, mask: ir.Value, layout: Layout) -> np.ndarray | None:
        """What `mask` held at the run's padding, if it is made from the markers alone."""
        facts, real, array = self.facts, self.padding.real_in_run, self.facts.observed(mask)
        allowed = frozenset(self.padding.markers).union(*map(facts.sources, self.padding.givers))
        if real is None or real.all() or array is None or not facts.sources(mask) <= allowed:
            return None
        if BATCH not in layout or STEPS not in layout:
            return None
        axes = [layout.index(axis) - len(layout) for axis in (BATCH, STEPS)]
        return np.moveaxis(array, axes, [0, 1])[~real].ravel()

    def _connected(self, found: dict[ir.Node, Packable]) -> dict[ir.Node, Packable]:
        neighbours: dict[ir.Node, list[ir.Node]] = {node: [] for node in found}
        for node, own in found.items():
            for x, read in own.reads:
                if (source := x.producer()) in found and self.reads_as_is(x, read):
                    neighbours[node].append(source)
                    neighbours[source].append(node)
        reached, pending = set(), [seed.node for seed in self.padding.seeds if seed.node in found]
        while pending:
            if (node := pending.pop()) not in reached:
                reached.add(node)
                pending += neighbours[node]
        return {node: own for node, own in found.items() if node in reached}

    def _descendants(self) -> set[ir.Value]:
        after = {output for node in self.replaced for output in node.outputs}
        for node in self.graph:
            if kind(node) != "Shape" and after.intersection(needed(node)):
                after.update(node.outputs)
        return after

    def _is_lossy(self, value: ir.Value) -> bool:
        """Whether packing may change its padding."""
        return value in self._after and value not in self.exposed
