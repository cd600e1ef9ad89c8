"""Packs a model: finds where it is told of the padding, and rewrites the region around each."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Layout
from onnxseq.analysis.padding import find_markers, real_in_run
from onnxseq.analysis.roles import Role
from onnxseq.errors import Left
from onnxseq.graph.definition import find
from onnxseq.model.editor import drop_unused, editing, take_over
from onnxseq.model.finishing import STEPS_SYMBOL, finished, output_ranks
from onnxseq.model.nodes import RESHAPES, describe, kind
from onnxseq.model.normalise import is_emitted, normalised
from onnxseq.model.protos import walk
from onnxseq.packing.match import fused_attention, quantised_scores, recurrent, spelled_attention
from onnxseq.packing.match.attention import FoundAttention
from onnxseq.packing.match.recurrent import FoundRecurrence
from onnxseq.packing.match.region import Padding, Region
from onnxseq.packing.match.sorting import needless_sorts
from onnxseq.packing.rewrite import Rewriter, run_whole_rows
from onnxseq.runtime.feeds import Feeds

INSIDE_A_SUBGRAPH = "it is inside an If, Loop or Scan"
_ATTENTION = ("Softmax", *fused_attention.KINDS)
_OP_TYPES = {name.rpartition(":")[2] for name in (*_ATTENTION, *recurrent.KINDS)}


class Zeroed(NamedTuple):
    """An output that is now zero at the padding."""

    layout: Layout
    markers: Sequence[Role]
    flags: str  # the value that says which positions are real, for when no input does


@dataclass
class Packed:
    model: onnx.ModelProto  # the source itself, if there was nothing to do
    #: By operator: how many nodes now run on real steps, and how many on whole rows natively.
    packed: Counter[str] = field(default_factory=Counter)
    native: Counter[str] = field(default_factory=Counter)
    left: list[tuple[str, str]] = field(default_factory=list)  # a node, and why
    zeroed: dict[str, Zeroed] = field(default_factory=dict)
    markers: dict[str, Role] = field(default_factory=dict)
    with_steps: set[str] = field(default_factory=set)  # the inputs that have the packed steps
    limits: set[int] = field(default_factory=set)  # the numbers that the model cuts a size to

    @property
    def changed(self) -> bool:
        return bool(self.packed or self.native)


def pack_model(source: onnx.ModelProto, cases: Cases, sample: Feeds | None = None) -> Packed:
    result = Packed(source)
    scopes = [source.graph, *(f for f in source.functions if not is_emitted(f))]
    nodes = (node for scope in scopes for node in walk(scope.node))
    if any(node.op_type in _OP_TYPES and not is_emitted(node) for node in nodes):
        _Packer(normalised(source, keeps=_stays_a_call), cases, sample, result).run()
    return result


def _stays_a_call(function: ir.Function) -> bool:
    """A fused float32 block is packed as its body, and then fused again."""
    definition = find(function.domain, function.name, {})
    return is_emitted(function) and not (definition and definition.trains_by_body)


class _Packer:
    def __init__(self, model: ir.Model, cases: Cases, sample: Feeds | None, result: Packed) -> None:
        self.model, self.graph, self.result = model, model.graph, result
        self.probes = lambda: cases.probes(sample)
        by_name = {role.port.name: role for role in cases.roles}
        self.roles = {x: by_name[x.name] for x in self.graph.inputs if x.name in by_name}
        self.zeroed: dict[str, tuple[Layout, Sequence[Role], ir.Value]] = {}

    def run(self) -> None:
        passes.CommonSubexpressionEliminationPass()(self.model)
        drop_unused(self.model)
        if not (candidates := self._candidates()):
            return
        facts = Facts(self.model, self.probes())
        ranks = output_ranks(self.model, facts.shape)
        if shortcuts := needless_sorts(candidates, facts):
            with editing(self.model, "pack") as op:
                for old, new in shortcuts:
                    take_over(op, old, new)
            drop_unused(self.model)
            facts = Facts(self.model, self.probes())
        found = list(self._found([node for node in candidates if node.graph], facts))
        paddings = self._paddings(found, facts)
        for number, padding in enumerate(paddings):
            self._pack(Region(self.graph, facts, padding), f"{STEPS_SYMBOL}{number}")
            later = (x for other in paddings[number + 1 :] for x in other.givers)
            drop_unused(self.model, keep=map(facts.current, later))
        with editing(self.model, "pack") as op:
            for entry in found:
                if isinstance(entry, FoundRecurrence) and entry.lengths is None:
                    run_whole_rows(op, entry.node, facts)
                    self.result.native[entry.node.op_type] += 1
        if self.result.changed:
            self.result.limits = facts.algebra.limits
            self._finish(ranks)

    def _candidates(self) -> list[ir.Node]:
        candidates = []
        for node in RecursiveGraphIterator(self.graph):
            with self._or_leave(node):
                if kind(node) in recurrent.KINDS:
                    recurrent.expect_usual(node)
                elif kind(node) not in _ATTENTION:
                    continue
                if node.graph is self.graph:
                    candidates.append(node)
                elif kind(node) != "Softmax":
                    raise Left(INSIDE_A_SUBGRAPH)
        return candidates

    def _found(
        self, candidates: Sequence[ir.Node], facts: Facts
    ) -> Iterator[FoundAttention | FoundRecurrence]:
        for node in candidates:
            matcher = spelled_attention if kind(node) == "Softmax" else fused_attention
            with self._or_leave(node):
                if kind(node) == "Softmax" and (kept := quantised_scores.find(node, facts)):
                    self.result.left.append((describe(node), quantised_scores.WHY))
                    yield kept
                elif found := (matcher if kind(node) in _ATTENTION else recurrent).find(
                    node, facts
                ):
                    yield found

    @contextmanager
    def _or_leave(self, node: ir.Node) -> Iterator[None]:
        try:
            yield
        except Left as reason:
            self.result.left.append((describe(node), str(reason)))

    def _paddings(
        self, found: Sequence[FoundAttention | FoundRecurrence], facts: Facts
    ) -> list[Padding]:
        """Seeds share one if the same markers, or the same lengths, speak of the same steps."""
        groups: dict[object, Padding] = {}
        for seed in sorted(found, key=lambda seed: isinstance(seed, FoundRecurrence)):
            seed.sizes = sizes = {name: facts.algebra.simplest(n) for name, n in seed.sizes.items()}
            with self._or_leave([*seed.covers, seed.node][0]):
                if isinstance(seed, FoundAttention):
                    padding = self._by_mask(seed, facts)
                elif seed.lengths is not None:
                    padding = self._by_lengths(seed, seed.lengths, facts)
                else:
                    continue
                lengths = getattr(seed, "lengths", None)
                key = (lengths, *padding.markers, *sizes.values())
                groups.setdefault(key, padding).seeds.append(seed)
        return list(groups.values())

    def _by_mask(self, seed: FoundAttention, facts: Facts) -> Padding:
        sources = frozenset().union(*(facts.sources(term.value) for term in seed.terms))
        ignored = seed.ignored_in_run(facts)
        markers = find_markers(self.roles, facts, seed.sizes, sources, ignored)
        real = real_in_run(markers, facts, seed.sizes)
        if not markers or not (real | ignored).all():
            raise Left("its mask does not shut out the padding that an input marks")
        return Padding(seed.sizes, markers, real)

    def _by_lengths(self, seed: FoundRecurrence, lengths: ir.Value, facts: Facts) -> Padding:
        counts, steps = facts.observed(lengths), np.arange(facts.seen(seed.sizes["T"]))
        ignored = None if counts is None else steps >= counts[:, np.newaxis]
        markers = find_markers(self.roles, facts, seed.sizes, facts.sources(lengths), ignored)
        real = real_in_run(markers, facts, seed.sizes)
        return Padding(seed.sizes, markers, None if ignored is None else real | ~ignored)

    def _pack(self, region: Region, symbol: str) -> None:
        result, padding = self.result, region.padding
        restated = region.shapes_to_restate()
        is_circular = any(node in region.pinned and None in parts for node, parts in restated)
        for seed in padding.seeds:
            reason = "its mask takes its size from a later layer" if is_circular else None
            if seed.node not in region.members:
                cause = region.exposed.get(seed.node.outputs[0])
                reason = "its padded positions reach a result"
                reason += f" through {describe(cause)}" if cause else ""
            if reason:
                result.left.append((describe([*seed.covers, seed.node][0]), reason))
        if is_circular or not region.members:
            return
        with editing(self.model, "pack") as op:
            rewriter = Rewriter(op, region, symbol)
            rewriter.run()
        markers = list(padding.markers.values())
        self.zeroed |= {y: (at, markers, rewriter.frame.real) for y, at in rewriter.zeroed.items()}
        result.markers |= {role.port.name: role for role in markers}
        result.with_steps |= {str(x.name) for x in self.graph.inputs if x in region.layouts}
        result.packed.update(
            "Attention" if member.covers else node.op_type
            for node, member in region.members.items()
            if kind(node) not in (*RESHAPES, "Transpose")
            and not isinstance(member, quantised_scores.QuantisedScores)
        )

    def _finish(self, ranks: Sequence[int | None]) -> None:
        self.result.model = finished(self.model, self.result.model, ranks)
        for name, (layout, markers, real) in self.zeroed.items():
            self.result.zeroed[name] = Zeroed(layout, markers, str(real.name))
