"""Packs a model: finds where it is told of the padding, and rewrites the region around each."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.analysis.cases import Cases
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Layout
from onnxseq.analysis.roles import Role
from onnxseq.errors import Left
from onnxseq.graph.definition import find
from onnxseq.model.editor import drop_unused, editing, take_over
from onnxseq.model.finishing import STEPS_SYMBOL, finished, output_ranks
from onnxseq.model.nodes import RESHAPES, describe, kind, operands
from onnxseq.model.normalise import normalised
from onnxseq.model.protos import is_emitted, nodes_outside_bodies
from onnxseq.ops.dense import Block
from onnxseq.packing.attention import Keys
from onnxseq.packing.match import fused_attention, quantised_scores, recurrent, spelled_attention
from onnxseq.packing.match.assembly import Assembly
from onnxseq.packing.match.attention import FoundAttention, StaysPadded
from onnxseq.packing.match.padding import Padding, Paddings, Seed
from onnxseq.packing.match.recurrent import FoundRecurrence
from onnxseq.packing.match.region import Region
from onnxseq.packing.match.slides import FILTERS
from onnxseq.packing.match.sorting import needless_sorts
from onnxseq.packing.measures import Origins
from onnxseq.packing.rewrite import Rewriter, run_whole_rows
from onnxseq.runtime.feeds import Feeds

INSIDE_A_SUBGRAPH = "it is inside an If, Loop or Scan"
_LEAKS = "it lets padding leak into real steps, so the padding that it reads is computed too"
_ATTENTION = ("Softmax", *fused_attention.KINDS)
_OP_TYPES = {name.rpartition(":")[2] for name in (*_ATTENTION, *recurrent.KINDS)}


class Zeroed(NamedTuple):
    """An output that is now zero at the padding."""

    layout: Layout
    markers: Sequence[Role]
    flags: str  # the value that says which positions are real, for when no input does
    has_cache: bool = False  # Then its steps and the markers' end together, but may start apart.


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
    nodes = list(nodes_outside_bodies(source))
    foreign = {node.op_type for node in nodes if not is_emitted(node)}
    unpads = any(node.op_type == recurrent.UNPADDING for node in nodes)
    if foreign & _OP_TYPES or (unpads and foreign.intersection(FILTERS)):
        _Packer(normalised(source, keeps=_stays_a_call), cases, sample, result).run()
    return result


def _stays_a_call(function: ir.Function) -> bool:
    """A fused float32 block is packed as its body, and then fused again."""
    definition = find(function.domain, function.name, {})
    return is_emitted(function) and not (
        definition and issubclass(definition, Block) and definition.trains_by_body
    )


class _Packer:
    def __init__(self, model: ir.Model, cases: Cases, sample: Feeds | None, result: Packed) -> None:
        self.model, self.graph, self.result = model, model.graph, result
        self.probes = lambda: cases.probes(sample)
        by_name = {role.port.name: role for role in cases.roles}
        self.roles = {x: by_name[x.name] for x in self.graph.inputs if x.name in by_name}
        self.zeroed: dict[str, tuple[Layout, Sequence[Role], ir.Value, bool]] = {}
        self.keys: dict[ir.Node, Keys] = {}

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
        paddings = Paddings(facts, self.roles, found)
        for seed in sorted(found, key=_rank):
            with self._or_leave(_first_node(seed)):
                paddings.add(seed)
        self._pack_all(paddings.in_order(), facts)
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
                elif kind(node) not in _ATTENTION and not recurrent.unpads_filtered(node):
                    continue
                if node.graph is self.graph:
                    candidates.append(node)
                elif kind(node) != "Softmax":
                    raise Left(INSIDE_A_SUBGRAPH)
        return candidates

    def _found(self, candidates: Sequence[ir.Node], facts: Facts) -> Iterator[Seed]:
        assembly = Assembly(facts)
        for node in candidates:
            with self._or_leave(node):
                if kind(node) in recurrent.KINDS:
                    yield recurrent.find(node, facts)
                elif kind(node) not in _ATTENTION:
                    yield recurrent.find_unpadding(node, facts)
                elif kind(node) != "Softmax":
                    yield fused_attention.find(node, assembly)
                elif found := quantised_scores.find(node, assembly) or spelled_attention.find(
                    node, assembly
                ):
                    yield found

    @contextmanager
    def _or_leave(self, node: ir.Node) -> Iterator[None]:
        try:
            yield
        except Left as reason:
            self.result.left.append((describe(node), str(reason)))

    def _pack_all(self, pending: list[Padding], facts: Facts) -> None:
        paddings = list(pending)
        for number in itertools.count():
            if not pending:
                return
            region = Region(self.graph, facts, padding := pending.pop(0), paddings)
            reasons = self._pack(region, f"{STEPS_SYMBOL}{number}")
            again = [
                seed for seed in reasons if self._gains_when_whole(seed) and not padding.is_whole
            ]
            pending[:0] = [Padding(padding.sizes, seeds=again)] * bool(again)
            self.result.left += [
                (describe(_first_node(seed)), why) for seed, why in reasons.items()
            ]
            later = [x for other in pending for x in other.values]
            drop_unused(
                self.model, keep=[*map(facts.current, later), *itertools.chain(*self.keys.values())]
            )

    def _gains_when_whole(self, seed: Seed) -> bool:
        return seed.node in self.keys or (
            isinstance(seed, FoundAttention) and seed.gains_when_whole
        )

    def _pack(self, region: Region, symbol: str) -> dict[Seed, str]:
        """Returns why each seed that it leaves is left."""
        origins, padding, reasons = Origins(region), region.padding, {}
        sizes = [size for found in padding.attentions for size in found.grid]
        for node, own in region.shapes_to_restate():
            is_late = node in region.pinned and region.waits_for_packing(operands(node, 1)[0])
            sizes += own * is_late
        is_circular = not all(map(origins.has, [*region.sizes_in_use(), *sizes]))
        for seed in padding.seeds:
            if seed.node not in region.members:
                reasons[seed] = _why_exposed(seed.node, region)
            elif is_circular:
                reasons[seed] = "its mask takes its size from a later layer"
        if region.members and not is_circular:
            self.result.left += [
                (describe(n), _why_exposed(n, region)) for n in region.filters_left
            ]
            self.result.left += [(describe(node), _LEAKS) for node in region.reach.leaks]
            with editing(self.model, "pack") as op:
                rewriter = Rewriter(op, region, origins, symbol, self.keys)
                rewriter.run()
            self._note(region, rewriter)
        return reasons

    def _note(self, region: Region, rewriter: Rewriter) -> None:
        result, padding = self.result, region.padding
        markers, has_cache = (
            list(padding.markers.values()),
            any(found.caches for found in padding.attentions),
        )
        self.zeroed |= {
            y: (at, markers, rewriter.frame.real, has_cache) for y, at in rewriter.zeroed.items()
        }
        stayed = (member for member in region.members.values() if isinstance(member, StaysPadded))
        result.left += [(describe(_first_node(found)), found.why) for found in stayed]
        result.markers |= {role.port.name: role for role in markers}
        result.with_steps |= {str(x.name) for x in self.graph.inputs if x in region.layouts}
        (result.native if padding.is_whole else result.packed).update(
            "Attention" if isinstance(member, FoundAttention) else node.op_type
            for node, member in region.members.items()
            if kind(node) not in (*RESHAPES, "Transpose") and not isinstance(member, StaysPadded)
        )

    def _finish(self, ranks: Sequence[int | None]) -> None:
        self.result.model = finished(self.model, self.result.model, ranks)
        for name, (layout, markers, real, has_cache) in self.zeroed.items():
            self.result.zeroed[name] = Zeroed(layout, markers, str(real.name), has_cache)


def _why_exposed(node: ir.Node, region: Region) -> str:
    cause = region.exposed.get(node.outputs[0])
    return "its padded positions reach a result" + (f" through {describe(cause)}" if cause else "")


def _rank(seed: Seed) -> int:
    return 2 if isinstance(seed, FoundRecurrence) else bool(seed.crossed)


def _first_node(seed: Seed) -> ir.Node:
    return [*seed.covers, seed.node][0]
