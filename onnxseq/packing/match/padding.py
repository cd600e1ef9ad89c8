"""Sorts attentions and recurrences by the padding that they are told of."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.algebra import Size
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import Sizes
from onnxseq.analysis.padding import Markers, find_markers, real_in_run
from onnxseq.analysis.roles import Role, markers_among
from onnxseq.errors import Left
from onnxseq.packing.match.attention import FoundAttention
from onnxseq.packing.match.recurrent import FoundRecurrence
from onnxseq.packing.match.slides import Resolutions

Seed = FoundAttention | FoundRecurrence


@dataclass
class Padding:
    """One way in which a batch is padded. Without markers or lengths, every position counts."""

    sizes: Sizes
    markers: Markers = field(default_factory=dict)
    real_in_run: np.ndarray | None = None
    #: The steps that the markers speak of, where those of a cache come before the others.
    marked_steps: Size | None = None
    #: The markers of the steps from which convolutions make these. The masks then say what is real.
    earlier: Markers = field(default_factory=dict)
    seeds: list[Seed] = field(default_factory=list)
    #: The attentions whose keys, and not queries, are of this batch.
    readers: list[FoundAttention] = field(default_factory=list)

    @property
    def lengths(self) -> ir.Value | None:
        seed = next(iter(self.seeds), None)
        return seed.lengths if isinstance(seed, FoundRecurrence) else None

    @property
    def is_whole(self) -> bool:
        return not self.markers and not self.earlier and self.lengths is None

    @property
    def attentions(self) -> list[FoundAttention]:
        return [seed for seed in (*self.seeds, *self.readers) if isinstance(seed, FoundAttention)]

    @property
    def givers(self) -> list[ir.Value]:
        """The values through which they are told."""
        given = [x for found in self.attentions for x in found.givers]
        return list(dict.fromkeys(given)) if self.lengths is None else [self.lengths]

    @property
    def values(self) -> list[ir.Value]:
        """Those that must last until it is packed."""
        return [*self.givers, *(x for found in self.attentions for x in found.whole_inputs if x)]

    def overruns(self, facts: Facts, steps: Size, stride: int, margin: int) -> bool:
        """Whether, in the run, windows with that reach took a row beyond its earlier steps."""
        if not self.earlier or self.real_in_run is None:
            return False
        counts = self.real_in_run.sum(1)
        real = real_in_run(self.earlier, facts, {"T": steps})
        if real.shape != (len(counts), facts.seen(steps)):
            return False
        return bool(
            (np.minimum(counts * stride + margin, real.shape[1]) > real.sum(1))[counts > 0].any()
        )


class Paddings:
    """Seeds share one if the same markers, or the same lengths, speak of the same steps."""

    def __init__(self, facts: Facts, roles: Mapping[ir.Value, Role], seeds: Sequence[Seed]) -> None:
        self.facts, self.roles = facts, roles
        crossing = (seed for seed in seeds if isinstance(seed, FoundAttention) and seed.crossed)
        #: A source's mask says nothing of its target's steps, even if there are as many.
        self._of_sources = frozenset().union(*(seed.told_by(facts) for seed in crossing))
        self._groups: dict[object, Padding] = {}

    def in_order(self) -> list[Padding]:
        """Keys are packed before the attention that reads them."""
        return sorted(self._groups.values(), key=lambda padding: not padding.readers)

    def add(self, seed: Seed) -> None:
        """Attention to another batch comes after that within one, whose padding it may share."""
        seed.sizes = {name: self.facts.algebra.simplest(n) for name, n in seed.sizes.items()}
        if isinstance(seed, FoundRecurrence):
            if seed.lengths is not None:
                self._group(self._by_lengths(seed, seed.lengths), seed.lengths).seeds.append(seed)
        elif seed.crossed:
            self._add_crossing(seed)
        else:
            self._group(self._of_own_keys(seed)).seeds.append(seed)

    def _group(self, padding: Padding, lengths: ir.Value | None = None) -> Padding:
        key = (
            lengths,
            *padding.markers,
            *padding.earlier,
            *padding.sizes.values(),
            padding.marked_steps,
        )
        return self._groups.setdefault(key, padding)

    def _add_crossing(self, seed: FoundAttention) -> None:
        steps = self.facts.algebra.simplest(seed.grid.keys)
        keys = self._by_mask(seed, steps) or self._after_windows(seed, steps)
        told = seed.told_by(self.facts)
        alike = (
            own for own in self._groups.values() if own.sizes == seed.sizes and not own.lengths
        )
        queries = next(
            (own for own in alike if not told.issuperset([*own.markers, *own.earlier])), None
        )
        queries = queries or self._by_any_marker(seed, seed.sizes["T"]) or Padding(seed.sizes)
        if keys is None and queries.is_whole:
            raise Left("it has no mask that shuts out padding, so every position counts")
        if keys is not None and self._group(keys) is self._group(queries):
            seed.reads, seed.crossed = [*seed.reads, *seed.crossed], ()
        elif keys is not None:
            self._group(keys).readers.append(seed)
        self._group(queries).seeds.append(seed)

    def _of_own_keys(self, seed: FoundAttention) -> Padding:
        steps, keys = seed.sizes["T"], self.facts.algebra.simplest(seed.grid.keys)
        has_mask, is_causal = any(term.value for term in seed.terms), seed.masking.gate.high <= 0
        for way in [self._by_mask] * has_mask + [self._by_any_marker] * is_causal:
            for marked in dict.fromkeys((keys, steps)):
                if (padding := way(seed, marked)) and padding.real_in_run is not None:
                    seed.only_looks_back = way == self._by_any_marker
                    real = padding.real_in_run[:, -self.facts.seen(steps) :]
                    return Padding(
                        seed.sizes, padding.markers, real, None if marked == steps else marked
                    )
        if has_mask and keys == steps and (padding := self._after_windows(seed, steps)):
            return padding
        if seed.gains_when_whole:
            return Padding(seed.sizes)
        if has_mask:
            raise Left("its mask does not shut out the padding that an input marks")
        raise Left("it has no mask, so every position counts")

    def _by_mask(self, seed: FoundAttention, steps: Size) -> Padding | None:
        """That of the last `steps` keys."""
        ignored = seed.ignored_in_run(self.facts)[:, -self.facts.seen(steps) :]
        padding = self._marked(seed, steps, self.roles, ignored)
        return padding if padding and (padding.real_in_run | ignored).all() else None

    def _after_windows(self, seed: FoundAttention, steps: Size) -> Padding | None:
        """Of steps that no input has, by a mask that the model makes from the markers alone."""
        facts, sizes = self.facts, {"B": seed.sizes["B"], "T": steps}
        earlier, ignored = self._markers_in(seed.told_by(facts)), seed.ignored_in_run(facts)
        if any(steps in (facts.shape(x) or ()) for x in self.roles) or not ignored.any():
            return None
        graph = seed.node.graph
        if not earlier or graph is None or not Resolutions(graph, facts, sizes, ()).has_filters:
            return None
        return Padding(sizes, real_in_run=~ignored, earlier=earlier)

    def _markers_in(self, sources: frozenset[ir.Value]) -> Markers:
        """None, unless each of these inputs is one."""
        marking = markers_among(list(self.roles.values()))
        found = {x: role for x, role in self.roles.items() if x in sources and role in marking}
        return found if len(found) == len(sources) else {}

    def _by_any_marker(self, seed: FoundAttention, steps: Size) -> Padding | None:
        roles = {x: role for x, role in self.roles.items() if x not in self._of_sources}
        return self._marked(seed, steps, roles, None)

    def _marked(
        self,
        seed: FoundAttention,
        steps: Size,
        roles: Mapping[ir.Value, Role],
        ignored: np.ndarray | None,
    ) -> Padding | None:
        facts, sizes = self.facts, {"B": seed.sizes["B"], "T": steps}
        markers = find_markers(roles, facts, sizes, seed.told_by(facts), ignored)
        return Padding(sizes, markers, real_in_run(markers, facts, sizes)) if markers else None

    def _by_lengths(self, seed: FoundRecurrence, lengths: ir.Value) -> Padding:
        facts = self.facts
        counts, steps = facts.observed(lengths), np.arange(facts.seen(seed.sizes["T"]))
        ignored = None if counts is None else steps >= counts[:, np.newaxis]
        markers = find_markers(self.roles, facts, seed.sizes, facts.sources(lengths), ignored)
        real = real_in_run(markers, facts, seed.sizes)
        earlier = {} if markers else self._markers_in(facts.sources(lengths))
        in_run = None if ignored is None else real | ~ignored
        return Padding(seed.sizes, markers, in_run, earlier=earlier)
