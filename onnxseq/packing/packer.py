"""Packs a model: finds where it is told of the padding, and rewrites the region around each."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, STEPS, Layout
from onnxseq.errors import Left
from onnxseq.graph.emit import tidy
from onnxseq.model.editor import drop_unused, editing
from onnxseq.model.nodes import behind, describe, kind, operands
from onnxseq.model.normalise import normalised
from onnxseq.model.protos import walk
from onnxseq.model.signature import FORMAT_VERSION, LENGTHS_SUFFIX, METADATA_KEY
from onnxseq.ops.rnn.standard import CELLS
from onnxseq.packing import attention, masks, recurrent
from onnxseq.packing.region import Padding, Region
from onnxseq.packing.rewrite import Rewriter
from onnxseq.packing.rules import RESHAPES
from onnxseq.packing.sorting import drop_sort
from onnxseq.runtime.feeds import Feeds

_SYMBOL = "packed_steps_"

Probes = Callable[[], Sequence[Sequence[Feeds]]]


@dataclass
class Packed:
    model: onnx.ModelProto  # the source itself, if there was nothing to do
    #: By operator: how many nodes now run on real steps, and how many on whole rows natively.
    packed: Counter[str] = field(default_factory=Counter)
    native: Counter[str] = field(default_factory=Counter)
    left: list[tuple[str, str]] = field(default_factory=list)  # a node, and why
    #: For each output that is zero at the padding: its layout, and the flags of the real steps.
    zeroed: dict[str, tuple[Layout, str]] = field(default_factory=dict)
    markers: list[masks.Marker | None] = field(default_factory=list)
    #: For each input with steps: the axes of the batch and the steps.
    inputs: dict[str, tuple[int, int]] = field(default_factory=dict)
    #: The layout of each output that has an axis for the batch and one for the steps.
    outputs: dict[str, Layout] = field(default_factory=dict)

    @property
    def changed(self) -> bool:
        return bool(self.packed or self.native)


def pack_model(source: onnx.ModelProto, probes: Probes) -> Packed:
    """`probes` gives sets of inputs at different sizes, of which the model must take one."""
    result = Packed(source)
    if any(_name_of(node) in (*recurrent.KINDS, *attention.KINDS) for node in _outer(source)):
        model = normalised(source, keeps=lambda f: f.domain.startswith("onnxseq."))
        passes.CommonSubexpressionEliminationPass()(model)
        drop_unused(model)
        _Packer(model, probes, result).run()
    return result


def _outer(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """The nodes outside the bodies of our own operators."""
    theirs = [f for f in model.functions if not f.domain.startswith("onnxseq.")]
    yield from walk(model.graph.node)
    yield from (node for function in theirs for node in walk(function.node))


def _name_of(node: onnx.NodeProto) -> str:
    return f"{node.domain}::{node.op_type}" if node.domain not in ("", "ai.onnx") else node.op_type


class _Packer:
    def __init__(self, model: ir.Model, probes: Probes, result: Packed) -> None:
        self.model, self.graph, self.probes, self.result = model, model.graph, probes, result
        self.reals: dict[str, tuple[Layout, ir.Value]] = {}

    def run(self) -> None:
        if not (candidates := self._candidates()):
            return
        probes = self.probes()
        facts = Facts(self.model, probes)
        ranks = [None if (s := facts.shape(y)) is None else len(s) for y in self.graph.outputs]
        found: list[attention.Found] = []
        with editing(self.model, "pack") as op:
            finder = attention.Finder(op, facts)
            for node in (node for node in candidates if kind(node) in attention.KINDS):
                with self._or_leave(node):
                    found += filter(None, [finder.find(node)])
            cells = [node for node in candidates if kind(node) in CELLS]
            unsorted = [drop_sort(op, sort, facts) for sort in _sorts(cells)]
        if any(unsorted):
            drop_unused(self.model, keep=[entry.bias for entry in found])
        if any(unsorted) or any(facts.shape(entry.bias) is None for entry in found):
            facts = Facts(self.model, probes)

        recurrences = []
        for node in cells:
            with self._or_leave(node):
                recurrences.append(recurrent.Recurrence(node, facts))
        self._pack_all([*self._by_mask(found, facts), *_by_lengths(recurrences, facts)], facts)
        with editing(self.model, "pack") as op:
            for entry in (entry for entry in recurrences if entry.lengths is None):
                with self._or_leave(entry.node):
                    entry.run_whole_rows(op)
                    self.result.native[entry.node.op_type] += 1
        if self.result.changed:
            self._finish(ranks)

    def _candidates(self) -> list[ir.Node]:
        candidates = []
        for node in RecursiveGraphIterator(self.graph):
            with self._or_leave(node):
                if kind(node) in recurrent.KINDS:
                    recurrent.expect_usual(node)
                elif kind(node) not in attention.KINDS:
                    continue
                if node.graph is self.graph:
                    candidates.append(node)
                elif kind(node) != "Softmax":
                    raise Left("it is inside an If, Loop or Scan")
        return candidates

    @contextmanager
    def _or_leave(self, node: ir.Node) -> Iterator[None]:
        try:
            yield
        except Left as reason:
            self.result.left.append((describe(node), str(reason)))

    def _by_mask(self, found: Sequence[attention.Found], facts: Facts) -> list[Padding]:
        groups: dict[object, Padding] = {}
        for entry in found:
            with self._or_leave(entry.covers[0] if entry.covers else entry.node):
                sizes, biases = {"B": entry.batch, "T": entry.steps}, facts.arrays(entry.bias)
                if biases is None:
                    raise Left("its mask is computed by the network")
                real = list(map(masks.open_keys, biases, entry.batch))
                marker = masks.find_marker(real, facts.sources(entry.bias), facts, sizes)
                if marker is None:
                    raise Left("its mask does not shut out the padding that an input marks")
                key = (marker, entry.batch, entry.steps)
                group = groups.setdefault(key, Padding(sizes, real, marker))
                group.biases += [entry.bias] * (entry.bias not in group.biases)
                group.seeds.append(entry.step(facts))
        return list(groups.values())

    def _pack_all(self, paddings: Sequence[Padding], facts: Facts) -> None:
        for number, padding in enumerate(paddings):
            padding.follow(facts)
            region = Region(self.graph, facts, padding)
            for seed in padding.seeds:
                if seed.node not in region.steps:
                    cause = region.exposed.get(seed.node.outputs[0])
                    reason = "its padded positions reach a result"
                    reason += f" through {describe(cause)}" if cause else ""
                    self.result.left.append((describe([*seed.covers, seed.node][0]), reason))
            if not region.steps:
                continue
            for y in self.graph.outputs:
                if {BATCH, STEPS} <= set(layout := region.layouts.get(y, ())):
                    self.result.outputs[str(y.name)] = layout
            with editing(self.model, "pack") as op:
                rewriter = Rewriter(op, region, f"{_SYMBOL}{number}")
                rewriter.run()
            drop_unused(
                self.model, keep=[x for later in paddings[number + 1 :] for x in later.givers]
            )
            self.reals |= {name: (at, rewriter.frame.real) for name, at in rewriter.zeroed.items()}
            for x in self.graph.inputs:
                if layout := region.layouts.get(x, ()):
                    self.result.inputs[str(x.name)] = (layout.index(BATCH), layout.index(STEPS))
            self.result.markers.append(padding.marker)
            self.result.packed.update(
                "Attention" if step.covers else node.op_type
                for node, step in region.steps.items()
                if kind(node) not in (*RESHAPES, "Transpose")
            )

    def _finish(self, ranks: Sequence[int | None]) -> None:
        passes.IdentityEliminationPass()(self.model)
        tidy(self.model)
        for value in (value for node in self.graph for value in node.outputs):
            if value.shape is not None and not value.is_graph_output():
                # Told that two tensors have as many steps, onnxruntime fuses their sum into the
                # layer norm after it, and on a CPU that kernel is slower than the two apart.
                sizes = (None if str(n).startswith(_SYMBOL) else n for n in value.shape)
                value.shape = ir.Shape(sizes) if value.type else None
        _keep_padded(self.model)
        self.result.zeroed = {name: (at, str(real.name)) for name, (at, real) in self.reals.items()}
        source, self.result.model = self.result.model, ir.to_proto(self.model)
        outputs = zip(self.result.model.graph.output, source.graph.output, ranks, strict=True)
        for output, declared, rank in outputs:
            output.CopyFrom(declared)  # The passes above may have refined its shape.
            shape = output.type.tensor_type.shape if rank is not None else None
            if shape is not None and len(shape.dim) != rank:  # onnx's checker would refuse it.
                del shape.dim[:]
                shape.dim.extend([onnx.TensorShapeProto.Dimension()] * (rank or 0))


def _keep_padded(model: ir.Model) -> None:
    """Beside our operators, `x` and `x_lengths` would be taken for a ragged batch."""
    stored: dict[str, object] = {}
    for key, values in (("inputs", model.graph.inputs), ("outputs", model.graph.outputs)):
        names = [str(value.name) for value in values if not value.is_initializer()]
        if any(name + LENGTHS_SUFFIX in names for name in names):
            stored[key] = names
    if stored:
        text = json.dumps({"version": FORMAT_VERSION, **stored})
        model.metadata_props.setdefault(METADATA_KEY, text)


def _sorts(cells: Sequence[ir.Node]) -> list[ir.Node]:
    given = (lengths for node in cells if (lengths := operands(node, 5)[4]))
    producers = (behind(lengths, "Cast", "Identity").producer() for lengths in given)
    return list(dict.fromkeys(node for node in producers if node and kind(node) == "TopK"))


def _by_lengths(recurrences: Sequence[recurrent.Recurrence], facts: Facts) -> list[Padding]:
    groups: dict[object, Padding] = {}
    for entry in (entry for entry in recurrences if entry.lengths is not None):
        sizes, arrays = {"B": entry.batch, "T": entry.steps}, facts.arrays(entry.lengths)
        real = arrays and [
            np.arange(t) < n[:, None] for n, t in zip(arrays, entry.steps, strict=True)
        ]
        marker = (
            masks.find_marker(real, facts.sources(entry.lengths), facts, sizes) if real else None
        )
        key = (entry.lengths, entry.steps)
        groups.setdefault(key, Padding(sizes, real, marker, entry.lengths)).seeds.append(
            entry.step()
        )
    return list(groups.values())
