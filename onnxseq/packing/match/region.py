"""Which nodes can run on real steps alone without changing a result.

A pass forward follows the batch and step axes. A pass backward finds the values whose padding
reaches a result. What is left is packed, if it hangs together with a node that knows the padding.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.algebra import Size
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import EARLIER, SHIFTS, Layout, factors, steps_in
from onnxseq.model.nodes import ancestors, attribute, kind, needed, operands
from onnxseq.packing.match.attention import FoundAttention
from onnxseq.packing.match.packable import Packable, View
from onnxseq.packing.match.padding import Padding
from onnxseq.packing.match.picks import Pick, pick_at
from onnxseq.packing.match.reach import Reach
from onnxseq.packing.match.recurrent import FoundRecurrence
from onnxseq.packing.match.rules import packable
from onnxseq.packing.match.slides import FILTERS, Resolutions
from onnxseq.packing.match.wipes import Wipe, Wipes


class Region:
    def __init__(
        self, graph: ir.Graph, facts: Facts, padding: Padding, others: Iterable[Padding] = ()
    ) -> None:
        self.graph, self.facts, self.padding = graph, facts, padding
        taken = [other.sizes["T"] for other in others if not other.is_whole]
        self.resolutions = Resolutions(graph, facts, padding.sizes, taken)
        self.sizes = layouts.with_shifts(self.resolutions.sizes)
        self.layouts: dict[ir.Value, Layout] = {}
        #: For each value whose padding reaches a result, the node through which it does.
        self.exposed: dict[ir.Value, ir.Node | None] = {}
        #: The nodes that say which positions to compute, and so cannot be packed themselves.
        self.pinned = ancestors(map(facts.current, padding.givers))
        for seed in padding.seeds:  # Earlier regions have been rewritten since it was found.
            seed.reads = [(facts.current(x), layout) for x, layout in seed.reads]
        for reader in padding.readers:
            reader.crossed = [(facts.current(x), layout) for x, layout in reader.crossed]
        self._finder = Wipes(facts, padding, self.reads_as_is)
        self._wipes: dict[ir.Value, list[Wipe]] = {}
        self._picks: list[Pick] = []
        self._bypassed: set[ir.Node] = set()
        found = self._follow_axes()
        self.members = self._connected(self._unexposed(found))
        self.reach = Reach(self.members, self.resolutions, self._finder, self.reads_as_is)
        #: The convolutions and pools that stay padded, since their padding reaches a result.
        self.filters_left = [
            n for n in found if kind(n) in FILTERS and n.outputs[0] in self.exposed
        ]
        self.replaced = {n for m in self.members.values() for n in (m.node, *m.covers)}
        passed = (m.passed for m in self.members.values() if isinstance(m, FoundAttention))
        self.replaced |= self._bypassed.intersection(node for own in passed for node in own)
        self._after = self._descendants()
        #: What the run showed to be hidden is computed all the same wherever these do not hide it.
        self.wipes = {w for x, own in self._wipes.items() if self._is_lossy(x) for w in own}
        self.wipes |= self.reach.wipes
        self.picks = [pick for pick in self._picks if operands(pick.node, 1)[0] in self._after]

    def reads_as_is(self, value: ir.Value, layout: Layout) -> bool:
        return value in self.layouts and factors(self.layouts[value]) == factors(layout)

    def sizes_in_use(self) -> list[Size]:
        """Of the batch, and of each kind of steps that is packed."""
        names = {steps_in(read) for member in self.members.values() for _, read in member.reads}
        return [size for name, size in self.sizes.items() if name in {*"BT", *names} - {*SHIFTS}]

    def shapes_to_restate(self) -> Iterator[tuple[ir.Node, list[Size]]]:
        """A shape needs no padded tensor, and the mask's must not wait for the packed ones."""
        for node in (node for node in self.graph if kind(node) == "Shape"):
            x = operands(node, 1)[0]
            is_due = x in self._after and (x.producer() in self.replaced or node in self.pinned)
            shape, steps = self.facts.shape(x) or [], self.sizes["T"].free_symbols
            is_square = sum(not steps.isdisjoint(size.free_symbols) for size in shape) > 1
            if shape and (is_due or is_square):
                yield node, shape[attribute(node, "start") : attribute(node, "end")]

    def waits_for_packing(self, value: ir.Value) -> bool:
        return value in self._after

    def _follow_axes(self) -> dict[ir.Node, Packable]:
        seeds, found = {seed.node: seed for seed in self.padding.seeds}, {}
        self._guess(self.graph.inputs)
        for node in self.graph:
            own: Packable | None = seeds.get(node)
            if own is None and not self.padding.is_whole:
                own = packable(node, self.layouts, self.facts, self.sizes)
                own = own or self.resolutions.slide_at(node, self.layouts) or self._shift(node)
            if own is None:
                self._guess(node.outputs)
                continue
            pairs = zip(node.outputs, own.layouts, strict=True)
            self.layouts |= {output: layout for output, layout in pairs if layout}
            found[node] = own
        return found

    def _shift(self, node: ir.Node) -> Packable | None:
        """A scorer drops the last step, or the first. That leaves a packed tensor as it is."""
        if kind(node) != "Slice" or self.facts.observed(node.outputs[0]) is not None:
            return None
        x, *settings = operands(node, 5)
        starts, _, axes, steps = map(self.facts.constant, settings)
        layout = self.layouts.get(x, ())
        if starts is None or axes is None or len(axes) != 1 or steps_in(layout) != "T":
            return None
        symbol = next((name for name, first in SHIFTS.items() if first == starts[0]), None)
        result = layouts.renamed(layout, "T", symbol or "T")
        is_forward = settings[3] is None or steps == [1]
        if (
            symbol
            and is_forward
            and layouts.shape_of(result, self.sizes) == self.facts.shape(node.outputs[0])
        ):
            return View(node, [(x, layout)], [result]) if layout[axes[0]] == layouts.STEPS else None
        return None

    def _guess(self, values: Sequence[ir.Value]) -> None:
        for value in values:
            shape = None if value.is_initializer() else self.facts.shape(value)
            if shape and (layout := layouts.guess(shape, self.sizes)):
                self.layouts[value] = layout

    def _unexposed(self, found: dict[ir.Node, Packable]) -> dict[ir.Node, Packable]:
        spared = self._meaningless_at_padding(found)
        self.exposed = dict.fromkeys(y for y in self.graph.outputs if y not in spared)
        self.exposed |= dict.fromkeys(map(self.facts.current, self.padding.givers))
        for member in found.values() if self.resolutions.has_filters else ():
            if hidden := self._finder.by_mask(member):  # It may say where a window finds zeros.
                self.pinned |= ancestors([hidden[1].mask])
        readers = {reader.node: reader for reader in self.padding.readers}
        kept: dict[ir.Node, Packable] = {}
        covered: set[ir.Node] = set()
        passed: set[ir.Node] = set()
        for node in reversed(self.graph):
            if node in passed and self._only_feeds(node, covered, spared):
                self._bypassed.add(node)
                covered.add(node)
            is_empty = kind(node) == "Slice" and 0 in (self.facts.shape(node.outputs[0]) or ())
            is_empty = is_empty and not self._is_earlier(operands(node, 1)[0])
            if node in covered or kind(node) == "Shape" or is_empty:
                continue
            own = None if node in self.pinned else found.get(node)
            causes = [y for y in node.outputs if y in self.exposed and self._has_steps(y, own)]
            if own and (not causes or self.padding.is_whole or isinstance(own, FoundRecurrence)):
                kept[node] = own
            if (taken := kept.get(node) or readers.get(node)) is None:
                self._expose_inputs(node, own, (self.exposed[causes[0]] if own else None) or node)
                continue
            self._expose_rest(taken, node in kept)
            if isinstance(taken, FoundAttention):
                covered.update((node, *taken.covers))
                passed.update(taken.passed)
        return dict(reversed(kept.items()))

    def _is_earlier(self, value: ir.Value) -> bool:
        """Whether a window has yet to change its steps. Then it has no way back to padded."""
        return steps_in(self.layouts.get(value, ())) in EARLIER

    def _has_steps(self, output: ir.Value, own: Packable | None) -> bool:
        caches = own.caches if isinstance(own, FoundAttention) else ()
        return output in self.layouts or any(output is cache.present for cache in caches)

    def _only_feeds(self, node: ir.Node, covered: set[ir.Node], spared: set[ir.Value]) -> bool:
        """Whether nothing needs it but attentions, which read what lies before it."""
        y = node.outputs[0]
        is_handed_out = y.is_graph_output() and not (kind(node) == "Concat" and y in spared)
        users = (user for user in y.consumers() if kind(user) != "Shape")
        return y not in self.exposed and not is_handed_out and covered.issuperset(users)

    def _expose_rest(self, own: Packable, is_packed: bool) -> None:
        """What it does not read position by position. If it is not packed, it reads our keys."""
        crossed = own.crossed if isinstance(own, FoundAttention) else ()
        mine, others = (own.reads, crossed) if is_packed else (crossed, own.reads)
        packed = [x for x, read in mine if self.reads_as_is(x, read)]
        entering = [x for x, read in mine if not self.reads_as_is(x, read)]
        whole = [x for x in own.whole_inputs if x is not None and x not in packed]
        self._expose(map(self.facts.current, (x for x, _ in others)), own.node)
        self._expose([*entering, *whole], own.node)

    def _expose_inputs(self, node: ir.Node, own: Packable | None, cause: ir.Node) -> None:
        """Of a node that stays, but for one of which it shows only some positions."""
        inputs, layout = needed(node), self.layouts.get(operands(node, 1)[0], ())
        is_free = layout and node not in self.pinned and steps_in(layout) not in EARLIER
        if hidden := (own and self._finder.by_mask(own)) or (
            is_free and self._finder.by_labels(node, layout)
        ):
            index, wipe = hidden
            self._wipes.setdefault(inputs.pop(index), []).append(wipe)
            self.pinned |= ancestors([wipe.mask])
        elif (
            is_free
            and not own
            and not self.padding.lengths
            and (pick := pick_at(node, layout, self.facts))
        ):
            self._picks.append(pick)
            self.pinned |= ancestors(inputs := inputs[1:])
        self._expose(inputs, cause)

    def _meaningless_at_padding(self, found: dict[ir.Node, Packable]) -> set[ir.Value]:
        """What follows a node that is told of the padding. It may become zero there."""
        if any(role.is_ambiguous for role in self.padding.markers.values()):
            return set()
        informed = {seed.node.outputs[0] for seed in self.padding.seeds}
        for seed in self.padding.seeds:
            if isinstance(seed, FoundAttention):  # A decoder hands out its keys and values.
                informed.update(x for x, _ in seed.reads[1:] if self.facts.observed(x) is None)
                informed.update(cache.present for cache in seed.caches if cache.present)
        for node, own in found.items():
            follows = any(x in informed and self.reads_as_is(x, read) for x, read in own.reads)
            if follows and not self._finder.marks_padding(own):
                informed.update(
                    y for y in node.outputs if steps_in(self.layouts.get(y, ())) in ("T", "")
                )
        return informed

    def _expose(self, values: Iterable[ir.Value], cause: ir.Node) -> None:
        for value in values:
            self.exposed.setdefault(value, cause)

    def _connected(self, found: dict[ir.Node, Packable]) -> dict[ir.Node, Packable]:
        neighbours: dict[ir.Node, list[ir.Node]] = {node: [] for node in found}
        for node, own in found.items():
            for x, read in own.reads:
                if (source := x.producer()) in found and self.reads_as_is(x, read):
                    neighbours[node].append(source)
                    neighbours[source].append(node)
        keys = (x.producer() for reader in self.padding.readers for x, _ in reader.crossed)
        roots = (*(seed.node for seed in self.padding.seeds), *keys)
        reached, pending = set(), [node for node in roots if node in found]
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
