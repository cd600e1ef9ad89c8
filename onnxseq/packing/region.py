"""The analysis: which nodes can run on real steps alone without changing a result.

A pass forward follows the batch and step axes. A pass backward finds the values whose padding
reaches a result. What is left, and hangs together with a node that knows the lengths, is packed.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxseq.analysis import layout as layouts
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, STEPS, Layout, Sizes, factors
from onnxseq.model.nodes import ancestors, attribute, kind, needed, operands
from onnxseq.packing.masks import Marker
from onnxseq.packing.rules import step_for
from onnxseq.packing.step import Step


@dataclass
class Padding:
    """One way in which a batch is padded, and the nodes that are told of it."""

    sizes: Sizes
    real: Sequence[np.ndarray] | None  # in each run
    marker: Marker | None
    lengths: ir.Value | None = None
    biases: list[ir.Value] = field(default_factory=list)
    seeds: list[Step] = field(default_factory=list)

    def follow(self, facts: Facts) -> None:
        """Catches up with the rewriting of the regions before this one."""
        self.lengths = self.lengths and facts.current(self.lengths)
        for seed in self.seeds:
            seed.reads = [(facts.current(x), layout) for x, layout in seed.reads]

    @property
    def givers(self) -> list[ir.Value]:
        return self.biases if self.lengths is None else [self.lengths]


class Region:
    def __init__(self, graph: ir.Graph, facts: Facts, padding: Padding) -> None:
        self.graph, self.facts, self.padding = graph, facts, padding
        self.layouts: dict[ir.Value, Layout] = {}
        #: For each value whose padding reaches a result, the node through which it does.
        self.exposed: dict[ir.Value, ir.Node | None] = {}
        self.pinned = ancestors(padding.givers)
        self.steps = self._connected(self._unexposed(self._follow_axes()))

    def reads_as_is(self, value: ir.Value, layout: Layout) -> bool:
        return value in self.layouts and factors(self.layouts[value]) == factors(layout)

    def is_pick(self, node: ir.Node) -> bool:
        """Whether it takes one fixed position of each sequence, which attention can provide."""
        x, index = operands(node, 2)
        if kind(node) != "Gather" or not self.padding.biases or node.graph is not self.graph:
            return False
        layout, position = self.layouts.get(x, ()), self.facts.constant(index)
        if layout[:2] != (BATCH, STEPS) or position is None or position.ndim:
            return False
        return attribute(node, "axis", 0) % len(layout) == 1 and node not in self.pinned

    def _follow_axes(self) -> dict[ir.Node, Step]:
        seeds, steps = {step.node: step for step in self.padding.seeds}, {}
        self._guess(self.graph.inputs)
        for node in self.graph:
            step = seeds.get(node) or step_for(node, self.layouts, self.facts, self.padding.sizes)
            if step is None:
                self._guess(node.outputs)
                continue
            pairs = zip(node.outputs, step.layouts, strict=True)
            self.layouts |= {output: layout for output, layout in pairs if layout}
            if node not in self.pinned:
                steps[node] = step
        return steps

    def _guess(self, values: Sequence[ir.Value]) -> None:
        for value in values:
            shape = None if value.is_initializer() else self.facts.shape(value)
            if shape and (layout := layouts.guess(shape, self.padding.sizes)):
                self.layouts[value] = layout

    def _unexposed(self, steps: dict[ir.Node, Step]) -> dict[ir.Node, Step]:
        # Only what follows a node that knows the lengths is meaningless at the padding.
        informed = {step.node.outputs[0] for step in self.padding.seeds}
        for node, own in steps.items():
            follows = any(x in informed and self.reads_as_is(x, read) for x, read in own.reads)
            if follows and not self._marks_padding(own):
                informed.update(node.outputs)
        self.exposed = dict.fromkeys(x for x in self.graph.outputs if x not in informed)
        self.exposed |= dict.fromkeys(self.padding.givers)
        kept: dict[ir.Node, Step] = {}
        covered: set[ir.Node] = set()
        for node in reversed(self.graph):
            if node in covered or kind(node) == "Shape" or self.is_pick(node):
                continue
            step = steps.get(node)
            causes = [
                self.exposed[y] for y in node.outputs if y in self.exposed and y in self.layouts
            ]
            if step and (step.exact or not causes):
                kept[node] = step
                covered.update(step.covers)
                spared = [x for x, read in step.reads if self.reads_as_is(x, read)]
                read = [x for x, layout in step.reads if not self.reads_as_is(x, layout)]
                others = [x for x in needed(node) if x not in spared and not step.covers]
                self._expose([*read, *others], node)
            else:
                masked = set(self._masked(step)) if step else set()
                inputs = [x for i, x in enumerate(needed(node)) if i not in masked]
                self._expose(inputs, (causes[0] if step else None) or node)
        return dict(reversed(kept.items()))

    def _expose(self, values: Sequence[ir.Value], cause: ir.Node) -> None:
        for value in values:
            self.exposed.setdefault(value, cause)

    def _masked(self, step: Step) -> Iterator[int]:
        """The inputs whose padding the node wipes out, as a masked mean's product does."""
        node, reads = step.node, dict(step.reads)
        wipes = {"Mul": [(0, 1, 0), (1, 0, 0)], "Where": [(1, 0, 0), (2, 0, 1)]}
        for index, other, number in wipes.get(kind(node), ()):
            x, mask = (operands(node, 3)[i] for i in (index, other))
            if x in reads and mask in reads and self.reads_as_is(x, reads[x]):
                at = self._at_padding(mask, reads[mask])
                if at is not None and (at == number).all():
                    yield index

    def _marks_padding(self, step: Step) -> bool:
        """Whether the node sets the padding apart, as logits are before an argmax over steps."""
        node = step.node
        if kind(node) == "Where":
            fills = (self.facts.arrays(operands(node, 3)[3 - i]) for i in self._masked(step))
            return any(arrays is None or any(a.any() for a in arrays) for arrays in fills)
        terms = step.reads if kind(node) in ("Add", "Sub") else ()
        found = (self._at_padding(*term) for term in terms)
        return any(at is not None and at[0] and (at == at[0]).all() for at in found)

    def _at_padding(self, mask: ir.Value, layout: Layout) -> np.ndarray | None:
        """What `mask` holds at the padding, in all runs, if it is made from the lengths alone."""
        facts, real, arrays = self.facts, self.padding.real, self.facts.arrays(mask)
        allowed = frozenset().union(*map(facts.sources, self.padding.givers))
        if real is None or arrays is None or not facts.sources(mask) <= allowed:
            return None
        if BATCH not in layout or STEPS not in layout or all(flags.all() for flags in real):
            return None
        axes = [layout.index(axis) - len(layout) for axis in (BATCH, STEPS)]
        pairs = zip(arrays, real, strict=True)
        return np.concatenate([np.moveaxis(a, axes, [0, 1])[~flags].ravel() for a, flags in pairs])

    def _connected(self, steps: dict[ir.Node, Step]) -> dict[ir.Node, Step]:
        neighbours: dict[ir.Node, list[ir.Node]] = {node: [] for node in steps}
        for node, step in steps.items():
            for x, read in step.reads:
                if (source := x.producer()) in steps and self.reads_as_is(x, read):
                    neighbours[node].append(source)
                    neighbours[source].append(node)
        found, pending = set(), [seed.node for seed in self.padding.seeds if seed.node in steps]
        while pending:
            if (node := pending.pop()) not in found:
                found.add(node)
                pending += neighbours[node]
        return {node: step for node, step in steps.items() if node in found}
